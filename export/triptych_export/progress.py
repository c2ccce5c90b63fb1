"""Progress on standard error: a bar on a terminal, a line now and then in a log."""

import time
from collections.abc import Collection, Iterator
from typing import TypeVar

from rich.console import Console
from rich.markup import escape
from rich.progress import track as bar

Item = TypeVar("Item")
_console = Console(stderr=True, highlight=False, soft_wrap=True)
_LOG_EVERY_S = 15


def say(message: str) -> None:
    _console.print(message, markup=False, emoji=False)


def track(items: Collection[Item], description: str) -> Iterator[Item]:
    if _console.is_terminal:
        yield from bar(items, escape(description), total=len(items), console=_console)
        return
    say(description)
    last = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - last > _LOG_EVERY_S:
            say(f"{description}: {done}/{len(items)}")
            last = time.monotonic()
        yield item
