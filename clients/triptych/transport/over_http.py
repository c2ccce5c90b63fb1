"""Triton's HTTP protocol."""

import json
import os
import ssl
import time
from collections.abc import AsyncGenerator, Generator, Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote as escape

import httpx2

from triptych.results import Outputs
from triptych.transport.connection import Connection, Tls, explain
from triptych.transport.http_bodies import Events, generate_body, infer_body, read_infer
from triptych_contract.errors import TriptychError, from_wire, quote

_INDEX, _READY = "/v2/repository/index", "/v2/health/ready"


def _route(model: str, action: str) -> str:
    return f"/v2/models/{escape(model, safe='')}/{action}"


def _context(tls: Tls) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=tls.ca_file and os.path.expanduser(tls.ca_file))
    if tls.cert_file:
        key = tls.key_file and os.path.expanduser(tls.key_file)
        context.load_cert_chain(os.path.expanduser(tls.cert_file), key)
    return context


class _Base:
    def __init__(self, connection: Connection) -> None:
        if connection.tls and connection.url.lower().startswith("http:"):
            raise TriptychError("with tls, the url must start with https://")
        try:
            httpx2.URL(connection.url)
        except httpx2.InvalidURL as error:
            raise TriptychError(f"{quote(connection.url)} is not a URL: {error}") from None
        self._connection = connection
        self._options: dict[str, Any] = {
            "base_url": connection.url,
            # Floats do not shrink.
            "headers": {"accept-encoding": "identity", **connection.all_headers},
            "timeout": connection.timeout_s,
            "verify": _context(connection.tls) if connection.tls else True,
            "trust_env": not connection.is_local,
            "limits": httpx2.Limits(max_connections=None),
        }

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except httpx2.TimeoutException:
            raise self._connection.timed_out() from None
        except httpx2.TransportError as error:
            raise self._connection.unreachable(error) from None

    def _checked(self, response: httpx2.Response) -> httpx2.Response:
        """Its body has been read."""
        status = response.status_code
        if status == 200:
            return response
        if status == 401:
            raise self._connection.unauthorized()
        try:
            message = json.loads(response.content.removeprefix(b"data:"))["error"]
        except (ValueError, KeyError, TypeError):
            message = None
        if isinstance(message, str) and (from_wire(message) or status in (400, 404, 500)):
            raise explain(message, status != 500)
        if status in (502, 503, 504):
            raise self._connection.unreachable(f"HTTP {status}")
        raise TriptychError(
            f"{self._connection.url} answered {status}: {quote(response.text, 200)}"
        )

    def _check_deadline(self, start: float) -> None:
        """The library's timeout is for each read, and a stream has many."""
        if time.monotonic() - start > (self._connection.timeout_s or float("inf")):
            raise self._connection.timed_out()


def _parameters(config: dict[str, Any]) -> dict[str, str]:
    return {key: value["string_value"] for key, value in config["parameters"].items()}


class Http(_Base):
    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._client = httpx2.Client(**self._options)

    def close(self) -> None:
        self._client.close()

    def infer(self, request: Any) -> Outputs:
        response = self._send("POST", _route(request.model_name, "infer"), **infer_body(request))
        return read_infer(response.content, response.headers)

    def stream(self, request: Any) -> Generator[Outputs, None, None]:
        route = _route(request.model_name, "generate_stream")
        events = Events(request)
        start = time.monotonic()
        body = generate_body(request)
        with self._explained(), self._client.stream("POST", route, **body) as response:
            if response.status_code != 200:
                response.read()
            for event in httpx2.EventSource(self._checked(response), max_event_size=None):
                self._check_deadline(start)
                yield events.read(event.data)

    def ready_models(self) -> list[str]:
        return [one["name"] for one in self._send("POST", _INDEX, json={"ready": True}).json()]

    def parameters(self, model: str) -> dict[str, str]:
        return _parameters(self._send("GET", _route(model, "config")).json())

    def is_ready(self) -> bool:
        with self._explained():
            return self._client.get(_READY).status_code == 200

    def _send(self, method: str, route: str, **body: Any) -> httpx2.Response:
        with self._explained():
            return self._checked(self._client.request(method, route, **body))


class AsyncHttp(_Base):
    def __init__(self, connection: Connection) -> None:
        super().__init__(connection)
        self._client = httpx2.AsyncClient(**self._options)

    async def close(self) -> None:
        await self._client.aclose()

    async def infer(self, request: Any) -> Outputs:
        route = _route(request.model_name, "infer")
        response = await self._send("POST", route, **infer_body(request))
        return read_infer(response.content, response.headers)

    async def stream(self, request: Any) -> AsyncGenerator[Outputs, None]:
        route = _route(request.model_name, "generate_stream")
        events = Events(request)
        start = time.monotonic()
        body = generate_body(request)
        with self._explained():
            async with self._client.stream("POST", route, **body) as response:
                if response.status_code != 200:
                    await response.aread()
                source = httpx2.EventSource(self._checked(response), max_event_size=None)
                async for event in source:
                    self._check_deadline(start)
                    yield events.read(event.data)

    async def ready_models(self) -> list[str]:
        response = await self._send("POST", _INDEX, json={"ready": True})
        return [one["name"] for one in response.json()]

    async def parameters(self, model: str) -> dict[str, str]:
        return _parameters((await self._send("GET", _route(model, "config"))).json())

    async def is_ready(self) -> bool:
        with self._explained():
            return (await self._client.get(_READY)).status_code == 200

    async def _send(self, method: str, route: str, **body: Any) -> httpx2.Response:
        with self._explained():
            return self._checked(await self._client.request(method, route, **body))
