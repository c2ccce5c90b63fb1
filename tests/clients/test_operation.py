"""Timeouts, fairness and metrics, and the API under requests made from its own schema."""

import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support.serving import wait_until
from triptych import TriptychError
from triptych.launcher.reloading import reload_export

HOOKS = """import schemathesis

@schemathesis.hook
def map_body(context, body):
    return {**body, "model": ("eyes", "classes")[len(body) % 2]} if isinstance(body, dict) else body
"""


def outcomes(server, model):
    server.settled("triptych_steps_total", model.removesuffix("_encode"))
    names = "ok", "invalid", "timeout"
    return np.array([server.metric("triptych_requests_total", model, name) for name in names])


def test_metrics_count_tokens_times_and_outcomes(server):
    def counts():
        names = (
            "prompt_tokens_total",
            "generated_tokens_total",
            "stepped_sequences_total",
            "first_token_seconds_count",
            "per_token_seconds_count",
        )
        return [
            *outcomes(server, "words"),
            *(server.metric(f"triptych_{n}", "words") for n in names),
        ]

    before = counts()
    unrepeated = {"ignore_eos": True, "presence_penalty": 2, "repetition_penalty": 10}
    list(server.client.stream("words", "abc", max_tokens=5, **unrepeated))
    server.client.generate("words", "ab", max_tokens=1)
    server.post("words", "generate", {"max_tokens": -1})
    assert np.subtract(counts(), before).tolist() == [2, 1, 0, 5, 6, 6, 2, 1]
    assert 0 < server.metric("triptych_first_token_seconds_sum", "words") < 3600


def test_tritons_timeout_ends_a_relayed_request_and_its_work(server):
    before, rows = outcomes(server, "chatty_encode"), server.metric("triptych_rows_total", "chatty")
    tensor = {"name": "text_input", "datatype": "BYTES", "shape": [30], "data": ["a" * 4000] * 30}
    status, body = server.post(
        "chatty_encode", "infer", {"inputs": [tensor], "parameters": {"timeout": 300_000}}
    )
    assert (status, body["error"]) == (503, "overloaded: the request's timeout ran out")
    assert (outcomes(server, "chatty_encode") - before).tolist() == [0, 0, 1]
    assert server.metric("triptych_rows_total", "chatty") - rows < 60_000
    assert server.metric("triptych_reserved_cache_tokens", "chatty") == 0


@pytest.mark.parametrize(
    ("model", "body"),
    [
        ("chatty", {"text_input": "a", "max_tokens": 8000, "ignore_eos": True, "temperature": 1}),
        ("chatty_encode", {"text_input": ["a" * 4000] * 200}),
    ],
)
def test_hanging_up_on_generate_stops_the_work(server, model, body):
    before = server.metric("triptych_requests_total", model, "cancelled")
    rows = server.settled("triptych_rows_total", "chatty")
    with server.connect() as first, server.connect() as second:
        for connection in (first, second):
            connection.request("POST", f"/v2/models/{model}/generate", json.dumps(body))
        wait_until(lambda: server.metric("triptych_unfinished_requests", model) == 2)
    assert server.client.generate("chatty", "a", max_tokens=1).num_output_tokens == 1
    whole = 2 * body.get("max_tokens", 4000 * 200)
    assert server.settled("triptych_rows_total", "chatty") - rows < whole / 2
    server.settled("triptych_unfinished_requests", model)
    assert server.metric("triptych_requests_total", model, "cancelled") - before == 2


def test_a_short_request_overtakes_more_bulk_than_there_are_workers(server):
    with ThreadPoolExecutor(40) as pool:
        bulk = [pool.submit(server.client.embed, "words", ["a" * 100] * 70) for _ in range(40)]
        wait_until(lambda: server.metric("triptych_unfinished_requests", "words_encode") > 20)
        done = sum(one.done() for one in bulk)
        server.client.embed("words", "a")
        server.client.generate("words", "a", max_tokens=1)
        assert sum(one.done() for one in bulk) - done < 12
    assert {one.result().shape[0] for one in bulk} == {70}


def test_any_script_and_nul_and_trailing_spaces_survive(server):
    text = "\0a\0 日本 😀 \u05d0  \0"
    for prompt in (text, text + "  "):
        read = server.client.generate("words", prompt, max_tokens=0, prompt_logprobs=True)
        assert read.prompt_text == prompt


def test_reloading_is_off_unless_asked_for(server):
    with pytest.raises(TriptychError, match="--allow-reload"):
        reload_export(server.url, "words")


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(api, tmp_path):
    """Its hook names a real model, or nearly all would end at a 404."""
    (tmp_path / "hooks.py").write_text(HOOKS)
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{api.base_url}/openapi.json"]
    options = ["--checks=not_a_server_error", "--max-examples=40", "--seed=1", "--phases=fuzzing"]
    environment = os.environ | {
        "SCHEMATHESIS_HOOKS": "hooks",
        "PYTHONPATH": str(tmp_path),
        "no_proxy": "127.0.0.1",
    }
    done = subprocess.run(
        [*command, *options], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-5000:]
    assert int(re.search(r"(\d+) generated", done.stdout)[1]) > 300
