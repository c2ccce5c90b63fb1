"""JSON Lines files, of which a bad line spoils only itself."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from triptych_contract.errors import TriptychError

_ARRAY_OPENING = re.compile(r'\[\s*([{"]|$)')


@dataclass(frozen=True)
class JsonLine:
    """With an `error`, the line has no value."""

    line: int
    value: object = None
    error: str | None = None


def read_json_lines(lines: Iterable[str], name: str) -> Iterator[JsonLine]:
    """Blank lines are left out. NaN, which pandas writes for an empty cell, reads as None."""
    for number, line in enumerate(lines, 1):
        text = line.strip().removeprefix("\ufeff")  # Joined files have several marks.
        if not text:
            continue
        if number == 1 and _ARRAY_OPENING.match(text):
            raise TriptychError(
                f"{name}: this is one JSON array; JSON Lines has one object on each line"
            )
        try:
            value = json.loads(text, parse_constant=lambda _: None)
        except (ValueError, RecursionError) as error:
            yield JsonLine(number, error=f"not JSON ({getattr(error, 'msg', error)})")
        else:
            yield JsonLine(number, value)
