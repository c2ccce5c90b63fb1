"""A language model on a device's cache of slots: TensorRT's engines, and T5 on torch.

A batch runs as a few padded grids, one of each kind, whose results are put back in its order.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from triptych_backend.runtime import memory
from triptych_backend.runtime.cache_ops import CopySlot, RestoreBlocks, SaveBlocks, blocks_for
from triptych_backend.runtime.device.grid_graph import DeviceGridGraph
from triptych_backend.runtime.device.hardware import Device
from triptych_backend.runtime.device.sampling import Activations, DeviceSampler
from triptych_backend.runtime.device.slot_cache import SlotCache
from triptych_backend.runtime.device.slot_step import LanguageNetwork, PaddedOutputs, PaddedStep
from triptych_backend.runtime.device.source import read_sources
from triptych_backend.runtime.protocol import Export, RunnerInfo
from triptych_backend.runtime.sampling import NOT_FINITE, SamplingBatch, StepOutput
from triptych_backend.runtime.slots import SequenceSlice
from triptych_contract import layout
from triptych_contract.grid_shapes import into_grids
from triptych_contract.step_shapes import StepKind, StepShape, StepShapes


class _Placed(NamedTuple):
    """A grid's sequences, each with its place in the hidden states and its last row of logits."""

    sequences: list[SequenceSlice]
    batch_indices: list[int]
    last_rows: list[int]
    outputs: PaddedOutputs


class DeviceSlotDecoder:
    def __init__(
        self,
        network: LanguageNetwork,
        export: Export,
        device: Device,
        encoder: DeviceGridGraph | None = None,
    ) -> None:
        spec, settings = export.language_model, export.settings
        self._encoder = encoder
        self._network = network
        self._shapes = shapes = StepShapes(spec, settings)
        self._device = device
        table = np.load(export.path("language_model").with_name(layout.TOKEN_EMBEDDINGS_FILE))
        self._table = device.upload(table).to(network.embeds_dtype)
        token_bytes = spec.cached_values * network.cache_dtype.itemsize
        num_blocks = shapes.num_slots * blocks_for(shapes.context)
        if settings.caches.cache_tokens:
            num_blocks = min(num_blocks, blocks_for(settings.caches.cache_tokens))
        self.info = RunnerInfo(
            device=device.name,
            num_blocks=num_blocks,
            paged=False,
            max_cached_blocks=0 if encoder else memory.prefix_blocks(settings, token_bytes),
            # A shorter prompt has a CUDA graph, and the rest of one has none.
            min_prefix_tokens=shapes.max_prompt_len if device.captures else 0,
            runs_ahead=device.works_apart,
            weight_bytes=network.weight_bytes and network.weight_bytes + self._table.nbytes,
        )
        self._cache = SlotCache(
            spec, shapes, network.cache_dtype, device.where, self.info.max_cached_blocks
        )
        self._sampler = DeviceSampler(shapes.num_slots, device)
        self._steps: dict[StepShape, PaddedStep] = {}
        if device.captures:
            for shape in shapes.fixed():
                self._step(shape)

    def copy(self, op: CopySlot) -> None:
        with self._device.active():
            self._cache.copy(op)

    def save(self, op: SaveBlocks) -> None:
        with self._device.active():
            self._cache.save(op.slot, op.start, self._upload(op.places))

    def restore(self, op: RestoreBlocks) -> None:
        with self._device.active():
            self._cache.restore(op.slot, op.start, self._upload(op.places))

    def release(self, slot: int) -> None:
        with self._device.active():
            self._cache.release(slot)

    def forward(self, sequences: Sequence[SequenceSlice]) -> None:
        with self._device.active():
            for one in sequences:
                self._cache.claim(one.slot, one.start + len(one))
            self._cache.compact()
            self._computed = self._in_order(sequences, self._run_grids(sequences))

    def sample(self, batch: SamplingBatch) -> Callable[[], StepOutput]:
        return self._sampler.sample(self._computed, batch)

    def _run_grids(self, sequences: Sequence[SequenceSlice]) -> Iterator[_Placed]:
        """A grid's outputs last only until the next one is asked for."""
        if self._encoder:
            sources = [one for one in sequences if not one.start]
            sequences = [one for one in sequences if one.start]
            for indices in into_grids(list(map(len, sources))):
                group = [sources[index] for index in indices]
                places = list(range(len(group)))
                outputs = read_sources(self._encoder, group, self._table, self._cache, self._device)
                yield _Placed(group, batch_indices=places, last_rows=places, outputs=outputs)
        for shape, group in self._groups(sequences):
            batch_indices = self._batch_indices(group)
            step = self._step(shape, batch_indices[0] if shape.kind is StepKind.CHUNK else 0)
            if shape.kind is StepKind.DECODE:
                step.fill_decode(group, batch_indices)
                yield _Placed(
                    group, batch_indices=batch_indices, last_rows=batch_indices, outputs=step.run()
                )
            else:
                step.fill_prefill(group, batch_indices)
                places = list(range(len(group)))
                last_rows = [shape.logits - 1] if shape.kind is StepKind.CHUNK else places
                yield _Placed(group, batch_indices=places, last_rows=last_rows, outputs=step.run())

    def _in_order(
        self, sequences: Sequence[SequenceSlice], grids: Iterator[_Placed]
    ) -> Activations:
        where = self._device.where
        slots = [one.slot for one in sequences]
        places = {slot: place for place, slot in enumerate(slots)}
        ends = list(accumulate(one.num_logits for one in sequences))
        logits = torch.empty(ends[-1], len(self._table), device=where)
        likeliest = torch.empty(ends[-1], dtype=torch.int64, device=where)
        finite = torch.empty(len(sequences), dtype=torch.bool, device=where)
        hidden: dict[int, Tensor] = {}
        for group, batch_indices, last_rows, (own_hidden, own_logits, own_likeliest) in grids:
            to_places, from_rows = self._upload([[places[one.slot] for one in group], last_rows])
            finite[to_places] = own_likeliest[from_rows] != NOT_FINITE
            moves = [
                (ends[places[one.slot]] - 1 - back, last_row - back)
                for one, last_row in zip(group, last_rows, strict=True)
                for back in range(one.num_logits)
            ]
            if moves:
                targets, sources = self._upload(moves).unbind(1)
                logits[targets], likeliest[targets] = own_logits[sources], own_likeliest[sources]
            for one, batch_index in zip(group, batch_indices, strict=True):
                if one.num_hidden:
                    wanted = own_hidden[batch_index, len(one) - one.num_hidden : len(one)]
                    hidden[one.slot] = wanted.to(torch.float32, copy=True)
        states = [hidden[slot] for slot in slots if slot in hidden]
        return Activations(
            logits=logits,
            likeliest=likeliest,
            finite=finite,
            hidden=torch.cat(states) if states else None,
        )

    def _groups(
        self, sequences: Sequence[SequenceSlice]
    ) -> Iterator[tuple[StepShape, list[SequenceSlice]]]:
        shapes = self._shapes
        decoding, prompts = [], []
        for one in sequences:
            if one.image_embeds is None and len(one) == 1:
                decoding.append(one)
            elif not one.start and len(one) <= shapes.max_prompt_len and one.num_logits <= 1:
                prompts.append(one)
            else:
                yield shapes.chunk(len(one), one.start + len(one), one.num_logits), [one]
        if decoding:
            batch_size = 1 + max(self._batch_indices(decoding))
            yield shapes.decode(batch_size, 1 + max([one.start for one in decoding])), decoding
        prompts.sort(key=len)
        for length, alike in groupby(prompts, lambda one: shapes.prompts(1, len(one)).seq_len):
            waiting = list(alike)
            for first in range(0, len(waiting), shapes.max_prompts):
                group = waiting[first : first + shapes.max_prompts]
                yield shapes.prompts(len(group), length), group

    def _batch_indices(self, sequences: Sequence[SequenceSlice]) -> list[int]:
        batch_index_of = self._cache.batch_index_of
        return [batch_index_of[one.slot] for one in sequences]

    def _step(self, shape: StepShape, first_index: int = 0) -> PaddedStep:
        if step := self._steps.get(shape):
            return step
        step = PaddedStep(
            shape=shape,
            forward=self._network.prepare(shape, self._cache, first_index),
            table=self._table,
            last_tokens=self._sampler.last_tokens,
            spare_position=self._shapes.spare_position,
            device=self._device,
        )
        if shape.kind is not StepKind.CHUNK:
            self._steps[shape] = step
        return step

    def _upload(self, numbers: Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
        return self._device.upload(np.array(numbers))
