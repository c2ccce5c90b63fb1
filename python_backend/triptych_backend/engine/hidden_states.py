"""A job that gives prompts' last hidden states."""

from collections.abc import Callable, Mapping

import numpy as np

from triptych_backend.arrays import Floats
from triptych_backend.engine.chunks import Chunk
from triptych_backend.engine.job import Job, Listener
from triptych_backend.engine.prompt import Prompt
from triptych_backend.engine.scheduler import Scheduler
from triptych_backend.engine.sequence import Sequence
from triptych_backend.runtime.sampling import StepOutput
from triptych_contract.errors import NotFinite


class HiddenStateJob(Job):
    """`pool(prompt, states)` reduces one's [tokens, width]. The listener gets them all at once."""

    def __init__(
        self,
        prompts: list[Prompt],
        image_embeds: Mapping[bytes, Floats],
        pool: Callable[[Prompt, Floats], Floats],
        listener: Listener[list[Floats]],
    ) -> None:
        super().__init__(listener, image_embeds)
        self._pool = pool
        self._listener = listener
        for prompt in prompts:
            sequence: Sequence[Job] = Sequence(self, prompt, max_new_tokens=0)
            sequence.wanted_from = 0
            sequence.wants_logits, sequence.wants_hidden = False, True
            self.first_sequences.append(sequence)
        self._parts: dict[Sequence[Job], list[Floats]] = {one: [] for one in self.first_sequences}
        self._pooled: dict[Sequence[Job], Floats] = {}

    def record(self, chunk: Chunk[Job], output: StepOutput, scheduler: Scheduler[Job]) -> None:
        sequence = chunk.sequence
        if chunk.num_hidden:
            states = output.hidden[chunk.first_hidden : chunk.first_hidden + chunk.num_hidden]
            if not np.isfinite(states).all():
                raise NotFinite
            self._parts[sequence].append(states)
        if not chunk.is_last:
            return
        scheduler.finish(sequence)
        states = np.concatenate(self._parts.pop(sequence))
        self._pooled[sequence] = self._pool(sequence.prompt, states)
        if not self._parts:
            self.has_ended = True
            self._listener.put([self._pooled[one] for one in self.first_sequences])
