"""The routes of Triton's that callers may use. No other is passed on."""

import re
from dataclasses import dataclass

from triptych.front import bodies
from triptych.front.refusal import Refusal
from triptych_contract.errors import quote

_NAME = r"[A-Za-z0-9_][A-Za-z0-9._-]{0,255}"
_MODEL = rf"/v2/models/{_NAME}(/versions/[0-9]{{1,9}})?"
_SHARED_MEMORY = rf"/v2/(system|cuda)sharedmemory(/region/{_NAME})?"


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    check: bodies.Check = bodies.no_body
    needs_key: bool = True
    takes_binary_tensors: bool = False


METRICS = [Route("GET", "/metrics/?", needs_key=False)]
MODELS = [
    Route("POST", f"{_MODEL}/infer", bodies.check_infer, takes_binary_tensors=True),
    Route("POST", f"{_MODEL}/generate(_stream)?", bodies.check_generate),
    Route("GET", f"/v2/health/(live|ready)|{_MODEL}/ready", needs_key=False),
    Route("GET", f"/v2|{_MODEL}(/config|/stats)?"),
    Route("POST", "/v2/repository/index", bodies.check_index),
]
SHARED_MEMORY = [
    Route("GET", f"{_SHARED_MEMORY}/status"),
    Route("POST", f"{_SHARED_MEMORY}/register", bodies.check_region),
    Route("POST", f"{_SHARED_MEMORY}/unregister"),
]

# What a path that is none of the open routes' is told. The first that matches holds.
_CLOSED = {
    r"/v2/(system|cuda)sharedmemory\b.*": "shared memory needs `serve --allow-shared-memory`",
    r"/v2/repository/.*/(load|unload)": "loading is closed; use `triptych reload` on the server",
    r"/v2/logging|/v2/(.*/)?trace\b.*": "the logging and trace routes are closed",
}


def find_route(routes: list[Route], method: str, path: str) -> Route:
    for route in routes:
        if re.fullmatch(route.path, path):
            if route.method != method:
                raise Refusal(405, f"{quote(path)} takes {route.method}")
            return route
    for pattern, reason in _CLOSED.items():
        if re.fullmatch(pattern, path):
            raise Refusal(403, reason)
    model = re.match("/v2/models/([^/]+)", path)
    if model and not re.fullmatch(_NAME, model[1]):
        raise Refusal(404, f"Request for unknown model: {quote(model[1])} is not found")
    raise Refusal(404, f"there is no route {quote(path)}")
