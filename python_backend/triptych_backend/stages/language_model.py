"""`NAME`: generation when called directly, pooled hidden states when it is an ensemble's step."""

from functools import partial

import numpy as np

from triptych_backend.arrays import Tensors
from triptych_backend.engine.beams import BeamJob
from triptych_backend.engine.core import Engine
from triptych_backend.engine.generation import GenerationJob
from triptych_backend.engine.job import HiddenStateJob
from triptych_backend.engine.thread import EngineThread
from triptych_backend.runtime.loading import load_decoder
from triptych_backend.runtime.protocol import GREEDY, Segment
from triptych_backend.stages.cancellation import CancelledTickets
from triptych_backend.stages.chat import Chat
from triptych_backend.stages.context import Context, Reply
from triptych_backend.stages.generate_request import read_generation
from triptych_backend.stages.inputs import Inputs
from triptych_backend.stages.items import Picture
from triptych_backend.stages.pooling import read_options
from triptych_backend.stages.prompts import Prompts, preprocess_inputs
from triptych_backend.stages.responses import HiddenStateOutbox, ItemListener, TextOutbox
from triptych_backend.stages.sender import Sender
from triptych_backend.stages.tally import Tally
from triptych_backend.stages.watched import Watcher
from triptych_backend.stages.workers import Workers
from triptych_contract import layout, tensors
from triptych_contract.errors import InvalidRequest

_STEP_INPUTS = [spec.name for spec in tensors.HIDDEN_STATE_INPUTS]
_IMAGE_ROWS = tensors.IMAGE_ROWS.name
# Requests up to this size are read at once, in less time than handing them to a thread takes.
_SMALL_BYTES = 4096


class LanguageModelStage:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._tokenizer = context.load_tokenizer()
        self._prompts = Prompts(context, self._tokenizer)
        self._chat = Chat(context, self._tokenizer)
        decoder = load_decoder(context.repository, context.manifest, context.settings)
        for segment in (Segment(0, 0, [0]), Segment(0, 1, [0], pick=GREEDY)):
            decoder.run([segment])  # Warm before Triton says ready.
        decoder.release(0)
        self._engine = Engine(decoder, context.settings, context.manifest.language.reads_source)
        self._engine_thread = EngineThread(self._engine)
        self._sender = Sender()
        self._tally = Tally()
        self.timings = self._tally.timings
        self._cancelled = CancelledTickets()
        self._readers = Workers(2)
        self._image_workers = Workers(2 * layout.MAX_BATCH_IMAGES)
        self.capacity = context.settings.max_batch_sequences
        on_device = context.manifest.runtime != "onnxruntime"
        self._watcher = Watcher(self.capacity) if on_device else None

    def submit(self, request: Tensors, reply: Reply) -> None:
        inputs = Inputs(request, self._context.settings)
        if self._watcher:
            reply = self._watcher.watch(reply)
        if (cancel := tensors.CANCEL_TICKET.name) in inputs:
            inputs.refuse(request.keys() - {cancel}, f"{cancel} takes nothing else")
            self._cancelled.add(request[cancel].item())
            reply.send({"hidden_lengths": np.empty(0, np.int32)})
        elif any(name in inputs for name in (*_STEP_INPUTS, _IMAGE_ROWS)):
            self._read_hidden_states(inputs, reply)
        elif "image" in inputs or "pixel_values" in inputs:
            self._image_workers.submit(reply, lambda: self._generate(inputs, reply))
        elif inputs.num_bytes > _SMALL_BYTES or "messages" in inputs:
            self._readers.submit(reply, lambda: self._generate(inputs, reply))
        else:
            self._generate(inputs, reply)

    def metrics(self) -> dict[str, int]:
        scheduler = self._engine.scheduler
        return {
            "steps_total": self._engine.num_steps,
            "rows_total": self._engine.num_rows,
            "reused_rows_total": self._engine.num_reused,
            "drafted_tokens_total": self._engine.num_drafted,
            "accepted_tokens_total": self._engine.num_accepted,
            **(
                {"rank_weight_bytes": held}
                if (held := self._engine.decoder.traits.weight_bytes)
                else {}
            ),
            "stepped_sequences_total": self._engine.num_sequences,
            "cache_tokens": scheduler.settings.cache_tokens,
            **self._tally.counts,
            "running_sequences": len(scheduler.running),
            "waiting_sequences": len(scheduler.waiting),
            "reserved_cache_tokens": scheduler.num_reserved,
        }

    def close(self) -> None:
        self._readers.close()
        self._image_workers.close()
        self._engine_thread.close()
        self._sender.close()
        if self._watcher:
            self._watcher.close()

    def _generate(self, inputs: Inputs, reply: Reply) -> None:
        language, arrived_at = self._context.manifest.language, inputs.arrived_at
        if "messages" in inputs:
            inputs = self._chat.as_prompt(inputs)
        item, options = read_generation(inputs, self._prompts, language)
        rows = item.picture.rows if item.picture else None
        if item.picture and rows is None:
            image = preprocess_inputs([item.picture], first_item=None)
            rows = self._context.call(layout.IMAGE_PIPELINE, image)[_IMAGE_ROWS][0]
            if len(rows) != item.picture.num_rows:
                page = Picture(len(rows), rows=rows)
                item, options = read_generation(inputs, self._prompts, language, [page])
        prompt = self._prompts.prompt(item.ids, rows, language.decoder_start_id)
        note = partial(self._tally.add, num_prompt=len(prompt), arrived_at=arrived_at)
        outbox = TextOutbox(reply, self._sender, prompt, options, self._tokenizer, note)
        job = BeamJob if options.num_beams > 1 else GenerationJob
        self._engine_thread.submit([job(prompt, options, self._tokenizer, outbox)])

    def _read_hidden_states(self, inputs: Inputs, reply: Reply) -> None:
        """The door has checked all this, but any caller can set these inputs."""
        others = inputs.tensors.keys() - {*_STEP_INPUTS, _IMAGE_ROWS}
        inputs.refuse(others, "the encode_* inputs belong to the ensemble and take nothing else")
        inputs.require(*_STEP_INPUTS)
        settings, width = inputs.settings, self._context.manifest.language.width
        lengths = inputs.tensors["encode_lengths"].astype(np.int64)
        if not 1 <= len(lengths) <= settings.max_items:
            raise InvalidRequest(f"encode_lengths must have 1 to {settings.max_items} items")
        if lengths.min() < 0 or lengths.sum() != inputs.tensors["encode_ids"].size:
            raise InvalidRequest("encode_lengths must add up to the length of encode_ids")
        images = None
        if _IMAGE_ROWS in inputs:
            images = inputs.floats(_IMAGE_ROWS, (len(lengths), -1, width))
        rows = lengths + (0 if images is None or self._context.manifest.tiling else images.shape[1])
        if rows.min() < 1 or rows.max() > self._prompts.max_rows:
            raise InvalidRequest(f"each item needs from 1 token to {self._prompts.limit_text}")
        if rows.sum() > max(layout.MAX_PIECE_ROWS, self._prompts.max_rows):
            raise InvalidRequest(f"encode_ids may hold {layout.MAX_PIECE_ROWS} tokens in all")
        ids = self._prompts.checked_ids("encode_ids", inputs.tensors["encode_ids"])

        pooling, _ = read_options(inputs, "encode")
        passed_on: Tensors = {
            "hidden_pooling": inputs.tensors["encode_pooling"],
            "hidden_normalize": inputs.tensors["encode_normalize"],
        }
        ticket = inputs.tensors[tensors.TICKET].item()
        outbox = HiddenStateOutbox(
            reply, self._sender, len(lengths), passed_on, lambda: ticket in self._cancelled
        )
        jobs = []
        for index, end in enumerate(lengths.cumsum()):
            prompt = self._prompts.prompt(
                ids[end - lengths[index] : end], None if images is None else images[index]
            )
            jobs.append(HiddenStateJob(prompt, ItemListener(outbox, index, pooling, prompt.ids)))
        self._engine_thread.submit(jobs)
