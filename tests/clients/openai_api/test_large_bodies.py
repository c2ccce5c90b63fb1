"""Counting a body's JSON, and writing a large answer in parts."""

import asyncio
import base64
import json
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from triptych.openai_api import bodies, listings, schemas
from triptych.renaming import renamed

WORDS = st.text('a"\\,[{é', max_size=6)
VALUES = st.recursive(
    st.integers() | st.none() | WORDS,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(WORDS, inner, max_size=3),
)


def counts(value):
    if not isinstance(value, list | dict):
        return np.array([0, isinstance(value, str)])
    items = list(value.values()) if isinstance(value, dict) else value
    own = [max(0, len(items) - 1), 1 + len(value) if isinstance(value, dict) else 1]
    return sum(map(counts, items), np.array(own))


@given(VALUES, st.integers(1, 9))
def test_what_a_string_holds_is_not_counted_wherever_a_chunk_ends(value, chunk_bytes):
    with patch.object(bodies, "_CHUNK_BYTES", chunk_bytes):
        assert list(bodies.count_json(json.dumps(value).encode())) == counts(value).tolist()


@pytest.mark.parametrize("form", ["float", "base64"])
@pytest.mark.parametrize("shape", [(70_001,), (701, 333)])
def test_a_listing_in_parts_has_exactly_its_numbers(form, shape):
    items = [np.random.default_rng(0).normal(size=shape).astype(np.float32), np.empty((0, 3))]
    body = schemas.Embeddings(encoding_format=form)

    async def read(response):
        return json.loads(b"".join([part async for part in response.body_iterator]))

    found = asyncio.run(read(listings.vector_listing({"id": "a"}, "pooling", "data", items, body)))

    first, empty = (one["data"] for one in found["data"])
    if form == "base64":
        first = np.frombuffer(base64.b64decode(first), np.float32).reshape(shape).tolist()
    assert first == items[0].tolist()
    assert not empty


def test_a_users_value_is_not_renamed():
    message = "the checkpoint's truncate, not 'truncate' or \"it's truncate\"; set truncate"
    expected = "the checkpoint's cut, not 'truncate' or \"it's truncate\"; set cut"
    assert renamed(message, {"truncate": "cut"}) == expected
