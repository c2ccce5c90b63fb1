"""The counts and times of the answers that a language model has sent."""

import time
from collections import deque

from triptych_backend.engine.continuation import Piece

# Of times that have not been published. With metrics off, nothing takes them.
_MOST_WAITING = 10_000


class AnswerCounters:
    """Written by the sender's thread alone."""

    def __init__(self) -> None:
        self.counts = {"prompt_tokens_total": 0, "generated_tokens_total": 0}
        names = "first_token_seconds", "per_token_seconds"
        self.timings: dict[str, deque[float]] = {n: deque(maxlen=_MOST_WAITING) for n in names}

    def add(self, piece: Piece, num_prompt: int, arrived_at: float) -> None:
        self.counts["generated_tokens_total"] += len(piece.token_ids)
        if not piece.finish_reason:
            return
        if piece.index == 0:  # The samples of a request share its prompt.
            self.counts["prompt_tokens_total"] += num_prompt
        if piece.num_output_tokens:
            self.timings["first_token_seconds"].append(piece.first_token_at - arrived_at)
        later = piece.num_output_tokens - 1
        if later > 0:
            self.timings["per_token_seconds"].append(
                (time.monotonic() - piece.first_token_at) / later
            )
