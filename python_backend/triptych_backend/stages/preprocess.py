"""`NAME_preprocess`: image files -> pixel values."""

from collections.abc import Iterator

import numpy as np
from PIL.Image import Image

from triptych_backend.arrays import Floats, Tensors
from triptych_backend.context import Context, Reply
from triptych_backend.inputs import images, pages
from triptych_backend.inputs.request import Inputs
from triptych_backend.workers import Workers
from triptych_contract.errors import InvalidRequest, about_item
from triptych_contract.layout import MAX_BATCH_IMAGES, PAGE

# More than one, so that a huge picture does not hold up the rest; few, as each can take a gigabyte.
_WORKERS = 3


class PreprocessStage:
    # Above the two public models' workers, so that what they accepted is not refused here.
    capacity = 64

    def __init__(self, context: Context) -> None:
        assert context.manifest.vision
        self._preprocessing = context.manifest.vision.pixels
        self._tiling = context.manifest.tiling
        self._settings = context.settings
        self._workers = Workers(_WORKERS)

    def submit(self, request: Tensors, reply: Reply) -> None:
        inputs = Inputs(request, self._settings)
        self._workers.submit(reply, lambda: reply.send(self._answer(inputs)))

    def metrics(self) -> dict[str, int]:
        return {}

    def close(self) -> None:
        self._workers.close()

    def _answer(self, inputs: Inputs) -> Tensors:
        if not self._tiling:
            return {"pixels": self._pixels(inputs)}
        if "ready_pixels" in inputs or len(inputs.tensors.get("image_files", ())) != 1:
            raise InvalidRequest("give one page in image_files")
        return {
            PAGE.name: pages.to_page(next(self._images(inputs)), self._preprocessing, self._tiling)[
                None
            ]
        }

    def _pixels(self, inputs: Inputs) -> Floats:
        given = inputs.one_of("image_files", "ready_pixels")
        if not given or not 1 <= len(inputs.tensors[given]) <= MAX_BATCH_IMAGES:
            raise InvalidRequest(f"give 1 to {MAX_BATCH_IMAGES} image_files or ready_pixels")
        if given == "ready_pixels":
            return inputs.floats(given, (-1, 3, self._preprocessing.size, self._preprocessing.size))
        return np.stack(
            [images.to_pixel_values(one, self._preprocessing) for one in self._images(inputs)]
        )

    def _images(self, inputs: Inputs) -> Iterator[Image]:
        first = inputs.integer("first_item", 0, least=0)
        for index, data in enumerate(inputs.tensors["image_files"], first):
            name = f"image[{index}]" if "first_item" in inputs else "image"
            with about_item(index):
                file = images.file_bytes(data, self._settings.limits.max_image_bytes, name)
                image = images.decode(file, self._settings.limits.max_image_pixels, name)
            yield image
