"""What the scheduler and the block manager know of requests and their sequences."""

import sys
from collections import deque
from typing import Generic, TypeVar

from triptych_backend.engine.prompt import Prompt

NEVER = sys.maxsize
NOT_RUNNING = -1


class Request:
    """Sequences that take their turn together: samples, beams or the items of one call.

    `width` is how many of them must advance side by side, which is 1 except in a beam search.
    """

    def __init__(self, width: int = 1) -> None:
        self.width = width
        # The rest is the scheduler's. `running` is in the order of admission.
        self.arrival = 0
        self.min_sequences = 1
        self.running: dict[Sequence[Request], None] = {}
        self.waiting: deque[Sequence[Request]] = deque()


AnyRequest = TypeVar("AnyRequest", bound=Request, covariant=True)


class Sequence(Generic[AnyRequest]):
    """Tokens of which the first `num_computed` are in the cache, or on their way there.

    A step closes part of that gap. Outputs are wanted of the last token, and of every token from
    `wanted_from` on. `wants_logits` and `wants_hidden` say which.
    """

    __slots__ = (
        "block_hashes",
        "blocks",
        "finished",
        "index",
        "max_length",
        "num_computed",
        "num_published",
        "num_reused",
        "preempted_at",
        "prompt",
        "request",
        "runs_ahead",
        "table_changed",
        "token_ids",
        "wanted_from",
        "wants_hidden",
        "wants_logits",
        "writable_end",
    )

    def __init__(self, request: AnyRequest, prompt: Prompt, max_new_tokens: int) -> None:
        self.request = request
        self.prompt = prompt
        self.token_ids = list(prompt.token_ids)
        # Of those that are ever computed. The last new token is not.
        self.max_length = len(prompt.token_ids) + max(0, max_new_tokens - 1)
        self.wanted_from = NEVER
        self.wants_logits, self.wants_hidden = True, False
        # Whether its next token is simply the one that is drawn for it.
        self.runs_ahead = False
        self.finished = False

        self.num_computed = 0
        # How many tokens the prefix cache gave it when it started. None until then.
        self.num_reused: int | None = None
        self.preempted_at = -1
        # Its row of the block tables, which on a slot runtime is its slot.
        self.index = NOT_RUNNING

        self.blocks: list[int] = []
        self.table_changed = True
        # Tokens up to here can be written without a new block or a copy of a shared one.
        self.writable_end = 0
        self.block_hashes: list[bytes] = []
        self.num_published = 0  # How many of its blocks the prefix cache has been offered.

    @property
    def is_running(self) -> bool:
        return self.index != NOT_RUNNING

    @property
    def num_uncomputed(self) -> int:
        return len(self.token_ids) - self.num_computed

    @property
    def is_cacheable(self) -> bool:
        """An encoder's keys depend on later tokens too, and pooling needs every token's state."""
        return not (self.prompt.source_length or self.wants_hidden)
