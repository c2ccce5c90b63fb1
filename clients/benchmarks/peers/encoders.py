"""sentence-transformers, driven by lines of JSON. It runs in the peer's own environment.

encoders.py SOURCE embed|score BACKEND[-int8] CALIBRATION_TEXTS_AS_JSON
"""

import json
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import sentence_transformers


def load(source: str, task: str, variant: str, texts: list[str], scratch: str) -> Any:
    """The graph is optimised, or quantised, as sentence-transformers' manual advises."""
    library: Any = sentence_transformers
    kind = library.SentenceTransformer if task == "embed" else library.CrossEncoder
    backend, _, int8 = variant.partition("-")
    model = kind(source, backend=backend, device="cpu")
    if backend != "onnx" and not int8:
        return model
    model.save_pretrained(scratch)
    if backend == "openvino":
        data = Path(scratch, "texts")
        data.mkdir()
        (data / "train.jsonl").write_text("\n".join(json.dumps({"text": one}) for one in texts))
        library.export_static_quantized_openvino_model(
            model,
            quantization_config=None,
            model_name_or_path=scratch,
            dataset_name=str(data),
            dataset_config_name="default",
            dataset_split="train",
            column_name="text",
            push_to_hub=False,
            file_suffix="best",
        )
        name = "openvino/openvino_model_best.xml"
        return kind(scratch, backend=backend, model_kwargs={"file_name": name})
    if int8:
        with open("/proc/cpuinfo") as file:
            flags = file.read().split()
        known = {"avx512_vnni": "avx512_vnni", "avx512f": "avx512", "avx2": "avx2"}
        config = next((name for flag, name in known.items() if flag in flags), "arm64")
        library.export_dynamic_quantized_onnx_model(model, config, scratch, file_suffix="best")
    else:
        library.export_optimized_onnx_model(model, "O3", scratch, file_suffix="best")
    return kind(scratch, backend="onnx", model_kwargs={"file_name": "onnx/model_best.onnx"})


if __name__ == "__main__":
    with os.fdopen(os.dup(1), "w") as answers, tempfile.TemporaryDirectory() as folder:
        os.dup2(2, 1)  # Libraries print.
        peer = load(sys.argv[1], sys.argv[2], sys.argv[3], json.loads(sys.argv[4]), folder)
        ask = peer.encode if sys.argv[2] == "embed" else peer.predict
        for items, num_shown in map(json.loads, sys.stdin):
            start = time.perf_counter()
            found = ask(items)
            answer = time.perf_counter() - start, np.asarray(found[:num_shown]).tolist()
            print(json.dumps(answer), file=answers, flush=True)
