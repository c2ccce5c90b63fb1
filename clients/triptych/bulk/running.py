"""A command's rows, through the server and into its output."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from triptych.bulk.ordered import in_order
from triptych.bulk.reading import RowSource
from triptych.bulk.resuming import Output
from triptych.bulk.rows import Row
from triptych.bulk.writing import Printer, Result
from triptych.progress import counting, say
from triptych.renaming import for_the_command_line
from triptych_contract.errors import ExportChanged, InvalidItem, NotFinite, TriptychError

_MOST_IMAGES = 8
_MOST_FIRST_FAILURES = 100

# Gives a result for each of some rows of one shape, from the export with this id.
Ask = Callable[[Sequence[Row], str], Sequence[Result]]
Answers = list[tuple[Row, Result | str]]


@dataclass(frozen=True)
class BulkJob:
    """`command` and the export are all that decides the results, beside the rows."""

    command: str
    export_id: str
    ask: Ask
    batch_size: int
    concurrency: int


def run(job: BulkJob, source: RowSource | list[Row], out: Path | None, as_json: bool) -> bool:
    """True if every row got its result."""
    total = len(source) if isinstance(source, list) else source.count()
    rows = iter(source)
    printer = Printer(as_json)
    label = "" if isinstance(source, list) else source
    with ExitStack() as stack:
        output = None
        if out:
            output = stack.enter_context(closing(Output(out, job.command, job.export_id, rows)))
        done, failed = (output.num_done, output.num_failed) if output else (0, 0)
        if done:
            say(f"Resuming {out} after {done} rows")
        advance = stack.enter_context(counting("Rows", total)) if label else lambda _: None
        advance(done)
        answered = in_order(partial(_answers, job), _batches(rows, job), job.concurrency)
        for answers in answered if done or not label else _unless_all_fail(answered, label):
            for row, result in answers:
                if isinstance(result, str):
                    if total == 1 and not label:
                        raise TriptychError(result)
                    say(f"error: {_where(row, done, label)}: {result}")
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


def _where(row: Row, index: int, label: object) -> str:
    if row.line:
        return f"{label}, line {row.line}" if label else f"line {row.line}"
    return str(row.image or f"item {index}")


def _place(index: int, row: Row) -> dict[str, Any]:
    known = {"line": row.line, "id": row.id, "image": row.image and str(row.image)}
    return {"index": index} | {key: value for key, value in known.items() if value is not None}


def _batches(rows: Iterable[Row], job: BulkJob) -> Iterator[list[Row]]:
    for (_, no_image, *_), alike in groupby(rows, lambda row: row.shape):
        size = job.batch_size if no_image else min(job.batch_size, _MOST_IMAGES)
        while batch := list(islice(alike, size)):
            yield batch


def _answers(job: BulkJob, rows: Sequence[Row]) -> Answers:
    """A batch that is refused for an item is divided until the rows at fault stand alone."""
    if rows[0].error:
        return [(row, row.error or "") for row in rows]
    try:
        return list(zip(rows, job.ask(rows, job.export_id), strict=True))
    except ExportChanged as error:
        raise TriptychError(
            f"the server now has another export of this model than {job.export_id}, which the run "
            "began with; their results cannot be mixed, so the run has stopped"
        ) from error
    except (InvalidItem, NotFinite) as error:
        if len(rows) == 1:
            return [(rows[0], for_the_command_line(error))]
        index = error.index
    if index is None:
        half = len(rows) // 2
        parts = [rows[:half], rows[half:]]
    else:
        parts = [rows[:index], rows[index : index + 1], rows[index + 1 :]]
    return [answer for part in parts if part for answer in _answers(job, part)]
