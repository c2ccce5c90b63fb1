"""A DeepSeek-OCR-2 checkpoint's networks, tokenizer and way with pages. Its code is never run."""

import dataclasses
import json
from dataclasses import dataclass, replace
from typing import Any

import torch
from PIL.Image import Resampling
from tokenizers import Tokenizer, processors

from triptych_contract.errors import TriptychError, quote
from triptych_contract.manifest import VisionSpec
from triptych_contract.pixels import Tiling
from triptych_contract.vision_families import DEEPSEEK_OCR2, PAGE_GRAPHS
from triptych_export.checkpoint import Checkpoint
from triptych_export.families.deepseek import layouts
from triptych_export.language_models import LanguageModel, language_spec, valid_ids
from triptych_export.towers import read_preprocessing
from triptych_export.weights import Network, WeightFiles, check_weights
from triptych_models.configs import read_config
from triptych_models.families import flow, llama, qwen2, sam
from triptych_readers.text_files import read_text

_PROCESSOR = {"resample": Resampling.BICUBIC, "image_mean": 0.5, "image_std": 0.5}
PLACEHOLDER = "<image>"
# A table's empty cells repeat, and rightly.
_REPEATABLE = ("<td>", "</td>")
_MOST_TILES = 64


@dataclass(frozen=True)
class PageReader:
    """`config` is transformers'. `networks` has the graphs before the language model, by name."""

    config: Any
    networks: dict[str, Network[Any]]
    spec: VisionSpec


@dataclass(frozen=True)
class _TilingOptions:
    tile_size: int
    min_patches: int = 2
    max_patches: int = 6
    crop_to_patches: bool = True


def open_deepseek(checkpoint: Checkpoint) -> tuple[PageReader, LanguageModel]:
    values = checkpoint.config()
    layouts.text_values(values)  # Refuses what it can before any weight is fetched.
    tokenizer = _read_tokenizer(checkpoint)
    files = WeightFiles.in_folder(checkpoint.with_weights())
    layouts.use_makers_names(files)
    config = layouts.whole_config(values, files)
    language = _language_model(checkpoint, config.text_config.to_dict(), tokenizer, files)
    found = valid_ids(
        language.spec.vocab_size, tokenizer.token_to_id(PLACEHOLDER), values.get("image_token_id")
    )
    if not found:
        raise TriptychError(f"the tokenizer of {checkpoint.source} has no {PLACEHOLDER} token")
    reader = _page_reader(checkpoint, config, files, language.spec.width, found[0])
    check_weights(checkpoint.source, [*reader.networks.values(), language.network])
    return reader, language


def _page_reader(
    checkpoint: Checkpoint, config: Any, files: WeightFiles, width: int, placeholder_id: int
) -> PageReader:
    tower = _sam_config(config)
    encoder = qwen2.read(config.vision_config.encoder_config.to_dict())
    side = tower.image_size
    given = checkpoint.image_processor()
    pixels = read_preprocessing(checkpoint, side, {**_PROCESSOR, "size": side})
    options = read_config(_TilingOptions, {"tile_size": side * 3 // 4, **given})
    if not options.crop_to_patches or not options.min_patches <= options.max_patches <= _MOST_TILES:
        raise TriptychError(
            f"{checkpoint.source}: the preprocessor needs crop_to_patches, and a max_patches from "
            f"min_patches to {_MOST_TILES}"
        )
    towers = {
        kind: replace(tower, input_size=size)
        for kind, size in (("view", side), ("tile", options.tile_size))
    }
    networks: dict[str, Network[Any]] = {}
    with torch.device("meta"):
        for kind, (first, second) in PAGE_GRAPHS.items():
            sizes = flow.FlowConfig(
                **dataclasses.asdict(encoder), num_queries=towers[kind].num_tokens
            )
            networks[first] = Network(sam.Sam(towers[kind]), sam.weight_map(towers[kind]), files)
            networks[second] = Network(flow.Flow(sizes), flow.weight_map(sizes), files)
        projection = flow.PageProjection(encoder.hidden_size, width)
        networks["projection"] = Network(projection, flow.projection_weights(width), files)
    tiling = Tiling(
        tile_size=options.tile_size,
        least_tiles=options.min_patches,
        most_tiles=options.max_patches,
        rows_per_tile=towers["tile"].num_tokens,
        background=list(given.get("background_color") or [127] * 3),
    )
    spec = VisionSpec(
        family=DEEPSEEK_OCR2.name,
        pixels=pixels,
        rows_per_image=towers["view"].num_tokens + 1,  # A separator follows the view.
        query_width=encoder.hidden_size,
        placeholder_id=placeholder_id,
        tiling=tiling,
    )
    return PageReader(config, networks, spec)


def _sam_config(config: Any) -> sam.SamConfig:
    values = config.vision_config.sam_config.to_dict()
    for key in ("qkv_bias", "use_abs_pos", "use_rel_pos"):
        if not values[key]:
            raise TriptychError(f"a SAM encoder with {key} False is not implemented")
    lists = {key: values.pop(key) for key in ("global_attn_indexes", "downsample_channels")}
    return replace(read_config(sam.SamConfig, values), **lists)


def _language_model(
    checkpoint: Checkpoint, text: dict[str, Any], tokenizer: Tokenizer, files: WeightFiles
) -> LanguageModel:
    sparse = [n for n, kind in enumerate(text["mlp_layer_types"]) if kind == "sparse"]
    config = replace(llama.read(text), sparse_layers=sparse)
    if config.num_experts_per_tok > config.n_routed_experts:
        raise TriptychError("the config's num_experts_per_tok is above its n_routed_experts")
    generation = checkpoint.json("generation_config.json")
    size = config.vocab_size
    bos_ids, eos_ids = (
        valid_ids(size, text.get(key), generation.get(key))
        for key in ("bos_token_id", "eos_token_id")
    )
    bos = tokenizer.id_to_token(bos_ids[0]) if bos_ids else None
    if not bos:
        raise TriptychError(
            f"the config's bos_token_id cannot be {quote(text.get('bos_token_id'))}"
        )
    tokenizer.post_processor = processors.TemplateProcessing(
        "BOS $A", "BOS $A $B", [{"id": "BOS", "ids": bos_ids[:1], "tokens": [bos]}]
    )
    # Tables and boxes are written in special tokens, which decoding would drop.
    stored = json.loads(tokenizer.to_str())
    for token in stored["added_tokens"]:
        token["special"] &= token["id"] in (*bos_ids, *eos_ids)
    repeatable = valid_ids(size, *map(tokenizer.token_to_id, _REPEATABLE))
    spec = language_spec(config.sizes(), bos_id=bos_ids[0], eos_ids=eos_ids)
    spec = replace(spec, has_experts=bool(sparse), repeatable_ids=repeatable)
    with torch.device("meta"):
        network = Network(llama.Llama(config), llama.weight_map(config, files.entries), files)
    return LanguageModel(
        checkpoint=checkpoint,
        network=network,
        encoder=None,
        tokenizer=Tokenizer.from_str(json.dumps(stored)),
        spec=spec,
    )


def _read_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    """Not through transformers: the class that the makers' files name would drop its spaces."""
    text = read_text(checkpoint.folder / "tokenizer.json")
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # tokenizers raises plain Exception.
        raise TriptychError(f"cannot load the tokenizer of {checkpoint.source}: {error}") from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer
