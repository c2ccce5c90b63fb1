"""What the `NAME_encode` stages share whose every item is either an image or a text."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from triptych_backend.arrays import Floats, Tensors
from triptych_backend.context import Context, Reply
from triptych_backend.inputs.items import Item, pieces
from triptych_backend.inputs.pictures import preprocess_inputs
from triptych_backend.inputs.request import Inputs
from triptych_backend.workers import Workers, stop_if_cancelled
from triptych_contract import layout

_WORKERS = 16


class ImagesOrTextsStage(ABC):
    capacity = 2 * _WORKERS

    def __init__(self, context: Context) -> None:
        self._context = context
        # Apart, so that texts do not queue behind requests that are waiting for the tower.
        self._image_workers = Workers(_WORKERS)
        self._text_workers = Workers(_WORKERS)

    def submit(self, request: Tensors, reply: Reply) -> None:
        inputs = Inputs(request, self._context.settings)
        has_images = "image" in inputs or "pixel_values" in inputs
        workers = self._image_workers if has_images else self._text_workers
        workers.submit(reply, lambda: reply.send(self._answer(inputs, reply)))

    def metrics(self) -> dict[str, int]:
        return {}

    def close(self) -> None:
        self._image_workers.close()
        self._text_workers.close()

    @abstractmethod
    def _answer(self, inputs: Inputs, reply: Reply) -> Tensors: ...

    def _encode_images(self, items: Sequence[Item], reply: Reply, output: str) -> Iterator[Floats]:
        """That output of the image pipeline, a batch at a time."""
        for first, piece in pieces(items):
            stop_if_cancelled(reply)
            images = preprocess_inputs([item.pictures[0] for item in piece], first)
            yield self._context.call(layout.IMAGE_PIPELINE, images)[output]
