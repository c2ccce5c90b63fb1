"""The errors that users see.

Triton drops status codes on streams, on `/generate` and through BLS. So a request error travels
as a message that starts with a fixed word, and `from_wire` recovers its class on the other side.
"""

import re
from typing import ClassVar

RAN_OUT = "the request's timeout ran out"


class TriptychError(Exception):
    """A failure whose message alone tells the user what to do. Shown without a traceback."""


class RequestError(TriptychError):
    """The ending of one request that did not get its answer."""

    word: ClassVar[str]
    triton_code: ClassVar[str]

    def to_wire(self) -> str:
        return f"{self.word}: {self}"


class InvalidRequest(RequestError):
    word = "invalid"
    triton_code = "INVALID_ARG"


class Overloaded(RequestError):
    word = "overloaded"
    triton_code = "UNAVAILABLE"


class InternalError(RequestError):
    word = "internal"
    triton_code = "INTERNAL"


class Cancelled(RequestError):
    word = "cancelled"
    triton_code = "CANCELLED"


_BY_WORD = {kind.word: kind for kind in (InvalidRequest, Overloaded, InternalError, Cancelled)}
_WORD = re.compile(rf"(?:^|\s)({'|'.join(_BY_WORD)}): (.*)", re.DOTALL)


def from_wire(message: str) -> RequestError | None:
    """Recover an error from its message, whatever Triton put in front. None if it is not ours."""
    found = _WORD.search(message)
    return _BY_WORD[found[1]](found[2]) if found else None


def quote(value: object, limit: int = 60) -> str:
    """A user's value as it may stand in a message: escaped, and short."""
    text = repr(value)
    return text if len(text) <= limit else text[:limit] + "..."
