"""Flan-T5's and SmolLM2's real weights, through the server."""

import pytest

from support.blip2 import Published
from support.serving import served, together
from triptych_export.export import ExportOptions, export

PROMPTS = [
    "Translate English to German: How old are you?",
    "Question: which city is the capital of France? Answer:",
    "Summarize: " + "The ferry left the harbour at dawn, and fog kept it from the island. " * 9,
    "Write a sentence about a dog on a beach.",
]


@pytest.mark.parametrize(
    "source",
    [
        pytest.param("google/flan-t5-small", marks=pytest.mark.slow),
        pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", marks=pytest.mark.models),
        pytest.param("google/flan-t5-base", marks=pytest.mark.models),
        pytest.param("google-t5/t5-small", marks=pytest.mark.models),
    ],
)
def test_greedy_and_beam_text_equal_transformers(tmp_path, source):
    export(source, tmp_path, ExportOptions("real", precision="fp32"))
    cases = [(prompt, beams) for prompt in PROMPTS for beams in (1, 5)]

    def ask(case):
        pieces = list(server.client.stream("real", case[0], num_beams=case[1], max_tokens=24))
        return "".join(p.text for p in pieces), [token for p in pieces for token in p.token_ids]

    with served(tmp_path) as server:
        found = together(ask, cases)
    reference = Published(source)
    assert found == [reference.generate(text, None, 24, num_beams=beams) for text, beams in cases]


@pytest.mark.models
def test_t5s_tokens_keep_their_spaces_and_its_sentinels_stop_it(tmp_path):
    export("google-t5/t5-small", tmp_path, ExportOptions("t5", precision="fp32"))
    with served(tmp_path) as server:
        translate = "translate English to German: The house is small."
        answer = server.client.generate("t5", translate, top_logprobs=3)
        infill = "The <extra_id_0> walks in <extra_id_1> park"
        filled = server.client.generate("t5", infill, stop_words=["<extra_id_1>"])

    assert answer.token_texts == ["Das", " Haus", " ist", " klein", ".", ""]
    assert answer.text == "Das Haus ist klein."
    assert answer.top_token_texts[1][0] == " Haus"
    assert (filled.text, filled.finish_reason) == ("park offers", "stop")
