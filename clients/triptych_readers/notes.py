"""Telling the user what a reader has done with a file, where that is not an error."""

from collections.abc import Callable

Tell = Callable[[str], None]
_MOST_NAMED = 5


def tell_nobody(message: str) -> None:
    pass


def tell_skipped(tell: Tell, source: str, reason: str, names: list[str]) -> None:
    if not names:
        return
    listed = ", ".join(names[:_MOST_NAMED])
    if len(names) > _MOST_NAMED:
        listed += f" and {len(names) - _MOST_NAMED} more"
    tell(f"{source}: skipped {len(names)} as {reason}: {listed}")
