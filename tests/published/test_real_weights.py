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
