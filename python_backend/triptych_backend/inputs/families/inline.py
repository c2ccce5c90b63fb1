"""Prompts that mark where each image goes, as those of chat models do."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from triptych_backend.inputs.families.base import PlacedImages, PromptLayout
from triptych_backend.inputs.items import NO_SPAN, Item, Picture
from triptych_contract.errors import InvalidRequest, quote


class InlineLayout(PromptLayout):
    """Each placeholder in a prompt is widened to the tokens of the next image.

    With no placeholder, the images go first. Only the text after the last image can be cut.
    """

    chats_in_questions = False
    ids_hold_image = True

    def widened(self, picture: Picture) -> list[int]:
        """The ids that take the place of the picture's placeholder."""
        assert self.placeholder_id is not None
        return [self.placeholder_id] * picture.num_tokens

    def arrange(self, item: Item, pictures: Sequence[Picture], keep: int | None, side: str) -> Item:
        if pictures:
            item = replace(self._widened(item, pictures), pictures=tuple(pictures), inline=True)
        if keep is None:
            return item
        num_image_tokens = sum(picture.num_tokens for picture in pictures)
        return item.cut(len(item.ids) - num_image_tokens - keep, side)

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

    def _widened(self, item: Item, pictures: Sequence[Picture]) -> Item:
        places = [at for at, token in enumerate(item.ids) if token == self.placeholder_id]
        if not places:
            start = item.texts[0].start
            ids = [token for picture in pictures for token in self.widened(picture)]
            return _spliced(item, [(range(start, start), ids)])
        if len(places) == len(pictures):
            pairs = zip(places, pictures, strict=True)
            return _spliced(item, [(range(at, at + 1), self.widened(one)) for at, one in pairs])
        # The prompt may come from transformers' processor, which has already widened it.
        num_tokens = sum(picture.num_tokens for picture in pictures)
        may_be_more = not all(picture.is_measured for picture in pictures)
        if len(places) == num_tokens or (may_be_more and len(places) > num_tokens):
            return _spliced(item, [(range(places[-1] + 1, places[-1] + 1), [])])
        assert self.placeholder_id is not None
        mark = quote(self.tokenizer.id_to_token(self.placeholder_id))
        raise InvalidRequest(
            f"{item.name} holds {len(places)} of {mark}, and the number of images is "
            f"{len(pictures)}; each marks the place of one image"
        )


def _spliced(item: Item, changes: Sequence[tuple[range, list[int]]]) -> Item:
    """With each range of the ids replaced. The item's texts then begin after the last of them."""
    old_spans = item.spans or [NO_SPAN] * len(item.ids)
    ids = []
    spans = []
    done = 0
    for old, new in changes:
        ids += item.ids[done : old.start] + new
        spans += old_spans[done : old.start] + [NO_SPAN] * len(new)
        done = old.stop
    shift = len(ids) - done
    texts = [range(max(one.start, done) + shift, max(one.stop, done) + shift) for one in item.texts]
    return replace(
        item,
        ids=ids + item.ids[done:],
        texts=tuple(texts),
        spans=None if item.spans is None else spans + old_spans[done:],
        segments=None,
    )
