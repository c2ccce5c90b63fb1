"""Installing a peer, once, in the user's cache."""

import hashlib
import importlib.metadata
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from triptych.progress import say
from triptych_contract.errors import TriptychError
from triptych_contract.folders import cache_folder

_TORCH = "torch==" + importlib.metadata.version("torch").partition("+")[0]
_FROM_PYPI = {
    "openvino": ("openvino-genai", "optimum-intel>=2", "sentence-transformers", "datasets", _TORCH),
    # OpenVINO converts SmolVLM only beside this release of transformers.
    "openvino-images": ("optimum-intel[openvino]>=2", "transformers==4.57.*", "pillow", _TORCH),
    # optimum-onnx needs transformers 4, which sentence-transformers 6 does not run with.
    "onnx": ("sentence-transformers[onnx]<6", "transformers<4.58", "gguf", _TORCH),
}
# vLLM's makers publish no CPU wheel on PyPI, and llama.cpp's none at all.
_FROM_CONDA_FORGE = {
    "llama.cpp": ("llama.cpp=*=cpu*",),
    "vllm": ("vllm=*=cpu*",),
    "traefik": ("traefik>=3.4",),
}


class NoPeer(TriptychError):
    """The benchmark goes on without it, and says why."""


def programs_of(name: str) -> Path:
    """The folder of an environment's programs."""
    packages = {**_FROM_PYPI, **_FROM_CONDA_FORGE}[name]
    folder = peers_folder() / f"{name}-{hashlib.sha256(repr(packages).encode()).hexdigest()[:8]}"
    installed = folder / "installed"
    if not installed.exists():
        say(f"Installing {' '.join(packages)} in {folder}")
        shutil.rmtree(folder, ignore_errors=True)
        conda = shutil.which("micromamba") or shutil.which("mamba") or shutil.which("conda")
        if name in _FROM_PYPI:
            pip = [str(folder / "bin/python"), "-m", "pip"]
            run([sys.executable, "-m", "venv", folder])
            run([*pip, "install", "--no-compile", *packages])
            run([*pip, "uninstall", "--yes", "torchvision"])  # It fits only one build of torch.
        elif conda:
            channel = ["--override-channels", "--channel", "conda-forge"]
            run([conda, "create", "--yes", "--prefix", folder, *channel, *packages])
        else:
            raise NoPeer("it comes from conda-forge, which needs micromamba, mamba or conda")
        installed.touch()
    return folder / "bin"


def peers_folder() -> Path:
    """Also the peers' home, where OpenVINO's and NNCF's telemetry finds that it is declined."""
    consent = cache_folder() / "peers/intel/openvino_telemetry"
    consent.parent.mkdir(parents=True, exist_ok=True)
    consent.write_text("0")
    return consent.parents[1]


def variables() -> dict[str, str]:
    """For a peer's process: none of our packages, the same models, and nothing sent home."""
    quiet = ("DO_NOT_TRACK", "HF_HUB_DISABLE_TELEMETRY", "ORT_DISABLE_TELEMETRY")
    return {
        "HF_HOME": str(Path.home() / ".cache/huggingface"),
        **{key: value for key, value in os.environ.items() if key != "PYTHONPATH"},
        **dict.fromkeys((*quiet, "VLLM_NO_USAGE_STATS", "NNCF_CI"), "1"),
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "CUDA_VISIBLE_DEVICES": "",
        "HOME": str(peers_folder()),
    }


def run(command: Sequence[str | Path], environment: dict[str, str] | None = None) -> None:
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    if done.returncode:
        raise NoPeer(f"{Path(command[0]).name} failed: {last_words(done.stderr or done.stdout)}")


def last_words(log: str) -> str:
    return " ".join(" ".join(log.strip().splitlines()[-3:]).split())[-400:]
