"""Mixed load whose every ending is checked."""

import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image

from support.serving import file_of
from triptych import Client, InternalError, InvalidRequest, Overloaded, TimedOut, Unreachable

SECRET = "s3cr3t"  # In every prompt, and never in the log.
TEXTS = [f"{SECRET} {'é word ' * n}" for n in range(8)]
PICTURES = [file_of(Image.new("RGB", (40, 30), (30 * n, 90, 0))) for n in range(8)]
_BAD = [
    lambda client: client.generate("eyes", SECRET * 100),
    lambda client: client.generate("eyes", SECRET, temperature=np.nan),
    lambda client: client.generate("eyes", SECRET, image=PICTURES[0][:60]),
    lambda client: client.generate("words", SECRET.encode() + b"\xff"),
    lambda client: client.embed("eyes", image=[PICTURES[0], b"\0"]),
    lambda client: client.embed("words", input_ids=[-1]),
]


def _streamed(client, n):
    pieces = list(client.stream("eyes", TEXTS[n], max_tokens=8))
    assert [bool(piece.finish_reason) for piece in pieces] == [False] * (len(pieces) - 1) + [True]
    return [token for piece in pieces for token in piece.token_ids]


_GOOD = [
    _streamed,
    lambda client, n: client.generate("words", TEXTS[n], max_tokens=6).token_ids,
    lambda client, n: client.generate("eyes", image=PICTURES[n], max_tokens=4).token_ids,
    lambda client, n: client.generate("words", TEXTS[n], max_tokens=4, num_beams=2).token_ids,
    lambda client, n: client.embed("words", TEXTS[: n + 1]),
    lambda client, n: client.embed("eyes", TEXTS[n], image=PICTURES[n]),
    lambda client, n: client.score("eyes", TEXTS[n], TEXTS[:2], score_method="cosine"),
]


class Soak:
    """A hang is a `TimedOut`, and a second answer or a wrong one an assertion: all end the test."""

    def __init__(self, url, client):
        self._url = url
        self._expected = [[ask(client, n) for n in range(len(TEXTS))] for ask in _GOOD]
        self.enough = threading.Event()

    def run(self, count, clients=32, faults=False):
        """The endings, by kind. With `faults`, it goes on until `enough` is set."""
        with ThreadPoolExecutor(clients) as pool:
            shares = [
                pool.submit(self._client, seed, count // clients, faults) for seed in range(clients)
            ]
            return sum((share.result() for share in shares), Counter())

    def _client(self, seed, count, faults):
        draw, endings = random.Random(seed), Counter()
        with (
            Client(self._url, 60, retries=0) as client,
            Client(self._url, 0.004, retries=0) as hasty,
        ):
            while endings.total() < count or (faults and not self.enough.is_set()):
                try:
                    endings[self._one(draw, client, hasty)] += 1
                except (Unreachable, Overloaded, InternalError):
                    if not faults:
                        raise
                    endings["lost"] += 1
                    self.enough.wait(0.2)
        return endings

    def _one(self, draw, client, hasty):
        chance, kind, n = draw.random(), draw.randrange(len(_GOOD)), draw.randrange(len(TEXTS))
        if chance < 0.1:
            try:
                draw.choice(_BAD)(client)
            except InvalidRequest:
                return "refused"
            raise AssertionError("a bad request was answered")
        if chance < 0.15:
            stream = client.stream("eyes", TEXTS[n], max_tokens=50, ignore_eos=True)
            next(stream)
            stream.close()
            return "cancelled"
        try:
            found = _GOOD[kind](hasty if chance < 0.2 else client, n)
        except TimedOut:
            if chance >= 0.2:
                raise
            return "cancelled"
        np.testing.assert_allclose(found, self._expected[kind][n], atol=1e-5)
        return "answered"
