"""Loading an export again in a server that is running.

Triton's load route takes a model's files, and so a caller's code. It is therefore closed, and the
supervisor has a Unix socket that takes only an export's name, from its own user or root.
"""

import json
import os
import socket
import socketserver
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from triptych.launcher.private import PrivateHttp
from triptych.servers.ports import Ports
from triptych_contract import layout
from triptych_contract.errors import TriptychError, quote

# Each comes after those that it calls.
_ROLES = (
    *(layout.PREPROCESS, layout.VISION_ENCODER, layout.PROJECTION, layout.POOLING),
    *(layout.IMAGE_PIPELINE, layout.LANGUAGE_MODEL, layout.TEXT_PIPELINE, layout.PIPELINE),
    layout.ENCODE,
)
_DONE = "reloaded"
_MAX_NAME_BYTES = 1024
_CREDENTIALS = struct.Struct("iII")  # The process, its user and its group.


def reload_export(url: str, name: str) -> None:
    """`url` is the gRPC address of a server on this machine."""
    with _connect(url) as channel, channel.makefile(encoding="utf-8") as answers:
        channel.sendall(name.encode(errors="replace")[:_MAX_NAME_BYTES])
        channel.shutdown(socket.SHUT_WR)
        answer = answers.read()
    if answer != _DONE:
        raise TriptychError(answer or f"the server stopped before it had reloaded {name}")


@contextmanager
def taking_reloads(ports: Ports, triton: PrivateHttp) -> Iterator[None]:
    class Handler(socketserver.StreamRequestHandler):
        timeout = 5

        def handle(self) -> None:
            with suppress(OSError):
                name = self.rfile.read(_MAX_NAME_BYTES).decode(errors="replace")
                self.wfile.write(_answer(self.connection, triton, name).encode())

    with socketserver.UnixStreamServer(_socket_name(ports.address, ports.grpc), Handler) as server:
        threading.Thread(target=server.serve_forever, name="reloads", daemon=True).start()
        try:
            yield
        finally:
            # It waits for a reload that is under way, which only Triton's end cuts short.
            stopping = threading.Thread(target=server.shutdown, daemon=True)
            stopping.start()
            stopping.join(1)


def _socket_name(address: str, grpc_port: int) -> str:
    """An abstract name, which goes with its process and leaves no file."""
    return f"\0triptych-reload-{address}:{grpc_port}"


def _connect(url: str) -> socket.socket:
    host, _, port = url.rpartition(":")
    with suppress(OSError, ValueError):
        address = socket.gethostbyname(host)
        socket.create_server((address, 0)).close()  # It fails for another machine's address.
        for listening_on in (address, "0.0.0.0"):
            channel = socket.socket(socket.AF_UNIX)
            if channel.connect_ex(_socket_name(listening_on, int(port))) == 0:
                return channel
            channel.close()
    raise TriptychError(
        f"no server on this machine takes reloads at {url}; start it with --allow-reload, and run "
        "this command on its machine, with its gRPC port"
    )


def _answer(caller: socket.socket, triton: PrivateHttp, name: str) -> str:
    peer = caller.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    _, user, _ = _CREDENTIALS.unpack(peer)
    if user not in (0, os.geteuid()):
        return "only the user who runs the server, or root, may reload it"
    try:
        known = {one["name"] for one in json.loads(triton.post("/v2/repository/index"))}
        if name + layout.ENCODE not in known:
            return f"the server's repositories have no export {quote(name)}"
        # Triton starts each new stage before it stops the old one.
        for model in (name + role for role in _ROLES if name + role in known):
            triton.post(f"/v2/repository/models/{model}/load")
    except TriptychError as error:
        return f"{name} was not wholly reloaded: {error}"
    return _DONE
