"""A client command's progress on standard error, which leaves standard output to its results."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

_console = Console(stderr=True, highlight=False, soft_wrap=True)
_LOG_EVERY_S = 15


def one_line(text: str) -> str:
    """A tab, a line break or a terminal's escape in a text must not pass for our own."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def say(message: str) -> None:
    _console.print(one_line(message), markup=False, emoji=False)


@contextmanager
def counting(description: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yields a call that counts finished items: on a bar, or in a log a line now and then."""
    if _console.is_terminal:
        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        # Results that go to the same terminal are printed above the bar.
        with Progress(*columns, console=_console, redirect_stdout=sys.stdout.isatty()) as bar:
            task = bar.add_task(description, total=total)
            yield lambda count: bar.advance(task, count)
        return
    done, last = 0, time.monotonic()

    def advance(count: int) -> None:
        nonlocal done, last
        done += count
        if time.monotonic() - last > _LOG_EVERY_S:
            say(f"{description}: {done}" + (f"/{total}" if total else ""))
            last = time.monotonic()

    yield advance
