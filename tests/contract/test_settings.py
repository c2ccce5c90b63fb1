"""An export stores what the user chose, and runs with today's defaults for the rest."""

from dataclasses import replace

import pytest

from triptych_contract.errors import TriptychError
from triptych_contract.manifest import (
    Build,
    EncoderManifest,
    EncoderSpec,
    GeneratorManifest,
    LanguageSpec,
    Origin,
    TextSpec,
)
from triptych_contract.serving import check_settings, settings_for
from triptych_contract.settings import choices_for_export, format_settings, parse_settings

ORIGIN = Origin("hub", "someone/model", None)
# A slot takes 1 GiB in half precision.
LANGUAGE = LanguageSpec(
    vocab_size=9,
    context_tokens=8192,
    width=4096,
    layers=32,
    num_kv_heads=8,
    head_size=128,
    bos_id=None,
    eos_ids=[],
)
ON_CPU = GeneratorManifest(name="m", source=ORIGIN, language=LANGUAGE)
PAGED = replace(ON_CPU, runtime="torch", build=Build(gpu="L4"))
ENGINE = replace(
    ON_CPU,
    runtime="tensorrt",
    build=Build(engine_limits={"max_batch_sequences": 4, "max_batch_tokens": 512}),
)
ENCODER = EncoderManifest(
    name="m",
    source=ORIGIN,
    language=TextSpec(vocab_size=9, context_tokens=512, width=8),
    encoder=EncoderSpec(inputs=["input_ids"], pad_id=0, auto_class="AutoModel"),
)
ENCODER_ENGINE = replace(
    ENCODER,
    runtime="tensorrt",
    build=Build(
        engine_limits={"max_batch_sequences": 4, "max_batch_tokens": 512, "max_encoder_tokens": 64}
    ),
)


@pytest.mark.parametrize(
    ("pair", "expected"),
    [
        ("cuda_graphs=0", False),
        ("cuda_graphs=false", False),
        ("cpu_fallback=1", True),
        ("cpu_fallback=True", True),
        ("draft_tokens=-1", None),
        ("draft_tokens=0", 0),
        ("threads=0", None),
        ("max_items=auto", None),
        ("max_items=1", 1),
    ],
)
def test_a_value_gets_its_settings_type_and_survives_being_written_out(pair, expected):
    choices = parse_settings([pair])
    (value,) = parse_settings(format_settings(choices)).values()
    assert (type(value), value, [*choices.values()]) == (type(expected), expected, [expected])


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        ("cuda_graphs=2", "cuda_graphs must be true, false or auto"),
        ("max_items=true", "max_items must be from 1 to"),
        ("max_items=0", "max_items must be from 1 to"),
        ("threads=-1", "threads must be from 1 to 1024, or auto"),
        ("threads=many", "a whole number, true, false or auto"),
        ("thread=1", "did you mean threads"),
    ],
)
def test_a_value_of_the_wrong_kind_is_refused(pair, message):
    with pytest.raises(TriptychError, match=message):
        parse_settings([pair])


@pytest.mark.parametrize(
    ("manifest", "sequences", "tokens"),
    [
        (ON_CPU, 32, 256),
        (PAGED, 256, 2048),
        (ENGINE, 4, 512),
        (replace(ENGINE, build=Build()), 7, 1024),
        (replace(ENGINE, build=Build(gpu="H100", gpu_bytes=80 * 2**30)), 16, 1024),
        (ENCODER, 64, 512),
        (replace(ENCODER, runtime="torch", build=Build(gpu="L4")), 256, 16384),
    ],
)
def test_defaults_follow_the_runtime_and_the_device(manifest, sequences, tokens):
    batching = settings_for(manifest).batching
    assert (batching.max_batch_sequences, batching.max_batch_tokens) == (sequences, tokens)


def test_an_override_replaces_a_stored_choice_and_auto_undoes_it():
    stored = replace(PAGED, settings={"max_batch_sequences": 3})
    overrides = [{}, {"max_batch_sequences": 5}, {"max_batch_sequences": None}]
    found = [settings_for(stored, one).batching.max_batch_sequences for one in overrides]
    assert found == [3, 5, 256]


@pytest.mark.parametrize(
    ("manifest", "key", "allowed", "message"),
    [
        (ON_CPU, "context_tokens", 8192, "only an export can raise context_tokens"),
        (ON_CPU, "tensor_parallel", 1, "need --runtime torch"),
        (ENGINE, "max_batch_sequences", 4, "up to 4; .* --set max_batch_sequences=5"),
        (ENGINE, "max_batch_tokens", 512, "up to 512; .* --set max_batch_tokens=513"),
        (ENCODER_ENGINE, "max_encoder_tokens", 64, "up to 64; .* --set max_encoder_tokens=65"),
    ],
)
def test_serve_cannot_go_past_what_the_export_fixed(manifest, key, allowed, message):
    check_settings(manifest, settings_for(manifest, {key: allowed}))
    with pytest.raises(TriptychError, match=message):
        check_settings(manifest, settings_for(manifest, {key: allowed + 1}))


@pytest.mark.parametrize("manifest", [ON_CPU, PAGED, ENCODER_ENGINE])
def test_only_a_language_models_engine_caps_the_batch(manifest):
    check_settings(manifest, settings_for(manifest, {"max_batch_sequences": 1024}))


def test_an_export_for_serve_gets_only_the_choices_that_it_fixes():
    always = {"context_tokens": 99, "tensor_parallel": 2}
    on_a_gpu = {"max_batch_tokens": 8, "cuda_graphs": False}
    choices = {**always, **on_a_gpu, "max_items": 3, "pipeline_parallel": None}
    assert choices_for_export(choices, has_gpu=False) == always
    assert choices_for_export(choices, has_gpu=True) == always | on_a_gpu
