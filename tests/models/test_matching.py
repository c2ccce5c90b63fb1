"""A matching checkpoint through the server at fp32."""

import numpy as np
import pytest
import torch
from PIL import Image

from support import blip2, tiny
from support.blip2 import PICTURES, TEXTS
from support.oracle import error, unit
from triptych import InvalidRequest
from triptych_export.export import ExportOptions, export

pytestmark = pytest.mark.slow


def test_vectors_and_scores_follow_the_published_steps(server, published):
    blip2.check_matching(server.client, "itm", published("itm"))


@pytest.mark.parametrize("placeholder", [None, 84])
@torch.no_grad()
def test_scores_equal_transformers_on_padded_text(server, checkpoint, placeholder, tmp_path):
    source = tiny.variant(checkpoint("itm"), tmp_path / "itm", {"image_token_index": placeholder})
    reference = blip2.Published(source)
    reference.processor.num_query_tokens = placeholder and blip2.QUERIES
    inputs = reference.processor(
        [PICTURES[0]] * len(TEXTS), TEXTS, padding=True, return_tensors="pt"
    )
    match = reference.model(**inputs, use_image_text_matching_head=True).logits_per_image
    similarity = reference.model(**inputs).logits_per_image[0]

    def score(**options):
        return server.client.score("itm", None, TEXTS, image=PICTURES[0], **options)

    assert score() == pytest.approx(match.softmax(1)[:, 1], abs=1e-4)
    assert score(activation=False) == pytest.approx(match[:, 1] - match[:, 0], abs=1e-3)
    assert score(score_method="cosine") == pytest.approx(similarity, abs=1e-4)
    manifest = export(str(source), tmp_path / "out", ExportOptions(precision="fp32"))
    assert [one.passed for one in manifest.fidelity] == [True] * 4


def test_an_image_is_one_vector_by_the_pooling_asked_for(server):
    client = server.client
    queries = client.encode("itm", image=PICTURES[0], task="token_embed").output
    assert error(client.embed("itm", image=PICTURES[0]), queries[:1]) <= 1e-6
    assert (
        error(client.embed("itm", image=PICTURES[0], pooling="mean")[0], unit(queries.mean(0)))
        <= 1e-6
    )
    raw = client.embed("itm", TEXTS[:2], normalize=False)
    assert error(unit(raw), client.embed("itm", TEXTS[:2])) <= 1e-6 < error(unit(raw), raw)
    assert client.score("itm", TEXTS[0], TEXTS[1]) == pytest.approx(
        unit(raw)[0] @ unit(raw)[1], abs=1e-5
    )


def test_the_tower_runs_once_for_an_image_against_many_texts(server):
    def images_seen():
        server.settled("triptych_unfinished_requests", "itm_encode")
        names = (f"triptych_image_cache_{kind}_total" for kind in ("hits", "misses"))
        return sum(server.metric(name, "itm_vision_encoder") for name in names)

    before, texts = images_seen(), [*TEXTS * 7, "a " * 70]
    scores = server.client.score("itm", None, texts, image=Image.new("RGB", (9, 9), "teal"))
    assert images_seen() - before == 1
    assert np.ptp(scores[:-1].reshape(7, -1), axis=0).max() <= 1e-5


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"texts": "a", "image": PICTURES[0]}, "an image or a text"),
        ({"texts": "a", "text_pair": "b", "score_method": "cross"}, "cross needs an image"),
        ({"image": PICTURES[0], "text_pair": "b", "score_method": "maxsim"}, "cross, cosine"),
        ({"image": PICTURES[0], "task": "score"}, "needs text_pair"),
        ({"image": PICTURES, "text_pair": ["a", "b"]}, "2 texts for 3 items"),
        ({"image": PICTURES[0], "text_pair": ["a", "a " * 79]}, r"text_pair\[1\] makes 81 tokens"),
        ({"image": [PICTURES[0], b"\0junk"]}, r"image\[1\] is not a readable"),
        ({"texts": "a", "task": "classify"}, "embed, token_embed, score"),
        ({"texts": "a", "dimensions": 4}, "dimensions cannot be used"),
        ({}, "the request is empty"),
    ],
)
def test_bad_requests_are_refused_by_name(server, inputs, message):
    with pytest.raises(InvalidRequest, match=message):
        server.client.encode("itm", **inputs)
