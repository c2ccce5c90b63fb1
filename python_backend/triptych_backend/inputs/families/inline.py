"""Prompts that mark where each image goes, as those of chat models do."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from triptych_backend.inputs.families.base import PlacedImages, PromptLayout
from triptych_backend.inputs.items import NO_SPAN, Item, Picture
from triptych_contract.errors import InvalidRequest, quote

# Some of an item's ids, and the image's ids that take their place.
Change = tuple[range, list[int]]


class InlineLayout(PromptLayout):
    """Each placeholder in a prompt is widened to the tokens of the next image.

    With no placeholder, the images go first. Truncation cuts the text around them as one.
    """

    chats_in_questions = False
    ids_hold_image = True

    def widened(self, picture: Picture) -> list[int]:
        """The ids that take the place of the picture's placeholder."""
        assert self.placeholder_id is not None
        return [self.placeholder_id] * picture.num_tokens

    def arrange(self, item: Item, pictures: Sequence[Picture], keep: int | None, side: str) -> Item:
        if not pictures:
            return super().arrange(item, pictures, keep, side)
        changes = self._changes(item, pictures)
        num_text_tokens = len(item.ids) - sum(len(old) for old, _ in changes)
        item = replace(_spliced(item, changes), pictures=tuple(pictures), inline=True)
        return item if keep is None else item.cut(num_text_tokens - keep, side)

    def place_images(self, ids: list[int], num_tokens: int) -> PlacedImages:
        runs = []
        start = 0
        for token, same in groupby(ids):
            stop = start + len(list(same))
            if token == self.placeholder_id:
                runs.append(range(start, stop))
            start = stop
        if sum(map(len, runs)) != num_tokens:
            raise InvalidRequest(
                f"the ids need a placeholder for each of the image's {num_tokens} rows"
            )
        return PlacedImages(ids=ids, runs=runs)

    def _changes(self, item: Item, pictures: Sequence[Picture]) -> list[Change]:
        places = [at for at, token in enumerate(item.ids) if token == self.placeholder_id]
        if not places:
            start = item.texts[0].start
            ids = [token for picture in pictures for token in self.widened(picture)]
            return [(range(start, start), ids)]
        if len(places) == len(pictures):
            pairs = zip(places, pictures, strict=True)
            return [(range(at, at + 1), self.widened(one)) for at, one in pairs]
        # The prompt may come from transformers' processor, which has already widened it.
        num_tokens = sum(picture.num_tokens for picture in pictures)
        may_be_more = not all(picture.is_measured for picture in pictures)
        if len(places) == num_tokens or (may_be_more and len(places) > num_tokens):
            start, stop = places[0], places[-1] + 1
            return [(range(start, stop), item.ids[start:stop])]
        assert self.placeholder_id is not None
        mark = quote(self.tokenizer.id_to_token(self.placeholder_id))
        raise InvalidRequest(
            f"{item.name} holds {len(places)} of {mark}, and the number of images is "
            f"{len(pictures)}; each marks the place of one image"
        )


def _spliced(item: Item, changes: Sequence[Change]) -> Item:
    """With the changes made. The item's texts are then the parts of its text around them."""
    old_spans = item.spans or [NO_SPAN] * len(item.ids)
    ids: list[int] = []
    spans = []
    texts = []
    done = 0
    start = item.texts[0].start
    for old, new in changes:
        shift = len(ids) - done
        texts.append(range(min(start, old.start) + shift, old.start + shift))
        start = old.stop
        ids += item.ids[done : old.start] + new
        spans += old_spans[done : old.start] + [NO_SPAN] * len(new)
        done = old.stop
    shift = len(ids) - done
    texts.append(range(start + shift, max(start, item.texts[-1].stop) + shift))
    return replace(
        item,
        ids=ids + item.ids[done:],
        texts=tuple(texts),
        spans=None if item.spans is None else spans + old_spans[done:],
        segments=None,
    )
