"""The engine's view of a group of ranks."""

import weakref
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from triptych_backend.runtime.device.parallel.group import Call, Group
from triptych_backend.runtime.protocol import Segment, SegmentOutput
from triptych_contract.manifest import Manifest
from triptych_contract.settings import Settings
from triptych_models.splitting import check_sizes


def into_batches(segments: Sequence[Segment], count: int) -> list[list[Segment]]:
    """At most `count`, of about as many rows each. A search's beams stay together in the first."""
    forking = {slot for one in segments if one.fork for slot in (one.slot, one.fork[0])}
    batches: list[list[Segment]] = [[] for _ in range(count)]
    batches[0] += [one for one in segments if one.slot in forking]
    others = sorted((one for one in segments if one.slot not in forking), key=lambda one: one.slot)
    total, before = sum(map(len, segments)), sum(map(len, batches[0]))
    for one in others:
        batches[before * count // total].append(one)
        before += len(one)
    return list(filter(None, batches))


class ParallelDecoder:
    """A step goes down the pipeline as a batch for each depth, so that all have one to work on."""

    def __init__(self, repository: Path, manifest: Manifest, settings: Settings) -> None:
        spec = manifest.language
        check_sizes(spec.heads, spec.layers, settings.tensor_parallel, settings.pipeline_parallel)
        self._depth = settings.pipeline_parallel
        self._group = Group(repository, manifest, settings)
        weakref.finalize(self, self._group.close)
        self.traits = replace(
            self._group.traits[0],
            num_blocks=min(one.num_blocks for one in self._group.traits),
            weight_bytes=max(one.weight_bytes for one in self._group.traits),
        )
        self._later: list[Call] = []  # These give nothing back, so they go with the next step.

    def release(self, slot: int) -> None:
        self._later.append(("release", slot))

    def keep(self, slot: int, start: int, blocks: Sequence[int]) -> None:
        self._later.append(("keep", slot, start, list(blocks)))

    def restore(self, slot: int, start: int, blocks: Sequence[int]) -> None:
        self._later.append(("restore", slot, start, list(blocks)))

    def run(self, segments: Sequence[Segment]) -> list[SegmentOutput]:
        # Only the last rank learns the tokens, so none can start the next step early.
        batches = into_batches([replace(one, continues=False) for one in segments], self._depth)
        earlier, self._later = self._later, []
        results = self._group.call([*earlier, *(("run", batch) for batch in batches)])
        by_slot = {
            segment.slot: output
            for batch, outputs in zip(batches, results[len(earlier) :], strict=True)
            for segment, output in zip(batch, outputs, strict=True)
        }
        return [by_slot[one.slot] for one in segments]
