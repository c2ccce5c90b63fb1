"""`triptych demo`: a first look at `starter`."""

from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Option

from triptych.client import Client
from triptych.progress import say
from triptych.servers.ports import Ports
from triptych.wire import image_bytes


def demo(
    image: Annotated[Path | None, Option(help="Default: a drawing of a stop sign.")] = None,
    repository: Annotated[str, Option(help="A repository that holds starter.")] = "starter",
) -> None:
    """Start Triton, caption and embed a picture, stream a completion, and stop.

    Example: triptych demo --image dog.jpg
    """
    from triptych.launcher.process import TritonServer
    from triptych.launcher.repositories import resolve
    from triptych_export.samples.drawings import stop_sign

    picture = image_bytes(image or stop_sign())
    repositories = list(resolve([repository]))
    ports = Ports.free()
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
