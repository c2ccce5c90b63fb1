"""Two tokenised texts as one item, so that a query is tokenised once for all its documents."""

from functools import cached_property

from tokenizers import Tokenizer

from triptych_backend.inputs.items import NO_SPAN, Item, Span


class PairFormat:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def join(self, first: Item, second: Item) -> Item:
        """Both were tokenised without special tokens."""
        ids: list[int] = []
        spans: list[Span] = []
        segments: list[int] = []
        texts = {}
        for owner, token_id, segment in self._template:
            if owner is None:
                part = Item("", [token_id], spans=[NO_SPAN])
            else:
                part = (first, second)[owner]
                texts[owner] = range(len(ids), len(ids) + len(part.ids))
            ids += part.ids
            spans += part.spans or []
            segments += [segment] * len(part.ids)
        return Item(
            name=f"{first.name} with {second.name}",
            ids=ids,
            texts=(texts[0], texts[1]),
            spans=spans,
            segments=segments,
        )

    @cached_property
    def _template(self) -> list[tuple[int | None, int, int]]:
        """Each special token and each text, as (the text's number or None, id, segment)."""
        probe = self._tokenizer.encode("a", "a")
        template: list[tuple[int | None, int, int]] = []
        for entry in zip(probe.sequence_ids, probe.ids, probe.type_ids, strict=True):
            is_same_text = template and entry[0] is not None and entry[0] == template[-1][0]
            if not is_same_text:
                template.append(entry)
        return template
