"""SmolVLM's captions and SigLIP's image vectors on the CPU, from JPEG files, beside their peers."""

import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.captions import photos
from benchmarks.figures import compared
from benchmarks.peers import image_models
from benchmarks.peers.environments import NoPeer, peers_folder, programs_of
from benchmarks.peers.image_models import CAPTION_TOKENS, QUESTION
from benchmarks.peers.processes import started
from benchmarks.systems import OURS
from triptych.client import Client
from triptych.launcher.process import TritonServer
from triptych.launcher.repositories import resolve
from triptych.progress import say
from triptych.servers.ports import Ports
from triptych_backend.runtime.cores import usable_cores
from triptych_contract.errors import TriptychError
from triptych_contract.manifest import default_name

_CAPTIONER = "HuggingFaceTB/SmolVLM-256M-Instruct"
_ENCODER = "google/siglip-base-patch16-224"

# From files and a detail, to a count of tokens or of vectors, and the seconds that they took.
System = Callable[[Sequence[str], str], tuple[int, float]]


@dataclass(frozen=True, kw_only=True)
class _Workload:
    title: str
    num_files: int
    detail: str = "low"


_CAPTIONS = [
    _Workload(title="SmolVLM, low detail, 1 client", num_files=1),
    _Workload(title="SmolVLM, low detail, 8 clients", num_files=8),
    _Workload(title="SmolVLM, high detail, 1 client", num_files=1, detail="high"),
]
_VECTORS = [_Workload(title="SigLIP, 32 files", num_files=32)]


def time_images(rounds: int) -> dict[str, Any]:
    rows = _compare(_CAPTIONER, _caption, _captioning_peers(), _CAPTIONS, rounds)
    rows += _compare(_ENCODER, _embed, _in_transformers("TransformersVectors"), _VECTORS, rounds)
    return {"images_per_s": rows}


def _in_transformers(kind: str) -> dict[str, tuple[str, str, str]]:
    """Each peer's interpreter, its class in `image_models`, and its variant."""
    return {
        "transformers fp32": (sys.executable, kind, "float32"),
        "transformers bf16": (sys.executable, kind, "bfloat16"),
    }


def _captioning_peers() -> dict[str, tuple[str, str, str]]:
    peers = _in_transformers("TransformersCaptions")
    try:
        python = str(programs_of("openvino-images") / "python")
    except NoPeer as error:
        say(f"OpenVINO is left out: {error}")
        return peers
    folder = str(peers_folder() / "smolvlm-openvino")
    return peers | {"OpenVINO int8": (python, "OpenVinoCaptions", folder)}


def _compare(
    source: str,
    ours: Callable[[Client, str, Sequence[str], str], int],
    peers: dict[str, tuple[str, str, str]],
    workloads: Sequence[_Workload],
    rounds: int,
) -> list[dict[str, Any]]:
    """The systems take turns within each round, so that a busy moment favours none."""
    with ExitStack() as stack:
        files = _files(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        ports = Ports.free()
        stack.enter_context(TritonServer(list(resolve([source])), ports, {}))
        client = stack.enter_context(Client(ports.url(ports.grpc), 600))
        systems: dict[str, System] = {OURS: _timed(partial(ours, client, default_name(source)))}
        systems[OURS]([next(files)], "low")
        for name, (python, kind, variant) in peers.items():
            command = [python, "-P", image_models.__file__, kind, source, variant]
            peer = stack.enter_context(started([*command, str(usable_cores())]))
            try:
                peer.ask([next(files)], "low")
                systems[name] = peer.ask
            except NoPeer as error:
                say(f"{name} is left out: {error}")
        rows = []
        for workload in workloads:
            say(f"Timing {workload.title}")
            rates: dict[str, list[float]] = {name: [] for name in systems}
            for _ in range(rounds):
                batch = [next(files) for _ in range(workload.num_files)]
                counts = {}
                for name, system in systems.items():
                    counts[name], seconds = system(batch, workload.detail)
                    rates[name].append(workload.num_files / seconds)
                if len(set(counts.values())) > 1:
                    raise TriptychError(f"the systems did not do the same work: {counts}")
            rows += [{"workload": workload.title, **row} for row in compared(rates, OURS)]
    return rows


def _files(folder: Path) -> Iterator[str]:
    for index, content in enumerate(photos()):
        path = folder / f"{index}.jpg"
        path.write_bytes(content)
        yield str(path)


def _timed(work: Callable[[Sequence[str], str], int]) -> System:
    def system(files: Sequence[str], detail: str) -> tuple[int, float]:
        start = time.perf_counter()
        count = work(files, detail)
        return count, time.perf_counter() - start

    return system


def _caption(client: Client, model: str, files: Sequence[str], detail: str) -> int:
    def caption(file: str) -> int:
        answer = client.generate(
            model, QUESTION, image=file, detail=detail, max_tokens=CAPTION_TOKENS, ignore_eos=True
        )
        return answer.num_input_tokens + answer.num_output_tokens

    with ThreadPoolExecutor(len(files)) as pool:
        return sum(pool.map(caption, files))


def _embed(client: Client, model: str, files: Sequence[str], detail: str) -> int:
    return len(client.embed(model, image=files))
