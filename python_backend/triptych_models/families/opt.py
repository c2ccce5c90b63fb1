"""OPT, which is GPT-2's network under other names."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from triptych_contract.errors import TriptychError
from triptych_models.configs import CAUSAL, read_config, unusual_option
from triptych_models.families.gpt2 import Gpt2, Gpt2Config
from triptych_models.family import LanguageFamily
from triptych_models.weight_map import Stored, WeightMap, first_present, layer

_UNUSED_POSITIONS = 2


@dataclass(frozen=True)
class _OptConfig:
    vocab_size: int = 50272
    max_position_embeddings: int = 2048
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    ffn_dim: int = 3072
    activation_function: str = "relu"
    tie_word_embeddings: bool = True


def not_implemented(values: Mapping[str, Any]) -> str | None:
    """The first option that makes it another network, as opt-350m's do."""
    usual = {
        **CAUSAL,
        "do_layer_norm_before": True,
        "_remove_final_layer_norm": False,
        "enable_bias": True,
        "layer_norm_elementwise_affine": True,
        "word_embed_proj_dim": values.get("hidden_size", _OptConfig.hidden_size),
    }
    option = unusual_option(values, usual)
    return f"OPT with {option} is not implemented" if option else None


def read(values: Mapping[str, Any]) -> Gpt2Config:
    if reason := not_implemented(values):
        raise TriptychError(reason)
    opt = read_config(_OptConfig, values)
    return Gpt2Config(
        vocab_size=opt.vocab_size,
        n_positions=opt.max_position_embeddings,
        n_embd=opt.hidden_size,
        n_layer=opt.num_hidden_layers,
        n_head=opt.num_attention_heads,
        n_inner=opt.ffn_dim,
        activation_function=opt.activation_function,
        tie_word_embeddings=opt.tie_word_embeddings,
    )


def weight_map(config: Gpt2Config, keys: Collection[str]) -> WeightMap:
    base = "decoder." if any(key.startswith("decoder.") for key in keys) else "model.decoder."
    tokens, head = f"{base}embed_tokens.weight", "lm_head.weight"
    if config.tie_word_embeddings:
        tokens = first_present(keys, tokens, head, tokens)
        head = first_present(keys, head, tokens)
    parameters = {
        "tokens.weight": Stored(tokens),
        "positions.weight": Stored(f"{base}embed_positions.weight", before=_UNUSED_POSITIONS),
        "head.vocab.weight": Stored(head),
        **layer("head.norm", f"{base}final_layer_norm"),
    }
    for index in range(config.n_layer):
        ours, theirs = f"blocks.{index}", f"{base}layers.{index}"
        for part in ("weight", "bias"):
            q, k, v = (f"{theirs}.self_attn.{letter}_proj.{part}" for letter in "qkv")
            parameters[f"{ours}.qkv.{part}"] = Stored(q, joined=(k, v))
        parameters |= layer(f"{ours}.attention_norm", f"{theirs}.self_attn_layer_norm")
        parameters |= layer(f"{ours}.attention_out", f"{theirs}.self_attn.out_proj")
        parameters |= layer(f"{ours}.mlp_norm", f"{theirs}.final_layer_norm")
        parameters |= layer(f"{ours}.up", f"{theirs}.fc1")
        parameters |= layer(f"{ours}.down", f"{theirs}.fc2")
    return WeightMap(parameters)


FAMILY = LanguageFamily(
    config_class=Gpt2Config,
    read_config=read,
    not_implemented=not_implemented,
    network=Gpt2,
    weight_map=weight_map,
    reference_class="OPTForCausalLM",
    usual_bos_id=2,
    usual_eos_id=2,
)
