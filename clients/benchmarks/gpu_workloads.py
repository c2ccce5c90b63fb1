"""What is timed on a GPU: published models' shapes with random weights, and an H100's targets."""

import io
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benchmarks.streams import Request
from triptych_export.samples import drawings, random_weights
from triptych_models.families.gpt2 import Gpt2Config
from triptych_models.families.llama import LlamaConfig
from triptych_models.families.qformer import QFormerConfig
from triptych_models.families.vit import VitConfig

TOKENS_PER_S = "tokens/s"
REQUESTS_PER_S = "requests/s"
MILLISECONDS = "ms"
_PHOTO_SIZE = 640, 480
_LEAST_VOCABULARY = 256


@dataclass(frozen=True, kw_only=True)
class Load:
    """Lengths are drawn from their ranges. With no `prompt_tokens`, the prompt is a JPEG."""

    clients: int
    requests: int
    prompt_tokens: tuple[int, int] | None
    new_tokens: tuple[int, int]
    target: float | None = None
    temperature: float = 0.0
    unit: str = TOKENS_PER_S
    beside_transformers: bool = False

    def __str__(self) -> str:
        def length(bounds: tuple[int, int]) -> str:
            return " to ".join(map(str, sorted(set(bounds))))

        prompt = f"{length(self.prompt_tokens)} in" if self.prompt_tokens else "a photo in"
        sampled = ", sampled" if self.temperature else ""
        return f"{prompt}, {length(self.new_tokens)} out, {self.clients} at once{sampled}"

    def draw(self, generator: random.Random) -> list[Request]:
        """One round's requests. All prompts differ, so none comes from the prefix cache."""
        photo = io.BytesIO()
        drawings.stop_sign().resize(_PHOTO_SIZE).save(photo, "JPEG")
        requests = []
        for _ in range(self.requests):
            request: Request = {
                "max_tokens": generator.randint(*self.new_tokens),
                "temperature": self.temperature,
            }
            if self.prompt_tokens:
                length = generator.randint(*self.prompt_tokens)
                request["prompt"] = generator.choices(range(_LEAST_VOCABULARY), k=length)
            else:
                request |= {"image": photo.getvalue(), "cache_salt": str(generator.random())}
            requests.append(request)
        return requests


@dataclass(frozen=True, kw_only=True)
class Workload:
    """`save` writes the checkpoint into a folder, and gives its SOURCE."""

    save: Callable[[Path], Path]
    loads: list[Load]
    # The fp32 reference of the largest takes minutes on the CPU.
    gate_is_quick: bool = True


_SHORT = partial(Load, prompt_tokens=(32, 32), new_tokens=(64, 64))
_CAPTION = partial(Load, prompt_tokens=None, new_tokens=(20, 20))
WORKLOADS = {
    "gpt2": Workload(
        save=partial(random_weights.save_language_model, config=Gpt2Config()),
        loads=[
            _SHORT(clients=1, requests=16, target=1800, beside_transformers=True),
            _SHORT(clients=64, requests=768, target=50_000, beside_transformers=True),
            _SHORT(clients=256, requests=2048, target=80_000),
            _SHORT(clients=64, requests=512, temperature=0.8),
        ],
    ),
    "llama-3.2-1b": Workload(
        save=partial(random_weights.save_llama, config=random_weights.LLAMA_1B),
        loads=[
            _SHORT(clients=1, requests=6, new_tokens=(128, 128), target=750),
            Load(
                clients=256,
                requests=256,
                prompt_tokens=(100, 1024),
                new_tokens=(100, 1024),
                target=27_000,
            ),
        ],
    ),
    "blip2-opt-2.7b": Workload(
        save=partial(
            random_weights.save_blip2,
            tower=random_weights.VIT_G,
            queries=QFormerConfig(),
            language=random_weights.OPT_2_7B,
        ),
        loads=[
            _CAPTION(clients=1, requests=12, target=80, unit=MILLISECONDS),
            _CAPTION(clients=64, requests=384, target=300, unit=REQUESTS_PER_S),
        ],
        gate_is_quick=False,
    ),
}

_TINY_GPT2 = Gpt2Config(vocab_size=300, n_positions=128, n_embd=32, n_layer=1, n_head=2)
_TINY_SAVERS: dict[str, Callable[[Path], Path]] = {
    "gpt2": partial(random_weights.save_language_model, config=_TINY_GPT2),
    "llama-3.2-1b": partial(
        random_weights.save_llama,
        config=LlamaConfig(
            vocab_size=300,
            max_position_embeddings=128,
            hidden_size=32,
            intermediate_size=64,
            num_hidden_layers=1,
            num_attention_heads=4,
            num_key_value_heads=2,
            tie_word_embeddings=True,
        ),
    ),
    "blip2-opt-2.7b": partial(
        random_weights.save_blip2,
        tower=VitConfig(
            image_size=32,
            hidden_size=32,
            num_hidden_layers=1,
            num_attention_heads=2,
            intermediate_size=64,
        ),
        queries=QFormerConfig(
            hidden_size=32,
            num_hidden_layers=2,
            num_attention_heads=2,
            intermediate_size=64,
            encoder_hidden_size=32,
        ),
        language=_TINY_GPT2,
    ),
}


def tiny_workload(name: str) -> Workload:
    """The same steps at shapes that a CPU runs in seconds. Its figures mean nothing."""
    loads = [
        replace(
            load,
            clients=min(load.clients, 10),
            requests=min(load.requests, 10),
            prompt_tokens=load.prompt_tokens and (8, 8),
            new_tokens=(4, 4),
        )
        for load in WORKLOADS[name].loads
    ]
    return replace(WORKLOADS[name], save=_TINY_SAVERS[name], loads=loads)
