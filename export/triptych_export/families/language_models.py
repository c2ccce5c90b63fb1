"""A language model of a family that we generate with, alone in its checkpoint or part of one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from tokenizers import Tokenizer

from triptych_contract.errors import TriptychError, quote
from triptych_contract.manifest import LanguageSpec
from triptych_export.checkpoint import Checkpoint
from triptych_export.poolers.classifier import HEAD_KEYS, head_task
from triptych_export.poolers.sentence_folder import apply_lower_case
from triptych_export.tokenizer import chat_format, open_tokenizer, stated_length
from triptych_export.weights import Network, WeightFiles, check_weights
from triptych_models.families import gpt2, llama, opt, t5

# Each family's config reader, and the BOS and end token that a silent config means.
_FAMILIES = {
    "gpt2": (gpt2.Gpt2Config.read, 50256, 50256),
    "opt": (opt.read, 2, 2),
    "llama": (llama.read, 1, 2),
    "qwen2": (llama.read, None, None),
    "t5": (t5.T5Config.read, None, 1),
}
_NOT_IMPLEMENTED: dict[str, Callable[[dict[str, Any]], str | None]] = {
    "gpt2": gpt2.not_implemented,
    "llama": llama.not_implemented,
    "opt": opt.not_implemented,
    "qwen2": llama.not_implemented,
    "t5": t5.not_implemented,
}


@dataclass(frozen=True)
class LanguageModel:
    checkpoint: Checkpoint
    network: Network[Any]
    encoder: Network[t5.T5Encoder] | None
    tokenizer: Tokenizer
    spec: LanguageSpec
    max_tokens: int | None = None  # A sentence-transformers folder's own limit.
    chat: dict[str, Any] | None = None  # What `layout.CHAT_FILE` holds.

    @property
    def bos_id(self) -> int | None:
        return self.spec.bos_id

    @property
    def eos_ids(self) -> list[int]:
        return self.spec.eos_ids

    @property
    def networks(self) -> list[Network[Any]]:
        return [self.network, *filter(None, [self.encoder])]

    def within(self, context_tokens: int) -> "LanguageModel":
        """With no longer a context than this. 0 leaves the checkpoint's own."""
        most = min(self.spec.context_tokens, context_tokens or self.spec.context_tokens)
        return replace(self, spec=replace(self.spec, context_tokens=most))


def generates(checkpoint: Checkpoint) -> bool:
    """Those made to embed or classify, or with options that we lack, are served as encoders."""
    values = checkpoint.config()
    kind, names = values.get("model_type"), " ".join(map(str, values.get("architectures") or []))
    if not isinstance(kind, str) or kind not in _NOT_IMPLEMENTED or _NOT_IMPLEMENTED[kind](values):
        return False
    if kind == "gpt2":  # Its classifiers run in our own network too.
        return True
    writes = any(word in names for word in ("CausalLM", "ConditionalGeneration", "LMHead"))
    other = values.get("auto_map") or checkpoint.modules()
    return (writes or not names) and not other


def valid_ids(vocab_size: int, *found: Any) -> list[int]:
    """From configs' entries, each an id, a list of them or anything else."""
    flat = [one for some in found for one in (some if isinstance(some, list) else [some])]
    return list(dict.fromkeys(i for i in flat if type(i) is int and 0 <= i < vocab_size))


def open_alone(checkpoint: Checkpoint) -> LanguageModel:
    model = open_within(checkpoint, checkpoint.config(), "")
    check_weights(checkpoint.source, model.networks)
    return model


def open_within(checkpoint: Checkpoint, values: dict[str, Any], prefix: str) -> LanguageModel:
    """`values` is its config, and its weights' keys start with `prefix`. They are not checked."""
    if not isinstance(kind := values.get("model_type"), str) or kind not in _FAMILIES:
        raise TriptychError(
            f"the language model of {checkpoint.source} has model_type {quote(kind)}; "
            f"these generate: {', '.join(_FAMILIES)}"
        )
    read_config, usual_bos, usual_end = _FAMILIES[kind]
    config = read_config(values)
    tokenizer, theirs = open_tokenizer(checkpoint)
    apply_lower_case(checkpoint, tokenizer)
    files = WeightFiles.in_folder(checkpoint.with_weights())
    keys = {key.removeprefix(prefix) for key in files.entries if key.startswith(prefix)}

    encoder = None
    network: Network[Any]
    with torch.device("meta"):
        if isinstance(config, t5.T5Config):
            weights = t5.decoder_weights(config, keys).under(prefix)
            network = Network(t5.T5Decoder(config), weights, files)
            encoder = Network(t5.T5Encoder(config), t5.encoder_weights(config).under(prefix), files)
            # T5 has no last position, so it gets room for a source and an answer of its usual size.
            sizes = 2 * config.n_positions, config.d_model, config.num_decoder_layers
            heads = config.num_heads, config.d_kv
        elif isinstance(config, llama.LlamaConfig):
            weights = llama.weight_map(config, keys).under(prefix)
            network = Network(llama.Llama(config), weights, files)
            sizes = config.max_position_embeddings, config.hidden_size, config.num_hidden_layers
            heads = config.kv_heads, config.head_size
        else:
            assert isinstance(config, gpt2.Gpt2Config)
            if classifies := bool(head_task(values)) and not prefix:
                config = replace(config, tie_word_embeddings=True)  # It has no vocabulary head.
            weights = (opt if kind == "opt" else gpt2).weight_map(config, keys).under(prefix)
            if classifies:  # The pooler reads these.
                weights = replace(weights, ignored=(*weights.ignored, HEAD_KEYS))
            network = Network(gpt2.Gpt2(config), weights, files)
            sizes = config.n_positions, config.n_embd, config.n_layer
            heads = config.n_head, config.n_embd // config.n_head
    vocab_size = config.vocab_size

    ids = partial(valid_ids, vocab_size)
    generation, outer = checkpoint.json("generation_config.json"), checkpoint.config()
    ends = generation.get("eos_token_id"), values.get("eos_token_id"), outer.get("eos_token_id")
    if prefix:
        # BLIP-2's OPT ends with a line feed, and goes on past its tokenizer's end token.
        eos_ids = ids(*ends) or ids(usual_end)
    else:  # Fine-tunes name their end token in any one of the three files.
        eos_ids = ids(ends[0], values.get("eos_token_id", usual_end), theirs.eos_token_id)
    if encoder:
        starts = (one.get("decoder_start_token_id") for one in (generation, values))
        bos_id, start_id = None, ids(*starts, values.get("pad_token_id"), 0)[0]
    else:
        bos_ids = ids(values.get("bos_token_id", usual_bos), generation.get("bos_token_id"))
        bos_id, start_id = next(iter(bos_ids), None), None
    spec = LanguageSpec(vocab_size, *sizes, *heads, bos_id, eos_ids, start_id)
    most = stated_length(theirs) if checkpoint.modules() else None
    return LanguageModel(checkpoint, network, encoder, tokenizer, spec, most, chat_format(theirs))
