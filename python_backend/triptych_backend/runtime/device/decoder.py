"""The language model on a device: all of a step's work is queued, then waited for once."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

import numpy as np
from torch import Tensor

from triptych_backend.arrays import Floats
from triptych_backend.runtime.device.cache import DeviceCache
from triptych_backend.runtime.device.hardware import Device
from triptych_backend.runtime.device.picking import pick_tokens
from triptych_backend.runtime.device.step import NOT_FINITE, LanguageNetwork, Step
from triptych_backend.runtime.protocol import GREEDY, Segment, SegmentOutput
from triptych_contract.manifest import LanguageSpec
from triptych_contract.step_shapes import Kind, StepShape, StepShapes

# Reads the results of queued work, once the device has done it.
Pending = Callable[[], list[SegmentOutput]]


class DeviceDecoder:
    def __init__(
        self,
        network: LanguageNetwork,
        table: Floats,
        spec: LanguageSpec,
        shapes: StepShapes,
        device: Device,
    ) -> None:
        self._network = network
        self._shapes = shapes
        self._device = device
        self._table = device.upload(table).to(network.embeds_dtype)
        self._cache = DeviceCache(spec, shapes, network.cache_dtype, device.where)
        self._steps: dict[StepShape, Step] = {}
        if device.captures:
            for shape in shapes.fixed():
                self._step(shape)

    def release(self, slot: int) -> None:
        with self._device.active():
            self._cache.release(slot)

    def run(self, segments: Sequence[Segment]) -> list[SegmentOutput]:
        cache = self._cache
        with self._device.active():
            for segment in segments:
                cache.claim(segment.slot, segment.start + len(segment))
            cache.compact()
            queued = [(group, self._queue(shape, group)) for shape, group in self._groups(segments)]
            self._device.synchronize()
        by_slot = {
            segment.slot: output
            for group, read in queued
            for segment, output in zip(group, read(), strict=True)
        }
        return [by_slot[segment.slot] for segment in segments]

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
            lines = 1 + max([self._cache.line_of[one.slot] for one in decoding])
            yield shapes.decode(lines, 1 + max([one.start for one in decoding])), decoding
        prompts.sort(key=len)
        for columns, alike in groupby(prompts, lambda one: shapes.prompts(1, len(one)).columns):
            waiting = list(alike)
            for first in range(0, len(waiting), shapes.prompt_lines):
                group = waiting[first : first + shapes.prompt_lines]
                yield shapes.prompts(len(group), columns), group

    def _step(self, shape: StepShape, first_line: int = 0) -> Step:
        if not (step := self._steps.get(shape)):
            forward = self._network.prepare(shape, self._cache.tensors, first_line)
            step = Step(shape, forward, self._table, self._shapes.spare_row, self._device)
            if shape.kind is not Kind.CHUNK:
                self._steps[shape] = step
        return step

    def _queue(self, shape: StepShape, group: list[Segment]) -> Pending:
        lines = [self._cache.line_of[one.slot] for one in group]
        step = self._step(shape, lines[0] if shape.kind is Kind.CHUNK else 0)
        if shape.kind is Kind.DECODE:
            step.fill_decode(group, lines)
            return self._fetch(group, lines, lines, *step.run())
        step.fill_prefill(group, lines)
        places = list(range(len(group)))
        last_rows = [shape.logits - 1] if shape.kind is Kind.CHUNK else places
        return self._fetch(group, places, last_rows, *step.run())

    def _fetch(
        self,
        group: list[Segment],
        places: list[int],
        last_rows: list[int],
        hidden: Tensor,
        logits: Tensor,
        best: Tensor,
    ) -> Pending:
        """Each segment has a line of `hidden` at its place, and logits that end at its last row."""
        device, download = self._device, self._device.download
        best, picked = download(best), None
        special = [
            (i, one.pick) for i, one in enumerate(group) if one.pick and one.pick is not GREEDY
        ]
        if special:
            rows = device.upload(np.array([last_rows[index] for index, _ in special]))
            picked = download(pick_tokens(logits[rows], [pick for _, pick in special], device))
        extras = {
            index: (
                download(hidden[place, : len(one)]) if one.keep_hidden else None,
                download(logits[row + 1 - one.num_logits : row + 1]) if one.num_logits else None,
            )
            for index, (one, place, row) in enumerate(zip(group, places, last_rows, strict=True))
            if one.keep_hidden or one.num_logits
        }

        def read() -> list[SegmentOutput]:
            tokens = best.tolist()
            outputs = [
                SegmentOutput(tokens[row] != NOT_FINITE, tokens[row] if one.pick else None)
                for one, row in zip(group, last_rows, strict=True)
            ]
            if picked is not None:
                for (index, _), token in zip(special, picked.tolist(), strict=True):
                    outputs[index].token = token
            for index, tensors in extras.items():
                # Copied, so that a slow client holds no pinned memory.
                arrays = [None if t is None else t.float().numpy().copy() for t in tensors]
                outputs[index].hidden, outputs[index].logits = arrays
                outputs[index].finite &= all(a is None or np.isfinite(a).all() for a in arrays)
            return outputs

        return read
