"""serve, reload, api, demo, bench and perf: the commands that run a server."""

import json
import re
import threading
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Argument, Option

from triptych.client import Client
from triptych.commands.options import Set
from triptych.progress import say
from triptych.server.ports import API_PORT, Ports
from triptych.wire import image_bytes
from triptych_contract.errors import TriptychError, quote
from triptych_contract.settings import parse_settings

Port = Annotated[int, Option(min=1, max=65535)]
ApiKey = Annotated[str | None, Option(envvar="TRIPTYCH_API_KEY", help="Guards the API alone.")]


def serve(
    sources: Annotated[list[str], Argument(metavar="REPO_OR_SOURCE...")],
    host: str = Ports.host,
    http_port: Port = Ports.http,
    grpc_port: Port = Ports.grpc,
    metrics_port: Port = Ports.metrics,
    settings: Set = None,
    api_port: Annotated[
        int | None, Option(min=0, max=65535, help="Default: 9000, if free. 0 for no API.")
    ] = None,
    api_key: ApiKey = None,
    allow_reload: Annotated[
        bool, Option("--allow-reload", help="Open Triton's load and unload routes.")
    ] = False,
) -> None:
    """Run Triton and the OpenAI-compatible API. A SOURCE is first exported into your cache.

    Example: triptych serve starter
    """
    from triptych.server.supervisor import serve

    ports, changes = Ports(host, http_port, grpc_port, metrics_port), parse_settings(settings or [])
    with suppress(KeyboardInterrupt):
        serve(sources, ports, changes, api_port, _checked(api_key), allow_reload)


def reload(
    name: Annotated[str, Argument(help="An export in one of the server's repositories.")],
    url: Annotated[str, Option(metavar="HOST:GRPC_PORT")] = "localhost:8001",
) -> None:
    """Take up a new export, while the others serve. Needs `serve --allow-reload`.

    Example: triptych reload gpt2
    """
    from triptych.server.reloading import reload_export

    reload_export(url, name)
    print(f"Reloaded {name}")


def api(
    url: Annotated[str, Option(metavar="HOST:GRPC_PORT", help="Triton.")] = "localhost:8001",
    host: str = Ports.host,
    api_port: Port = API_PORT,
    api_key: ApiKey = None,
) -> None:
    """Run the OpenAI-compatible API alone, in front of a Triton that is elsewhere.

    Example: triptych api --url gpu-box:8001 --api-key secret
    """
    from triptych.api.running import running_api

    ports, key = Ports(host), _checked(api_key)
    if not (ports.is_loopback or key):
        say(f"Warning: anyone who can reach {host} can use these models; set --api-key")
    with (
        suppress(KeyboardInterrupt),
        ports.listen("api", api_port) as listener,
        running_api(listener, url, key),
    ):
        say(f"Ready: API http://{ports.url(api_port)}")
        threading.Event().wait()


def _checked(key: str | None) -> str | None:
    if key is not None and not re.fullmatch("[!-~]+", key):
        raise TriptychError("--api-key must be printable ASCII, with no spaces, and not empty")
    return key


def demo(
    image: Annotated[Path | None, Option(help="Default: a drawing of a stop sign.")] = None,
    repository: Annotated[str, Option(help="A repository that holds starter.")] = "starter",
) -> None:
    """Start Triton, caption and embed a picture, stream a completion, and stop.

    Example: triptych demo --image dog.jpg
    """
    from triptych.server.process import TritonServer
    from triptych.server.repositories import resolve
    from triptych_export.samples.drawings import stop_sign

    picture = image_bytes(image or stop_sign())
    repositories, ports = list(resolve([repository])), Ports.free()
    say("Starting Triton")
    with TritonServer(repositories, ports), Client(ports.url(ports.grpc)) as client:
        print(f"Picture:    {image or 'a drawing of a stop sign'}")
        print(f"Caption:    {client.generate('starter', image=picture).text}")
        (vector,) = client.embed("starter", image=picture)
        print(
            f"Embedding:  {np.array2string(vector, precision=4, threshold=8)}, {len(vector)} wide"
        )
        prompt = "The best thing about living by the sea is"
        print(f"Completion: {prompt}", end="", flush=True)
        for piece in client.stream("starter", prompt, max_tokens=40, repetition_penalty=1.2):
            print(piece.text, end="", flush=True)
        print()


def bench(
    rounds: Annotated[int, Option(min=1, max=50, help="Each figure is their median.")] = 3,
    out: Annotated[Path | None, Option(help="Also write the figures here, as JSON.")] = None,
    texts: Annotated[
        Path | None, Option(help="For the encoders: a CSV with a text column.")
    ] = None,
    only: Annotated[
        str | None, Option(help="generation or pooling; or at full size, captions or pages.")
    ] = None,
) -> None:
    """Time the server beside its peers: on the GPU if there is one, else on the CPU.

    Example: triptych bench --rounds 5 --texts banking77_test.csv
    """
    from triptych.bench import captions, gpu, pages, pooling, run
    from triptych_backend.runtime.device.hardware import gpu_name

    if only not in (None, "generation", "pooling", "captions", "pages"):
        raise TriptychError(
            f"--only takes generation, pooling, captions or pages, not {quote(only)}"
        )
    lines, report = pooling.read_texts(texts), {}
    if only == "captions":
        print(captions.format_caption_report(report := captions.run_caption_benchmark(rounds)))
    elif only == "pages":
        print(pages.format_page_report(report := pages.run_page_benchmark(rounds)))
    elif only != "pooling" and gpu_name():
        print(gpu.format_gpu_report(report := gpu.run_gpu_benchmark(rounds)), flush=True)
    elif only != "pooling":
        print("Skipping the GPU benchmark: torch sees no GPU", flush=True)
        print(run.format_report(report := run.run_benchmark(rounds)), flush=True)
    if only in (None, "pooling"):
        try:
            report["pooling"] = pooling.time_pooling(lines, rounds)
            print(
                f"Texts: {texts or 'sample sentences'}",
                pooling.format_pooling(report["pooling"]),
                sep="\n",
            )
        except pooling.NoPeer as error:
            print(f"Skipping the encoders: {error}")
    if out:
        out.write_text(json.dumps(report, indent=2) + "\n")


def perf(
    sources: Annotated[list[str], Argument(metavar="REPO_OR_SOURCE...")],
    clients: Annotated[
        list[int] | None, Option(min=1, max=256, help="Repeatable. Default: 1, 2, 4, 8 and 16.")
    ] = None,
    requests: Annotated[int, Option(min=1, max=1000, help="For each client.")] = 8,
    out: Annotated[Path, Option(help="The folder for perf.json and perf.png.")] = Path("perf"),
) -> None:
    """Start Triton, sweep concurrency with NVIDIA's perf_analyzer, and draw the curves.

    Example: triptych perf starter --clients 1 --clients 16
    """
    from triptych.bench.perf import run_perf

    run_perf(sources, clients or [1, 2, 4, 8, 16], requests, out)
    print(f"Wrote {out / 'perf.json'} and {out / 'perf.png'}")
