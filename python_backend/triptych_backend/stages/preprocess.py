"""`NAME_preprocess`: image files -> pixel values."""

from collections.abc import Iterator

import numpy as np
from PIL.Image import Image

from triptych_backend.arrays import Tensors
from triptych_backend.context import Context, Reply
from triptych_backend.inputs import images
from triptych_backend.inputs.families.registry import image_processor
from triptych_backend.inputs.request import Inputs
from triptych_backend.workers import Workers
from triptych_contract import layout
from triptych_contract.errors import about_item
from triptych_contract.manifest import ImageEncoderManifest

# More than one, so that a huge picture does not hold up the rest; few, as each can take a gigabyte.
_WORKERS = 3


class PreprocessStage:
    # Above the two public models' workers, so that what they accepted is not refused here.
    capacity = 64

    def __init__(self, context: Context) -> None:
        assert context.manifest.vision
        self._processor = image_processor(context.manifest.vision)
        (self._output,) = layout.stages(context.manifest)[layout.PREPROCESS].outputs
        self._settings = context.settings
        self._least_side = None
        if isinstance(context.manifest, ImageEncoderManifest) and context.manifest.reduces_jpegs:
            self._least_side = images.least_decoded_side(context.manifest.vision.pixels)
        self._workers = Workers(_WORKERS)

    def submit(self, request: Tensors, reply: Reply) -> None:
        inputs = Inputs(request, self._settings)
        self._workers.submit(reply, lambda: reply.send(self.answer(inputs)))

    def metrics(self) -> dict[str, int]:
        return {}

    def close(self) -> None:
        self._workers.close()

    def answer(self, inputs: Inputs) -> Tensors:
        self._processor.check_preprocess_request(inputs)
        if "ready_pixels" in inputs:
            return {self._output.name: inputs.floats("ready_pixels", self._output.dims)}
        batch = [self._processor.preprocess(image, inputs) for image in self._images(inputs)]
        return {self._output.name: np.stack(batch)}

    def _images(self, inputs: Inputs) -> Iterator[Image]:
        first = inputs.integer("first_item", 0, least=0)
        max_pixels = self._settings.limits.max_image_pixels
        for index, data in enumerate(inputs.tensors["image_files"], first):
            name = f"image[{index}]" if "first_item" in inputs else "image"
            with about_item(index):
                file = images.file_bytes(data, self._settings.limits.max_image_bytes, name)
                image = images.decode(file, max_pixels, name, self._least_side)
            yield image
