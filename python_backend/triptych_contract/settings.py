"""What `--set KEY=VALUE` can change: stored at export, overridden at serve."""

import dataclasses
import difflib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from triptych_contract.errors import TriptychError, quote

# `serve` hands its overrides to the stages in this variable, as KEY=VALUE words.
OVERRIDES_VARIABLE = "TRIPTYCH_SET"
# And in this one, how many exports with a language model share the machine's memory.
LANGUAGE_MODELS_VARIABLE = "TRIPTYCH_LANGUAGE_MODELS"
# However little memory is free, a cache of the default size holds one sequence of this length.
LEAST_CACHE_TOKENS = 16384
_MIB = 2**20
_MOST_COPIES = 64


def _setting(default: int, least: int = 1, most: int = 2**31 - 1) -> int:
    return field(default=default, metadata={"least": least, "most": most})


@dataclass(frozen=True)
class Settings:
    """docs/serve.md says what each one means."""

    max_image_bytes: int = _setting(64 * _MIB)
    max_image_pixels: int = _setting(120_000_000)
    max_text_bytes: int = _setting(_MIB)
    max_items: int = _setting(2048)
    max_request_bytes: int = _setting(256 * _MIB)
    max_output_bytes: int = _setting(256 * _MIB)
    max_waiting_requests: int = _setting(1024)
    max_waiting_bytes: int = _setting(2048 * _MIB, most=2**40)
    request_timeout_s: int = _setting(0, least=0)
    max_stop_words: int = _setting(64)
    max_top_logprobs: int = _setting(20)
    max_batch_sequences: int = _setting(32, most=1024)
    max_batch_tokens: int = _setting(256)
    max_mixed_prefill_tokens: int = _setting(64)
    cache_tokens: int = _setting(0, least=0)
    context_tokens: int = _setting(0, least=0)
    max_encoder_tokens: int = _setting(8192)
    image_cache_bytes: int = _setting(256 * _MIB, least=0, most=2**40)
    prefix_cache_bytes: int = _setting(-1, least=-1, most=2**40)
    draft_tokens: int = _setting(-1, least=-1, most=31)
    cuda_graphs: int = _setting(1, least=0, most=1)
    gpu_kernels: int = _setting(1, least=0, most=1)
    cpu_fallback: int = _setting(0, least=0, most=1)
    threads: int = _setting(0, least=0, most=1024)
    tensor_parallel: int = _setting(1, most=_MOST_COPIES)
    pipeline_parallel: int = _setting(1, most=_MOST_COPIES)
    remote_ranks: int = _setting(0, least=0, most=_MOST_COPIES**2)
    rank_port: int = _setting(29400, most=65535)
    rank_timeout_s: int = _setting(120, least=5)
    vision_device: int = _setting(0, least=0, most=_MOST_COPIES)
    projection_device: int = _setting(0, least=0, most=_MOST_COPIES)
    language_device: int = _setting(0, least=0, most=_MOST_COPIES)
    encode_device: int = _setting(0, least=0, most=_MOST_COPIES)
    preprocess_instances: int = _setting(1, most=_MOST_COPIES)
    vision_instances: int = _setting(1, most=_MOST_COPIES)
    projection_instances: int = _setting(1, most=_MOST_COPIES)
    language_instances: int = _setting(1, most=_MOST_COPIES)
    pooling_instances: int = _setting(1, most=_MOST_COPIES)
    encode_instances: int = _setting(1, most=_MOST_COPIES)
    spread_instances: int = _setting(0, least=0, most=1)

    @property
    def ranks(self) -> int:
        return self.tensor_parallel * self.pipeline_parallel

    def changed(self, changes: Mapping[str, int]) -> "Settings":
        fields = {one.name: one for one in dataclasses.fields(self)}
        for key, value in changes.items():
            if key not in fields:
                near = difflib.get_close_matches(key, fields, n=1)
                hint = f"did you mean {near[0]}?" if near else f"they are {', '.join(fields)}"
                raise TriptychError(f"there is no setting {quote(key)}; {hint}")
            least, most = fields[key].metadata["least"], fields[key].metadata["most"]
            if type(value) is not int or not least <= value <= most:
                raise TriptychError(f"{key} must be from {least} to {most}, not {quote(value)}")
        return dataclasses.replace(self, **changes)


def parse_settings(pairs: Iterable[str]) -> dict[str, int]:
    """Checked changes from KEY=VALUE strings."""
    changes = {}
    for pair in pairs:
        key, _, value = pair.partition("=")
        try:
            changes[key.strip()] = int(value)
        except ValueError:
            raise TriptychError(f"--set takes KEY=WHOLE_NUMBER, not {quote(pair)}") from None
    Settings().changed(changes)
    return changes
