"""BLIP-2: an image is resized to one square, and its tokens come before the BOS and the text."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import dropwhile

from triptych_backend.inputs.families.base import PromptLayout
from triptych_backend.inputs.items import NO_SPAN, Item, Picture
from triptych_contract.errors import InvalidRequest, quote


class Blip2Layout(PromptLayout):
    def from_processor(self, ids: list[int]) -> list[int]:
        return list(dropwhile(lambda token: token == self.placeholder_id, ids))

    def arrange(self, item: Item, pictures: Sequence[Picture], keep: int | None, side: str) -> Item:
        if pictures and self.placeholder_id in item.ids:
            token = self.tokenizer.id_to_token(self.placeholder_id) or self.placeholder_id
            raise InvalidRequest(
                f"{item.name} holds {quote(token)}, the image's placeholder; leave it out, since "
                "the image always goes first"
            )
        item = super().arrange(item, pictures, keep, side)
        return replace(self._with_bos(item), pictures=tuple(pictures)) if pictures else item

    def _with_bos(self, item: Item) -> Item:
        """The BOS is no part of the item's text, so that it is never cut."""
        if self.bos_id is None:
            return item
        if item.ids[:1] == [self.bos_id]:
            first, *others = item.texts
            if first.start == 0:
                first = first[1:]
            return replace(item, texts=(first, *others))
        return replace(
            item,
            ids=[self.bos_id, *item.ids],
            texts=tuple(range(text.start + 1, text.stop + 1) for text in item.texts),
            spans=None if item.spans is None else [NO_SPAN, *item.spans],
            segments=None,
        )


class InstructedLayout(Blip2Layout):
    """InstructBLIP's Q-Former reads the prompt too, so the picture takes its text along."""

    chats_in_questions = False

    def pictures_of(self, item: Item) -> Sequence[Picture]:
        instruction = item.text
        if instruction is None or item.is_cut:
            instruction = self.tokenizer.decode(item.ids)
        return [replace(one, instruction=instruction) for one in item.pictures]
