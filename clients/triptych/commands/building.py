"""export, verify and bridge."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from triptych.commands.options import Json, Set
from triptych_contract.manifest import Manifest
from triptych_contract.settings import parse_settings
from triptych_contract.tasks import every_task

Trust = Annotated[
    bool, Option("--trust-remote-code", help="Run the Python code that a checkpoint brings.")
]


def export(
    source: Annotated[str, Argument(help="A Hugging Face id, a folder, or `starter`.")],
    out: Annotated[Path, Option(help="The repository. Its other exports are kept.")],
    name: Annotated[str | None, Option(help="Default: the last part of SOURCE.")] = None,
    runtime: Annotated[str, Option(help="auto, onnxruntime, torch or tensorrt.")] = "auto",
    precision: Annotated[str, Option(help="auto, fp32, fp16, bf16 or int8.")] = "auto",
    pooling: Annotated[
        str | None, Option(help="cls, last, mean, all or step. Default: the checkpoint's.")
    ] = None,
    logit_bias: Annotated[float | None, Option(help="Subtracted from a head's logits.")] = None,
    matryoshka: Annotated[bool, Option("--matryoshka", help="Let requests cut vectors.")] = False,
    head: Annotated[str | None, Option(metavar="FOLDER", help="A linear head to attach.")] = None,
    head_dtype: Annotated[str, Option(help="fp32, or model for the network's own.")] = "fp32",
    trust_remote_code: Trust = False,
    skip_verify: Annotated[bool, Option("--skip-verify", help="Skip the fidelity gate.")] = False,
    settings: Set = None,
    tensor_parallel: Annotated[int, Option(help="Ranks that share each layer.")] = 1,
    pipeline_parallel: Annotated[int, Option(help="Groups of ranks that share the depth.")] = 1,
    cached: Annotated[
        bool, Option("--cached", help="Reuse the cache's export if nothing has changed.")
    ] = False,
) -> None:
    """Turn a checkpoint into models in a Triton repository.

    Example: triptych export openai-community/gpt2 --out models
    """
    ranks = {"tensor_parallel": tensor_parallel, "pipeline_parallel": pipeline_parallel}
    changes = parse_settings([*(settings or []), *(f"{k}={n}" for k, n in ranks.items() if n != 1)])
    from triptych_export.export import ExportOptions, export
    from triptych_export.reusing import export_through_cache

    options = ExportOptions(
        name=name,
        runtime=runtime,
        precision=precision,
        pooling=pooling,
        skip_verify=skip_verify,
        settings=changes,
        logit_bias=logit_bias,
        matryoshka=matryoshka,
        head=head,
        head_dtype=head_dtype,
        trust_remote_code=trust_remote_code,
    )
    make = export_through_cache if cached else export
    manifest = make(source, out, options)
    _print_report(manifest)
    print(f"Exported {manifest.name} to {out}, for {', '.join(every_task(manifest))}")


def verify(
    repository: Annotated[Path, Argument(metavar="REPO")],
    name: Annotated[str | None, Option(help="Default: every export in REPO.")] = None,
    text: Annotated[Path | None, Option(help="Judge on this file's first 2,048 tokens.")] = None,
    images: Annotated[Path | None, Option(help="Judge on this folder's pictures.")] = None,
    source: Annotated[str | None, Option(help="The checkpoint, if it has moved.")] = None,
    trust_remote_code: Trust = False,
    as_json: Json = False,
) -> None:
    """Compare an export with transformers. Exits 1 if it is outside the fidelity gate.

    Example: triptych verify models --text my-prose.txt
    """
    from triptych_export.gate.verify import verify

    all_passed = True
    for manifest in verify(repository, name, text, images, source, trust_remote_code):
        passed = all(one.passed for one in manifest.fidelity)
        all_passed &= passed
        if as_json:
            lines = [{**dataclasses.asdict(one), "passed": one.passed} for one in manifest.fidelity]
            report = {"name": manifest.name, "passed": passed, "precisions": manifest.precisions}
            print(json.dumps({**report, "measurements": lines}))
        else:
            _print_report(manifest)
    if not all_passed:
        raise Exit(1)


def bridge(
    data: Annotated[Path, Option(help="Captioned images, in the imagefolder layout.")],
    out: Annotated[Path, Option(help="The bridge's folder. An unfinished one is resumed.")],
    vision: Annotated[str, Option(help="A ViT checkpoint.")] = "google/vit-base-patch16-224",
    language_model: Annotated[str, Option(help="A GPT-2 checkpoint.")] = "openai-community/gpt2",
    qformer_epochs: Annotated[int, Option(min=0, help="Epochs of the Q-Former alone.")] = 3,
    epochs: Annotated[int, Option(min=1, help="Epochs through the language model.")] = 5,
) -> None:
    """Train a Q-Former and projection between a frozen vision encoder and language model.

    Example: triptych bridge --data photos --out my-bridge
    """
    from triptych_export.bridge.train import Recipe, describe, train_bridge

    print(describe(train_bridge(data, out, Recipe(vision, language_model, qformer_epochs, epochs))))
    print(f"Saved the bridge in {out}, which is a SOURCE for export and serve")


def _print_report(manifest: Manifest) -> None:
    from triptych_backend.runtime.device.hardware import gpu_name

    paged = f", with its language model on {manifest.language_runtime}"
    print(f"{manifest.name} on {manifest.runtime}{paged if manifest.language_runtime else ''}")
    for graph, precision in manifest.precisions.items():
        print(f"  {graph}: {precision}")
    for one in manifest.fidelity:
        verdict = "pass" if one.passed else "FAIL"
        print(f"  {verdict}  {one.name:<48}{one.value:>10.4g}  ({one.bound} {one.limit:g})")
    if manifest.fidelity and manifest.runtime_spec.builds_engines and not gpu_name():
        print("  With no GPU here, these are the engines' ONNX files, run on the CPU.")
    if not manifest.fidelity:
        print("  The fidelity gate was skipped.")
