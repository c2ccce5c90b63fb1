"""What a step costs the host, with a stand-in model that takes no time."""

import statistics
import time
from collections.abc import Callable, Sequence

import numpy as np
from tokenizers import Tokenizer, models

from triptych_backend.engine.continuation import GenerationOptions
from triptych_backend.engine.core import Engine
from triptych_backend.engine.generation import GenerationJob
from triptych_backend.engine.offline import Collector
from triptych_backend.engine.prompt import Prompt
from triptych_backend.engine.vocabulary import Vocabulary
from triptych_backend.runtime.batch import ForwardBatch
from triptych_backend.runtime.cache_ops import CacheOp
from triptych_backend.runtime.protocol import RunnerInfo
from triptych_backend.runtime.sampling import SamplingBatch, StepOutput
from triptych_contract.settings import Settings

_VOCAB_SIZE = 50_000
_NUM_BLOCKS = 65_536


class _StandIn:
    """A paged runner on a GPU, as the engine sees it. It notes when it is given a batch."""

    info = RunnerInfo(
        device="nothing",
        num_blocks=_NUM_BLOCKS,
        paged=True,
        max_cached_blocks=_NUM_BLOCKS,
        runs_ahead=True,
    )

    def update_cache(self, ops: Sequence[CacheOp]) -> None:
        pass

    def forward(self, batch: ForwardBatch) -> None:
        batch.cache_slots()
        self.launched_at = time.perf_counter()
        self._num_sequences = len(batch.seq_indices)

    def sample(self, batch: SamplingBatch) -> Callable[[], StepOutput]:
        nothing = np.empty((0, 0), np.float32)
        output = StepOutput([7] * len(batch.rows), [True] * self._num_sequences, nothing, nothing)
        return lambda: output


def host_milliseconds(num_sequences: int = 256, num_steps: int = 2000) -> dict[str, float]:
    """Means over steps in which all run, with 100 to 1,024 tokens in and out, and are replaced.

    Scheduling and batch building come before the forward pass. A whole step also asks for the
    draws and records their tokens.
    """
    settings = Settings.of(
        max_batch_sequences=num_sequences, max_batch_tokens=2048, max_mixed_prefill_tokens=2048
    )
    runner = _StandIn()
    generator = np.random.default_rng(0)
    engine = Engine(runner, settings)
    vocabulary = Vocabulary(Tokenizer(models.BPE()))
    planning = []
    whole = []
    for _ in range(2 * num_steps):
        for _ in range(num_sequences - len(engine.scheduler.active) - len(engine.scheduler.queue)):
            num_prompt, num_new = generator.integers(100, 1025, 2).tolist()
            prompt = Prompt(generator.integers(0, _VOCAB_SIZE, num_prompt).tolist())
            options = GenerationOptions(max_tokens=num_new, vocab_size=_VOCAB_SIZE)
            engine.add(GenerationJob(prompt, {}, options, vocabulary, Collector()))
        began = time.perf_counter()
        engine.step()
        whole.append(time.perf_counter() - began)
        planning.append(runner.launched_at - began)
    return {
        "scheduling and batch building": 1000 * statistics.mean(planning[num_steps:]),
        "a whole step": 1000 * statistics.mean(whole[num_steps:]),
    }
