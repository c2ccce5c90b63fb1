"""The batches that T5's encoder and BLIP-2's text branch take: many short lines, or one long one.

TensorRT engines are built for these limits, so raising one changes the repository's format.
"""

from collections.abc import Sequence

MAX_LINES = 16
SHORT_COLUMNS = 64
# One more run reads the weights again, which costs about as much as this much padding.
_CELLS_PER_RUN = 32


def profile_for(columns: int) -> int:
    return int(columns > SHORT_COLUMNS)


def profiles(context: int, queries: int) -> list[list[dict[str, int]]]:
    """The named dimensions at their smallest, those to tune for, and their largest."""
    return [
        [
            {"lines": lines, "columns": columns, "rows": queries + columns}
            for lines, columns in ((1, 1), (-(-most // 4), -(-longest // 2)), (most, longest))
        ]
        for most, longest in ((MAX_LINES, min(context, SHORT_COLUMNS)), (1, context))
    ]


def into_grids(lengths: Sequence[int]) -> list[list[int]]:
    """The items' numbers, in groups that fit a profile and need little padding."""
    groups: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        last, length = groups[-1] if groups else [], lengths[index]
        fits = 0 < len(last) < MAX_LINES and length <= SHORT_COLUMNS
        if fits and len(last) * (length - lengths[last[-1]]) <= _CELLS_PER_RUN:
            last.append(index)
        else:
            groups.append([index])
    return groups
