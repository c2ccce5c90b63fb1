"""`NAME_encode` for an image encoder. The ensemble gives it the images' vectors and logits."""

import threading
from collections.abc import Sequence
from functools import partial

import numpy as np
from cachetools import LRUCache

from triptych_backend.arrays import Floats, Tensors
from triptych_backend.context import Context, Reply
from triptych_backend.inputs.encode_request import encode_outputs
from triptych_backend.inputs.image_encoder_request import ImageEncoderReader, ImageEncoderRequest
from triptych_backend.inputs.items import Item
from triptych_backend.inputs.request import Inputs
from triptych_backend.pooling.heads import ACTIVATIONS, Finish, Heads, unit_length
from triptych_backend.runtime.loading import Loader
from triptych_backend.runtime.text_tower import TextTower
from triptych_backend.stages.images_or_texts import ImagesOrTextsStage
from triptych_backend.workers import stop_if_cancelled
from triptych_contract import layout
from triptych_contract.manifest import ImageEncoderManifest, row_width

_REMEMBERED_LABELS = 4096


class ImageEncoderStage(ImagesOrTextsStage):
    def __init__(self, context: Context) -> None:
        manifest = context.manifest
        assert isinstance(manifest, ImageEncoderManifest)
        self._manifest = manifest
        self._width = row_width(manifest)
        self._reader = ImageEncoderReader(context)
        self._heads = Heads.load(context.repository, manifest)
        self._text_tower = None
        if manifest.text_tower:
            graph = Loader(context.export).grid_graph("text_tower")
            self._text_tower = TextTower(graph, manifest.text_tower)
            self._text_tower([[manifest.text_tower.end_id or 0]])  # Warm before ready.
        # A job sends the same labels with every image, and they cost more than it does.
        self._label_vectors: LRUCache[tuple[int, ...], Floats] = LRUCache(_REMEMBERED_LABELS)
        self._labels_lock = threading.Lock()
        super().__init__(context)

    def _answer(self, inputs: Inputs, reply: Reply) -> Tensors:
        request = self._reader.read(inputs, reply)
        tokens = [item.num_tokens for item in request.items]
        rows = self._rows(request.items, reply)
        if request.task == "classify":
            output = self._classes(request, rows, reply)
        elif request.task == "score":
            output = self._scores(request, rows, reply)
            pairs = enumerate(request.seconds)
            tokens = [tokens[n % len(tokens)] + second.num_tokens for n, second in pairs]
        else:
            vectors = rows[:, : self._width]
            output = unit_length(vectors) if request.activate else vectors
        return encode_outputs(output, [1] * len(output), tokens, request.labels)

    def _classes(self, request: ImageEncoderRequest, rows: Floats, reply: Reply) -> Floats:
        spec = self._manifest.text_tower
        if not spec:
            finish = Finish(classify=True, activate=request.activate)
            return self._heads(rows[:, self._width :], finish)
        logits = self._logits(unit_length(rows) @ self._of_labels(request.seconds, reply).T)
        return ACTIVATIONS[spec.activation](logits) if request.activate else logits

    def _scores(self, request: ImageEncoderRequest, rows: Floats, reply: Reply) -> Floats:
        """Logits that compete have no probability of their own, so they stay as they are."""
        seconds = unit_length(self._rows(request.seconds, reply))
        cosines: Floats = (unit_length(rows) * seconds).sum(1, keepdims=True)
        if not request.gives_logits:
            return cosines
        if request.activate and self._manifest.language.activation == "sigmoid":
            return ACTIVATIONS["sigmoid"](self._logits(cosines))
        return self._logits(cosines)

    def _logits(self, cosines: Floats) -> Floats:
        spec = self._manifest.language
        return cosines * np.float32(spec.logit_scale) + np.float32(spec.logit_bias)

    def _of_labels(self, labels: Sequence[Item], reply: Reply) -> Floats:
        keys = [tuple(label.ids) for label in labels]
        with self._labels_lock:
            found = {key: self._label_vectors[key] for key in keys if key in self._label_vectors}
        new = {key: label for key, label in zip(keys, labels, strict=True) if key not in found}
        if new:
            vectors = unit_length(self._rows(list(new.values()), reply))
            found |= {key: vector.copy() for key, vector in zip(new, vectors, strict=True)}
            with self._labels_lock:
                self._label_vectors.update(found)
        return np.stack([found[key] for key in keys])

    def _rows(self, items: Sequence[Item], reply: Reply) -> Floats:
        """Each item's vector, and after it the logits of any classifier."""
        if not items[0].pictures:
            assert self._text_tower
            return self._text_tower([item.ids for item in items], partial(stop_if_cancelled, reply))
        batches = self._encode_images(items, reply, layout.POOLED_IMAGES)
        return np.concatenate(list(batches))[:, 0]
