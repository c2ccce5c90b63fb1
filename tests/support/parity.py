"""What any runtime must answer through the server. Tests on a GPU and on the CPU share these."""

import numpy as np
import pytest
from PIL import Image

from support import tiny
from support.oracle import error
from support.serving import together
from triptych import InvalidRequest

TEXTS = [("the quick brown fox " * 6)[n : 2 * n + 1] for n in (0, 1, 2, 5, 15, 16, 31, 32, 40, 55)]
PICTURES = [Image.new("RGB", (20, 30), colour) for colour in tiny.COLOURS[:3]]


def check_generation(client, name, oracle):
    """For fp32."""
    cases = [(text, None) for text in TEXTS] + list(zip([None, "a", "b c"], PICTURES, strict=True))
    expected = [oracle.generate(text, image, max_tokens=12) for text, image in cases]

    def ask(case):
        pieces = list(client.stream(name, case[0], image=case[1], max_tokens=12))
        return "".join(p.text for p in pieces), [token for p in pieces for token in p.token_ids]

    assert [ask(case) for case in cases[::4]] == expected[::4]
    assert together(ask, cases) == expected

    def sample(seed):
        options = {"temperature": 1.5, "top_k": 50, "top_p": 0.9, "frequency_penalty": 0.5}
        return client.generate(name, "abc", seed=seed, max_tokens=20, **options).token_ids

    alone = [sample(seed) for seed in range(4)]
    assert together(sample, range(4)) == alone
    assert alone[0] != alone[1]
    penalised = client.generate(name, "abc", max_tokens=16, repetition_penalty=1.5)
    assert penalised.token_ids == oracle.generate("abc", repetition_penalty=1.5)[1]


def check_vectors(client, name, oracle, limit):
    cases = [(text, None) for text in TEXTS] + [("a", picture) for picture in PICTURES]

    def ask(case):
        return client.encode(name, case[0], image=case[1], task="token_embed", normalize=False)

    for case, answer in zip(cases, together(ask, cases), strict=True):
        assert error(answer.output, oracle.hidden(*case)) <= limit
    rows = client.encode(name, image=PICTURES, task="image_embeds").per_item()
    assert error(np.stack(rows), np.stack(list(map(oracle.image_rows, PICTURES)))) <= limit

    scored = client.generate(name, TEXTS[-1], max_tokens=1, prompt_logprobs=True, logprobs=True)
    following = [*scored.prompt_token_ids[1:], *scored.token_ids]
    theirs = oracle.logprobs(TEXTS[-1])[np.arange(len(following)), following]
    assert error(np.array(scored.prompt_token_logprobs + scored.token_logprobs), theirs) <= limit


def check_a_bad_id_harms_nobody(client, name):
    before = client.generate(name, "abc", max_tokens=4)
    for ids in ([10**6], [-1]):
        with pytest.raises(InvalidRequest, match="the vocabulary is"):
            client.generate(name, ids)
    assert client.generate(name, "abc", max_tokens=4) == before
