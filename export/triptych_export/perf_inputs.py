"""Input files for perf_analyzer, which cannot make up text or pictures."""

import base64
import io
import json
from functools import cache
from pathlib import Path
from typing import Any

from triptych_contract import layout
from triptych_contract.manifest import ImageEncoderManifest, Manifest
from triptych_export import samples
from triptych_export.samples import drawings

_TEXTS = 32
_WORDS = 24
_NEW_TOKENS = {"generate": 64, "caption": 20}


def write_perf_inputs(repository: Path, manifest: Manifest) -> None:
    texts = [" ".join(one.split()[:_WORDS]) for one in samples.sentences(samples.prose())[:_TEXTS]]
    cut = {"truncate": [-1]}
    workloads: dict[str, list[dict[str, Any]]] = {
        "embed": [{"text_input": {"content": [text], "shape": [1]}, **cut} for text in texts]
    }
    files = _pictures() if manifest.vision else []
    pictures = [{"image": {"content": [file], "shape": [1]}} for file in files]
    if isinstance(manifest, ImageEncoderManifest):
        workloads["embed"] = pictures
    if manifest.generates:
        workloads["generate"] = [{"text_input": [text], **cut} for text in texts]
    if manifest.generates and manifest.vision:
        workloads["caption"] = pictures
    for workload, requests in workloads.items():
        if count := _NEW_TOKENS.get(workload):
            count = min(count, manifest.language.context_tokens // 2)
            options = {"max_tokens": [count], "stream": [True], "ignore_eos": [True]}
            requests = [one | options for one in requests]
        path = layout.perf_input_path(repository, manifest.name, workload)
        path.write_text(json.dumps({"data": requests}) + "\n")


@cache
def _pictures() -> list[str]:
    files = [io.BytesIO() for _ in drawings.JUDGED]
    for draw, file in zip(drawings.JUDGED, files, strict=True):
        draw().save(file, "JPEG", quality=50)
    return [base64.b64encode(file.getvalue()).decode() for file in files]
