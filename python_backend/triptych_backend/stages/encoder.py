"""`NAME_encode` for an encoder: tokenizer, network and pooler in one process."""

from collections.abc import Iterator

import numpy as np

from triptych_backend.arrays import Floats, Tensors
from triptych_backend.context import Context, Reply
from triptych_backend.engine.encoding import EncoderEngine, EncoderTask, Tokens, padded
from triptych_backend.inputs.encode_options import read_task
from triptych_backend.inputs.encode_request import EncodeReader, EncodeRequest
from triptych_backend.inputs.request import Inputs
from triptych_backend.outputs.sender import Outbox, Sender
from triptych_backend.pooling.heads import Heads
from triptych_backend.runtime.loading import Loader
from triptych_backend.workers import Workers
from triptych_contract.errors import InvalidItem
from triptych_contract.manifest import EncoderManifest

# Requests up to this size are read at once, in less time than handing them to a thread takes.
_SMALL_BYTES = 1024
_SMALL_ITEMS = 4
# Tokenising more than this can take seconds, which ordinary requests must not wait for.
_BULK_BYTES = 128 * 1024


class _Answer(Outbox[list[Floats]]):
    def __init__(self, reply: Reply, sender: Sender, request: EncodeRequest, heads: Heads) -> None:
        super().__init__(reply, sender)
        self._request = request
        self._heads = heads

    def render(self, results: list[list[Floats]]) -> Iterator[tuple[Tensors, bool]]:
        (pooled,) = results
        request = self._request
        firsts = len(request.sides[0].items)
        sides = [rows for rows in (pooled[:firsts], pooled[firsts:]) if rows]
        finish = request.options.finish
        yield request.answer([self._heads(np.concatenate(rows), finish) for rows in sides]), True


class EncoderStage:
    def __init__(self, context: Context) -> None:
        manifest, settings = context.manifest, context.settings
        assert isinstance(manifest, EncoderManifest)
        self._context = context
        self._counted_id = manifest.encoder.counted_id
        self._reader = EncodeReader(context)
        self._heads = Heads.load(context.repository, manifest)
        encoder = Loader(context.export).encoder()
        (item,) = self._reader.prompts.texts("a sample", ["Warm before ready."], 8, "right", "")
        encoder(padded([Tokens(item.ids)], manifest.encoder), ["hidden"])
        self._engine = EncoderEngine(encoder, manifest, settings)
        self._sender = Sender()
        self._readers = Workers(2)
        self._bulk_readers = Workers(2)
        self.capacity = settings.batching.max_batch_sequences

    def submit(self, request: Tensors, reply: Reply) -> None:
        inputs = Inputs(request, self._context.settings)
        counts = [request[name].size for name in ("text_input", "text_pair") if name in request]
        size = inputs.num_bytes
        if "input_lengths" in request:
            counts.append(request["input_lengths"].size)
        if size > _SMALL_BYTES or sum(counts) > _SMALL_ITEMS or "messages" in request:
            readers = self._bulk_readers if size > _BULK_BYTES else self._readers
            readers.submit(reply, lambda: self._enqueue(inputs, reply))
        else:
            self._enqueue(inputs, reply)

    def metrics(self) -> dict[str, int]:
        return {
            "steps_total": self._engine.num_steps,
            "rows_total": self._engine.num_tokens,
            "padding_rows_total": self._engine.num_padding,
        }

    def close(self) -> None:
        self._readers.close()
        self._bulk_readers.close()
        self._engine.close()
        self._sender.close()

    def _enqueue(self, inputs: Inputs, reply: Reply) -> None:
        manifest = self._context.manifest
        request = self._reader.read(inputs, read_task(inputs, manifest), reply)
        items = [(item, side.pooling) for side in request.sides for item in side.items]
        for item, _ in items if self._counted_id is not None else ():
            if self._counted_id not in item.ids:
                raise InvalidItem(
                    f"{item.name} lacks the end token, {self._counted_id}, that the model needs"
                )

        def pool(index: int, rows: Floats) -> Floats:
            item, pooling = items[index]
            return rows[None] if rows.ndim == 1 else pooling(rows, item.ids)

        head = manifest.pooler.head
        in_graph = request.options.finish.classify and head is not None and not head.layer
        job = EncoderTask(
            items=[Tokens(item.ids, item.segments) for item, _ in items],
            output="logits" if in_graph else "hidden",
            pool=pool,
            listener=_Answer(reply, self._sender, request, self._heads),
        )
        self._engine.submit(job)
