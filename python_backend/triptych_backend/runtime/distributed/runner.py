"""The engine's view of a group of ranks."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace

from triptych_backend.runtime.batch import ForwardBatch
from triptych_backend.runtime.cache_ops import CacheOp
from triptych_backend.runtime.distributed.group import Group
from triptych_backend.runtime.distributed.link import RankStep
from triptych_backend.runtime.protocol import Export
from triptych_backend.runtime.sampling import SamplingBatch, StepOutput
from triptych_models.splitting import check_sizes


class ParallelRunner:
    """A whole step goes to the ranks as one message."""

    def __init__(self, export: Export) -> None:
        spec, settings = export.language_model, export.settings
        check_sizes(
            spec.num_kv_heads,
            spec.layers,
            settings.parallel.tensor_parallel,
            settings.parallel.pipeline_parallel,
        )
        self._group = Group(export)
        weakref.finalize(self, self._group.close)
        infos = self._group.infos
        self.info = replace(
            infos[0],
            device=f"{len(infos)} ranks of {infos[0].device}",
            num_blocks=min(one.num_blocks for one in infos),
            max_cached_blocks=min(one.max_cached_blocks for one in infos),
            weight_bytes=max(one.weight_bytes for one in infos),
            # Only the last rank learns the tokens, so none can start the next step early.
            runs_ahead=False,
        )
        self._cache_ops: list[CacheOp] = []

    def update_cache(self, ops: Sequence[CacheOp]) -> None:
        self._cache_ops += ops

    def forward(self, batch: ForwardBatch) -> None:
        self._batch = batch

    def sample(self, batch: SamplingBatch) -> Callable[[], StepOutput]:
        cache_ops, self._cache_ops = self._cache_ops, []
        output = self._group.run(RankStep(cache_ops, self._batch, batch))
        return lambda: output
