"""The gate for a matching checkpoint: vectors, matching probabilities and contrastive scores."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn.functional import normalize
from transformers.modeling_outputs import BaseModelOutput

from triptych_contract.errors import TriptychError
from triptych_contract.manifest import Manifest, Measurement
from triptych_contract.quantization import limits_for
from triptych_export import samples
from triptych_export.families.blip2 import reference
from triptych_export.gate import compare, running, streamed
from triptych_export.progress import say, track
from triptych_export.samples import drawings
from triptych_export.towers import VisionTower
from triptych_models.families.matching import MatchingConfig

_SENTENCES = 8
_MOST_TOKENS = 96


class _Answers(NamedTuple):
    """[images, queries, width], [texts, width], and the matching probabilities [images, texts]."""

    images: Tensor
    texts: Tensor
    matches: Tensor

    @property
    def scores(self) -> Tensor:
        similarities = (self.images @ self.texts.T).amax(1)
        return torch.cat([self.matches, similarities]).view(-1, 1)


class _Seen(nn.Module):
    """In the tower's place, so that transformers does not run it again for every text."""

    def __init__(self, features: Tensor) -> None:
        super().__init__()
        self.features = features

    def forward(self, pixel_values: Tensor, **_: object) -> Any:
        rows: Any = self.features.expand(len(pixel_values), -1, -1)
        return BaseModelOutput(rows)


class MatchingGate:
    def __init__(
        self,
        tower: VisionTower,
        config: MatchingConfig,
        tokenizer: Tokenizer,
        text: str | None = None,
        images: Sequence[Image.Image] = (),
    ) -> None:
        self._tower = tower
        self._images = list(images) or [draw() for draw in drawings.JUDGED]
        sentences = samples.sentences(samples.prose() if text is None else text)[:_SENTENCES]
        if text is None:  # Most prose matches no picture, and every such score is near 0.
            sentences += [f"a {draw.__name__.replace('_', ' ')}" for draw in drawings.JUDGED]
        most = min(_MOST_TOKENS, config.max_position_embeddings)
        texts = [one.ids[:most] for one in tokenizer.encode_batch(sentences)]
        self._texts = [ids for ids in texts if ids and max(ids) < config.vocab_size]
        if not self._texts:
            raise TriptychError("the text is empty, so nothing can be compared")

    def __call__(self, repository: Path, manifest: Manifest) -> list[Measurement]:
        ours, theirs = self._ours(repository, manifest), self._theirs
        limits = limits_for(manifest.quantization.values())
        return [
            compare.relative_error("image vectors", [*ours.images], [*theirs.images], limits),
            compare.relative_error("text vectors", [*ours.texts], [*theirs.texts], limits),
            *compare.classes(ours.scores, theirs.scores, limits),
        ]

    def _ours(self, repository: Path, manifest: Manifest) -> _Answers:
        assert manifest.vision
        tower = running.image_graphs(repository, manifest)
        networks = running.matching_networks(repository, manifest)
        images = []
        odds = []
        for batch in running.through(tower, self._images, manifest.vision):
            images.append(torch.from_numpy(networks.image_vectors(batch)))
            odds += [torch.from_numpy(networks.match_logits(one, self._texts)) for one in batch]
        texts = normalize(torch.from_numpy(networks.text_vectors(self._texts))[:, 0])
        return _Answers(normalize(torch.cat(images), dim=-1), texts, torch.stack(odds).sigmoid())

    @cached_property
    @torch.no_grad()
    def _theirs(self) -> _Answers:
        say("Loading the reference in transformers")
        model = streamed.load(self._tower.checkpoint, "Blip2ForImageTextRetrieval")
        model.config.image_token_index = None  # Or it would drop the first ids as placeholders.
        rows = [torch.tensor(ids) for ids in self._texts]
        ids = nn.utils.rnn.pad_sequence(rows, batch_first=True)
        mask = nn.utils.rnn.pad_sequence([torch.ones_like(one) for one in rows], batch_first=True)
        tower = model.vision_model
        images = []
        matches = []
        for group in track(running.in_groups(self._images), "Running the reference"):
            for features in tower(reference.tower_pixels(self._tower, group))[0]:
                model.vision_model = _Seen(features)
                contrast = model(torch.empty(1), ids, mask)
                match = model(torch.empty(len(ids)), ids, mask, use_image_text_matching_head=True)
                images.append(contrast.image_embeds[0])
                matches.append(match.logits_per_image.softmax(1)[:, 1])
        return _Answers(torch.stack(images), contrast.text_embeds, torch.stack(matches))
