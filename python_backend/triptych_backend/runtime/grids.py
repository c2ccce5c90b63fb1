"""The masks and distances that networks take beside their tokens."""

from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from triptych_backend.arrays import Floats, Tensors

# Added to fp32 scores. Finite, so that no sum or difference of masks makes a NaN.
MASKED = -1e30


def padding_mask(lengths: Sequence[int]) -> Floats:
    """[batch, 1, length, length], for sequences that are padded on the right."""
    longest = max(lengths)
    padding = np.arange(longest) >= np.array(lengths)[:, None, None, None]
    mask: Floats = (padding * np.float32(MASKED)).repeat(longest, axis=2)
    return mask


def source_inputs(lengths: Sequence[int]) -> Tensors:
    places = np.arange(max(lengths), dtype=np.int32)
    return {"distances": (places - places[:, None])[None], "mask": padding_mask(lengths)}


def decoder_inputs(
    positions: npt.NDArray[np.int32], num_cached: int, source_lengths: npt.NDArray[np.int32]
) -> Tensors:
    """For a decoder's tokens at `positions` [batch, sequence length] of their slots."""
    others = np.arange(num_cached, dtype=np.int32)
    in_source = (others < source_lengths[:, None, None, None]).repeat(positions.shape[1], axis=2)
    return {
        "distances": others - positions[..., None],
        "own_mask": in_source * np.float32(MASKED),
        "source_mask": ~in_source * np.float32(MASKED),
    }
