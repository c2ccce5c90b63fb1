"""What this machine has of all that serving needs. Nothing here uses the network."""

import importlib.metadata
import importlib.util
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from triptych.servers.ports import API_PORT, Ports
from triptych_contract.errors import TriptychError
from triptych_contract.folders import cache_folder

OK = "ok"
NOTE = "note"
MISSING = "MISSING"
_GB = 1e9

Verdict = tuple[str, str]


@dataclass(frozen=True)
class Finding:
    subject: str
    state: str
    detail: str


def examine() -> list[Finding]:
    checks: dict[str, Callable[[], Verdict]] = {"System": _system, "Packages": _packages}
    if importlib.util.find_spec("triptych_export"):
        checks |= {
            "Triton": _triton,
            "Processor": _processor,
            "GPU": _gpu,
            "Memory": _memory,
            "Shared memory": _shared_memory,
            "Cache": _cache,
            "Ports": _ports,
        }
    return [Finding(subject, *_tried(check)) for subject, check in checks.items()]


def _tried(check: Callable[[], Verdict]) -> Verdict:
    try:
        return check()
    except (TriptychError, ImportError, OSError) as error:
        return MISSING, str(error)


def _system() -> Verdict:
    found = f"{platform.system()} on {platform.machine()}, Python {platform.python_version()}"
    if sys.platform == "linux" and (3, 11) <= sys.version_info[:2] <= (3, 12):
        return OK, found
    return (
        MISSING,
        f"{found}; the client runs here, but serving needs Linux and Python 3.11 or 3.12",
    )


def _packages() -> Verdict:
    if not importlib.util.find_spec("triptych_export"):
        return MISSING, "this is the client alone; to serve, install the whole project"
    names = ("triptych", "numpy", "onnxruntime", "torch", "transformers")
    versions = {name: importlib.metadata.version(name) for name in names}
    if not versions["numpy"].startswith("1."):
        return MISSING, f"Triton needs NumPy 1, not {versions['numpy']}: pip install 'numpy<2'"
    return OK, ", ".join(f"{name} {version}" for name, version in versions.items())


def _triton() -> Verdict:
    from triptych.launcher.binary import triton_command

    with tempfile.TemporaryDirectory() as scratch:
        (program, *_), environment = triton_command(Path(scratch))
        done = subprocess.run([program, "--help"], env=environment, capture_output=True, text=True)
    if "--model-repository" not in done.stdout + done.stderr:
        return MISSING, f"{program} does not start: {done.stderr.strip()[-200:]}"
    return OK, program


def _processor() -> Verdict:
    from triptych_backend.runtime.cores import usable_cores

    cores = f"{usable_cores()} cores"
    flags = Path("/proc/cpuinfo").read_text()
    if "vnni" in flags or "asimddp" in flags:
        return OK, f"{cores}, with instructions for int8"
    return NOTE, f"{cores}, without VNNI, so int8 gains less"


def _gpu() -> Verdict:
    from triptych_backend.runtime.device.hardware import gpu_name
    from triptych_export.engines.building import installed_tensorrt

    gpu = gpu_name()
    if not gpu:
        why = "this torch cannot use the GPU" if shutil.which("nvidia-smi") else "none"
        return NOTE, f"{why}; models will run on the CPU, with onnxruntime"
    try:
        return OK, f"{gpu}, with {installed_tensorrt(gpu)}"
    except TriptychError as error:
        return NOTE, f"{gpu}, with the torch runtime. {error}"


def _memory() -> Verdict:
    import psutil

    free = psutil.virtual_memory().available / _GB
    if free < 16:
        return NOTE, f"{free:.1f} GB available; starter needs 3, and a published BLIP-2 far more"
    return OK, f"{free:.1f} GB available"


def _shared_memory() -> Verdict:
    free = shutil.disk_usage("/dev/shm").free / _GB
    if free < 2:
        return NOTE, f"{free:.2f} GB free in /dev/shm; for large images, use --shm-size=2g"
    return OK, f"{free:.1f} GB free in /dev/shm"


def _cache() -> Verdict:
    folder = cache_folder().absolute()
    nearest = next(one for one in (folder, *folder.parents) if one.exists())
    tempfile.TemporaryFile(dir=nearest).close()
    free = shutil.disk_usage(nearest).free / _GB
    return OK if free >= 5 else NOTE, f"{folder}, {free:.0f} GB free"


def _ports() -> Verdict:
    try:
        Ports().check_free()
        Ports().listen("api", API_PORT).close()
    except TriptychError as error:
        return NOTE, str(error)
    return OK, f"{Ports.http}, {Ports.grpc}, {Ports.metrics} and {API_PORT} are free"
