"""Work stops when nobody waits for it. The engine's tests count the exact steps."""

import json

import pytest

from support.serving import served, wait_until
from triptych import Client, Overloaded, TriptychError
from triptych_export.export import ExportOptions, export

pytestmark = pytest.mark.slow

LONG = {"max_tokens": 900, "ignore_eos": True}


@pytest.fixture(scope="module")
def one_slot(tmp_path_factory):
    """Real weights, because a tiny model would finish before anything could be cancelled."""
    repository = tmp_path_factory.mktemp("one_slot")
    stored = {"max_batch_sequences": 1, "max_waiting_requests": 99}
    options = ExportOptions("lm", precision="fp32", skip_verify=True, settings=stored)
    export("distilbert/distilgpt2", repository, options)
    with served(repository, max_waiting_requests=1, draft_tokens=0) as server:
        yield server


def send_without_reading(connection, prompt):
    body = {"text_input": prompt, "stream": True, **LONG}
    connection.request("POST", "/v2/models/lm/generate_stream", json.dumps(body))


def test_a_cancelled_stream_stops_and_frees_its_room(one_slot):
    before = one_slot.settled("triptych_steps_total", "lm")
    stream = one_slot.client.stream("lm", "Hello", **LONG)
    next(stream)
    stream.close()
    assert one_slot.settled("triptych_steps_total", "lm") - before < 100
    assert one_slot.metric("triptych_reserved_cache_tokens", "lm") == 0


def test_hanging_up_on_an_http_stream_cancels_it(one_slot):
    before = one_slot.settled("triptych_steps_total", "lm")
    with one_slot.connect() as connection:
        send_without_reading(connection, "Hello")
        with connection.getresponse() as response:
            assert response.readline().startswith(b"data: ")
    assert one_slot.settled("triptych_steps_total", "lm") - before < 100


def test_a_request_cancelled_in_the_queue_never_runs(one_slot):
    rows, steps = (one_slot.settled(f"triptych_{n}_total", "lm") for n in ("rows", "steps"))
    running = one_slot.client.stream("lm", [464], **LONG)
    next(running)
    with Client(one_slot.ports.url(one_slot.ports.grpc), timeout_s=0.5) as impatient:
        with pytest.raises(TriptychError, match="no answer within"):
            impatient.generate("lm", [464] * 50)
        wait_until(lambda: one_slot.metric("triptych_waiting_sequences", "lm") == 0)
    assert one_slot.metric("triptych_running_sequences", "lm") == 1
    running.close()

    # Every step read one row, so the 50-token prompt was never read.
    new_rows = one_slot.settled("triptych_rows_total", "lm") - rows
    assert new_rows == one_slot.metric("triptych_steps_total", "lm") - steps


@pytest.mark.parametrize(
    ("texts", "options"),
    [
        ([" cat" * 50] * 2000, {}),
        ([" cat" * 1000], {}),
        (["word " * 200_000] * 60, {"truncate": 8}),
    ],
    ids=["many pieces", "one piece", "still tokenising"],
)
def test_a_cancelled_encode_request_stops_even_inside_the_ensemble(one_slot, texts, options):
    rows, steps = (one_slot.settled(f"triptych_{n}_total", "lm") for n in ("rows", "steps"))
    holding_the_slot = one_slot.client.stream("lm", [464], **LONG)
    next(holding_the_slot)
    impatient = Client(one_slot.ports.url(one_slot.ports.grpc), timeout_s=1)
    with impatient, pytest.raises(TriptychError, match="no answer within"):
        impatient.embed("lm", texts, **options)
    wait_until(lambda: one_slot.metric("triptych_unfinished_requests", "lm_encode") == 0)
    assert one_slot.metric("triptych_running_sequences", "lm") == 1
    holding_the_slot.close()

    new_rows = one_slot.settled("triptych_rows_total", "lm") - rows
    assert new_rows == one_slot.metric("triptych_steps_total", "lm") - steps


def test_a_full_queue_answers_overloaded(one_slot):
    running = one_slot.client.stream("lm", "Hello", **LONG)
    next(running)
    with one_slot.connect() as queued:
        send_without_reading(queued, "Hello")
        wait_until(lambda: one_slot.metric("triptych_waiting_sequences", "lm") == 1)
        with pytest.raises(Overloaded, match="max_waiting_requests is 1"):
            one_slot.client.generate("lm", "Hello")
        tensor = {"name": "text_input", "datatype": "BYTES", "shape": [1], "data": ["a"]}
        assert one_slot.post("lm_encode", "infer", {"inputs": [tensor]})[0] == 503
        running.close()
    assert one_slot.settled("triptych_reserved_cache_tokens", "lm") == 0
