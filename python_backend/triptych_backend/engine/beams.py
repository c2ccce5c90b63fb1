"""Beam search, by transformers' rules with its default `early_stopping`.

The prompt is read once, in the first slot. Each beam is then a sequence in the engine's steps. The
first child of a beam keeps its slot; the others take those of beams that ended or were left behind,
and copy only the rows in which they differ from what is there.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from tokenizers import Tokenizer

from triptych_backend.engine.generation import GenerationJob, GenerationOptions, Piece, Writer
from triptych_backend.engine.job import Listener, Prompt
from triptych_backend.engine.sampling import likeliest, log_softmax
from triptych_backend.runtime.picking import penalised
from triptych_backend.runtime.protocol import Segment, SegmentOutput


@dataclass
class _Beam:
    """`slot` is the parent's until the beam is placed."""

    writer: Writer
    logprob: float
    slot: int


class BeamJob(GenerationJob):
    """Gives one piece, since no token is certain before the end."""

    def __init__(
        self,
        prompt: Prompt,
        options: GenerationOptions,
        tokenizer: Tokenizer,
        listener: Listener[Piece],
    ) -> None:
        super().__init__(prompt, options, tokenizer, listener)
        self.num_slots = options.num_beams
        self._beams: list[_Beam] = []
        self._finished: list[tuple[float, Writer]] = []
        self._held: dict[int, list[int]] = {}  # The tokens that each slot has after the prompt.

    def segments(self, slots: Sequence[int], start: int, end: int) -> list[Segment]:
        if end > self._num_prompt:
            return self._place(slots, start)
        segment = self.segment(slots[0], start, end)
        if segment.pick:
            segment.pick, segment.continues = None, False
            segment.num_logits = segment.num_logits or 1
            self._beams = [_Beam(self._writer, 0.0, slots[0])]
        return [segment]

    def _place(self, slots: Sequence[int], start: int) -> list[Segment]:
        unclaimed = {beam.slot for beam in self._beams}
        free = [slot for slot in reversed(slots) if slot not in unclaimed]
        segments = []
        for beam in self._beams:
            ids, fork = beam.writer.piece.token_ids, None
            if beam.slot in unclaimed:
                unclaimed.remove(beam.slot)
            else:
                parent, beam.slot = beam.slot, free.pop()
                fork = parent, 0
                if beam.slot in self._held:
                    same = takewhile(bool, map(int.__eq__, self._held[beam.slot], ids[:-1]))
                    fork = parent, self._num_prompt + sum(same)
            self._held[beam.slot] = ids
            segments.append(Segment(beam.slot, start, ids[-1:], num_logits=1, fork=fork))
        return segments

    def _extend(self, outputs: Sequence[SegmentOutput]) -> None:
        options, width = self._options, self.num_slots
        # So many that `width` go on, even if every beam's best tokens are all end tokens.
        keep = width * max(2, 1 + len(options.eos_ids))
        candidates = []
        for beam, output in zip(self._beams, outputs, strict=True):
            assert output.logits is not None
            logprobs = penalised(log_softmax(output.logits[-1]), beam.writer.next_pick())
            candidates += [
                (beam.logprob + float(logprobs[token]), beam, token, output.logits)
                for token in likeliest(logprobs, min(keep, len(logprobs)))
                if logprobs[token] > -math.inf
            ]
        candidates.sort(key=lambda one: -one[0])

        length = self._beams[0].writer.piece.num_output_tokens + 1
        scale, self._beams = length**options.length_penalty, []
        for rank, (logprob, parent, token, logits) in enumerate(candidates[:keep]):
            writer = parent.writer.fork()
            writer.write(token, logits)
            if not writer.piece.finish_reason:
                self._beams.append(_Beam(writer, logprob, parent.slot))
            elif rank < width:
                self._finished.append((logprob / scale, writer))
            if len(self._beams) == width:
                break
        self._finished = sorted(self._finished, key=lambda one: -one[0])[:width]
        full = len(self._finished) == width
        if not self._beams or (full and self._beams[0].logprob / scale <= self._finished[-1][0]):
            self._writer = self._finished[0][1]
