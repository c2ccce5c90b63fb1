"""One item of a command's input."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Row:
    """`line` is where it starts in its file. With an `error`, it could not be read."""

    text: str | None = None
    image: Path | None = None
    pair: str | None = None
    id: object = None
    line: int | None = None
    error: str | None = None

    @property
    def shape(self) -> tuple[bool, ...]:
        """Rows of one shape can share a request."""
        return tuple(one is None for one in (self.text, self.image, self.pair, self.error))
