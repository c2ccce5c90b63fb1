"""A command's rows, through the server and into its output."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from triptych.bulk.asking import Asker
from triptych.bulk.reading import RowSource
from triptych.bulk.resuming import Output
from triptych.bulk.rows import Row
from triptych.bulk.writing import Printer, Result
from triptych.progress import counting, say
from triptych_contract.errors import TriptychError

_MOST_FIRST_FAILURES = 100

Answers = list[tuple[Row, Result | str]]


def run(
    asker: Asker[Result],
    command: str,
    source: RowSource | list[Row],
    out: Path | None,
    as_json: bool,
) -> bool:
    """True if every row got its result.

    `command` and the export are all that decides the results, beside the rows.
    """
    total = len(source) if isinstance(source, list) else source.count()
    rows = iter(source)
    printer = Printer(as_json)
    label = "" if isinstance(source, list) else source
    with ExitStack() as stack:
        output = None
        if out:
            output = stack.enter_context(closing(Output(out, command, asker.export_id, rows)))
        done, failed = (output.num_done, output.num_failed) if output else (0, 0)
        if done:
            say(f"Resuming {out} after {done} rows")
        advance = stack.enter_context(counting("Rows", total)) if label else lambda _: None
        advance(done)
        answered = asker.answer(rows)
        for answers in answered if done or not label else _unless_all_fail(answered, label):
            for row, result in answers:
                if isinstance(result, str):
                    if total == 1 and not label:
                        raise TriptychError(result)
                    say(f"error: {row.where(done, label)}: {result}")
                    failed += 1
                if output:
                    output.add(row, _place(done, row), result)
                else:
                    printer.write(_place(done, row), result)
                done += 1
            printer.settle()
            advance(len(answers))
        if not done:
            raise TriptychError(f"{source} has no text or picture in it")
        if output:
            output.finish()
    if failed:
        say(f"{failed} of {done} rows failed")
    return not failed


def _unless_all_fail(answered: Iterator[Answers], label: object) -> Iterator[Answers]:
    """Then the fault is the command's, and an older output must not be replaced by errors."""
    held: Answers = []
    for answers in answered:
        held += answers
        if not all(isinstance(result, str) for _, result in answers):
            yield held
            yield from answered
            return
        if len(held) >= _MOST_FIRST_FAILURES:
            break
    if held:
        row, error = held[0]
        first = f"line {row.line}" if row.line else row.image
        raise TriptychError(f"the first {len(held)} rows of {label} all failed; {first}: {error}")


def _place(index: int, row: Row) -> dict[str, Any]:
    known = {"line": row.line, "id": row.id, "image": row.image and str(row.image)}
    return {"index": index} | {key: value for key, value in known.items() if value is not None}
