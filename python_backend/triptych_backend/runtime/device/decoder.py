"""The language model on a device: all of a step's work is queued, then waited for once.

Before that wait, the next decode step is queued too, on tokens that have not left the device. So a
GPU works while the host records one step and plans the next, which takes about as long.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch

from triptych_backend.arrays import Floats
from triptych_backend.runtime.device.cache import DeviceCache
from triptych_backend.runtime.device.grid_graph import DeviceGridGraph
from triptych_backend.runtime.device.hardware import Device
from triptych_backend.runtime.device.results import Placed, Results
from triptych_backend.runtime.device.source import read_sources
from triptych_backend.runtime.device.step import LanguageNetwork, Step, StepOutputs, Table
from triptych_backend.runtime.protocol import BLOCK_ROWS, Segment, SegmentOutput, Traits
from triptych_contract.grid_shapes import into_grids
from triptych_contract.manifest import LanguageSpec
from triptych_contract.step_shapes import Kind, StepShape, StepShapes


@dataclass
class _Ahead:
    """A decode step that nobody has asked for yet, and each slot's line in it."""

    outputs: StepOutputs
    lines: dict[int, int]


class DeviceDecoder:
    def __init__(
        self,
        network: LanguageNetwork,
        table: Floats | Table,
        spec: LanguageSpec,
        shapes: StepShapes,
        device: Device,
        encoder: DeviceGridGraph | None = None,
        prefix_bytes: int = 0,
    ) -> None:
        self._encoder = encoder
        self._network = network
        self._shapes = shapes
        self._device = device
        self._table: Table = (
            device.upload(table).to(network.embeds_dtype)
            if isinstance(table, np.ndarray)
            else table
        )
        row_bytes = 2 * spec.layers * spec.heads * spec.head_size * network.cache_dtype.itemsize
        self.traits = Traits(
            0 if encoder else prefix_bytes // (BLOCK_ROWS * row_bytes),
            # A shorter prompt has a CUDA graph, and the rest of one has none. Nor have guesses.
            least_reused=shapes.prompt_columns if device.captures else 0,
            weight_bytes=network.weight_bytes and network.weight_bytes + self._table.nbytes,
        )
        self._cache = DeviceCache(
            spec, shapes, network.cache_dtype, device.where, self.traits.num_blocks
        )
        self._next_ids = torch.zeros(shapes.lines, dtype=torch.int64, device=device.where)
        self._ahead: _Ahead | None = None
        self._steps: dict[StepShape, Step] = {}
        if device.captures:
            for shape in shapes.fixed():
                self._step(shape)

    def release(self, slot: int) -> None:
        if self._ahead:
            self._ahead.lines.pop(slot, None)
        with self._device.active():
            self._cache.release(slot)

    def keep(self, slot: int, start: int, blocks: Sequence[int]) -> None:
        with self._device.active():
            self._cache.keep(slot, start, self._device.upload(np.array(blocks)))

    def restore(self, slot: int, start: int, blocks: Sequence[int]) -> None:
        with self._device.active():
            self._cache.restore(slot, start, self._device.upload(np.array(blocks)))

    def run(self, segments: Sequence[Segment]) -> list[SegmentOutput]:
        ahead, self._ahead = self._ahead, None
        done = ahead.lines if ahead else {}
        rest = [one for one in segments if one.slot not in done]
        with self._device.active():
            for one in rest:
                self._cache.claim(one.slot, one.start + len(one))
            for one in rest:
                if one.fork:
                    self._cache.fork(one.fork[0], one.slot, slice(one.fork[1], one.start))
            self._cache.compact()
            queued = []
            if ahead and (ready := [one for one in segments if one.slot in done]):
                lines = [done[one.slot] for one in ready]
                queued.append(self._collect(Placed(ready, lines, lines), ahead.outputs))
            if self._encoder:
                queued += self._queue_sources(self._encoder, [one for one in rest if not one.start])
                rest = [one for one in rest if one.start]
            queued += [self._queue(shape, group) for shape, group in self._groups(rest)]
            wait = self._device.mark()
            if self._device.works_apart:
                self._ahead = self._queue_ahead([one for one in segments if one.continues])
            wait()
        by_slot: dict[int, SegmentOutput] = {}
        for results in queued:
            by_slot |= results.read()
        return [by_slot[one.slot] for one in segments]

    def _groups(self, segments: Sequence[Segment]) -> Iterator[tuple[StepShape, list[Segment]]]:
        shapes, decoding, prompts = self._shapes, [], []
        for one in segments:
            if one.image_rows is None and len(one.ids) == 1:
                decoding.append(one)
            elif not one.start and len(one) <= shapes.prompt_columns and one.num_logits <= 1:
                prompts.append(one)
            else:
                yield shapes.chunk(len(one), one.start + len(one), one.num_logits), [one]
        if decoding:
            lines = 1 + max(self._lines(decoding))
            yield shapes.decode(lines, 1 + max([one.start for one in decoding])), decoding
        prompts.sort(key=len)
        for columns, alike in groupby(prompts, lambda one: shapes.prompts(1, len(one)).columns):
            waiting = list(alike)
            for first in range(0, len(waiting), shapes.prompt_lines):
                group = waiting[first : first + shapes.prompt_lines]
                yield shapes.prompts(len(group), columns), group

    def _lines(self, segments: Sequence[Segment]) -> list[int]:
        line_of = self._cache.line_of
        return [line_of[one.slot] for one in segments]

    def _step(self, shape: StepShape, first_line: int = 0) -> Step:
        if not (step := self._steps.get(shape)):
            forward = self._network.prepare(shape, self._cache, first_line)
            step = Step(shape, forward, self._table, self._shapes.spare_row, self._device)
            if shape.kind is not Kind.CHUNK:
                self._steps[shape] = step
        return step

    def _queue(self, shape: StepShape, group: list[Segment]) -> Results:
        lines = self._lines(group)
        step = self._step(shape, lines[0] if shape.kind is Kind.CHUNK else 0)
        if shape.kind is Kind.DECODE:
            step.fill_decode(lines, [one.start for one in group], [one.ids[0] for one in group])
            return self._collect(Placed(group, lines, lines), step.run())
        step.fill_prefill(group, lines)
        places = list(range(len(group)))
        last_rows = [shape.logits - 1] if shape.kind is Kind.CHUNK else places
        return self._collect(Placed(group, places, last_rows), step.run())

    def _queue_sources(self, encoder: DeviceGridGraph, sources: list[Segment]) -> Iterator[Results]:
        for indices in into_grids(list(map(len, sources))):
            group, places = [sources[index] for index in indices], list(range(len(indices)))
            outputs = read_sources(encoder, group, self._table, self._cache, self._device)
            yield Results(Placed(group, places, places), outputs, self._device)

    def _collect(self, placed: Placed, outputs: StepOutputs) -> Results:
        results = Results(placed, outputs, self._device)
        if self._device.works_apart:
            if (lines := self._lines(placed.segments)) == placed.last_rows == [*range(len(lines))]:
                self._next_ids[: len(lines)] = results.tokens[: len(lines)]
            else:
                to_lines, from_rows = self._device.upload(np.array([lines, placed.last_rows]))
                self._next_ids[to_lines] = results.tokens[from_rows]
        return results

    def _queue_ahead(self, segments: list[Segment]) -> _Ahead | None:
        if not segments:
            return None
        lines, lengths = self._lines(segments), self._cache.lengths
        positions = [one.start + len(one) for one in segments]
        for line, position in zip(lines, positions, strict=True):
            lengths[line] = position + 1
        step = self._step(self._shapes.decode(1 + max(lines), 1 + max(positions)))
        step.fill_decode(lines, positions, self._next_ids)
        return _Ahead(step.run(), dict(zip([one.slot for one in segments], lines, strict=True)))
