"""An encoder on ONNX Runtime."""

from collections.abc import Collection
from pathlib import Path

from triptych_backend.arrays import Floats
from triptych_backend.runtime.cores import usable_cores
from triptych_backend.runtime.onnx.graph import open_session
from triptych_backend.runtime.protocol import TokenBatch

# Past this, products are large enough to share well, and a second copy of the weights is dear.
_MOST_BYTES_FOR_LANES = 600 * 2**20


class OnnxEncoder:
    """Under load each core runs batches of its own, which is far faster than sharing each product.

    A batch that has the machine to itself goes to a second session, which uses every core.
    """

    run_cost_tokens = 10

    def __init__(self, path: Path, threads: int | None) -> None:
        cores = threads or usable_cores()
        self._every_core = self._one_core = open_session(path, cores)
        small = path.with_name(f"{path.name}.data").stat().st_size <= _MOST_BYTES_FOR_LANES
        self.lanes = cores if small else 1
        if self.lanes > 1:
            self._one_core = open_session(path, 1)

    def __call__(
        self, batch: TokenBatch, outputs: Collection[str], alone: bool = True
    ) -> dict[str, Floats]:
        names = list(outputs)
        session = self._every_core if alone else self._one_core
        return dict(zip(names, session.run(names, batch), strict=True))
