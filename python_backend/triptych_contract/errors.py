"""The errors that users see.

Triton drops status codes on streams, on `/generate` and through BLS. So a request error travels as
text: a fixed word, its message, and then its kind and its item's index where it has them, as in
`invalid: image[3] is empty [kind=item index=3]`. `from_wire` makes the error again from that.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar


class TriptychError(Exception):
    """A failure whose message alone tells the user what to do. Shown without a traceback."""


class RequestError(TriptychError):
    """The ending of one request that did not get its answer.

    `index` is the number of the item at fault, where that is known.
    """

    word: ClassVar[str]
    triton_code: ClassVar[str]
    # Tells a subclass from the others that have its word.
    kind: ClassVar[str | None] = None

    def __init__(self, message: str, index: int | None = None) -> None:
        super().__init__(message)
        self.index = index

    def to_wire(self) -> str:
        text = f"{self.word}: {self}"
        if self.kind is None:
            return text
        index = "" if self.index is None else f" index={self.index}"
        return f"{text} [kind={self.kind}{index}]"


class InvalidRequest(RequestError):
    word = "invalid"
    triton_code = "INVALID_ARG"


class InvalidItem(InvalidRequest):
    """The options are right, and the same request could be answered for other or fewer items."""

    kind = "item"


class ExportChanged(InvalidRequest):
    """The request named an `export_id`, and another export has the model's name now."""

    kind = "export_changed"


class Overloaded(RequestError):
    word = "overloaded"
    triton_code = "UNAVAILABLE"


class DeadlineExceeded(Overloaded):
    """Its whole text is fixed, and callers compare it, so it has no kind after it."""

    def __init__(self) -> None:
        super().__init__("the request's timeout ran out")


class InternalError(RequestError):
    word = "internal"
    triton_code = "INTERNAL"


class NotFinite(InternalError):
    """A network gave NaN or infinity for one of the items."""

    kind = "not_finite"

    def __init__(
        self, message: str = "the model gave NaN or infinity", index: int | None = None
    ) -> None:
        super().__init__(message, index)


class Cancelled(RequestError):
    word = "cancelled"
    triton_code = "CANCELLED"


_BY_WORD = {error.word: error for error in (InvalidRequest, Overloaded, InternalError, Cancelled)}
_BY_KIND = {error.kind: error for error in (InvalidItem, ExportChanged, NotFinite)}
_WIRE = re.compile(
    rf"(?:^|\s)(?P<word>{'|'.join(_BY_WORD)}): (?P<message>.*?)"
    r"(?: \[kind=(?P<kind>\w+)(?: index=(?P<index>\d{1,10}))?\])?\Z",
    re.DOTALL,
)


def from_wire(text: str) -> RequestError | None:
    """Recover an error from its text, whatever Triton put in front. None if it is not ours."""
    found = _WIRE.search(text)
    if not found:
        return None
    if found[0].lstrip() == DeadlineExceeded().to_wire():
        return DeadlineExceeded()
    # A newer server may name a kind that is not known here.
    error_class = _BY_KIND.get(found["kind"]) or _BY_WORD[found["word"]]
    return error_class(found["message"], int(found["index"]) if found["index"] else None)


@contextmanager
def about_item(index: int) -> Iterator[None]:
    """What is found wrong inside is the fault of this item, unless it is known to be another's."""
    try:
        yield
    except InvalidRequest as error:
        if error.index is not None:
            raise
        raise InvalidItem(str(error), index) from error


def quote(value: object, limit: int = 60) -> str:
    """A user's value as it may stand in a message: escaped, and short."""
    text = repr(value)
    return text if len(text) <= limit else text[:limit] + "..."
