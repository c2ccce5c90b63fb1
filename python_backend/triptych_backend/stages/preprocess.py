"""`NAME_preprocess`: image files -> pixel values."""

import numpy as np

from triptych_backend.arrays import Floats, Tensors
from triptych_backend.media import images
from triptych_backend.stages.context import Context, Reply
from triptych_backend.stages.inputs import Inputs
from triptych_backend.stages.workers import Workers
from triptych_contract.errors import InvalidRequest
from triptych_contract.layout import MAX_BATCH_IMAGES

# More than one, so that a huge picture does not hold up the rest; few, as each can take a gigabyte.
_WORKERS = 3


class PreprocessStage:
    # Above the two public models' workers, so that what they accepted is not refused here.
    capacity = 64

    def __init__(self, context: Context) -> None:
        assert context.manifest.vision
        self._recipe = context.manifest.vision.pixels
        self._settings = context.settings
        self._workers = Workers(_WORKERS)

    def submit(self, request: Tensors, reply: Reply) -> None:
        inputs = Inputs(request, self._settings)
        self._workers.submit(reply, lambda: reply.send({"pixels": self._pixels(inputs)}))

    def metrics(self) -> dict[str, int]:
        return {}

    def close(self) -> None:
        self._workers.close()

    def _pixels(self, inputs: Inputs) -> Floats:
        given = inputs.one_of("image_files", "ready_pixels")
        if not given or not 1 <= len(inputs.tensors[given]) <= MAX_BATCH_IMAGES:
            raise InvalidRequest(f"give 1 to {MAX_BATCH_IMAGES} image_files or ready_pixels")
        if given == "ready_pixels":
            return inputs.floats(given, (-1, 3, self._recipe.size, self._recipe.size))
        pixels = []
        first = inputs.integer("first_item", 0, least=0)
        for index, data in enumerate(inputs.tensors[given], first):
            name = f"image[{index}]" if "first_item" in inputs else "image"
            file = images.file_bytes(data, self._settings.max_image_bytes, name)
            image = images.decode(file, self._settings.max_image_pixels, name)
            pixels.append(images.to_pixel_values(image, self._recipe))
        return np.stack(pixels)
