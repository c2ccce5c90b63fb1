"""What `export` and `verify` share."""

from typing import Annotated

from typer import Option

from triptych_contract.manifest import Manifest

Trust = Annotated[
    bool, Option("--trust-remote-code", help="Run the Python code that a checkpoint brings.")
]


def print_report(manifest: Manifest) -> None:
    from triptych_backend.runtime.device.hardware import gpu_name

    heading = f"{manifest.name} on {manifest.runtime}"
    if manifest.generates and manifest.language_runtime:
        heading += f", with its language model on {manifest.language_runtime}"
    print(heading)
    for graph, precision in manifest.precisions.items():
        print(f"  {graph}: {precision}")
    for one in manifest.fidelity:
        verdict = "pass" if one.passed else "FAIL"
        print(f"  {verdict}  {one.name:<48}{one.value:>10.4g}  ({one.bound} {one.limit:g})")
    if manifest.fidelity and manifest.runtime_spec.builds_engines and not gpu_name():
        print("  With no GPU here, these are the engines' ONNX files, run on the CPU.")
    if not manifest.fidelity:
        print("  The fidelity gate was skipped.")
