"""Two real servers behind Traefik, with the configuration that is shipped."""

import re
import shutil
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import psutil
import pytest

from benchmarks.replicas import proxy, replica
from support.serving import wait_until
from triptych import Client, TriptychError

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("traefik"), reason="traefik is not on PATH"),
]
OPTIONS = {"max_tokens": 60, "ignore_eos": True}


def answered(one):
    page = httpx2.get(f"http://{one.address('metrics')}/metrics", trust_env=False).text
    return float(re.search(r'requests_total{model="words",outcome="ok".*} (\S+)', page)[1])


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def ways(front, grpc, http, web):
    """Each gives the answer's text, or raises."""

    def events():
        body = {"model": "words", "prompt": "abc", "temperature": 0, "stream": True, **OPTIONS}
        url = f"http://{front.address('api')}/v1/completions"
        lines = web.post(url, json=body).raise_for_status().text.split("\n\n")
        if "data: [DONE]" not in lines or any('"error"' in line for line in lines):
            raise TriptychError("the stream was cut off")
        chunks = [httpx2.Response(200, text=one[6:]).json() for one in lines if "{" in one]
        return "".join(chunk["choices"][0]["text"] for chunk in chunks)

    return [
        lambda: "".join(piece.text for piece in grpc.stream("words", "abc", **OPTIONS)),
        lambda: http.generate("words", "abc", **OPTIONS).text,
        events,
    ]


@pytest.mark.parametrize("ending", ["drain", pytest.param("kill", marks=pytest.mark.long)])
def test_replicas_share_the_load_and_one_can_go(root, words_repository, ending):
    def keep_asking(ask):
        answers, failed_at = set(), []
        while not enough.is_set():
            sent_at = time.monotonic()
            try:
                answers.add(ask())
            except (TriptychError, httpx2.HTTPError) as error:
                print(repr(error))
                failed_at.append(sent_at)
        return answers, failed_at

    enough = threading.Event()
    with (
        replica(words_repository) as staying,
        replica(words_repository, "--drain-delay=3") as leaving,
        proxy(root / "deploy/proxy", [staying, leaving]) as front,
        Client(front.address("grpc"), 30, retries=0) as grpc,
        Client(f"http://{front.address('http')}", 30, retries=0) as http,
        httpx2.Client(trust_env=False, timeout=30) as web,
        ThreadPoolExecutor(6) as pool,
    ):
        asks, texts = ways(front, grpc, http, web), set()
        for done, ask in enumerate(asks, 1):  # Each on its one connection.
            texts |= {ask() for _ in range(8)}
            wait_until(lambda n=4 * done: answered(staying) == answered(leaving) == n, 5)
        clients = [pool.submit(keep_asking, ask) for ask in asks * 2]
        try:
            wait_until(lambda: answered(leaving) > 30)
            if ending == "drain":
                leaving.process.terminate()
            else:
                serve = psutil.Process(leaving.process.pid)
                for one in (serve, *serve.children(recursive=True)):
                    one.kill()
            leaving.process.wait(30)
            # A killed process still takes connections until the kernel has closed its ports.
            wait_until(lambda: not any(map(listens, leaving.ports.values())))
            gone_at = time.monotonic()
            time.sleep(1)
            before = answered(staying)
            wait_until(lambda: answered(staying) > before + 20)
        finally:
            enough.set()
        endings = [one.result() for one in clients]
    assert len(texts) == 1
    for answers, failed_at in endings:
        assert answers == texts
        assert [sent_at for sent_at in failed_at if ending == "drain" or sent_at > gone_at] == []
