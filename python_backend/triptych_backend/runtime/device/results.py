"""Taking what each segment asked for from a step's outputs, without waiting for the device."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from triptych_backend.runtime.device.hardware import Device
from triptych_backend.runtime.device.picking import pick_tokens
from triptych_backend.runtime.device.step import NOT_FINITE, StepOutputs
from triptych_backend.runtime.protocol import GREEDY, Segment, SegmentOutput


class Placed(NamedTuple):
    """Segments, each with its line of a step's hidden states and its last row of the logits."""

    segments: list[Segment]
    lines: list[int]
    last_rows: list[int]


class Results:
    """Must be made before any other step runs. `tokens`, on the device, has one a logit row."""

    def __init__(self, placed: Placed, outputs: StepOutputs, device: Device) -> None:
        self.placed = placed
        (hidden, logits, best), download = outputs, device.download
        self.tokens = best
        special = {
            row: one.pick
            for one, row in zip(placed.segments, placed.last_rows, strict=True)
            if one.pick not in (GREEDY, None)
        }
        if special:
            rows = device.upload(np.array(list(special)))
            picked = pick_tokens(logits[rows], list(special.values()), device)
            self.tokens = best.index_put((rows,), picked).masked_fill(
                best == NOT_FINITE, NOT_FINITE
            )
        self._tokens = download(self.tokens)
        self._extras: dict[int, tuple[Tensor | None, Tensor | None]] = {
            one.slot: (
                download(hidden[line, : len(one)]) if one.keep_hidden else None,
                download(logits[row + 1 - one.num_logits : row + 1]) if one.num_logits else None,
            )
            for one, line, row in zip(*placed, strict=True)
            if one.keep_hidden or one.num_logits
        }

    def read(self) -> dict[int, SegmentOutput]:
        """By slot, once the device has got this far."""
        tokens = self._tokens.tolist()
        outputs = {
            one.slot: SegmentOutput(tokens[row] != NOT_FINITE, tokens[row] if one.pick else None)
            for one, row in zip(self.placed.segments, self.placed.last_rows, strict=True)
        }
        for slot, tensors in self._extras.items():
            # Copied, so that a slow client holds no pinned memory.
            arrays = [None if one is None else one.float().numpy().copy() for one in tensors]
            outputs[slot].hidden, outputs[slot].logits = arrays
            outputs[slot].finite &= all(one is None or np.isfinite(one).all() for one in arrays)
        return outputs
