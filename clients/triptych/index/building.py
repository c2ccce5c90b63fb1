"""Making an index, or bringing one up to date. The old file stays until the new one is whole."""

from dataclasses import dataclass
from pathlib import Path

from triptych.bulk.reading import STDIN, RowSource
from triptych.bulk.replacing import Replacement
from triptych.bulk.rows import Row
from triptych.client import Client
from triptych.index import paths
from triptych.index.embedding import Counts, Embedder
from triptych.index.journal import Journal, open_journal
from triptych.index.layout import FORMAT, EmbeddingConfig, EmbedOptions, Facts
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
    config = EmbeddingConfig(export_id=info.export_id, options=options)
    replacement = Replacement(out)
    target = out.resolve() if out.is_symlink() else out
    folder = paths.folder_of(out)
    if not folder.is_dir():
        raise TriptychError(f"cannot write {out}: there is no folder {folder}")
    stored_source = None
    if isinstance(source, RowSource) and source.path != STDIN:
        stored_source = paths.to_stored(source.path, folder)

    with open_journal(target, config, rebuild) as journal:
        old = None if rebuild else _take_over(out, config, journal)
        if journal.has_work:
            say(f"Resuming {out}")
        if not info.compares:
            say(f"{model} was not trained to compare, so a search needs --method cosine")
        embedder = Embedder(client, info, options, journal, folder)
        embedder.run(source)
        _refuse_an_empty_index(embedder.counts, source)

        is_same_input = old and stored_source and old.source == stored_source
        if old and not is_same_input and journal.drops_most_of_the_old_index():
            raise TriptychError(
                f"{out} was made from another input, and most of its {old.num_rows} rows would be "
                "dropped; choose another --out, or pass --rebuild to replace it"
            )
        facts = Facts(
            format=FORMAT,
            model=model,
            config=config,
            folder=str(folder.resolve()),
            source=stored_source,
            columns=embedder.survey.columns(),
        )
        with replacement.open() as file:
            write_index(file, journal, embedder.survey, facts)
        replacement.commit()
    _report(out, embedder.counts, facts, old)
    return not embedder.counts.failed


def _take_over(out: Path, config: EmbeddingConfig, journal: Journal) -> _OldIndex | None:
    if not out.is_file() or not out.stat().st_size:
        return None
    remedy = "choose another --out, or pass --rebuild to replace it"
    try:
        with open_index(out) as index:
            if index.facts.config != config:
                raise TriptychError(
                    f"{out} was made by {index.facts.model} with "
                    f"{index.facts.config.difference_from(config)}, and their vectors cannot be "
                    f"mixed; {remedy}"
                )
            journal.take_over(index)
            return _OldIndex(source=index.facts.source, num_rows=index.num_rows)
    except UnreadableIndex as error:
        raise TriptychError(f"{error}; {remedy}") from error


def _refuse_an_empty_index(counts: Counts, source: object) -> None:
    """An unmounted disk or a wrong option must not replace a good index."""
    if not counts.rows:
        raise TriptychError(f"{source} has no text or picture in it")
    if counts.failed == counts.rows:
        raise TriptychError(f"every row failed, so nothing is written; {counts.first_error}")


def _report(out: Path, counts: Counts, facts: Facts, old: _OldIndex | None) -> None:
    for column in facts.columns:
        if column.stored_name != column.name:
            say(f"The input's column {column.name!r} is stored as {column.stored_name!r}")
    if len(counts.kinds) > 1:
        kinds = " and ".join(f"{count} {kind}" for kind, count in counts.kinds.items())
        say(f"{out} mixes {kinds}, and a query tends to score its own kind higher")
    before = f" (it had {old.num_rows})" if old else ""
    say(
        f"{out} has {counts.rows} rows{before}: "
        f"{counts.embedded} embedded, {counts.reused} reused, {counts.failed} failed"
    )
