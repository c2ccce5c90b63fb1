"""Which of a table's columns, or of an object's keys, hold what."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from triptych.bulk.rows import Row
from triptych_contract.errors import TriptychError, quote
from triptych_readers.tables import folded

# The first of each wins over the others. Two of the others are ambiguous.
_NAMES = {
    "text": ("text", "prompt", "input", "text_input", "sentence", "content", "query", "question"),
    "image": ("image", "file_name"),
    "id": ("id",),
}
PAIRS = ("text_pair", "pair")
DOCUMENTS = (*PAIRS, "document", "passage")


@dataclass(frozen=True)
class Columns:
    """`text_column` is the user's choice. Images' paths start from `folder`.

    `pairs` has the names for a second text, where the command takes one.
    """

    folder: Path
    text_column: str | None = None
    pairs: tuple[str, ...] = ()
    images: bool = True

    @property
    def names(self) -> dict[str, tuple[str, ...]]:
        names = _NAMES | {"pair": self.pairs} | ({} if self.images else {"image": ()})
        if self.text_column is None:
            return names
        own = folded(self.text_column)
        return {role: tuple(n for n in some if n != own) for role, some in names.items()} | {
            "text": (own,)
        }

    @property
    def is_exact(self) -> bool:
        return self.text_column is not None

    def is_header(self, cells: Iterable[str]) -> bool:
        names = self.names
        roles = names.keys() - {"id"} if self.text_column is None else ["text"]
        return any(folded(cell) in names[role] for cell in cells for role in roles)

    def roles(self, header: list[str]) -> dict[str, int]:
        found: dict[str, int] = {}
        present = set(map(folded, header))
        names = self.names
        scores = self.pairs == DOCUMENTS and self.text_column is None
        if scores and present & {"query", "text", *DOCUMENTS} == {"query", "text"}:
            names |= {"text": ("query",), "pair": ("text",)}  # Beside a query, it is the document.
        for role, some in names.items():
            places = [at for at, cell in enumerate(header) if folded(cell) in some]
            places = [at for at in places if folded(header[at]) == some[0]] or places
            if len(places) > 1:
                both = " and ".join(quote(header[at]) for at in places)
                advice = "choose with --column" if role == "text" else "rename one"
                raise TriptychError(f"{both} could each be the {role}; {advice}")
            if places:
                found[role] = places[0]
        return found

    def ambiguous_choice(self, header: list[str], roles: dict[str, int]) -> str | None:
        """The text's column, if it is not named `text` and another could have been meant."""
        if self.is_exact or "text" not in roles or len(header) == len(roles):
            return None
        name = header[roles["text"]]
        return None if folded(name) == "text" else name.strip()

    def missing(self, seen: object) -> str:
        if self.text_column is not None:
            return f"there is no column {quote(self.text_column)} in {quote(seen, 120)}"
        return f"no column is named text or image in {quote(seen, 120)}; name one with --column"

    def row(self, cells: Mapping[str, object], roles: Mapping[str, int], line: int) -> Row:
        """From a record's cells by name, and the places among them that `roles` found."""
        names = list(cells)
        values = {role: cells[names[at]] for role, at in roles.items()}
        others = dict(cells)
        for role in ("text", "image"):
            if role in roles and folded(names[roles[role]]) == role:
                del others[names[roles[role]]]
        texts = {}
        for role in ("text", "image", "pair"):
            value = values.get(role)
            if value is not None and type(value) not in (str, int, float):
                fault = f"the {role} is {quote(value)}"
                return Row(id=values.get("id"), line=line, error=fault, columns=others)
            if value is not None and str(value).strip():
                texts[role] = str(value)
        image = self.folder / texts["image"].strip() if "image" in texts else None
        error = None if texts else "the row has no text"
        if "pair" in values and "pair" not in texts:
            error = "the row has no second text"
        return Row(
            text=texts.get("text"),
            image=image,
            pair=texts.get("pair"),
            id=values.get("id"),
            line=line,
            error=error,
            columns=others,
        )


def distinct_names(header: list[str]) -> list[str]:
    """A header may leave a name out or repeat one. Such a column is named by its place too."""
    given = [cell.strip() for cell in header]
    names: list[str] = []
    for number, name in enumerate(given, 1):
        if not name or name in names:
            name = f"{name or 'column'}_{number}"
            while name in given or name in names:
                name += "_"
        names.append(name)
    return names
