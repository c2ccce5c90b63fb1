"""GPT-2's real weights through the real server, against transformers."""

import numpy as np
import pytest

from support.serving import together
from triptych_export import samples

STORY = "The old lighthouse keeper walked down to the"


@pytest.fixture(scope="module")
def mixed(oracle):
    """16 requests, from one token to several prefill chunks, and transformers' answers."""
    ids = oracle.tokenizer.encode(samples.prose()[:6000])
    lengths = [2, 3, 5, 8, 13, 21, 33, 40, 63, 64, 65, 100, 129, 257, 530]
    texts = ["Hello", *(oracle.tokenizer.decode(ids[31 * i :][:n]) for i, n in enumerate(lengths))]
    return [(text, 6 + i, oracle.generate(text, max_tokens=6 + i)) for i, text in enumerate(texts)]


def ask(client, model, prompt, stream, **options):
    if not stream:
        answer = client.generate(model, prompt, **options)
        return answer.text, answer.token_ids
    pieces = list(client.stream(model, prompt, **options))
    assert [bool(p.finish_reason) for p in pieces] == [False] * (len(pieces) - 1) + [True]
    assert all(piece.token_ids for piece in pieces)
    return "".join(p.text for p in pieces), [token for p in pieces for token in p.token_ids]


@pytest.mark.parametrize("stream", [False, True])
def test_greedy_text_equals_transformers_alone(real, mixed, stream):
    for text, count, expected in mixed[::3]:
        assert ask(real.client, "gpt2", text, stream, max_tokens=count) == expected


@pytest.mark.parametrize("stream", [False, True])
def test_greedy_text_equals_transformers_among_16_of_mixed_lengths(real, mixed, stream):
    answers = together(lambda c: ask(real.client, "gpt2", c[0], stream, max_tokens=c[1]), mixed)
    assert answers == [expected for _, _, expected in mixed]


def test_http_gives_the_same_text_whole_and_streamed(real, oracle):
    text, ids = oracle.generate(STORY, max_tokens=10)
    status, whole = real.post("gpt2", "generate", {"text_input": STORY, "max_tokens": 10})
    body = {"text_input": STORY, "parameters": {"max_tokens": 10, "stream": True}}
    _, events = real.post("gpt2", "generate_stream", body)

    assert (status, whole["text_output"], whole["token_ids"]) == (200, text, ids)
    assert (whole["finish_reason"], whole["num_output_tokens"]) == ("length", 10)
    assert whole["num_input_tokens"] == len(oracle.tokenizer.encode(STORY))
    assert "".join(event["text_output"] for event in events) == text
    assert events[-1]["num_output_tokens"] == 10


def test_ids_give_what_their_text_gives(real, oracle):
    answer = real.client.generate("gpt2", oracle.tokenizer.encode(STORY), max_tokens=5)
    assert answer.text == oracle.generate(STORY, max_tokens=5)[0]


@pytest.mark.parametrize(("character", "ids"), [("😀", [47249, 222]), ("聪", [164, 223, 103])])
def test_streams_carry_whole_characters(real, character, ids):
    pieces = list(real.client.stream("gpt2", ids * 8, max_tokens=3 * len(ids)))
    assert [token for piece in pieces for token in piece.token_ids] == ids * 3
    assert "".join(piece.text for piece in pieces) == character * 3


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_that_spans_tokens_is_never_sent(real, oracle, stream):
    whole, _ = oracle.generate(STORY, max_tokens=16)
    stop = whole[18:29]
    text, ids = ask(real.client, "gpt2", STORY, stream, stop_words=["never", stop])
    assert text == whole[: whole.index(stop)]
    assert len(ids) < 16


def test_a_seed_gives_the_same_text_alone_and_in_a_batch(real):
    def sample(seed):
        options = {"temperature": 0.9, "top_p": 0.95, "top_k": 200 * (seed % 2), "seed": seed}
        return real.client.generate("gpt2", STORY, max_tokens=12, **options).text

    seeds = [0, 1, 2, 2**64 - 1]
    alone = [sample(seed) for seed in seeds]
    assert together(sample, [*seeds, *range(10, 18)])[:4] == alone
    assert len(set(alone)) == 4


def test_repetition_penalty_equals_transformers(real, oracle):
    expected, _ = oracle.generate("Yes, yes, yes,", repetition_penalty=1.03)
    assert expected != oracle.generate("Yes, yes, yes,")[0]
    answer = real.client.generate("gpt2", "Yes, yes, yes,", max_tokens=16, repetition_penalty=1.03)
    assert answer.text == expected


@pytest.mark.parametrize("penalty", ["frequency_penalty", "presence_penalty"])
def test_openai_penalties_reduce_repeats(real, penalty):
    plain = real.client.generate("gpt2", STORY, max_tokens=40).token_ids
    penalised = real.client.generate("gpt2", STORY, max_tokens=40, **{penalty: 2}).token_ids
    assert len(set(penalised)) > len(set(plain))


def test_logprobs_equal_transformers_across_prefill_chunks(real, oracle):
    prompt = samples.prose()[:1400]
    options = {"logprobs": True, "prompt_logprobs": True, "top_logprobs": 3, "max_tokens": 4}
    answer = real.client.generate("gpt2", prompt, temperature=0.3, seed=1, **options)
    ids = answer.prompt_token_ids + answer.token_ids
    assert ids == oracle.tokenizer.encode(prompt + answer.text)
    assert len(answer.prompt_token_ids) > 256
    table = oracle.logprobs(prompt + answer.text)[:-1]

    ours = answer.prompt_token_logprobs + answer.token_logprobs
    np.testing.assert_allclose(ours, table[np.arange(len(table)), ids[1:]], atol=1e-3)
    top = answer.prompt_top_token_logprobs + answer.top_token_logprobs
    np.testing.assert_allclose(top, -np.sort(-table)[:, :3], atol=1e-3)
    assert answer.top_token_ids == np.argsort(-table[-4:])[:, :3].tolist()
    assert answer.top_token_texts[0][0] == oracle.tokenizer.decode(answer.top_token_ids[0][:1])
    assert "".join(answer.prompt_token_texts + answer.token_texts) == prompt + answer.text


def test_a_prompt_can_be_scored_without_generating(real):
    answer = real.client.generate("gpt2", STORY, max_tokens=0, prompt_logprobs=True)
    assert (answer.text, answer.token_ids, answer.finish_reason) == ("", [], "length")
    assert len(answer.prompt_token_logprobs) == answer.num_input_tokens - 1


def test_generation_truncates_from_the_left(real, oracle):
    ids = oracle.tokenizer.encode(samples.prose()[:400])[:40]
    cut = real.client.generate("gpt2", ids, truncate=8, max_tokens=6)
    assert cut == real.client.generate("gpt2", ids[-8:], max_tokens=6)


def test_requests_of_eight_lengths_share_steps(real):
    def complete(length):
        # With this penalty it repeats nothing, so no step is saved by a draft.
        options = {"max_tokens": 12, "ignore_eos": True, "repetition_penalty": 10}
        return real.client.generate("gpt2", list(range(464, 464 + length)), **options)

    before = real.settled("triptych_steps_total", "gpt2")
    alone = [complete(length) for length in range(1, 9)]
    between = real.settled("triptych_steps_total", "gpt2")
    assert together(complete, range(1, 9)) == alone
    assert between - before == 8 * 12
    assert real.settled("triptych_steps_total", "gpt2") - between < 4 * 12


@pytest.mark.slow
def test_int8_keeps_the_logits_level_that_a_repetition_penalty_acts_on(starter, oracle):
    """Centred logits would pass the gate, and make this penalty many times weaker."""
    expected, _ = oracle.generate(
        "one two one two one two one", max_tokens=1, repetition_penalty=1.2
    )
    options = {"max_tokens": 1, "repetition_penalty": 1.2}
    assert expected != " two"
    assert (
        starter.client.generate("starter", "one two one two one two one", **options).text
        == expected
    )
