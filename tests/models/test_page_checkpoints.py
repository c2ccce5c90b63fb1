"""DeepSeek-OCR-2's two layouts, its real metadata, its preprocessing and its mask."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from support import deepseek, tiny
from support.deepseek import PAGES
from support.stepping import loader
from triptych import TriptychError
from triptych_backend.inputs.families.deepseek_ocr2 import from_page, grid_for, to_page
from triptych_backend.inputs.images import normalised
from triptych_contract.manifest import GeneratorManifest, Origin
from triptych_contract.pixels import Preprocessing, Tiling
from triptych_export import weights
from triptych_export.export import ExportOptions, export
from triptych_export.families.any_encoder.model import EncoderModel
from triptych_export.gate.language_reference import answers
from triptych_export.gate.running import image_rows
from triptych_export.gate.texts import Sample
from triptych_export.sources import open_any_source
from triptych_export.targets import usual_context
from triptych_export.verify import verify
from triptych_models import saved
from triptych_models.layers import ops

pytestmark = pytest.mark.slow

REAL = Preprocessing(1024, 3, 1 / 255, [0.5] * 3, [0.5] * 3), Tiling(768, 2, 6, 144, [127] * 3)
UNCHECKED = ExportOptions("ocr", precision="fp32", skip_verify=True)


def files_of(repository):
    found = (
        path
        for path in repository.rglob("*")
        if path.is_file() and path.parent != repository and path.suffix != ".pyc"
    )
    return {path.relative_to(repository): path.read_bytes() for path in found}


@pytest.mark.parametrize(
    "layout", [deepseek.in_the_makers_layout, deepseek.with_transformers_names]
)
def test_every_layout_exports_the_very_files_that_the_server_is_tested_on(
    checkpoint, exported, tmp_path, layout
):
    source = layout(checkpoint("ocr"), tmp_path / "other")
    export(str(source), tmp_path / "out", UNCHECKED)
    assert files_of(tmp_path / "out") == files_of(exported("ocr"))
    assert (
        open_any_source(str(source)).vision_spec()
        == open_any_source(str(checkpoint("ocr"))).vision_spec()
    )


@pytest.mark.parametrize("mask", [torch.tril, torch.clone], ids=["causal", "open"])
def test_another_mask_gives_other_rows(checkpoint, pages_read, tmp_path, monkeypatch, mask):
    monkeypatch.setattr(
        ops, "flow_mask", lambda n: mask(torch.ones(2 * n, 2 * n, device="cpu")) > 0
    )
    manifest = export(str(checkpoint("ocr")), tmp_path, UNCHECKED)
    (rows,) = image_rows(tmp_path, manifest, PAGES[:1])
    assert np.abs(rows - pages_read[0][0]).max() > 0.01


@pytest.mark.parametrize(
    ("key", "first_spoilt"),
    [("sam_model.blocks.1.attn.rel_pos_w", 0), ("layers.2.mlp.experts.5.up_proj.weight", 2)],
)
def test_verify_sees_one_weight_that_differs(checkpoint, exported, tmp_path, key, first_spoilt):
    def spoil(tensors):
        tensors[f"model.{key}"] *= -1

    source = tiny.variant(checkpoint("ocr"), tmp_path / "other", weights=spoil)
    (manifest,) = verify(exported("ocr"), source=str(source))
    assert [one.passed for one in manifest.fidelity[1:]].index(False) == first_spoilt


def test_the_real_index_is_consumed_with_the_published_sizes(
    public_data, monkeypatch, checkpoint, tmp_path
):
    real = public_data("../checkpoints/deepseek-ocr-2")
    folder = shutil.copytree(real, tmp_path / "real", copy_function=shutil.copyfile)
    folder.chmod(0o755)
    shutil.copyfile(checkpoint("ocr") / "tokenizer.json", folder / "tokenizer.json")
    text = json.loads((real / "config.json").read_text())["language_config"]
    flow = {"hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24}
    config = transformers.DeepseekOcr2Config(
        vision_config={
            "encoder_config": flow | {"num_attention_heads": 14, "num_key_value_heads": 2}
        },
        text_config=text | {"mlp_layer_types": ["dense"] + ["sparse"] * 11},
    )
    with torch.device("meta"):
        model = transformers.DeepseekOcr2ForConditionalGeneration(config)
    saved = transformers.core_model_loading.revert_weight_conversion(model, model.state_dict())
    names = json.loads((real / "model.safetensors.index.json").read_text())["weight_map"]
    entries = {key: weights._Entry(folder, tuple(saved[key].shape), "BF16") for key in names}
    monkeypatch.setattr(weights, "_list_tensors", lambda shard: dict(entries))

    source, shapes = open_any_source(str(folder)), {}

    for network in (*source.page_reader.networks.values(), source.language_model.network):
        for name, parameter in network.module.named_parameters():
            shapes |= network.weight_map.parameters[name].shapes(parameter.shape)
    assert shapes.keys() == names.keys()
    assert sum(map(math.prod, shapes.values())) == 3_389_119_360
    spec, vision = source.language_spec(), source.vision_spec()
    assert (spec.bos_id, spec.eos_ids, spec.context_tokens, spec.head_size) == (0, [1], 8192, 128)
    assert (vision.pixels, vision.tiling, vision.rows_per_image) == (*REAL, 257)
    tower, flow = (
        source.page_reader.networks[n].module.config for n in ("view_tower", "view_flow")
    )
    assert (tower.global_attn_indexes, tower.window_size) == ([2, 5, 8, 11], 14)
    assert (flow.num_attention_heads, flow.rope_theta) == (14, 1e6)


def test_the_published_tiling_examples():
    grids = {(700, 700): (0, 0), (769, 769): (2, 2), (1000, 800): (2, 2), (1240, 1754): (2, 3)}
    assert {size: grid_for(*size, REAL[1]) for size in grids} == grids
    assert grid_for(1920, 1080, REAL[1]) == (2, 1)


@settings(max_examples=40)
@given(st.integers(8, 400), st.integers(8, 400))
@example(128, 93)
@example(96, 96)
def test_pixels_equal_the_processors(width, height):
    preprocessing, tiling = (
        Preprocessing(128, 3, 1 / 255, [0.5] * 3, [0.5] * 3),
        Tiling(96, 2, 6, 144, [127] * 3),
    )
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))
    theirs = transformers.DeepseekOcr2ImageProcessorPil(
        size={"height": 128, "width": 128}, tile_size=96
    )([image])
    tiles, view = from_page(to_page(image, preprocessing, tiling), preprocessing, tiling)
    expected = [*theirs.get("pixel_values_local", []), *theirs["pixel_values"]]
    for ours, wanted in zip([*tiles, *view], expected, strict=True):
        assert np.abs(normalised(ours, preprocessing) - wanted).max() <= 1e-6


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("preprocessor_config.json", {"tile_size": 80}, "give 100 image tokens"),
        ("preprocessor_config.json", {"crop_to_patches": False}, "needs crop_to_patches"),
        ("config.json", {"text_config": {"use_mla": True}}, "use_mla True"),
        ("config.json", {"text_config": {"norm_topk_prob": True}}, "norm_topk_prob True"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(checkpoint, tmp_path, file, change, message):
    folder = tiny.variant(checkpoint("ocr"), tmp_path / "odd")
    tiny.edit_json(folder / file, **change)
    with pytest.raises(TriptychError, match=message):
        open_any_source(str(folder))


def test_a_long_context_is_cut_only_on_request_or_for_an_engine_and_yarn_is_an_encoder(
    checkpoint, tmp_path
):
    source = tiny.variant(
        checkpoint("qwen2"), tmp_path / "long", {"max_position_embeddings": 10**5}
    )
    spec = open_any_source(str(source)).within(0).language_spec()
    for runtime, context in (("onnxruntime", 10**5), ("torch", 10**5), ("tensorrt", 8192)):
        origin = Origin("hub", "", None)
        manifest = GeneratorManifest(name="long", source=origin, language=spec, runtime=runtime)
        assert usual_context(manifest) == context
    options = ExportOptions(precision="fp32", settings={"context_tokens": 100})
    assert export(str(source), tmp_path / "out", options).language.context_tokens == 100
    rope = {"rope_parameters": {"rope_type": "yarn", "rope_theta": 100.0, "factor": 2.0}}
    other = tiny.variant(checkpoint("qwen2"), tmp_path / "yarn", rope)
    assert isinstance(open_any_source(str(other)), EncoderModel)


def test_the_context_must_hold_an_image_and_the_cache_holds_the_context(checkpoint, tmp_path):
    with pytest.raises(TriptychError, match="context_tokens must be at least 265"):
        open_any_source(str(checkpoint("ocr"))).within(260)
    source = tiny.variant(
        checkpoint("qwen2"), tmp_path / "long", {"max_position_embeddings": 10**5}
    )
    options = ExportOptions(precision="fp32", skip_verify=True, settings={"context_tokens": 30000})
    export(str(source), tmp_path / "out", options)
    assert loader(tmp_path / "out").runner().info.num_blocks * 16 >= 30000


def test_fp32_is_judged_up_to_a_tie_between_experts(checkpoint):
    model, sample = deepseek.Reference(checkpoint("ocr")).model, Sample(list(range(40)))
    assert len(answers(model, [sample])[0].judged(True).hidden) == 40
    model.model.language_model.layers[2].mlp.gate.weight.data.zero_()
    (tied,) = answers(model, [sample])
    assert [len(tied.judged(exact).hidden) for exact in (True, False)] == [2, 40]


def test_in_bf16_every_norm_gets_its_weights_type_as_cuda_demands(checkpoint, tmp_path):
    export(str(checkpoint("ocr")), tmp_path, ExportOptions("o", "torch", "bf16", skip_verify=True))
    module, _ = saved.load(tmp_path / "o_vision_encoder/1/tile_tower.json", torch.device("cpu"))
    same = []
    for norm in filter(lambda one: isinstance(one, ops.Norm), module.modules()):
        norm.register_forward_hook(lambda one, x, _: same.append(x[0].dtype == one.weight.dtype))
    module(torch.zeros(1, 3, 96, 96))
    assert same == [True] * 6
