"""The batches that T5's encoder and BLIP-2's text branch take: many short texts, or one long one.

TensorRT engines are built for these limits, so raising one changes the repository's format.
"""

import math
from collections.abc import Sequence

_MAX_BATCH_SIZE = 16
_SHORT_SEQ_LEN = 64
# One more run reads the weights again, which costs about as much as this many padded tokens.
_PADDING_PER_RUN = 32


def profile_for(seq_len: int) -> int:
    return int(seq_len > _SHORT_SEQ_LEN)


def profiles(context: int, queries: int) -> list[list[dict[str, int]]]:
    """The named dimensions at their smallest, those to tune for, and their largest."""
    many_short = _MAX_BATCH_SIZE, min(context, _SHORT_SEQ_LEN)
    one_long = 1, context
    found = []
    for most, longest in (many_short, one_long):
        usual = math.ceil(most / 4), math.ceil(longest / 2)
        found.append(
            [
                {"lines": batch_size, "columns": seq_len, "rows": queries + seq_len}
                for batch_size, seq_len in ((1, 1), usual, (most, longest))
            ]
        )
    return found


def into_grids(lengths: Sequence[int]) -> list[list[int]]:
    """The items' numbers, in groups that fit a profile and need little padding."""
    groups: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if groups and _can_join(groups[-1], lengths[index], lengths):
            groups[-1].append(index)
        else:
            groups.append([index])
    return groups


def _can_join(group: list[int], length: int, lengths: Sequence[int]) -> bool:
    fits = len(group) < _MAX_BATCH_SIZE and length <= _SHORT_SEQ_LEN
    more_padding = len(group) * (length - lengths[group[-1]])
    return fits and more_padding <= _PADDING_PER_RUN
