"""Idefics3 and SmolVLM: an image is a grid of tiles and a view of all of it, or the view alone.

The sizes are worked out as transformers' processor does it, roundings included.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt
from PIL import Image

from triptych_backend.arrays import Floats, Tensors
from triptych_backend.inputs.families.base import ImageProcessor
from triptych_backend.inputs.families.inline import InlineLayout
from triptych_backend.inputs.images import normalised
from triptych_backend.inputs.items import Picture
from triptych_backend.inputs.request import Inputs
from triptych_contract.errors import InvalidRequest
from triptych_contract.manifest import VisionSpec
from triptych_contract.vision_families import IDEFICS3

if TYPE_CHECKING:
    from triptych_backend.runtime.loading import Loader

Bytes = npt.NDArray[np.uint8]
_AROUND = "<fake_token_around_image>"
_GRID_BYTES = 2


class TileLayout(InlineLayout):
    def widened(self, picture: Picture) -> list[int]:
        num_down, num_across = picture.grid
        assert self.placeholder_id is not None
        mark = self.tokenizer.id_to_token(self.placeholder_id)
        assert mark
        placeholders = mark * (picture.num_tokens // (1 + num_down * num_across))
        text = ""
        for row in range(1, num_down + 1):
            for column in range(1, num_across + 1):
                text += f"{_AROUND}<row_{row}_col_{column}>{placeholders}"
            text += "\n"
        if text:
            text += "\n"
        text += f"{_AROUND}<global-img>{placeholders}{_AROUND}"
        (encoding,) = self.tokenizer.encode_batch_fast([text], add_special_tokens=False)
        ids: list[int] = encoding.ids
        return ids


class TileProcessor(ImageProcessor):
    max_images = 1

    def __init__(self, vision: VisionSpec) -> None:
        super().__init__(vision)
        assert vision.splitting
        self._splitting = vision.splitting

    def from_file(self, file: bytes, detail: str) -> Picture:
        splits = self._splitting.by_default if detail == "auto" else detail != "low"
        num_tokens = self.vision.rows_per_image
        return Picture(file=file, num_tokens=num_tokens, splits=splits, is_measured=not splits)

    def from_embeds(self, embeds: Floats) -> Picture:
        if len(embeds) != self.vision.rows_per_image:
            raise InvalidRequest(
                f"image_embeds has {len(embeds)} rows, and must have the "
                f"{self.vision.rows_per_image} that detail low gives, since rows cannot say how "
                "tiles lie; for more detail, send image"
            )
        return super().from_embeds(embeds)

    def measuring_inputs(self) -> Tensors:
        return {"grid_only": np.array([True])}

    def measured(self, picture: Picture, preprocessed: Bytes) -> Picture:
        num_down, num_across = preprocessed[:_GRID_BYTES].tolist()
        num_tokens = self.vision.rows_per_image * (1 + num_down * num_across)
        return replace(
            picture, num_tokens=num_tokens, grid=(num_down, num_across), is_measured=True
        )

    def preprocess(self, image: Image.Image, options: Inputs) -> Bytes:
        side = self.vision.pixels.size
        scaled_size = _scaled(image.size, self._splitting.longest_edge)
        grid = (0, 0)
        if options.flag("split_image", default=self._splitting.by_default):
            grid = _grid(scaled_size, side)
        parts = [np.array(grid, np.uint8)]
        if options.flag("grid_only"):
            return parts[0]
        resample = Image.Resampling(self.vision.pixels.resample)
        image = image.resize(scaled_size, resample)
        num_down, num_across = grid
        if num_down:
            image = image.resize((num_across * side, num_down * side), resample)
            tiles = np.asarray(image).reshape(num_down, side, num_across, -1).swapaxes(1, 2)
            parts.append(tiles.ravel())
        parts.append(np.asarray(image.resize((side, side), resample)).ravel())
        return np.concatenate(parts)

    def check_request(self, inputs: Inputs) -> None:
        inputs.refuse(["pixel_values"], "an image may have tiles; send image")

    def check_preprocess_request(self, inputs: Inputs) -> None:
        if "ready_pixels" in inputs or len(inputs.tensors.get("image_files", ())) != 1:
            raise InvalidRequest("give one image in image_files")

    def load_encoder(self, loader: "Loader") -> "TileEncoder":
        most_per_side = math.ceil(self._splitting.longest_edge / self.vision.pixels.size)
        return TileEncoder(loader, self.vision, most_tiles=1 + most_per_side**2)


class TileEncoder:
    """The tiles and views of all the images in a call share batches."""

    def __init__(self, loader: "Loader", vision: VisionSpec, most_tiles: int) -> None:
        self._pixels = vision.pixels
        self._most_tiles = most_tiles
        self._shape = (3, vision.pixels.size, vision.pixels.size)
        self._graph = loader.chain(list(IDEFICS3.graphs), self._shape)
        self._num_batches = 0

    def __call__(self, items: Sequence[Bytes]) -> list[Floats]:
        images = [self._tiles_in(item) for item in items]
        tiles = [tile for image in images for tile in image]
        outputs: list[Floats] = []
        for first in range(0, len(tiles), IDEFICS3.max_batch):
            batch = tiles[first : first + IDEFICS3.max_batch]
            outputs += list(self._graph(np.stack([normalised(one, self._pixels) for one in batch])))
            self._num_batches += 1
        remaining = iter(outputs)
        return [np.concatenate(list(islice(remaining, len(image)))) for image in images]

    def warm_up(self) -> None:
        self._graph(np.zeros((1, *self._shape), np.float32))

    def metrics(self) -> dict[str, int]:
        return {"page_batches_total": self._num_batches}

    def _tiles_in(self, item: Bytes) -> Bytes:
        """[tiles and the view, side, side, 3]."""
        count, rest = divmod(len(item) - _GRID_BYTES, math.prod(self._shape))
        if rest or not 1 <= count <= self._most_tiles:
            raise InvalidRequest(f"tiles has {len(item)} bytes, which are not a grid and its tiles")
        return item[_GRID_BYTES:].reshape(count, self._pixels.size, self._pixels.size, 3)


def _other_side(size: tuple[int, int], longer: int) -> int:
    """Of a picture with this shape, once its longer side is `longer`."""
    width, height = size
    ratio = width / height
    return int(longer / ratio) if width >= height else int(longer * ratio)


def _scaled(size: tuple[int, int], longest_edge: int) -> tuple[int, int]:
    """Width and height. The shorter of them is rounded up to an even number."""
    shorter = _other_side(size, longest_edge)
    shorter = max(1, shorter + shorter % 2)
    width, height = size
    return (longest_edge, shorter) if width >= height else (shorter, longest_edge)


def _grid(size: tuple[int, int], side: int) -> tuple[int, int]:
    """Tiles down and across. A picture that fits in one tile has none."""
    num_along = math.ceil(max(size) / side)
    if num_along == 1:
        return 0, 0
    num_beside = max(1, math.ceil(_other_side(size, num_along * side) / side))
    width, height = size
    return (num_beside, num_along) if width >= height else (num_along, num_beside)
