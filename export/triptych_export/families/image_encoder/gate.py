"""The gate for an image encoder, from image files to vectors and probabilities."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor
from torch.nn.functional import normalize

from triptych_backend.inputs import images as server_images
from triptych_backend.pooling.heads import ACTIVATIONS
from triptych_backend.runtime.text_tower import TextTower
from triptych_contract.errors import TriptychError
from triptych_contract.manifest import ImageEncoderManifest, Manifest, Measurement, row_width
from triptych_contract.quantization import limits_for
from triptych_export import samples
from triptych_export.checkpoint import Checkpoint
from triptych_export.families.image_encoder.opening import ImageEncoder
from triptych_export.gate import compare, running, streamed
from triptych_export.progress import say, track
from triptych_export.samples import drawings
from triptych_export.towers import open_image_processor

_SENTENCES = 8
_NO_PIXEL_LIMIT = 2**62


@dataclass(frozen=True, kw_only=True)
class _Answers:
    """Vectors of unit length, and each image's logits: a classifier's, or one for each text."""

    images: Tensor
    texts: Tensor | None = None
    logits: Tensor | None = None


class ImageEncoderGate:
    def __init__(
        self,
        checkpoint: Checkpoint,
        encoder: ImageEncoder,
        text: str | None,
        images: Sequence[Image.Image],
    ) -> None:
        self._checkpoint = checkpoint
        self._encoder = encoder
        self._images = list(images) or drawings.varied()
        self._texts = samples.sentences(samples.prose() if text is None else text)[:_SENTENCES]
        if text is None:  # Most prose matches no picture, and every such score is near 0.
            names = [draw.__name__.replace("_", " ") for draw in drawings.JUDGED]
            self._texts += [f"This is a photo of a {name}." for name in names]
            self._texts += [f"a drawing of a {name}" for name in names]
        if encoder.text and not self._texts:
            raise TriptychError("the text is empty, so nothing can be compared")
        self._our_texts: dict[object, Tensor] = {}

    def __call__(self, repository: Path, manifest: Manifest) -> list[Measurement]:
        assert isinstance(manifest, ImageEncoderManifest)
        found = self._compare(repository, manifest, self._images, self._theirs)
        if manifest.reduces_jpegs:
            least_side = server_images.least_decoded_side(manifest.vision.pixels)
            reduced = [
                server_images.decode(file, _NO_PIXEL_LIMIT, least_side=least_side)
                for file in self._large_jpegs
            ]
            theirs = replace(self._theirs_of_large_jpegs, texts=None)
            lines = self._compare(repository, manifest, reduced, theirs)
            found += [replace(one, name=f"large JPEGs, {one.name}") for one in lines]
        return found

    def _compare(
        self,
        repository: Path,
        manifest: ImageEncoderManifest,
        images: Sequence[Image.Image],
        theirs: _Answers,
    ) -> list[Measurement]:
        limits = limits_for(manifest.quantization.values())
        ours = self._ours(repository, manifest, images)
        found = [compare.relative_error("image vectors", [*ours.images], [*theirs.images], limits)]
        if ours.texts is not None and theirs.texts is not None:
            found.append(
                compare.relative_error("text vectors", [*ours.texts], [*theirs.texts], limits)
            )
        if ours.logits is not None and theirs.logits is not None:
            head = manifest.pooler.head
            activate = ACTIVATIONS[head.activation if head else manifest.language.activation]
            sides = (
                torch.from_numpy(activate(one.numpy())) for one in (ours.logits, theirs.logits)
            )
            found += compare.classes(next(sides), next(sides), limits)
        return found

    def _ours(
        self, repository: Path, manifest: ImageEncoderManifest, images: Sequence[Image.Image]
    ) -> _Answers:
        graphs = running.image_graphs(repository, manifest)
        batches = list(running.through(graphs, images, manifest.vision))
        rows = torch.from_numpy(np.concatenate(batches)[:, 0])
        width = row_width(manifest)
        vectors = normalize(rows[:, :width])
        spec = manifest.text_tower
        if not spec:
            return _Answers(
                images=vectors, logits=rows[:, width:] if manifest.pooler.head else None
            )
        key = repository, manifest.runtime, manifest.quantization["text_tower"]
        if key not in self._our_texts:
            tower = TextTower(running.loader(repository, manifest).grid_graph("text_tower"), spec)
            self._our_texts[key] = normalize(torch.from_numpy(tower(self._our_ids())))
        texts = self._our_texts[key]
        logits = vectors @ texts.T * spec.logit_scale + spec.logit_bias
        return _Answers(images=vectors, texts=texts, logits=logits)

    def _our_ids(self) -> list[list[int]]:
        text = self._encoder.text
        assert text
        tokenizer = type(text.tokenizer).from_str(text.tokenizer.to_str())
        tokenizer.enable_truncation(text.spec.context_tokens)
        return [one.ids for one in tokenizer.encode_batch(self._texts)]

    @cached_property
    def _large_jpegs(self) -> list[bytes]:
        """Of the size that is reduced the most for what is left of it."""
        least_side = server_images.least_decoded_side(self._encoder.tower.pixels)
        files = []
        for draw in drawings.JUDGED:
            file = io.BytesIO()
            drawings.enlarged(draw, 4 * (least_side + -least_side % 3)).save(
                file, "JPEG", quality=90
            )
            files.append(file.getvalue())
        return files

    @cached_property
    def _theirs(self) -> _Answers:
        return self._run_reference(self._images)

    @cached_property
    def _theirs_of_large_jpegs(self) -> _Answers:
        return self._run_reference([Image.open(io.BytesIO(file)) for file in self._large_jpegs])

    @torch.no_grad()
    def _run_reference(self, images: Sequence[Image.Image]) -> _Answers:
        processor = open_image_processor(self._checkpoint)
        parts = []
        for group in track(running.in_groups(images), "Running the reference"):
            parts.append(self._reference_on(processor(group, return_tensors="pt")["pixel_values"]))
        logits = [part.logits for part in parts if part.logits is not None]
        return _Answers(
            images=normalize(torch.cat([part.images for part in parts])),
            texts=parts[0].texts,
            logits=torch.cat(logits) if logits else None,
        )

    def _reference_on(self, pixels: Tensor) -> _Answers:
        model = self._reference
        if self._encoder.text:
            vectors = normalize(model.get_image_features(pixels).pooler_output)
            logits = vectors @ self._their_texts.T * model.logit_scale.exp()
            logits += getattr(model, "logit_bias", 0)
            return _Answers(images=vectors, texts=self._their_texts, logits=logits)
        # A classifier does not return its tower's output.
        tower = getattr(model, "vision_model", model.base_model)
        seen: list[Any] = []
        with tower.register_forward_hook(lambda _, __, output: seen.append(output)):
            output = model(pixels)
        has_own_pooling = hasattr(model, "vision_model")
        vectors = seen[0].pooler_output if has_own_pooling else seen[0].last_hidden_state[:, 0]
        return _Answers(images=vectors, logits=getattr(output, "logits", None))

    @cached_property
    def _their_texts(self) -> Tensor:
        """Padded to the whole context, which changes nothing where attention is causal."""
        with self._checkpoint.for_transformers() as folder:
            tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)
        length = self._reference.config.text_config.max_position_embeddings
        ids = tokenizer(
            self._texts,
            padding="max_length",
            max_length=length,
            truncation=True,
            return_tensors="pt",
        )["input_ids"]
        return normalize(self._reference.get_text_features(ids).pooler_output)

    @cached_property
    def _reference(self) -> Any:
        say("Loading the reference in transformers")
        classifies = self._encoder.head.module.config.num_labels > 0
        kind = (
            transformers.AutoModelForImageClassification if classifies else transformers.AutoModel
        )
        try:
            with self._checkpoint.for_transformers() as folder:
                return kind.from_pretrained(folder, dtype=torch.float32, return_dict=True)
        except Exception as error:  # transformers has no one base class for its failures.
            raise streamed.cannot_load(self._checkpoint, error) from error
