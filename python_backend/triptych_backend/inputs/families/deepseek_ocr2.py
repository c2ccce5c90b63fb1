"""DeepSeek-OCR-2: a page is some tiles and then a view of all of it, by transformers' rules.

A prompt has one BOS and then the text, in which `<image>` is widened to the page's tokens.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice, takewhile
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt
from PIL import Image

from triptych_backend.arrays import Floats
from triptych_backend.inputs.families.base import ImageProcessor
from triptych_backend.inputs.families.inline import InlineLayout
from triptych_backend.inputs.images import normalised
from triptych_backend.inputs.items import NO_SPAN, Item, Picture
from triptych_backend.inputs.request import Inputs
from triptych_contract.errors import InvalidRequest
from triptych_contract.manifest import VisionSpec
from triptych_contract.pixels import Preprocessing, Tiling
from triptych_contract.vision_families import DEEPSEEK_OCR2, PAGE_GRAPHS

if TYPE_CHECKING:
    from triptych_backend.runtime.loading import Loader

Bytes = npt.NDArray[np.uint8]


class PageLayout(InlineLayout):
    image_mark = "<image>\n"

    def arrange(self, item: Item, pictures: Sequence[Picture], keep: int | None, side: str) -> Item:
        item = self._with_page(item, pictures[0] if pictures else None)
        if keep is None:
            return item
        num_image_tokens = sum(picture.num_tokens for picture in pictures)
        return item.cut(len(item.ids) - num_image_tokens - keep, side)

    def _with_page(self, item: Item, picture: Picture | None) -> Item:
        """Only the text after the image can be cut. With no placeholder, the image goes first."""
        assert self.bos_id is not None
        assert self.placeholder_id is not None
        places = [at for at, token in enumerate(item.ids) if token == self.placeholder_id]
        num_bos = len(list(takewhile(lambda token: token == self.bos_id, item.ids)))
        start = places[0] if places else num_bos
        stop = places[-1] + 1 if places else num_bos
        if places and not picture:
            raise InvalidRequest(f"{item.name} holds <image>, and the request has no image")
        # Ids may come from transformers' processor, which has already widened it.
        is_widened = item.spans is None and len(places) == stop - start
        if len(places) > 1 and not is_widened:
            raise InvalidRequest(
                f"{item.name} holds <image> more than once; a prompt takes one image"
            )
        num_tokens = picture.num_tokens if picture else 0
        head = [self.bos_id, *item.ids[num_bos:start], *[self.placeholder_id] * num_tokens]
        spans = item.spans
        if spans is not None:
            spans = [NO_SPAN, *spans[num_bos:start], *[NO_SPAN] * num_tokens, *spans[stop:]]
        shift = len(head) - stop
        texts = tuple(
            range(max(text.start, stop) + shift, max(text.stop, stop) + shift)
            for text in item.texts
        )
        return Item(
            name=item.name,
            ids=head + item.ids[stop:],
            texts=texts,
            spans=spans,
            pictures=(picture,) if picture else (),
            inline=True,
        )


class PageProcessor(ImageProcessor):
    max_images = 1

    def __init__(self, vision: VisionSpec) -> None:
        super().__init__(vision)
        assert vision.tiling
        self._tiling = vision.tiling

    def preprocess(self, image: Image.Image, options: Inputs) -> Bytes:
        return to_page(image, self.vision.pixels, self._tiling)

    def from_file(self, file: bytes, detail: str) -> Picture:
        return Picture(file=file, num_tokens=self.vision.rows_per_image, is_measured=False)

    def measured(self, picture: Picture, preprocessed: Bytes) -> Picture:
        tiles, _ = from_page(preprocessed, self.vision.pixels, self._tiling)
        num_tokens = self.vision.rows_per_image + len(tiles) * self._tiling.rows_per_tile
        return replace(picture, num_tokens=num_tokens, is_measured=True)

    def check_request(self, inputs: Inputs) -> None:
        inputs.refuse(["pixel_values"], "a page has tiles too; send image or image_embeds")

    def check_preprocess_request(self, inputs: Inputs) -> None:
        if "ready_pixels" in inputs or len(inputs.tensors.get("image_files", ())) != 1:
            raise InvalidRequest("give one page in image_files")

    def load_encoder(self, loader: "Loader") -> "PageEncoder":
        return PageEncoder(loader, self.vision.pixels, self._tiling)


class PageEncoder:
    """DeepEncoder V2. All the pages' tiles share batches, and so do their views."""

    def __init__(self, loader: "Loader", preprocessing: Preprocessing, tiling: Tiling) -> None:
        self._preprocessing = preprocessing
        self._tiling = tiling
        sides = {"tile": tiling.tile_size, "view": preprocessing.size}
        self._graphs = {
            kind: loader.chain(PAGE_GRAPHS[kind], (3, side, side)) for kind, side in sides.items()
        }
        self._num_batches = 0

    def __call__(self, items: Sequence[Bytes]) -> list[Floats]:
        """For each page, the queries' outputs [tokens, width]: its tiles', then its view's."""
        pages = [from_page(page, self._preprocessing, self._tiling) for page in items]
        tile_outputs = iter(self._run("tile", [tile for tiles, _ in pages for tile in tiles]))
        view_outputs = self._run("view", [view for _, (view,) in pages])
        return [
            np.concatenate([*islice(tile_outputs, len(tiles)), view_output])
            for (tiles, _), view_output in zip(pages, view_outputs, strict=True)
        ]

    def warm_up(self) -> None:
        """A device has already run the graphs to capture them, and a page takes the CPU seconds."""

    def metrics(self) -> dict[str, int]:
        return {"page_batches_total": self._num_batches}

    def _run(self, kind: str, pictures: Sequence[Bytes]) -> list[Floats]:
        outputs: list[Floats] = []
        for first in range(0, len(pictures), DEEPSEEK_OCR2.max_batch):
            batch = pictures[first : first + DEEPSEEK_OCR2.max_batch]
            pixels = np.stack([normalised(picture, self._preprocessing) for picture in batch])
            outputs += list(self._graphs[kind](pixels))
            self._num_batches += 1
        return outputs


def grid_for(width: int, height: int, tiling: Tiling) -> tuple[int, int]:
    """Tiles across and down. Of grids equally near in shape, the largest that is half filled."""
    if max(width, height) <= tiling.tile_size:
        return 0, 0
    best = (1, 1)
    least_gap = float("inf")
    for count in range(tiling.least_tiles, tiling.most_tiles + 1):
        half_filled = 2 * width * height > count * tiling.tile_size**2
        for across in range(1, count + 1):
            down, rest = divmod(count, across)
            if rest:
                continue
            gap = abs(width / height - across / down)
            if gap < least_gap or (gap == least_gap and half_filled):
                best = (across, down)
                least_gap = gap
    return best


def to_page(image: Image.Image, preprocessing: Preprocessing, tiling: Tiling) -> Bytes:
    """An RGB image -> the bytes of its tiles, and then of its view."""
    resample = Image.Resampling(preprocessing.resample)
    side = preprocessing.size
    scale = side / max(image.size)
    width, height = (max(1, round(length * scale)) for length in image.size)
    view = Image.new("RGB", (side, side), tuple(tiling.background))
    view.paste(image.resize((width, height), resample), ((side - width) // 2, (side - height) // 2))
    parts = [np.asarray(view).ravel()]
    across, down = grid_for(image.width, image.height, tiling)
    if across:
        tile = tiling.tile_size
        squashed = np.asarray(image.resize((across * tile, down * tile), resample))
        parts.insert(0, squashed.reshape(down, tile, across, -1).swapaxes(1, 2).ravel())
    return np.concatenate(parts)


def from_page(page: Bytes, preprocessing: Preprocessing, tiling: Tiling) -> tuple[Bytes, Bytes]:
    """Tiles [n, size, size, 3], and the view [1, size, size, 3]."""
    side, tile = preprocessing.size, tiling.tile_size
    count, rest = divmod(len(page) - 3 * side**2, 3 * tile**2)
    if rest or not 0 <= count <= tiling.most_tiles:
        raise InvalidRequest(f"page has {len(page)} bytes, which are not some tiles and a view")
    cut = count * 3 * tile**2
    return page[:cut].reshape(count, tile, tile, 3), page[cut:].reshape(1, side, side, 3)
