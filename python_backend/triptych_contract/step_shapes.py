"""The few shapes that a language model's step takes on a GPU, and the engine profiles for them.

A step is a padded batch of sequences. TensorRT engines are built for these limits, so raising one
changes the repository's format. In a stored graph, the dimension `lines` is the batch size and
`columns` is the sequence length.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

from triptych_contract.manifest import LanguageSpec, TextSpec
from triptych_contract.settings import Settings

_MAX_PROMPTS = 16
_LEAST_PROMPT_LEN = 16
_MAX_PROMPT_LEN = 128
_CHUNK_LEN_STEP = 32
_LEAST_PAST = 128
# TensorRT wants addresses at multiples of 256 bytes, and each of a slot's values takes 2 or more.
_SLOT_ALIGNMENT = 128


class StepKind(IntEnum):
    """Also the number of the engine's profile."""

    DECODE = 0  # One new token for each of the first slots of the cache.
    PROMPTS = 1  # The short beginnings of several sequences, which have nothing cached.
    CHUNK = 2  # Any tokens of one sequence.


@dataclass(frozen=True, kw_only=True)
class StepShape:
    """`past` is how many cached tokens attention may read, the step's own included."""

    kind: StepKind
    batch_size: int = 1
    seq_len: int = 1
    past: int = 1
    logits: int = 1


def bucket(size: int, most: int, least: int = 1) -> int:
    """The power of two that holds `size`, within bounds."""
    return min(most, max(least, 1 << (size - 1).bit_length()))


def buckets(most: int, least: int = 1) -> list[int]:
    return sorted({bucket(1 << power, most, least) for power in range(most.bit_length() + 1)})


class StepShapes:
    def __init__(self, spec: LanguageSpec, settings: Settings) -> None:
        self.num_slots = settings.batching.max_batch_sequences
        self.context = spec.context_tokens
        self._reads_source = spec.reads_source
        self.max_chunk_len = min(self.context, settings.batching.max_batch_tokens)
        self.max_prompts = min(self.num_slots, _MAX_PROMPTS)
        self.max_prompt_len = min(self.max_chunk_len, _MAX_PROMPT_LEN)
        # Padding writes to the position after the context's last, which nothing reads.
        self.spare_position = self.context
        token_values = spec.num_kv_heads * spec.head_size
        multiple = max(8, _SLOT_ALIGNMENT // math.gcd(_SLOT_ALIGNMENT, token_values))
        self.capacity = (self.context // multiple + 1) * multiple

    def decode(self, batch_size: int, end: int) -> StepShape:
        batch_size = bucket(batch_size, self.num_slots)
        past = bucket(end, self.context, _LEAST_PAST)
        return StepShape(kind=StepKind.DECODE, batch_size=batch_size, past=past, logits=batch_size)

    def prompts(self, batch_size: int, seq_len: int) -> StepShape:
        batch_size = bucket(batch_size, self.max_prompts)
        seq_len = bucket(seq_len, self.max_prompt_len, _LEAST_PROMPT_LEN)
        return StepShape(
            kind=StepKind.PROMPTS, batch_size=batch_size, seq_len=seq_len, logits=batch_size
        )

    def chunk(self, seq_len: int, end: int, logits: int) -> StepShape:
        padded_len = math.ceil(seq_len / _CHUNK_LEN_STEP) * _CHUNK_LEN_STEP
        return StepShape(
            kind=StepKind.CHUNK,
            seq_len=min(self.max_chunk_len, padded_len),
            past=bucket(end, self.context, _LEAST_PAST),
            logits=max(1, logits),
        )

    def fixed(self) -> Iterator[StepShape]:
        """Every shape that is worth a CUDA graph, largest first. Chunks keep a GPU busy without."""
        if not self._reads_source:
            for batch_size in reversed(buckets(self.max_prompts)):
                for seq_len in reversed(buckets(self.max_prompt_len, _LEAST_PROMPT_LEN)):
                    yield self.prompts(batch_size, seq_len)
        for batch_size in reversed(buckets(self.num_slots)):
            for end in reversed(buckets(self.context, _LEAST_PAST)):
                yield self.decode(batch_size, end)

    def profiles(self) -> list[tuple[StepShape, StepShape, StepShape]]:
        """For each kind: its smallest shape, the one to tune for, and its largest."""
        decode = (
            StepShape(kind=StepKind.DECODE),
            self.decode(self.num_slots // 4, end=256),
            self.decode(self.num_slots, end=self.context),
        )
        prompts = (
            StepShape(kind=StepKind.PROMPTS),
            self.prompts(batch_size=2, seq_len=64),
            self.prompts(self.max_prompts, self.max_prompt_len),
        )
        chunk = (
            StepShape(kind=StepKind.CHUNK),
            self.chunk(seq_len=256, end=512, logits=1),
            self.chunk(self.max_chunk_len, end=self.context, logits=self.max_chunk_len),
        )
        return [decode, prompts, chunk]

    def sizes(self, shape: StepShape) -> dict[str, int]:
        """The values of the named dimensions in the engine's ONNX graph."""
        return {
            "lines": shape.batch_size,
            "columns": shape.seq_len,
            "past": shape.past,
            "others": shape.past + shape.seq_len,
            "logit_rows": shape.logits,
            "capacity": 1 if shape.kind is StepKind.PROMPTS else self.capacity,
        }


class EncoderShapes:
    """An encoder engine's two profiles: many short items, and a few long ones."""

    def __init__(self, spec: TextSpec, settings: Settings) -> None:
        self.context = min(spec.context_tokens, settings.limits.max_encoder_tokens)
        many = settings.batching.max_batch_sequences
        few = max(1, min(many, settings.batching.max_batch_tokens // self.context))
        self._short_len = min(self.context, _MAX_PROMPT_LEN)
        # For each profile, the largest batch size and sequence length.
        self.largest = [(many, self._short_len), (few, self.context)]

    def profile_for(self, seq_len: int) -> int:
        return int(seq_len > self._short_len)

    def profiles(self) -> list[list[dict[str, int]]]:
        """The graph's named dimensions: at their smallest, those to tune for, and their largest."""
        return [
            [
                {"lines": 1, "columns": 1},
                {"lines": math.ceil(batch_size / 2), "columns": math.ceil(seq_len / 2)},
                {"lines": batch_size, "columns": seq_len},
            ]
            for batch_size, seq_len in self.largest
        ]
