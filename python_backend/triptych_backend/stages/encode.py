"""`NAME_encode`: the door to the ensemble, which `/infer` would refuse for being decoupled.

It checks a whole request before any work starts, then sends it through in pieces. That bounds what
lies in shared memory, and lets other requests in between.
"""

import time
from collections.abc import Iterator, Sequence

import numpy as np

from triptych_backend.arrays import Floats, Tensors
from triptych_backend.stages.cancellation import CancellationRelay
from triptych_backend.stages.context import Context, Reply
from triptych_backend.stages.inputs import Inputs, strings
from triptych_backend.stages.prompts import Item, Prompts, preprocess_inputs, read_truncate
from triptych_backend.stages.workers import Workers, stop_if_cancelled
from triptych_contract import layout, tensors
from triptych_contract.errors import InvalidRequest

_WORKERS = 32
_POLL_S = 0.05
_MAX_PIECE_ITEMS = 32
_MAX_PIECE_FILE_BYTES = 8 * 2**20


class EncodeStage:
    capacity = _WORKERS

    def __init__(self, context: Context) -> None:
        self._context = context
        self._prompts = Prompts(context, context.load_tokenizer())
        self._tasks = ["embed", "token_embed", *["image_embeds"] * bool(context.manifest.vision)]
        self._workers = Workers(_WORKERS)
        self._relay = CancellationRelay(context)

    def submit(self, request: Tensors, reply: Reply) -> None:
        inputs = Inputs(request, self._context.settings)
        self._workers.submit(reply, lambda: reply.send(self._answer(inputs, reply)))

    def metrics(self) -> dict[str, int]:
        return {}

    def close(self) -> None:
        self._workers.close()
        self._relay.close()

    def _answer(self, inputs: Inputs, reply: Reply) -> Tensors:
        task = inputs.choice("task", "embed", self._tasks)
        if task == "image_embeds":
            return self._image_rows(inputs, reply)
        default = "all" if task == "token_embed" else self._context.manifest.pooling
        pooling = inputs.choice("pooling", default, tensors.POOLINGS)
        options: Tensors = {
            "encode_pooling": strings([pooling]),
            "encode_normalize": np.array([inputs.flag("normalize", default=True)]),
        }
        items = self._read_items(inputs, reply, per_token=pooling == "all")
        parts = []
        with self._relay.watching(reply) as ticket:
            for first, piece in _pieces(items):
                stop_if_cancelled(reply)
                parts.append(self._pool(piece, first, options | ticket))
        spans = []
        if pooling == "all" and "text_input" in inputs:
            for item in items:
                spans += [(0, 0)] * item.num_image_rows + (item.spans or [])
        counts = [item.num_rows if pooling == "all" else 1 for item in items]
        return _outputs(parts, counts, items, spans)

    def _read_items(self, inputs: Inputs, reply: Reply, per_token: bool) -> list[Item]:
        keep, fit = read_truncate(inputs)
        side = inputs.choice("truncation_side", "right", ("right", "left"))
        items, num_rows, next_poll = [], 0, time.monotonic() + _POLL_S
        for item in self._prompts.items(inputs, keep, side):
            if time.monotonic() > next_poll:  # Tokenising can take minutes, or microseconds.
                stop_if_cancelled(reply)
                next_poll = time.monotonic() + _POLL_S
            if fit:
                item = item.cut(item.num_rows - self._prompts.max_rows, side)
            if item.num_rows > self._prompts.max_rows:
                raise InvalidRequest(
                    f"{item.name} makes {item.num_rows} tokens, more than "
                    f"{self._prompts.limit_text}; shorten it, or set truncate to -1"
                )
            items.append(item)
            num_rows += item.num_rows if per_token else 1
            self._check_output_size(num_rows)
        return items

    def _check_output_size(self, num_rows: int) -> None:
        most = self._context.settings.max_output_bytes
        if 4 * num_rows * self._context.manifest.language.width > most:
            raise InvalidRequest(
                f"the output would pass max_output_bytes ({most}); send fewer items at a time"
            )

    def _pool(self, piece: Sequence[Item], first: int | None, options: Tensors) -> Floats:
        request: Tensors = {
            "encode_ids": np.array([token for item in piece for token in item.ids], np.int32),
            "encode_lengths": np.array([len(item.ids) for item in piece], np.int32),
            **options,
        }
        role = layout.TEXT_PIPELINE
        pictures = [item.picture for item in piece if item.picture]
        if pictures and pictures[0].rows is not None:
            request[tensors.IMAGE_ROWS.name] = pictures[0].rows[None]
        elif pictures:
            role = layout.PIPELINE
            request |= preprocess_inputs(pictures, first)
        return self._context.call(role, request)[tensors.POOLED.name]

    def _image_rows(self, inputs: Inputs, reply: Reply) -> Tensors:
        others = inputs.tensors.keys() - {"task", "image", "pixel_values"}
        inputs.refuse(others, "the image_embeds task takes only image or pixel_values")
        if not (pictures := self._prompts.pictures(inputs)):
            raise InvalidRequest("the image_embeds task needs image or pixel_values")
        items = [Item("image", [], picture=picture) for picture in pictures]
        counts = [item.num_rows for item in items]
        self._check_output_size(sum(counts))
        parts = []
        for first, piece in _pieces(items):
            stop_if_cancelled(reply)
            request = preprocess_inputs([item.picture for item in piece if item.picture], first)
            parts += list(
                self._context.call(layout.IMAGE_PIPELINE, request)[tensors.IMAGE_ROWS.name]
            )
        return _outputs(parts, counts, items, [])


def _pieces(items: Sequence[Item]) -> Iterator[tuple[int | None, Sequence[Item]]]:
    """Runs of items, each with its first item's number (None when the request has only one)."""
    most = layout.MAX_BATCH_IMAGES if items[0].picture else _MAX_PIECE_ITEMS
    start = num_rows = num_bytes = 0
    for index, item in enumerate(items):
        size = len(item.picture.file or b"") if item.picture else 0
        num_rows, num_bytes = num_rows + item.num_rows, num_bytes + size
        full = num_rows > layout.MAX_PIECE_ROWS or num_bytes > _MAX_PIECE_FILE_BYTES
        if index > start and (full or index - start == most):
            yield start, items[start:index]
            start, num_rows, num_bytes = index, item.num_rows, size
    yield (start if len(items) > 1 else None), items[start:]


def _outputs(
    parts: Sequence[Floats],
    counts: Sequence[int],
    items: Sequence[Item],
    spans: Sequence[tuple[int, int]],
) -> Tensors:
    return {
        "output": np.concatenate(parts),
        "row_counts": np.array(counts, np.int32),
        "num_input_tokens": np.array([item.num_rows for item in items], np.int32),
        "labels": strings([]),
        "offsets": np.array(spans, np.int32).reshape(-1, 2),
    }
