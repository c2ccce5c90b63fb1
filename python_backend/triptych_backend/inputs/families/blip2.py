"""BLIP-2: an image is resized to one square, and its tokens come before the BOS and the text."""

from dataclasses import replace
from itertools import dropwhile

from PIL.Image import Image

from triptych_backend.arrays import Floats
from triptych_backend.inputs.families.base import ImageProcessor, PromptLayout
from triptych_backend.inputs.images import to_pixel_values
from triptych_backend.inputs.items import NO_SPAN, Item, Picture
from triptych_backend.inputs.request import Inputs
from triptych_contract.errors import InvalidRequest, quote


class Blip2Layout(PromptLayout):
    def from_processor(self, ids: list[int]) -> list[int]:
        return list(dropwhile(lambda token: token == self.placeholder_id, ids))

    def arrange(self, item: Item, picture: Picture | None, keep: int | None, side: str) -> Item:
        if picture and self.placeholder_id in item.ids:
            token = self.tokenizer.id_to_token(self.placeholder_id) or self.placeholder_id
            raise InvalidRequest(
                f"{item.name} holds {quote(token)}, the image's placeholder; leave it out, since "
                "the image always goes first"
            )
        item = super().arrange(item, picture, keep, side)
        return replace(self._with_bos(item), picture=picture) if picture else item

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


class Blip2Processor(ImageProcessor):
    def preprocess(self, image: Image) -> Floats:
        return to_pixel_values(image, self.vision.pixels)

    def check_preprocess_request(self, inputs: Inputs) -> None:
        given = inputs.one_of("image_files", "ready_pixels")
        if not given or not 1 <= len(inputs.tensors[given]) <= self.max_images:
            raise InvalidRequest(f"give 1 to {self.max_images} image_files or ready_pixels")
