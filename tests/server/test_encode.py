"""`NAME_encode` through the real ensemble."""

import json

import numpy as np
import pytest
from PIL import Image

from support import tiny
from support.oracle import error, unit
from support.serving import together, wait_until
from triptych_export import samples
from triptych_export.samples import drawings

POOL = {
    "cls": lambda states: states[:1],
    "last": lambda states: states[-1:],
    "mean": lambda states: states.mean(0, keepdims=True),
    "all": lambda states: states,
}


def words(count):
    return "the" + " cat" * (count - 1)


@pytest.mark.parametrize("pooling", POOL)
@pytest.mark.parametrize(
    ("text", "pictured"), [("A red sign", False), (None, True), ("Look", True)]
)
def test_pooling_equals_transformers_for_text_image_and_both(real, oracle, pooling, text, pictured):
    image = drawings.umbrella() if pictured else None
    states = oracle.hidden(text, image)
    got = real.client.encode("starter-fp32", text, image=image, pooling=pooling, normalize=False)
    assert error(got.output, POOL[pooling](states)) <= 1e-4
    assert (got.row_counts, got.num_input_tokens) == ([len(got.output)], [len(states)])


def test_the_default_is_the_last_token_at_unit_length(real, oracle):
    vectors = real.client.embed("gpt2", ["one", "two words"])
    expected = unit(np.stack([oracle.hidden(text)[-1] for text in ("one", "two words")]))
    assert vectors.dtype == np.float32
    assert error(vectors, expected) <= 1e-4


@pytest.mark.slow
def test_default_precision_embeddings_are_within_three_percent(starter, oracle):
    texts = [line for line in samples.calibration_text().split(". ") if len(line) > 30][:16]
    pictures = [draw() for draw in drawings.JUDGED]
    of_texts = unit(np.stack([oracle.hidden(text)[-1] for text in texts]))
    of_pictures = unit(np.stack([oracle.hidden(image=picture)[-1] for picture in pictures]))
    assert error(starter.client.embed("starter", texts), of_texts) <= 0.03
    assert error(starter.client.embed("starter", image=pictures), of_pictures) <= 0.03


def test_a_vector_does_not_depend_on_its_batch(real, oracle):
    short, expected = words(3), unit(oracle.hidden(words(3))[-1])
    for texts in ([short], [short, short], [short, words(127), words(128), words(129)]):
        vectors = real.client.embed("gpt2", texts)
        assert np.isfinite(vectors).all()
        assert error(vectors[0], expected) <= 1e-4


def test_a_text_prefilled_in_chunks_pools_correctly(real, oracle):
    text = samples.prose()[:2800]
    got = real.client.encode("gpt2", text, pooling="mean", normalize=False)
    assert got.num_input_tokens[0] > 512
    assert error(got.output[0], oracle.hidden(text).mean(0)) <= 1e-4


def test_an_end_token_inside_a_text_is_not_its_end(real, oracle):
    text = "Hello<|endoftext|>world"
    for texts in ([text], [text, words(20)]):
        assert error(real.client.embed("gpt2", texts)[0], unit(oracle.hidden(text)[2])) <= 1e-4


def test_tasks_and_generation_share_batches_and_each_gets_its_own_answer(real, oracle):
    cases = [(task, words(n)) for n in (3, 9, 17) for task in ("embed", "token_embed")]
    stream = real.client.stream("gpt2", "Hello", max_tokens=40)
    text = next(stream).text
    results = together(lambda case: real.client.encode("gpt2", case[1], task=case[0]), cases)
    text += "".join(piece.text for piece in stream)

    assert text == oracle.generate("Hello", max_tokens=40)[0]
    for (task, item), got in zip(cases, results, strict=True):
        states = unit(oracle.hidden(item))
        assert error(got.output, states[-1:] if task == "embed" else states) <= 1e-4


def test_pooling_truncates_from_the_right_unless_told_otherwise(small, small_oracle):
    text = samples.prose()[:40]
    for side, kept in ((None, text[:8]), ("left", text[-8:])):
        got = small.client.embed("words", text, truncate=8, truncation_side=side)
        assert error(got[0], unit(small_oracle.hidden(kept)[-1])) <= 1e-4
    picture = Image.new("RGB", (9, 9), "red")
    fitted = small.client.encode("eyes", "x" * 999, image=picture, truncate=-1)
    assert fitted.num_input_tokens == [tiny.CONTEXT]


def test_a_large_request_comes_back_in_order(small, small_oracle):
    texts = [f"{index} " * (1 + index % 20) for index in range(300)]
    pictures = [Image.new("RGB", (9, 9), (12 * index, 0, 99)) for index in range(19)]
    of_texts = small.client.encode("words", texts, task="token_embed", normalize=False)
    paired = small.client.embed("eyes", texts[:19], image=pictures, normalize=False)
    rows = small.client.encode("eyes", image=pictures, task="image_embeds")

    for text, got in zip(texts, of_texts.per_item(), strict=True):
        assert error(got, small_oracle.hidden(text)) <= 1e-4
    for index, picture in enumerate(pictures):
        assert error(paired[index], small_oracle.hidden(texts[index], picture)[-1]) <= 1e-4
        assert error(rows.per_item()[index], small_oracle.image_rows(picture)) <= 1e-4


def test_ids_pixels_and_rows_stand_for_text_and_image(small, small_oracle):
    picture, ids = Image.new("RGB", (9, 9), "teal"), small_oracle.tokenizer.encode("hi")
    expected = unit(small_oracle.hidden("hi", picture)[-1:])
    for form in (
        {"input_ids": ids, "image": picture},
        {"input_ids": [256, *ids], "image_embeds": small_oracle.image_rows(picture)},
        {"texts": "hi", "pixel_values": small_oracle.pixels(picture)[0].numpy()},
    ):
        assert error(small.client.embed("eyes", **form), expected) <= 1e-4


def test_token_rows_come_with_their_place_in_the_text(real):
    text = "naïve café owners"
    got = real.client.encode("starter-fp32", text, image=drawings.umbrella(), task="token_embed")
    assert len(got.offsets) == len(got.output)
    assert got.offsets[:9].tolist() == [[0, 0]] * 9
    assert "".join(text[start:end] for start, end in got.offsets) == text


def test_http_infer_and_generate_give_the_grpc_answer(small):
    expected = small.client.embed("words", ["one", "two"])
    tensor = {"name": "text_input", "datatype": "BYTES", "shape": [2], "data": ["one", "two"]}
    _, inferred = small.post("words_encode", "infer", {"inputs": [tensor]})
    _, generated = small.post("words_encode", "generate", {"text_input": ["one", "two"]})

    outputs = {output["name"]: output for output in inferred["outputs"]}
    assert set(outputs) == {"output", "row_counts", "num_input_tokens", "labels", "offsets"}
    assert outputs["output"]["shape"] == [2, tiny.WIDTH]
    for flat in (outputs["output"]["data"], generated["output"]):
        np.testing.assert_allclose(flat, expected.flatten(), atol=1e-6)


def test_the_chain_is_a_triton_ensemble_and_requests_go_through_it(small):
    config = json.loads(small.get("/v2/models/eyes_pipeline/config"))
    steps = [step["model_name"] for step in config["ensemble_scheduling"]["step"]]
    before = small.metric("nv_inference_request_success", "eyes_pipeline")
    small.client.embed("eyes", image=Image.new("RGB", (9, 9)))

    assert config["platform"] == "ensemble"
    assert steps == [
        "eyes_preprocess",
        "eyes_vision_encoder",
        "eyes_projection",
        "eyes",
        "eyes_pooling",
    ]
    assert wait_until(
        lambda: small.metric("nv_inference_request_success", "eyes_pipeline") > before
    )
