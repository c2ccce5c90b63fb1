"""Making an index, or bringing one up to date. The old file stays until the new one is whole."""

from dataclasses import dataclass
from pathlib import Path

from triptych.bulk.reading import STDIN, RowSource
from triptych.bulk.replacing import Replacement
from triptych.bulk.rows import Row
from triptych.client import Client
from triptych.index import paths
from triptych.index.embedding import Embedder, Tally
from triptych.index.journal import Journal, open_journal
from triptych.index.layout import FORMAT, EmbedOptions, Facts, Recipe
from triptych.index.reading import UnreadableIndex, open_index
from triptych.index.writing import write_index
from triptych.progress import say
from triptych_contract.errors import TriptychError


@dataclass(frozen=True)
class _OldIndex:
    source: str | None
    num_rows: int


def build_index(
    client: Client,
    model: str,
    source: RowSource | list[Row],
    out: Path,
    options: EmbedOptions,
    *,
    rebuild: bool = False,
) -> bool:
    """True if every row has its vector. With `rebuild`, nothing is taken from an existing `out`."""
    info = client.model(model)
    recipe = Recipe(export_id=info.export_id, options=options)
    replacement = Replacement(out)
    target = out.resolve() if out.is_symlink() else out
    folder = paths.folder_of(out)
    if not folder.is_dir():
        raise TriptychError(f"cannot write {out}: there is no folder {folder}")
    stored_source = None
    if isinstance(source, RowSource) and source.path != STDIN:
        stored_source = paths.to_stored(source.path, folder)

    with open_journal(target, recipe, rebuild) as journal:
        old = None if rebuild else _take_over(out, recipe, journal)
        if journal.has_work:
            say(f"Resuming {out}")
        if not info.compares:
            say(f"{model} was not trained to compare, so a search needs --method cosine")
        embedder = Embedder(client, info, options, journal, folder)
        embedder.run(source)
        _refuse_an_empty_index(embedder.tally, source)

        is_same_input = old and stored_source and old.source == stored_source
        if old and not is_same_input and not journal.shares_an_item_with_the_old_index():
            raise TriptychError(
                f"{out} was made from another input, and all of its {old.num_rows} rows would be "
                "dropped; choose another --out, or pass --rebuild to replace it"
            )
        facts = Facts(
            format=FORMAT,
            model=model,
            recipe=recipe,
            folder=str(folder.resolve()),
            source=stored_source,
            columns=embedder.survey.columns(),
        )
        with replacement.open() as file:
            write_index(file, journal, embedder.survey, facts)
        replacement.commit()
    _report(out, embedder.tally, facts, old)
    return not embedder.tally.failed


def _take_over(out: Path, recipe: Recipe, journal: Journal) -> _OldIndex | None:
    if not out.is_file() or not out.stat().st_size:
        return None
    remedy = "choose another --out, or pass --rebuild to replace it"
    try:
        with open_index(out) as index:
            if index.facts.recipe != recipe:
                raise TriptychError(
                    f"{out} was made by {index.facts.model} with "
                    f"{index.facts.recipe.difference_from(recipe)}, and their vectors cannot be "
                    f"mixed; {remedy}"
                )
            journal.take_over(index)
            return _OldIndex(source=index.facts.source, num_rows=index.num_rows)
    except UnreadableIndex as error:
        raise TriptychError(f"{error}; {remedy}") from error


def _refuse_an_empty_index(tally: Tally, source: object) -> None:
    """An unmounted disk or a wrong option must not replace a good index."""
    if not tally.rows:
        raise TriptychError(f"{source} has no text or picture in it")
    if tally.failed == tally.rows:
        raise TriptychError(f"every row failed, so nothing is written; {tally.first_error}")


def _report(out: Path, tally: Tally, facts: Facts, old: _OldIndex | None) -> None:
    for column in facts.columns:
        if column.stored_name != column.name:
            say(f"The input's column {column.name!r} is stored as {column.stored_name!r}")
    if len(tally.kinds) > 1:
        kinds = " and ".join(f"{count} {kind}" for kind, count in tally.kinds.items())
        say(f"{out} mixes {kinds}, and a query tends to score its own kind higher")
    before = f" (it had {old.num_rows})" if old else ""
    say(
        f"{out} has {tally.rows} rows{before}: "
        f"{tally.embedded} embedded, {tally.reused} reused, {tally.failed} failed"
    )
