"""What requests and their samples share, through the server."""

import asyncio

import openai
import pytest

from support import parity
from support.serving import api_for, served, together, wait_until
from triptych import AsyncClient, Client, InvalidRequest
from triptych_export import samples
from triptych_export.export import ExportOptions, export

SAMPLED = {"temperature": 1.0, "max_tokens": 12, "ignore_eos": True}


@pytest.fixture(
    scope="module", params=["onnxruntime", pytest.param("torch", marks=pytest.mark.slow)]
)
def server(request, tiny_export):
    with served(tiny_export(request.param), max_batch_sequences=4) as running:
        yield running


def test_sample_i_is_the_answer_for_the_seed_plus_i_and_the_prompt_is_read_once(server):
    asked = {"image": parity.PICTURES[1], "logprobs": True, "stop_words": ["zz"], **SAMPLED}
    before = server.settled("triptych_rows_total", "eyes")
    found = server.client.sample("eyes", "a" * 70, n=4, seed=2**64 - 2, cache_salt="n", **asked)
    computed = server.settled("triptych_rows_total", "eyes") - before
    assert [one.index for one in found] == [0, 1, 2, 3]
    assert computed == found[0].num_input_tokens + sum(len(one.token_ids) - 1 for one in found)
    for seed, ours in zip((2**64 - 2, 2**64 - 1, 0, 1), found, strict=True):
        alone = server.client.generate("eyes", "a" * 70, seed=seed, **asked)
        assert (ours.text, ours.token_ids) == (alone.text, alone.token_ids)
        assert ours.token_logprobs == pytest.approx(alone.token_logprobs, abs=1e-4)


@pytest.mark.parametrize("over_http", [False, True])
def test_more_samples_than_a_batch_holds_stream_to_the_same_texts(server, over_http):
    whole = server.client.sample("eyes", "abc", n=9, seed=1, **SAMPLED)
    url = f"http://{server.ports.url(server.ports.http)}" if over_http else server.url
    texts = [""] * 9
    with Client(url, 60) as client:
        for piece in client.stream("eyes", "abc", n=9, seed=1, **SAMPLED):
            texts[piece.index] += piece.text
    assert texts == [one.text for one in whole]
    assert len(set(texts)) == 9

    async def ask():
        async with AsyncClient(url, 60) as client:
            return await client.sample("eyes", "abc", n=9, seed=1, **SAMPLED)

    assert asyncio.run(ask()) == whole


def test_the_api_sends_n_as_one_request_and_takes_a_salt(server):
    before = server.settled("triptych_requests_total", "eyes")
    hits = server.metric("triptych_reused_rows_total", "eyes")
    with api_for(server.url) as url, openai.OpenAI(base_url=f"{url}/v1", api_key="-") as api:
        for salt in ("one", "two"):
            answer = api.completions.create(
                model="eyes", prompt=["b" * 40, "c"], n=3, extra_body={"cache_salt": salt}
            )
    assert [choice.index for choice in answer.choices] == list(range(6))
    assert answer.usage.prompt_tokens == 41
    assert server.settled("triptych_requests_total", "eyes") == before + 4
    assert server.metric("triptych_reused_rows_total", "eyes") == hits


def test_different_salts_share_neither_a_prefix_nor_an_image(server):
    def ask(salt):
        misses = server.metric("triptych_image_cache_misses_total", "eyes_vision_encoder")
        answer = server.client.generate("eyes", "q" * 50, image=parity.PICTURES[2], cache_salt=salt)
        server.settled("triptych_steps_total", "eyes")
        now = server.metric("triptych_image_cache_misses_total", "eyes_vision_encoder")
        return answer.num_cached_tokens, now - misses

    assert list(map(ask, ["a", "b", None, "a"])) == [(0, 1), (0, 1), (0, 1), (48, 0)]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"n": 0}, "n must be from 1 to 256, not 0"),
        ({"n": 257}, "n must be from 1 to 256, not 257"),
        ({"n": 2, "num_beams": 2}, "n must be 1 with num_beams"),
        ({"n": 1, "cache_salt": "x" * 1025}, "cache_salt has 1025 bytes; it may have 1024"),
    ],
)
def test_a_bad_count_or_salt_is_refused_by_name(server, options, cause):
    with pytest.raises(InvalidRequest, match=cause):
        server.client.sample("eyes", "a", **options)


def test_generate_points_to_sample(server):
    with pytest.raises(InvalidRequest, match="call sample or stream"):
        server.client.generate("eyes", "a", n=2)


@pytest.mark.parametrize("runtime", ["onnxruntime", "torch"])
@pytest.mark.slow
def test_the_log_names_the_runtime_the_device_and_the_caches_size(tiny_export, runtime, capfd):
    with served(tiny_export(runtime), cache_tokens=1600) as server:
        assert server.settled("triptych_cache_blocks_total", "eyes") == 100
    said = capfd.readouterr().err
    assert f"eyes runs its language model with {runtime} on the CPU" in said
    assert "cache of 1,600 tokens" in said


@pytest.mark.models
def test_32_requests_hold_the_2000_tokens_that_they_share_once(tmp_path):
    name, options = "lm", ExportOptions("lm", "torch", skip_verify=True)
    export("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path, options)
    # Room for the prefix, and for a little less than all of them need beside it.
    with (
        served(tmp_path, cache_tokens=2000 + 32 * 100) as server,
        Client(server.url, 900) as client,
    ):
        prose = client.generate(name, samples.prose(), max_tokens=0, prompt_logprobs=True)
        shared, salt = prose.prompt_token_ids[:2000], "apart from the scored one"

        def ask(number):
            if number is None:
                wait_until(lambda: server.metric("triptych_running_sequences", name) == 32, 300)
                return server.metric("triptych_cache_blocks_used", name)
            ids = [*shared, 100 + number, 7]
            return client.generate(name, ids, max_tokens=120, ignore_eos=True, cache_salt=salt)

        blocks_used, *answers = together(ask, [None, *range(32)])
        assert 125 + 32 <= blocks_used <= 125 + 32 * 3
        assert sorted(one.num_cached_tokens for one in answers) == [0] + [2000] * 31
        assert server.settled("triptych_reused_rows_total", name) == 31 * 2000
        assert server.metric("triptych_preemptions_total", name) > 0
        assert server.metric("triptych_cache_blocks_used", name) == 0
