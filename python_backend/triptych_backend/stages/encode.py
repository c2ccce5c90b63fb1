"""`NAME_encode`: the entry point of the ensemble, which `/infer` would refuse for being decoupled.

It checks a whole request before any work starts, then sends it through in pieces. That bounds what
lies in shared memory, and lets other requests in between.
"""

from collections.abc import Sequence

import numpy as np

from triptych_backend.arrays import Floats, Tensors, strings
from triptych_backend.context import Context, Reply
from triptych_backend.inputs.encode_options import read_task
from triptych_backend.inputs.encode_request import EncodeReader, check_output_size, encode_outputs
from triptych_backend.inputs.families.registry import image_processor
from triptych_backend.inputs.items import Item, pieces
from triptych_backend.inputs.pictures import preprocess_inputs, read_pictures
from triptych_backend.inputs.request import Inputs, byte_size
from triptych_backend.stages.cancellation import CancellationPoller, ticket_for
from triptych_backend.stages.pooling import write_options
from triptych_backend.stages.prompt_images import measure, numbered
from triptych_backend.workers import Workers, stop_if_cancelled
from triptych_contract import layout, tensors
from triptych_contract.errors import InvalidRequest

# Each kind has workers of its own, so that slow requests never hold up quick ones. A bulk request
# has one piece with the language model at a time, so a few of them do not crowd out the rest.
_WORKERS = {"text": 32, "image": 16, "bulk": 2}
_BULK_ITEMS = 32
_BULK_TEXT_BYTES = 128 * 1024
_LISTS = ("text_input", "text_pair", "input_lengths")


class EncodeStage:
    capacity = _WORKERS["text"]

    def __init__(self, context: Context) -> None:
        self._context = context
        vision = context.manifest.vision
        self._max_images = image_processor(vision).max_images if vision else 0
        self._reader = EncodeReader(context)
        self._workers = {kind: Workers(count) for kind, count in _WORKERS.items()}
        # The workers are blocked in their calls, so they cannot ask for themselves.
        self._poller = CancellationPoller(sum(_WORKERS.values()))

    def submit(self, request: Tensors, reply: Reply) -> None:
        inputs = Inputs(request, self._context.settings)
        lists = [request[name] for name in _LISTS if name in request]
        kind = "image" if "image" in request or "pixel_values" in request else "text"
        many = sum(one.size for one in lists) > _BULK_ITEMS
        texts = [request[name] for name in (*_LISTS, "input_ids", "messages") if name in request]
        if kind == "text" and (many or sum(map(byte_size, texts)) > _BULK_TEXT_BYTES):
            kind = "bulk"
        self._workers[kind].submit(reply, lambda: reply.send(self._answer(inputs, reply)))

    def metrics(self) -> dict[str, int]:
        return {}

    def close(self) -> None:
        for workers in self._workers.values():
            workers.close()
        self._poller.close()

    def _answer(self, inputs: Inputs, reply: Reply) -> Tensors:
        task = read_task(inputs, self._context.manifest)
        if task == "image_embeds":
            return self._image_rows(inputs, reply)
        request = self._reader.read(inputs, task, reply)
        rows = []
        pictures = read_pictures(inputs, self._context.manifest)
        if not all(picture.is_measured for picture in pictures):
            measured = [measure(self._context, one, n) for n, one in numbered(pictures, reply)]
            request = self._reader.read(inputs, task, reply, measured)
        finish = request.options.finish
        with ticket_for(reply, self._poller, self._context) as ticket:
            for side in request.sides:
                options: Tensors = {
                    "encode_pooling": strings([write_options(side.pooling, finish)]),
                    "encode_normalize": np.array([finish.activate]),
                }
                parts = []
                for first, piece in pieces(side.items, self._max_images):
                    stop_if_cancelled(reply)
                    pooled = self._pool(piece, first, options | ticket)
                    parts.append(pooled.reshape(-1, request.options.width))
                rows.append(np.concatenate(parts))
        return request.answer(rows)

    def _pool(self, piece: Sequence[Item], first: int | None, options: Tensors) -> Floats:
        request: Tensors = {
            "encode_ids": np.array([token for item in piece for token in item.ids], np.int32),
            "encode_lengths": np.array([len(item.ids) for item in piece], np.int32),
            **options,
        }
        role = layout.TEXT_PIPELINE
        pictures = [one for item in piece for one in self._reader.prompts.layout.pictures_of(item)]
        if pictures and pictures[0].embeds is not None:
            request[tensors.IMAGE_ROWS.name] = pictures[0].embeds[None]
        elif pictures:
            role = layout.PIPELINE
            request |= preprocess_inputs(pictures, first)
        return self._context.call(role, request)[tensors.POOLED.name]

    def _image_rows(self, inputs: Inputs, reply: Reply) -> Tensors:
        others = inputs.tensors.keys() - {"task", "image", "detail", "pixel_values"}
        inputs.refuse(others, "the image_embeds task takes only image or pixel_values")
        pictures = read_pictures(inputs, self._context.manifest)
        if not pictures:
            raise InvalidRequest("the image_embeds task needs image or pixel_values")
        items = [Item("image", [], pictures=(picture,)) for picture in pictures]
        width = self._context.manifest.language.width
        parts = []
        check_output_size(inputs, sum(item.num_tokens for item in items), width)
        for first, piece in pieces(items, self._max_images):
            stop_if_cancelled(reply)
            request = preprocess_inputs([item.pictures[0] for item in piece], first)
            parts += list(
                self._context.call(layout.IMAGE_PIPELINE, request)[tensors.IMAGE_ROWS.name]
            )
            check_output_size(inputs, sum(map(len, parts)), width)  # Pages may have tiles.
        counts = list(map(len, parts))
        return encode_outputs(np.concatenate(parts), counts, counts)
