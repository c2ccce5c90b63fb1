"""Serving the API from a thread, beside whatever the command does."""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from triptych.api.app import make_app
from triptych_contract.errors import TriptychError

_DRAIN_S = 5
# Longer than clients keep theirs, or one is now and then closed just as it is used.
_KEEP_ALIVE_S = 75


@contextmanager
def running_api(
    listener: socket.socket,
    triton_url: str,
    key: str | None,
    draining: threading.Event | None = None,
) -> Iterator[None]:
    """Answers on entry, with 503 for as long as Triton does not."""
    config = uvicorn.Config(
        make_app(triton_url, key, draining),
        log_config=None,
        access_log=False,
        timeout_keep_alive=_KEEP_ALIVE_S,
        timeout_graceful_shutdown=_DRAIN_S,
    )
    # Connections inherit it. Without it, a small answer waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="api", daemon=True)
    thread.start()
    try:
        while not server.started:
            if not thread.is_alive():
                raise TriptychError("the API did not start")
            time.sleep(0.01)
        yield
    finally:
        server.should_exit = True
        thread.join(_DRAIN_S + 1)
