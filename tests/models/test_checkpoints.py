"""The published checkpoints' real metadata, and the ways that users' copies are saved."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file

from support import blip2, tiny
from support.oracle import error
from support.stepping import Bench
from triptych import TriptychError
from triptych_backend.inputs.images import to_pixel_values
from triptych_contract.manifest import GeneratorManifest, Origin, read_manifest
from triptych_export import weights
from triptych_export.export import ExportOptions, export
from triptych_export.families.any_encoder.model import EncoderModel
from triptych_export.gate import streamed
from triptych_export.gate.running import image_graphs, through
from triptych_export.sources import open_any_source
from triptych_export.targets import with_settings
from triptych_export.verify import verify

FP32 = ExportOptions(precision="fp32")


def without_weights(folder, class_name, monkeypatch):
    """Opens a checkpoint whose files seem to hold its index's names, in transformers' shapes."""
    with torch.device("meta"):
        model = getattr(transformers, class_name)(transformers.AutoConfig.from_pretrained(folder))
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    path = folder / "model.safetensors.index.json"
    if not path.exists():
        path.write_text(json.dumps({"weight_map": dict.fromkeys(shapes, "all.safetensors")}))
    index = json.loads(path.read_text())
    monkeypatch.setattr(
        weights,
        "_list_tensors",
        lambda shard: {
            key: weights._Entry(shard, shapes[key], "F32")
            for key, home in index["weight_map"].items()
            if home == shard.name
        },
    )
    return open_any_source(str(folder)), index


def bytes_read(bridge):
    shapes = {}
    for network in (
        bridge.tower.network,
        bridge.qformer,
        bridge.projection,
        *bridge.language_model.networks,
    ):
        for name, parameter in network.module.named_parameters():
            shapes |= network.weight_map.parameters[name].shapes(parameter.shape)
    return 4 * sum(map(math.prod, shapes.values()))


def test_the_real_opt_index_is_consumed_and_its_prompt_is_the_published_one(
    public_data, monkeypatch
):
    folder = public_data("../checkpoints/blip2-opt-2.7b")
    source, index = without_weights(folder, "Blip2ForConditionalGeneration", monkeypatch)
    spec, vision = source.language_spec(), source.vision_spec()
    question = source.language_model.tokenizer.encode("Question: which city is this? Answer:")

    assert bytes_read(source.bridge) == index["metadata"]["total_size"]
    assert question.ids == [2, 45641, 35, 61, 343, 16, 42, 116, 31652, 35]
    assert (spec.bos_id, spec.eos_ids, spec.context_tokens) == (2, [50118], 2048)
    assert (vision.rows_per_image, vision.placeholder_id) == (32, 50265)
    assert source.bridge.tower.network.module.config.layer_norm_eps == 1e-6
    theirs = transformers.BlipImageProcessorPil.from_pretrained(folder)(blip2.PICTURES[0])
    assert (
        np.abs(to_pixel_values(blip2.PICTURES[0], vision.pixels) - theirs["pixel_values"][0]).max()
        < 1e-6
    )
    manifest = GeneratorManifest(
        name="big", source=Origin("hub", "", None), language=spec, vision=vision
    )
    assert with_settings(manifest, {}).settings == {}


@pytest.mark.parametrize(
    ("config", "eps", "placeholder"),
    [("config.json", 1e-5, None), ("config.nov2024.json", 1e-6, 32100)],
)
def test_the_real_t5_index_is_consumed_in_both_layouts(
    public_data, monkeypatch, tmp_path, config, eps, placeholder
):
    real = public_data("../checkpoints/blip2-flan-t5-xl")
    folder = shutil.copytree(real, tmp_path / "t5", copy_function=shutil.copyfile)
    folder.chmod(0o755)
    shutil.copyfile(real / config, folder / "config.json")
    shutil.copyfile(
        hf_hub_download("google/flan-t5-small", "tokenizer.json"), folder / "tokenizer.json"
    )
    source, index = without_weights(folder, "Blip2ForConditionalGeneration", monkeypatch)
    spec, language = source.language_spec(), source.language_model

    assert bytes_read(source.bridge) == index["metadata"]["total_size"]
    assert (spec.bos_id, spec.decoder_start_id, spec.eos_ids) == (None, 0, [1])
    assert language.tokenizer.encode("").ids == [1]
    assert language.tokenizer.decode([3, 7, 152, 67, 839]) == "san diego"
    assert language.network.module.config.dense_act_fn == "gelu"
    assert not language.network.module.config.scale_decoder_outputs
    assert source.bridge.tower.network.module.config.layer_norm_eps == eps
    assert source.vision_spec().placeholder_id == placeholder


@pytest.mark.parametrize(
    ("like", "changes"),
    [
        (
            "blip2-opt",
            {
                "text_config": {
                    "model_type": "opt",
                    "hidden_size": 4096,
                    "ffn_dim": 16384,
                    "num_attention_heads": 32,
                }
            },
        ),
        ("itm", {"qformer_config": {"use_qformer_text_input": True, "vocab_size": 30523}}),
    ],
)
def test_a_sparse_full_size_config_at_364_pixels_has_transformers_shapes(
    checkpoint, tmp_path, monkeypatch, like, changes
):
    folder = shutil.copytree(
        checkpoint(like), tmp_path / "big", ignore=shutil.ignore_patterns("model*")
    )
    names = json.loads((folder / "config.json").read_text())["architectures"]
    config = {"model_type": "blip-2", "architectures": names, "vision_config": {"image_size": 364}}
    (folder / "config.json").write_text(json.dumps(config | changes))
    tiny.edit_json(folder / "processor_config.json", image_processor={"size": 364})
    source, _ = without_weights(folder, names[0], monkeypatch)
    assert (source.vision_spec().pixels.size, source.vision_spec().rows_per_image) == (364, 32)


@pytest.mark.parametrize("name", ["blip2-opt", "blip2-t5"])
def test_the_old_layout_in_pickled_shards_gives_the_same_text(
    checkpoint, published, tmp_path, name
):
    reference, skip = published(name), shutil.ignore_patterns("model*", "processor*", "generation*")
    folder = shutil.copytree(checkpoint(name), tmp_path / "old", ignore=skip)
    config = json.loads((folder / "config.json").read_text())
    del config["image_token_index"]
    if config["text_config"].pop("scale_decoder_outputs", None) is False:
        config["text_config"]["tie_word_embeddings"] = False
    config["qformer_config"]["position_embedding_type"] = "absolute"
    (folder / "config.json").write_text(json.dumps(config))
    reference.processor.image_processor.save_pretrained(folder)
    state = reference.model.state_dict()  # With every copy of a tied weight.
    homes = {
        key: f"pytorch_model-0000{index % 2 + 1}-of-00002.bin" for index, key in enumerate(state)
    }
    for shard in set(homes.values()):
        torch.save({key: state[key] for key in state if homes[key] == shard}, folder / shard)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))

    manifest = export(str(folder), tmp_path / "out", FP32)
    (rows,) = through(image_graphs(tmp_path / "out", manifest), blip2.PICTURES[:1], manifest.vision)
    bench, ends = Bench(tmp_path / "out"), manifest.language.eos_ids
    answer = bench.generate(bench.tokenizer.encode("a b").ids, 12, rows[0], eos_ids=ends)
    bench.drain()
    assert answer.ids == reference.generate("a b", blip2.PICTURES[0])[1]
    assert manifest.vision.placeholder_id is None


def test_the_first_t5_with_its_tied_and_scaled_head_equals_transformers(exported, published):
    bench = Bench(exported("t5"))
    answer = bench.generate(bench.tokenizer.encode("a b c").ids, 1, logprobs=True, top_logprobs=20)
    bench.drain()
    (found,), (_, logprobs) = answer.results[0].scores, published("t5").forward("a b c")
    assert found.top_logprobs == pytest.approx(logprobs[found.top_ids], abs=1e-5)


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        (
            "qformer_config",
            {"position_embedding_type": "relative_key"},
            "position_embedding_type 'relative_key'",
        ),
        ("vision_config", {"qkv_bias": False}, "qkv_bias False"),
        ("vision_config", {"image_size": 364}, "the preprocessor's size"),
        ("text_config", {"do_layer_norm_before": False}, "do_layer_norm_before False"),
        ("text_config", {"model_type": "bloom"}, "model_type 'bloom'; these generate"),
    ],
)
def test_a_config_is_refused_by_name_before_its_weights_are_looked_for(
    checkpoint, tmp_path, part, change, message
):
    folder = shutil.copytree(
        checkpoint("blip2-opt"), tmp_path / "odd", ignore=shutil.ignore_patterns("model*")
    )
    config = json.loads((folder / "config.json").read_text())
    tiny.edit_json(folder / "config.json", **{part: config[part] | change})
    with pytest.raises(TriptychError, match=message):
        open_any_source(str(folder))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: w.pop("itm_head.bias") is None, "missing the weight itm_head.bias"),
        (lambda w: w.update({"lora.a": torch.ones(1)}), "lora.a, which the network would leave"),
        (
            lambda w: w.update(
                {"vision_model.encoder.layers.1.self_attn.qkv.bias": torch.ones(32)}
            ),
            r"calls for \[96\]",
        ),
    ],
)
def test_a_missing_unused_or_misshapen_weight_is_refused(checkpoint, tmp_path, change, message):
    with pytest.raises(TriptychError, match=message):
        open_any_source(str(tiny.variant(checkpoint("itm"), tmp_path / "odd", weights=change)))


def test_an_opt_without_its_prefix_generates_and_a_t5_encoder_does_not(checkpoint, tmp_path):
    def bare(tensors):
        return {key.removeprefix("model."): value for key, value in tensors.items()}

    source = tiny.variant(checkpoint("opt"), tmp_path / "bare", weights=bare)
    assert export(str(source), tmp_path / "out", FP32).generates
    config = {"architectures": ["T5EncoderModel"]}
    assert isinstance(
        open_any_source(str(tiny.variant(checkpoint("flan"), tmp_path / "e", config))),
        EncoderModel,
    )


@torch.no_grad()
def test_the_reference_that_streams_its_layers_equals_from_pretrained(
    checkpoint, published, monkeypatch
):
    monkeypatch.setattr(streamed, "MOST_RESIDENT_BYTES", 0)
    for name in ("blip2-opt", "blip2-t5"):
        opened, (model, inputs) = (
            open_any_source(str(checkpoint(name))),
            published(name).inputs("a", blip2.PICTURES[0]),
        )
        inputs["decoder_input_ids"] = torch.tensor([[0, 7]])
        ours = streamed.load(opened.checkpoint, "Blip2ForConditionalGeneration")
        assert type(ours.language_projection) is not torch.nn.Linear
        assert error(ours(**inputs).logits.numpy(), model(**inputs).logits.numpy()) == 0


@pytest.mark.parametrize(
    ("name", "key", "spoilt"),
    [
        ("flan", "encoder.block.1.layer.1.DenseReluDense.wo.weight", [True] * 8),
        (
            "flan",
            "decoder.block.1.layer.1.EncDecAttention.v.weight",
            [True] * 3 + [False] * 2 + [True] * 3,
        ),
        ("itm", "vision_projection.weight", [True, False, True]),
        ("itm", "text_projection.weight", [False, True, True]),
        ("itm", "itm_head.weight", [False, False, True]),
    ],
)
def test_verify_sees_one_weight_that_differs(checkpoint, exported, tmp_path, name, key, spoilt):
    folder = shutil.copytree(checkpoint(name), tmp_path / "other")
    tensors = load_file(checkpoint(name) / "model.safetensors")
    save_file({**tensors, key: -3 * tensors[key].flip(0)}, folder / "model.safetensors")
    assert all(one.passed for one in read_manifest(exported(name), name).fidelity)
    (manifest,) = verify(exported(name), source=str(folder))
    assert [not one.passed for one in manifest.fidelity] == [False, *spoilt]


VICUNA = {"model_type": "llama", "vocab_size": 32064}


@pytest.mark.parametrize(
    ("name", "class_name", "config", "pixels", "expected"),
    [
        (
            "llava",
            "LlavaForConditionalGeneration",
            transformers.LlavaConfig(text_config=VICUNA, image_token_index=264),
            transformers.CLIPImageProcessorPil(size={"shortest_edge": 336}, crop_size=336),
            (336, 576, 4096),
        ),
        (
            "instructblip",
            "InstructBlipForConditionalGeneration",
            transformers.InstructBlipConfig(text_config=VICUNA, image_token_index=264),
            transformers.BlipImageProcessorPil(size={"height": 224, "width": 224}),
            (224, 32, 4096),
        ),
    ],
    ids=["llava-1.5-7b", "instructblip-vicuna-7b"],
)
def test_the_published_sizes_have_transformers_shapes(
    checkpoint, tmp_path, monkeypatch, name, class_name, config, pixels, expected
):
    """Each config's defaults are those of its first published model."""
    folder = tiny.variant(checkpoint(name), tmp_path / name)
    (folder / "model.safetensors").unlink()
    config.save_pretrained(folder)
    tiny.edit_json(folder / "processor_config.json", image_processor=pixels.to_dict())
    source, _ = without_weights(folder, class_name, monkeypatch)
    vision = source.vision_spec()
    assert (vision.pixels.size, vision.rows_per_image, source.language_spec().width) == expected
