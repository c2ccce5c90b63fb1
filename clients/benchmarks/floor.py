"""What GPT-2's steps cost with no server: its matrix products alone, and its graph alone."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from benchmarks.kernels import least_seconds, products
from triptych_backend.engine.continuation import GenerationOptions
from triptych_backend.engine.core import Engine
from triptych_backend.engine.generation import GenerationJob
from triptych_backend.engine.offline import Collector, run_to_the_end
from triptych_backend.engine.prompt import Prompt
from triptych_backend.engine.vocabulary import Vocabulary
from triptych_backend.runtime.onnx.decoder import OnnxDecoder
from triptych_backend.runtime.protocol import Export
from triptych_backend.runtime.slots import SlotRunner
from triptych_contract import layout
from triptych_contract.manifest import LanguageSpec, read_manifest
from triptych_contract.settings import Settings
from triptych_export.quantization.int8 import PER_TOKEN

_PROMPT_TOKENS = 256
_TRIES = 5


def _with_each_kernel(shapes: Sequence[tuple[int, int]]) -> list[Any]:
    return [products(shapes, block, threads=None) for block in (PER_TOKEN, 128)]


class Floor:
    """With the better int8 kernel for each size, and a step for each token."""

    def __init__(self, spec: LanguageSpec) -> None:
        # A block has as many weights as one and a half of its MLP.
        mlp = [(4 * spec.width, spec.width), (spec.width, 4 * spec.width)]
        self._blocks = _with_each_kernel(mlp * (3 * spec.layers // 2))
        self._head = _with_each_kernel([(spec.vocab_size, spec.width)])
        self._token_s = min(least_seconds(self._blocks, _PROMPT_TOKENS, 2)) / _PROMPT_TOKENS

    def tokens_per_s(self, prompt_tokens: int, new_tokens: int, clients: int) -> float:
        step_s = sum(
            min(least_seconds(part, clients, _TRIES)) for part in (self._blocks, self._head)
        )
        prefill_s = clients * prompt_tokens * self._token_s
        return clients * new_tokens / (prefill_s + new_tokens * step_s)


class GraphAlone:
    """The server's own steps, without drafts, in this process."""

    def __init__(self, repository: Path, name: str) -> None:
        manifest = read_manifest(repository, name)
        settings = Settings.of(draft_tokens=0, prefix_cache_bytes=0)
        self._decoder = OnnxDecoder(Export(repository, manifest, settings))
        self._engine = Engine(SlotRunner(self._decoder), settings)
        self._vocab_size = manifest.language.vocab_size
        tokenizer = Tokenizer.from_file(str(layout.tokenizer_path(repository, manifest)))
        self._vocabulary = Vocabulary(tokenizer)

    def seconds(self, prompts: Sequence[list[int]], new_tokens: int) -> float:
        """Inside the graph, when these come at once."""
        before = self._decoder.graph_seconds
        options = GenerationOptions(max_tokens=new_tokens, vocab_size=self._vocab_size)
        jobs = [
            GenerationJob(Prompt(ids), {}, options, self._vocabulary, Collector())
            for ids in prompts
        ]
        run_to_the_end(self._engine, jobs)
        return self._decoder.graph_seconds - before
