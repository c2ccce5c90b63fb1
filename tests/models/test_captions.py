"""OPT, T5, BLIP-2 with each, and Llama, through the server at fp32, against transformers."""

import base64

import numpy as np
import pytest
from PIL import Image

from support import blip2
from support.blip2 import PICTURES, TEXTS
from support.oracle import error
from support.serving import file_of, together
from triptych import InvalidRequest

pytestmark = pytest.mark.slow

SEEING = ["blip2-opt", "blip2-t5"]
ALL = ["opt", "flan", "llama", *SEEING]


@pytest.mark.parametrize("name", ALL)
def test_greedy_and_beam_text_equal_transformers_in_one_batch(server, published, name):
    blip2.check_generation(server.client, name, published(name))


@pytest.mark.parametrize("name", SEEING)
def test_the_image_changes_the_answer(server, name):
    for options in ({}, {"num_beams": 3}):
        answers = [server.client.generate(name, "what?", image=one, **options) for one in PICTURES]
        assert len({tuple(one.token_ids) for one in answers}) > 1


@pytest.mark.parametrize("name", SEEING)
@pytest.mark.parametrize("text", [None, "question: which city? answer:"])
def test_the_model_reads_image_rows_then_its_special_token_and_the_text(
    server, published, name, text
):
    hidden, logprobs = published(name).forward(text, PICTURES[0])
    states = server.client.encode(
        name, text, image=PICTURES[0], task="token_embed", normalize=False
    )
    first = server.client.generate(name, text, image=PICTURES[0], max_tokens=1, top_logprobs=20)
    assert error(states.output, hidden) <= 1e-4
    assert first.top_token_logprobs[0] == pytest.approx(logprobs[first.top_token_ids[0]], abs=1e-4)
    assert first.num_input_tokens == len(hidden)


def test_a_caption_ends_at_its_line_feed_and_not_at_the_tokenizers_end_token(server, exported):
    answers = together(
        lambda seed: server.client.generate(
            "blip2-opt", image=PICTURES[0], temperature=5, seed=seed, max_tokens=150
        ),
        range(24),
    )
    ended = [one for one in answers if blip2.LINE_FEED in one.token_ids]
    assert {
        (one.finish_reason, one.token_ids.index(blip2.LINE_FEED) - len(one.token_ids))
        for one in ended
    } == {("stop", -1)}
    assert any(2 in one.token_ids[:-1] for one in answers)


@pytest.mark.parametrize("name", SEEING)
def test_the_processors_ids_and_pixels_and_stored_rows_stand_for_the_image(server, published, name):
    client, (_, inputs) = server.client, published(name).inputs("a b", PICTURES[1])
    expected = client.generate(name, "a b", image=PICTURES[1], max_tokens=8)
    ids, pixels = inputs["input_ids"][0].tolist(), inputs["pixel_values"][0].numpy()
    rows = client.encode(name, image=PICTURES[1], task="image_embeds").output
    assert client.generate(name, ids, pixel_values=pixels, max_tokens=8) == expected
    assert client.generate(name, "a b", image_embeds=rows, max_tokens=8) == expected


@pytest.mark.parametrize("name", ["opt", "flan"])
@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.6},
        {"repetition_penalty": 1.6, "num_beams": 3},
        {"no_repeat_ngram_size": 1},
        {"no_repeat_ngram_size": 2, "num_beams": 3},
        {"min_tokens": 9, "num_beams": 2},
        {"num_beams": 4, "max_tokens": 1},
    ],
)
def test_penalties_and_limits_act_as_in_transformers(server, published, name, options):
    for text in TEXTS[:3]:
        answer = server.client.generate(name, text, **{"max_tokens": 12, **options})
        assert (answer.text, answer.token_ids) == published(name).generate(text, **options)


def test_a_search_streams_one_piece_with_its_own_log_probabilities(server):
    options = {"num_beams": 4, "max_tokens": 9, "logprobs": True, "prompt_logprobs": True}
    (piece,) = server.client.stream("opt", "abc", **options)
    whole = [*piece.prompt_token_ids, *piece.token_ids]
    scored = server.client.generate("opt", whole, max_tokens=0, prompt_logprobs=True)
    both = piece.prompt_token_logprobs + piece.token_logprobs
    assert both == pytest.approx(scored.prompt_token_logprobs, abs=1e-4)


def test_a_stop_string_ends_a_beam(server):
    options = {"num_beams": 3, "max_tokens": 12, "ignore_eos": True}
    free = server.client.generate("flan", TEXTS[1], **options)
    stop = free.text.strip()[0]
    answer = server.client.generate(
        "flan", TEXTS[1], stop_words=[stop], length_penalty=0, **options
    )
    assert (answer.finish_reason, stop in answer.text) == ("stop", False)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("opt", {"num_beams": 0}, "num_beams must be at least 1"),
        ("opt", {"num_beams": 33}, "max_batch_sequences is 32"),
        ("opt", {"num_beams": 2, "temperature": 1}, "cannot sample"),
        ("opt", {"num_beams": 2, "length_penalty": np.nan}, "length_penalty must be"),
        ("opt", {"no_repeat_ngram_size": 257}, "no_repeat_ngram_size must be from 0 to 256"),
        ("opt", {"no_repeat_window": 5}, "no_repeat_ngram_size must be from 1 to 5"),
        ("flan", {"prompt_logprobs": True}, "prompt_logprobs cannot be used"),
        ("flan", {"max_tokens": blip2.CONTEXT}, "exceeds the context of 160"),
        ("blip2-opt", {"prompt": "<image> a", "image": PICTURES[0]}, "the image's placeholder"),
    ],
)
def test_bad_requests_are_refused_by_name(server, name, options, message):
    with pytest.raises(InvalidRequest, match=message):
        server.client.generate(name, **{"prompt": "a", **options})


@pytest.mark.parametrize("name", ["opt", "flan"])
def test_an_answer_can_fill_the_context(server, published, name):
    used = server.client.generate(name, TEXTS[-1], max_tokens=1).num_input_tokens
    count = blip2.CONTEXT - used
    answer = server.client.generate(name, TEXTS[-1], max_tokens=count, min_tokens=count)
    assert answer.token_ids == published(name).generate(TEXTS[-1], None, count, count)[1]


def test_a_repeated_image_is_encoded_once_in_whatever_form_it_comes(server):
    def counts():
        server.settled("triptych_steps_total", "blip2-opt")
        names = (f"triptych_image_cache_{kind}_total" for kind in ("hits", "misses"))
        return np.array([server.metric(name, "blip2-opt_vision_encoder") for name in names])

    picture, before = Image.new("RGB", (31, 17), (1, 200, 3)), counts()
    forms = [picture, file_of(picture, "BMP"), base64.b64encode(file_of(picture))]
    answers = together(
        lambda one: server.client.generate("blip2-opt", image=one, max_tokens=4), forms
    )
    server.client.embed("blip2-opt", image=[picture, Image.new("RGB", (31, 17), (1, 200, 4))])
    assert answers == [answers[0]] * 3
    assert (counts() - before).tolist() == [3, 2]
