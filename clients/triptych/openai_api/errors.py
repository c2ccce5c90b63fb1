"""Failures in OpenAI's shape, with its status codes."""

from typing import Any

import orjson
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from triptych.transport.connection import TimedOut, UnknownModel, Unreachable
from triptych_contract.errors import InvalidRequest, Overloaded, TriptychError, quote

_STATUSES = {
    UnknownModel: 404,
    InvalidRequest: 400,
    Overloaded: 503,
    Unreachable: 503,
    TimedOut: 504,
}


def as_json(values: Any, status: int = 200, **headers: str) -> Response:
    """Quicker than FastAPI's own encoder, which visits every number of an embedding."""
    return Response(orjson.dumps(values), status, headers, media_type="application/json")


def error_body(
    status: int, message: str, code: str | None = None, param: str | None = None
) -> dict[str, Any]:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def refusal(
    status: int, message: str, code: str | None = None, param: str | None = None
) -> Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(status, {})
    return as_json(error_body(status, message, code, param), status, **headers)


def status_of(error: Exception) -> int:
    return next((status for kind, status in _STATUSES.items() if isinstance(error, kind)), 500)


def add_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(TriptychError)
    async def ours(_: Request, error: TriptychError) -> Response:
        code = "model_not_found" if isinstance(error, UnknownModel) else None
        return refusal(status_of(error), str(error), code)

    @app.exception_handler(RequestValidationError)
    async def malformed(_: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        if first["type"] == "json_invalid" or len(first["loc"]) < 2:
            return refusal(400, "the body must be a JSON object, sent as application/json")
        name = str(first["loc"][1])
        if first["type"] == "extra_forbidden":
            return refusal(400, f"{name}: {quote(first['loc'][-1])} is not supported", param=name)
        # A field of several types has a complaint for each.
        reasons = dict.fromkeys(
            one["msg"] for one in error.errors()[:5] if one["loc"][1:2] == (name,)
        )
        return refusal(400, f"{name}: {'; or '.join(reasons)}", param=name)

    @app.exception_handler(HTTPException)
    async def unrouted(_: Request, error: HTTPException) -> Response:
        response = refusal(error.status_code, error.detail)
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(Exception)
    async def unexpected(_: Request, error: Exception) -> Response:
        return refusal(500, f"the API failed: {type(error).__name__}")
