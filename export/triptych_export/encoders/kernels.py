"""Whether int8 is worth having on this processor. Without VNNI it can be half as fast as fp32."""

import time
from pathlib import Path

import numpy as np
import torch

from triptych_backend.runtime.onnx_graph import open_session
from triptych_export.graphs.cpu import CpuLowering, int8_product
from triptych_export.graphs.writer import GraphWriter

_ROWS = 128
_TRIES = 15
_LEAST_GAIN = 1.15


def int8_is_faster(width: int, block: int, scratch: Path) -> bool:
    """Times a product of an MLP's shape both ways, in turns."""
    weight, sessions = torch.ones(4 * width, width), []
    for name in ("fp32", "int8"):
        with GraphWriter(path := scratch / f"{name}.onnx", CpuLowering.opsets) as writer:
            x = writer.input("x", np.float32, (_ROWS, width))
            if name == "int8":
                y = int8_product(writer, "w", x, weight, None, block)
            else:
                y = writer.node("MatMul", x, writer.weight("w", weight.T))
            writer.output("y", (_ROWS, len(weight)), y)
        sessions.append(open_session(path, threads=1))
    feeds, best = {"x": np.ones((_ROWS, width), np.float32)}, [np.inf, np.inf]
    for index, session in [*enumerate(sessions)] * _TRIES:
        start = time.perf_counter()
        session.run(None, feeds)
        best[index] = min(best[index], time.perf_counter() - start)
    return bool(best[0] > _LEAST_GAIN * best[1])
