"""`NAME_encode` for a BLIP-2 with matching heads. The ensemble gives it the images' features."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from triptych_backend.arrays import Floats, Tensors
from triptych_backend.context import Context, Reply
from triptych_backend.inputs.encode_request import EncodeReader, encode_outputs
from triptych_backend.inputs.items import Item
from triptych_backend.inputs.matching_request import MatchingRequest, read_matching
from triptych_backend.inputs.request import Inputs
from triptych_backend.pooling.heads import ACTIVATIONS, unit_length
from triptych_backend.runtime.loading import Loader
from triptych_backend.runtime.matching import MatchingNetworks
from triptych_backend.stages.images_or_texts import ImagesOrTextsStage
from triptych_backend.workers import stop_if_cancelled
from triptych_contract import layout
from triptych_contract.manifest import MatchingManifest


class MatchingStage(ImagesOrTextsStage):
    def __init__(self, context: Context) -> None:
        manifest = context.manifest
        assert isinstance(manifest, MatchingManifest)
        sizes = manifest.matching
        self._reader = EncodeReader(context)
        load = Loader(context.export).grid_graph
        self._networks = networks = MatchingNetworks(load, manifest.vision.rows_per_image)
        features = np.zeros((1, sizes.feature_rows, sizes.feature_width), np.float32)
        networks.image_vectors(features)  # Warm before ready.
        networks.text_vectors([[0]])
        networks.match_logits(features[0], [[0]])
        super().__init__(context)

    def _answer(self, inputs: Inputs, reply: Reply) -> Tensors:
        request = read_matching(inputs, self._context.manifest, self._reader, reply)
        tokens = [item.num_tokens for item in request.items]
        if request.method:
            scores = (self._match if request.method == "cross" else self._compare)(request, reply)
            tokens = [
                tokens[n % len(tokens)] + one.num_tokens for n, one in enumerate(request.seconds)
            ]
            return encode_outputs(scores[:, None], [1] * len(scores), tokens)
        finish = unit_length if request.activate else ACTIVATIONS["identity"]
        rows = [
            finish(request.pooling(finish(one), ())) for one in self._vectors(request.items, reply)
        ]
        return encode_outputs(np.concatenate(rows), list(map(len, rows)), tokens)

    def _match(self, request: MatchingRequest, reply: Reply) -> Floats:
        texts = [item.ids for item in request.seconds]
        shares = [texts] if len(request.items) == 1 else [[ids] for ids in texts]
        images = (one for batch in self._features(request.items, reply) for one in batch)
        odds = [
            self._networks.match_logits(features, share, partial(stop_if_cancelled, reply))
            for features, share in zip(images, shares, strict=True)
        ]
        return ACTIVATIONS["sigmoid" if request.activate else "identity"](np.concatenate(odds))

    def _compare(self, request: MatchingRequest, reply: Reply) -> Floats:
        """The contrastive similarity: the cosine of a text with the query that is nearest to it."""
        firsts, seconds = (
            list(map(unit_length, self._vectors(side, reply)))
            for side in (request.items, request.seconds)
        )
        best = [(firsts[n % len(firsts)] @ one.T).max() for n, one in enumerate(seconds)]
        return np.array(best, np.float32)

    def _vectors(self, items: Sequence[Item], reply: Reply) -> list[Floats]:
        """For each item, a row for each query of an image, or the one row of a text."""
        if not items[0].pictures:
            texts = [item.ids for item in items]
            return list(self._networks.text_vectors(texts, partial(stop_if_cancelled, reply)))
        batches = map(self._networks.image_vectors, self._features(items, reply))
        return [one for batch in batches for one in batch]

    def _features(self, items: Sequence[Item], reply: Reply) -> Iterator[Floats]:
        return self._encode_images(items, reply, layout.FEATURES)
