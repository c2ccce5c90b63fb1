"""The gate for an encoder: in the server's batches, against transformers a text at a time."""

from concurrent.futures import Future
from contextlib import closing
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from triptych_backend.arrays import Floats
from triptych_backend.engine.encoding import EncoderEngine, EncoderTask
from triptych_contract.errors import RequestError, TriptychError
from triptych_contract.manifest import Manifest, Measurement
from triptych_contract.serving import settings_for
from triptych_export import samples
from triptych_export.families.any_encoder.opening import TextEncoder
from triptych_export.gate import compare, running
from triptych_export.gate.pooled import pooled_measurements
from triptych_export.gate.texts import MAX_TOKENS
from triptych_export.progress import say, track

_QUERY_WORDS = 6


class _Collector:
    def __init__(self) -> None:
        self.rows: Future[list[Floats]] = Future()

    def put(self, result: list[Floats]) -> None:
        self.rows.set_result(result)

    def fail(self, error: RequestError) -> None:
        self.rows.set_exception(error)

    def cancelled(self) -> bool:
        return False


class EncoderGate:
    def __init__(self, encoder: TextEncoder, text: str | None = None) -> None:
        self._encoder = encoder
        text = (samples.prose() if text is None else text)[: 40 * MAX_TOKENS]
        sentences = samples.sentences(text)
        if not sentences:
            raise TriptychError("the text is empty, so nothing can be compared")
        # One long text, then sentences. A classifier also gets pairs, related and not.
        self._items = [encoder.tokens(text)]
        pairs = encoder.body.head is not None and encoder.body.head.task == "classify"
        for index, sentence in enumerate(sentences):
            if sum(len(item.ids) for item in self._items[1:]) >= MAX_TOKENS:
                break
            # Every other item is a pair, and every other pair's query is from another sentence.
            paired = pairs and index % 2 == 1
            about = sentences[index - 1] if index % 4 == 3 else sentence
            query = " ".join(about.split()[:_QUERY_WORDS])
            self._items.append(
                encoder.tokens(query, sentence) if paired else encoder.tokens(sentence)
            )
        vocab_size = encoder.language.vocab_size
        self._items = [item for item in self._items if item.ids and max(item.ids) < vocab_size]

    def __call__(self, repository: Path, manifest: Manifest) -> list[Measurement]:
        limits = manifest.quantization["encoder"].limits
        names = self._encoder.module.outputs
        settings = settings_for(manifest)
        kept = [
            n
            for n, one in enumerate(self._items)
            if len(one.ids) <= settings.limits.max_encoder_tokens
        ]
        items = [self._items[n] for n in kept]
        if not items:
            raise TriptychError(
                "no sentence of the text fits the model, so nothing can be compared"
            )
        theirs = {name: [self._theirs[n][at] for n in kept] for at, name in enumerate(names)}
        say("Comparing the encoder with transformers")
        encoder = running.encoder(repository, manifest)
        engine = EncoderEngine(encoder, manifest, settings)
        ours = {}
        with closing(engine):
            for name in names:
                collector = _Collector()
                engine.submit(EncoderTask(items, name, lambda _, rows: rows.copy(), collector))
                ours[name] = list(map(torch.from_numpy, collector.rows.result()))
        found = []
        if self._encoder.spec.has_states:
            hidden = ours["hidden"], theirs["hidden"]
            found.append(compare.relative_error("hidden states", *hidden, limits))
        return found + pooled_measurements(repository, manifest, ours, theirs, limits)

    @cached_property
    def _theirs(self) -> list[list[Tensor]]:
        return [
            self._encoder.probe.run([item], self._encoder.spec)[0]
            for item in track(self._items, "Running the reference encoder")
        ]
