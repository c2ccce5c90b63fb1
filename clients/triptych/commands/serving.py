"""serve, rank, reload, api and demo: the commands that run a server."""

import threading
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Argument, Option

from triptych.client import Client
from triptych.commands.options import Set
from triptych.front.access import Access
from triptych.progress import say
from triptych.server.ports import API_PORT, Ports
from triptych.transport.connection import KEY_VARIABLE, checked_key
from triptych.wire import image_bytes
from triptych_contract.settings import parse_settings

Port = Annotated[int, Option(min=1, max=65535)]
ServerKey = Annotated[
    str | None, Option(envvar=KEY_VARIABLE, help="Every port that serves models then needs it.")
]
Hosts = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="A Host or Origin to answer, beside loopback's. Repeatable."),
]


def serve(
    sources: Annotated[list[str], Argument(metavar="REPO_OR_SOURCE...")],
    host: str = Ports.host,
    http_port: Port = Ports.http,
    grpc_port: Port = Ports.grpc,
    metrics_port: Port = Ports.metrics,
    settings: Set = None,
    api_port: Annotated[int, Option(min=0, max=65535, help="0 for no API.")] = API_PORT,
    api_key: ServerKey = None,
    allow_host: Hosts = None,
    allow_reload: Annotated[
        bool, Option("--allow-reload", help="Let `triptych reload` on this machine load exports.")
    ] = False,
    allow_shared_memory: Annotated[
        bool, Option("--allow-shared-memory", help="Let callers read and write /dev/shm's files.")
    ] = False,
    drain_delay: Annotated[
        int, Option(min=0, help="Seconds to go on serving once told to stop, with /health failing.")
    ] = 0,
    drain_timeout: Annotated[int, Option(min=1, help="Seconds for the last requests.")] = 5,
) -> None:
    """Run Triton and the OpenAI-compatible API. A SOURCE is first exported into your cache.

    Example: triptych serve starter
    """
    from triptych.server.draining import Drain
    from triptych.server.guarding import Policy
    from triptych.server.supervisor import serve

    ports, changes = Ports(host, http_port, grpc_port, metrics_port), parse_settings(settings or [])
    access = _access(ports, api_key, allow_host)
    policy = Policy(access, shared_memory=allow_shared_memory, reloads=allow_reload)
    with suppress(KeyboardInterrupt):
        serve(sources, ports, changes, api_port, policy, Drain(drain_delay, drain_timeout))


def rank(
    repository: Annotated[Path, Argument(metavar="REPO", help="A copy of the server's.")],
    name: Annotated[str, Argument(help="The export.")],
    leader: Annotated[str, Option(metavar="HOST:RANK_PORT", help="The server.")],
) -> None:
    """Hold a share of another host's language model. Put `torchrun --nproc-per-node N -m` first.

    Example: triptych rank models gpt2 --leader gpu-box:29400
    """
    from triptych_backend.runtime.distributed.rank import run_rank

    run_rank(repository, name, leader)


def reload(
    name: Annotated[str, Argument(help="An export in one of the server's repositories.")],
    url: Annotated[str, Option(metavar="HOST:GRPC_PORT")] = "localhost:8001",
) -> None:
    """Take up a new export, while the others serve. Needs `serve --allow-reload` on this machine.

    Example: triptych reload gpt2
    """
    from triptych.server.reloading import reload_export

    reload_export(url, name)
    print(f"Reloaded {name}")


def api(
    url: Annotated[str, Option(metavar="HOST:GRPC_PORT", help="Triton.")] = "localhost:8001",
    host: str = Ports.host,
    api_port: Port = API_PORT,
    api_key: ServerKey = None,
    allow_host: Hosts = None,
) -> None:
    """Run the OpenAI-compatible API alone, in front of a Triton that is elsewhere.

    Example: triptych api --url gpu-box:8001 --api-key secret
    """
    from triptych.api.running import running_api

    ports = Ports(host)
    access = _access(ports, api_key, allow_host)
    if not (ports.is_loopback or access.key):
        say(f"Warning: anyone who can reach {host} can use these models; set --api-key")
    with (
        suppress(KeyboardInterrupt),
        ports.listen("api", api_port) as listener,
        running_api(listener, url, access),
    ):
        say(f"Ready: API http://{ports.url(api_port)}")
        threading.Event().wait()


def _access(ports: Ports, key: str | None, hosts: list[str] | None) -> Access:
    """Off loopback, a server cannot know the names that lead to it unless it is told them."""
    if not (ports.is_loopback or hosts):
        return Access(checked_key(key), hosts=None)
    return Access(checked_key(key), tuple(name.lower() for name in (ports.host, *(hosts or ()))))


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
