"""Small requests that ask for much work are refused or served, and others are served meanwhile."""

import base64
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import numpy as np
import psutil
import pytest
from PIL import Image

from support.serving import file_of, serving
from triptych.servers.ports import Ports

# Each process may have 4 GiB of data, which counts what it only reserves.
LIMITED = ["sh", "-c", 'ulimit -Sn 1024 && ulimit -d 4194304 && exec "$@"', "sh"]
MOST_GROWTH = 2**29


def photo():
    noise = np.random.default_rng(0).integers(0, 256, (1080, 1080, 3), np.uint8)
    url = "data:image/png;base64," + base64.b64encode(file_of(Image.fromarray(noise))).decode()
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]


def lists(field):
    return b'{"model": "words", "%b": [%b[]]}' % (field, b"[]," * 13_000_000)


CASES = {
    "n of a long prompt": ("/v1/completions", lambda: {"prompt": "a " * 2**22, "n": 256}, 400),
    "n of a photo": (
        "/v1/chat/completions",
        lambda: {"model": "eyes", "messages": photo(), "n": 64, "max_tokens": 2},
        200,
    ),
    "n of an echo": (
        "/v1/completions",
        lambda: {"prompt": "a" * 2**20, "n": 256, "echo": True, "truncate_prompt_tokens": 9},
        400,
    ),
    "rows for each token": (
        "/pooling",
        lambda: {"input": [[1] * 128] * 128, "task": "token_embed"},
        200,
    ),
    "rows past the limit only together": (
        "/pooling",
        lambda: {"input": [[1] * 128] * 256, "task": "token_embed"},
        400,
    ),
    "lists in an unknown field": ("/v1/completions", lambda: lists(b"other"), 413),
    "lists in a known field": ("/v1/embeddings", lambda: lists(b"input"), 413),
    "a long query": (
        "/rerank",
        lambda: {
            "query": "a " * 50_000,
            "documents": ["b"] * 40,
            "truncate_prompt_tokens": -1,
            "score_method": "cosine",
        },
        200,
    ),
}


@pytest.fixture(scope="module")
def limited(words_repository, eyes_repository):
    port = Ports.free().http
    flags = f"--api-port={port}", f"--set=max_output_bytes={2**22}"
    with (
        serving(words_repository, eyes_repository, *flags, prefix=LIMITED) as (process, _, _),
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=120) as api,
    ):
        yield psutil.Process(process.pid), api


def peak_bytes(process):
    statuses = [Path(f"/proc/{one.pid}/status").read_text() for one in process.children(True)]
    return 1024 * sum(int(re.search(r"VmHWM:\s+(\d+)", text)[1]) for text in statuses)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_it_is_refused_or_served_in_little_memory_beside_another_client(limited, case):
    (process, api), (route, make, status) = limited, CASES[case]
    body = make()
    content = body if isinstance(body, bytes) else json.dumps({"model": "words", **body})
    small = {"model": "words", "prompt": "a", "max_tokens": 1}
    children, before = process.children(True), peak_bytes(process)

    with ThreadPoolExecutor(1) as pool:
        headers = {"Content-Type": "application/json"}
        large = pool.submit(api.post, route, content=content, headers=headers)
        others = [api.post("/v1/completions", json=small).status_code]
        while not large.done():
            others.append(api.post("/v1/completions", json=small).status_code)

    assert (large.result().status_code, set(others)) == (status, {200})
    assert process.children(True) == children
    assert peak_bytes(process) - before < MOST_GROWTH
