"""A full-size DeepEncoder V2 with random weights on the CPU, beside transformers.

The decoder behind it is small and is not timed: how long it writes depends on the page.
"""

import dataclasses
import io
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image

from triptych.client import Client
from triptych.launcher.process import TritonServer
from triptych.servers.ports import Ports
from triptych_backend.runtime.cores import usable_cores
from triptych_contract.errors import TriptychError
from triptych_contract.folders import cache_folder
from triptych_export import samples
from triptych_export.checkpoint import open_checkpoint
from triptych_export.export import ExportOptions, export
from triptych_export.families.deepseek.opening import open_deepseek
from triptych_export.progress import track
from triptych_export.samples import drawings, pages, random_weights

_NAME = "deepseek"
_A4 = 1240, 1754  # At 150 dpi.
_PAGE_TOKENS = 6 * 144 + 257

# Encodes one image file, and gives the number of its tokens.
Reader = Callable[[bytes], int]


def run_page_benchmark(rounds: int) -> dict[str, Any]:
    decoder = dataclasses.replace(
        random_weights.DEEPSEEK_3B, vocab_size=1024, num_hidden_layers=2, n_routed_experts=8
    )
    cache_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache_folder()) as scratch:  # /tmp may be memory.
        source = random_weights.save_deepseek(Path(scratch), *random_weights.DEEPENCODER, decoder)
        return time_pages(source, Path(scratch, "models"), rounds)


def time_pages(source: Path, repository: Path, rounds: int) -> dict[str, Any]:
    options = ExportOptions(name=_NAME, runtime="onnxruntime", random_weights=True)
    manifest = export(str(source), repository, options)
    ports = Ports.free()
    precision, peer = _peer(source)
    with TritonServer([repository], ports), Client(ports.url(ports.grpc), 1800) as client:
        systems: dict[str, Reader] = {
            f"transformers {precision}": peer,
            "Triptych": lambda file: len(
                client.encode(_NAME, image=file, task="image_embeds").output
            ),
        }
        rates: dict[str, list[float]] = {system: [] for system in systems}
        for turn in track(range(rounds), "Timing"):
            page = pages.page(_A4, samples.prose()[turn:], drawings.stop_sign())
            file = io.BytesIO()
            page.save(file, "PNG")
            for system, read in systems.items():
                start = time.perf_counter()
                num_tokens = read(file.getvalue())
                if num_tokens != _PAGE_TOKENS:
                    raise TriptychError(f"{system} gave {num_tokens} tokens, not {_PAGE_TOKENS}")
                rates[system].append(60 / (time.perf_counter() - start))
    medians = [statistics.median(values) for values in rates.values()]
    return {
        "cores": usable_cores(),
        "precisions": manifest.precisions,
        "errors": {one.name: one.value for one in manifest.fidelity},
        "pages_per_min": [
            {"system": system, "median": median, "rounds": values, "ratio": median / medians[0]}
            for (system, values), median in zip(rates.items(), medians, strict=True)
        ],
    }


def _peer(source: Path) -> tuple[str, Reader]:
    """In whichever precision multiplies matrices faster here, which is most of the work."""
    torch.set_num_threads(usable_cores())
    types = {"fp32": torch.float32, "bf16": torch.bfloat16}
    precision = min(types, key=lambda name: _product_s(types[name]))
    dtype = types[precision]
    reader, _ = open_deepseek(open_checkpoint(str(source)))
    assert reader.spec.tiling
    load = transformers.DeepseekOcr2ForConditionalGeneration.from_pretrained
    model: Any = load(source, config=reader.config, dtype=dtype)
    size = dict.fromkeys(("height", "width"), reader.spec.pixels.size)
    processor = transformers.DeepseekOcr2ImageProcessorPil.from_dict(
        {"size": size, "tile_size": reader.spec.tiling.tile_size}
    )

    @torch.inference_mode()
    def read(file: bytes) -> int:
        inputs = processor([Image.open(io.BytesIO(file))], return_tensors="pt").to(dtype)
        return len(model.get_image_features(**inputs).pooler_output[0])

    return precision, read


def _product_s(dtype: torch.dtype) -> float:
    activations = torch.ones(512, 768, dtype=dtype)
    weight = torch.ones(768, 768, dtype=dtype)
    times = []
    for _ in range(4):
        start = time.perf_counter()
        torch.nn.functional.linear(activations, weight)
        times.append(time.perf_counter() - start)
    return min(times)


def format_page_report(report: dict[str, Any]) -> str:
    lines = [
        f"DeepEncoder V2 with random weights, A4 pages of 6 tiles, {report['cores']} cores",
        *(f"  {graph}: {precision}" for graph, precision in report["precisions"].items()),
        *(f"  {name}: {value:.4f}" for name, value in report["errors"].items()),
        f"{'system':<20}{'pages/min':>10}  {'range':<13}ratio",
    ]
    for row in report["pages_per_min"]:
        spread = f"{min(row['rounds']):.2f}-{max(row['rounds']):.2f}"
        lines.append(f"{row['system']:<20}{row['median']:>10.2f}  {spread:<13}{row['ratio']:.2f}")
    return "\n".join(lines)
