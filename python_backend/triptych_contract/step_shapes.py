"""The few shapes that a language model's step takes on a GPU, and the engine profiles for them.

A step is a grid: a line for each sequence, a column for each new row. TensorRT engines are built
for these limits, so raising one changes the repository's format.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

from triptych_contract.manifest import LanguageSpec, TextSpec
from triptych_contract.settings import Settings

_MAX_PROMPT_LINES = 16
_PROMPT_COLUMNS = (16, 128)
_CHUNK_COLUMNS_STEP = 32
_LEAST_PAST = 128
# TensorRT wants addresses at multiples of 256 bytes, and a cache line's values take 2 or more.
_LINE_ALIGNMENT = 128


class Kind(IntEnum):
    """Also the number of the engine's profile."""

    DECODE = 0  # One new row for each of the first lines of the cache.
    PROMPTS = 1  # The short beginnings of several sequences, which have nothing cached.
    CHUNK = 2  # Any rows of one sequence.


@dataclass(frozen=True)
class StepShape:
    """`past` is how many cached rows attention may read, the step's own included."""

    kind: Kind
    lines: int
    columns: int
    past: int
    logits: int


def bucket(size: int, most: int, least: int = 1) -> int:
    """The power of two that holds `size`, within bounds."""
    return min(most, max(least, 1 << (size - 1).bit_length()))


def buckets(most: int, least: int = 1) -> list[int]:
    return sorted({bucket(1 << power, most, least) for power in range(most.bit_length() + 1)})


class StepShapes:
    def __init__(self, spec: LanguageSpec, settings: Settings) -> None:
        self.lines = settings.batching.max_batch_sequences
        self.context = spec.context_tokens
        self._reads_source = spec.reads_source
        self.chunk_columns = min(self.context, settings.batching.max_batch_tokens)
        self.prompt_lines = min(self.lines, _MAX_PROMPT_LINES)
        self.prompt_columns = min(self.chunk_columns, _PROMPT_COLUMNS[1])
        # Padding writes to the row after the context's last, which nothing reads.
        self.spare_row = self.context
        multiple = max(
            8, _LINE_ALIGNMENT // math.gcd(_LINE_ALIGNMENT, spec.num_kv_heads * spec.head_size)
        )
        self.capacity = (self.context // multiple + 1) * multiple

    def decode(self, lines: int, end: int) -> StepShape:
        lines = bucket(lines, self.lines)
        return StepShape(Kind.DECODE, lines, 1, bucket(end, self.context, _LEAST_PAST), lines)

    def prompts(self, lines: int, columns: int) -> StepShape:
        lines = bucket(lines, self.prompt_lines)
        columns = bucket(columns, self.prompt_columns, _PROMPT_COLUMNS[0])
        return StepShape(Kind.PROMPTS, lines, columns, 1, lines)

    def chunk(self, columns: int, end: int, logits: int) -> StepShape:
        columns = min(self.chunk_columns, columns + -columns % _CHUNK_COLUMNS_STEP)
        past = bucket(end, self.context, _LEAST_PAST)
        return StepShape(Kind.CHUNK, 1, columns, past, max(1, logits))

    def fixed(self) -> Iterator[StepShape]:
        """Every shape that is worth a CUDA graph, largest first. Chunks keep a GPU busy without."""
        for lines in () if self._reads_source else reversed(buckets(self.prompt_lines)):
            for columns in reversed(buckets(self.prompt_columns, _PROMPT_COLUMNS[0])):
                yield self.prompts(lines, columns)
        for lines in reversed(buckets(self.lines)):
            for end in reversed(buckets(self.context, _LEAST_PAST)):
                yield self.decode(lines, end)

    def profiles(self) -> list[tuple[StepShape, StepShape, StepShape]]:
        """For each kind: its smallest shape, the one to tune for, and its largest."""
        decode, prompts, chunk = (StepShape(kind, 1, 1, 1, 1) for kind in Kind)
        most = self.chunk_columns
        return [
            (decode, self.decode(self.lines // 4, 256), self.decode(self.lines, self.context)),
            (prompts, self.prompts(2, 64), self.prompts(self.prompt_lines, self.prompt_columns)),
            (chunk, self.chunk(256, 512, 1), self.chunk(most, self.context, most)),
        ]

    def sizes(self, shape: StepShape) -> dict[str, int]:
        """The values of the named dimensions in the engine's ONNX graph."""
        return {
            "lines": shape.lines,
            "columns": shape.columns,
            "past": shape.past,
            "others": shape.past + shape.columns,
            "logit_rows": shape.logits,
            "capacity": 1 if shape.kind is Kind.PROMPTS else self.capacity,
        }


class EncoderShapes:
    """An encoder engine's two profiles: many short items, and a few long ones."""

    def __init__(self, spec: TextSpec, settings: Settings) -> None:
        lines = settings.batching.max_batch_sequences
        self.context = context = min(spec.context_tokens, settings.limits.max_encoder_tokens)
        few = max(1, min(lines, settings.batching.max_batch_tokens // context))
        # For each, the most lines and columns.
        self.largest = [(lines, min(context, _PROMPT_COLUMNS[1])), (few, context)]

    def profile_for(self, columns: int) -> int:
        return int(columns > self.largest[0][1])

    def profiles(self) -> list[list[dict[str, int]]]:
        """The graph's named dimensions: at their smallest, those to tune for, and their largest."""
        return [
            [
                {"lines": 1, "columns": 1},
                {"lines": -(-lines // 2), "columns": -(-columns // 2)},
                {"lines": lines, "columns": columns},
            ]
            for lines, columns in self.largest
        ]
