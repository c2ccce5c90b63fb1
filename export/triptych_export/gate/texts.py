"""Prose as the token sequences that a language model is judged and calibrated on."""

from typing import NamedTuple

from triptych_contract.errors import TriptychError
from triptych_contract.manifest import LanguageSpec
from triptych_export.language_models import LanguageModel

MAX_TOKENS = 2048
_WINDOW = 512
_WINDOW_WITH_SOURCE = 128
_AFTER_IMAGE = 4


class Sample(NamedTuple):
    """The first `num_source` ids are an encoder's, and the decoder's start token follows them."""

    ids: list[int]
    num_source: int = 0


def most_tokens(spec: LanguageSpec) -> int:
    """Of a text whose sample fits the context."""
    return (spec.context_tokens - 2) * 2 // 3 if spec.reads_source else spec.context_tokens


def token_windows(model: LanguageModel, text: str) -> list[list[int]]:
    """The text's first tokens, cut to fit the model. Each has a BOS if the tokenizer adds one."""
    spec = model.spec
    tokenizer = model.tokenizer
    ids = tokenizer.encode(text[: 40 * MAX_TOKENS], add_special_tokens=False).ids
    ids = [token for token in ids if token < spec.vocab_size][:MAX_TOKENS]
    lead = [token for token in tokenizer.encode("").ids[:1] if token == spec.bos_id]
    size = min(_WINDOW_WITH_SOURCE if spec.reads_source else _WINDOW, most_tokens(spec)) - len(lead)
    windows = [lead + ids[start : start + size] for start in range(0, len(ids) - 1, size)]
    if not windows:
        raise TriptychError("the text gives fewer than two tokens, so nothing can be compared")
    return windows


def as_sample(spec: LanguageSpec, ids: list[int]) -> Sample:
    """An encoder gets the first half, so its decoder has some text to copy and some to predict."""
    if spec.decoder_start_id is None:
        return Sample(ids)
    source = [*ids[: len(ids) // 2], *spec.eos_ids[:1]]
    return Sample([*source, spec.decoder_start_id, *ids], len(source))


def after_image(spec: LanguageSpec, ids: list[int]) -> Sample:
    bos = [] if spec.reads_source or ids[0] == spec.bos_id else [spec.bos_id or 0]
    return as_sample(spec, bos + ids[:_AFTER_IMAGE])
