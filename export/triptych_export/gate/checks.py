"""Running the gate's samples through an export and through the reference."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import normalize

from triptych_backend.media.images import to_pixel_values
from triptych_contract import layout
from triptych_contract.errors import TriptychError
from triptych_contract.manifest import Manifest, Measurement
from triptych_export import samples
from triptych_export.gate import compare, reference
from triptych_export.gate.pooled import pooled_measurements
from triptych_export.gate.running import LanguageRunner, image_graphs
from triptych_export.progress import say, track
from triptych_export.samples import drawings
from triptych_export.sources import Source

MAX_TOKENS = 2048
_WINDOW = 512
_GREEDY_TOKENS = 24


def token_windows(source: Source, text: str) -> list[list[int]]:
    """The text's first tokens, cut to fit the model."""
    spec = source.language_spec()
    ids = source.language_model.tokenizer.encode(text[: 40 * MAX_TOKENS]).ids
    ids = [token for token in ids if token < spec.vocab_size][:MAX_TOKENS]
    size = min(_WINDOW, spec.context_tokens)
    windows = [ids[start : start + size] for start in range(0, len(ids) - 1, size)]
    if not windows:
        raise TriptychError("the text gives fewer than two tokens, so nothing can be compared")
    return windows


class Gate:
    """Keeps the reference's answers, so that trying another precision costs only our side."""

    def __init__(
        self, source: Source, text: str | None = None, images: Sequence[Image.Image] = ()
    ) -> None:
        self._source = source
        self._windows = token_windows(source, samples.prose() if text is None else text)
        ids = [token for window in self._windows for token in window]
        self._longest = ids[: source.language_spec().context_tokens]
        self._after_image = [source.language_model.bos_id or 0, *self._windows[0][:4]]
        self._images = list(images) or [draw() for draw in drawings.JUDGED]
        self._image_rows: dict[object, list[Tensor]] = {}

    @torch.no_grad()
    def language(self, repository: Path, manifest: Manifest) -> list[Measurement]:
        exact = manifest.precisions["language_model"].startswith("fp32")
        # First, so that the vision graphs have left the device when the cache is made.
        image_rows = self._our_image_rows(repository, manifest) if self._source.bridge else []
        runner = LanguageRunner(repository, manifest)
        next_tokens, hidden = compare.NextTokens(), []
        cases = list(zip(self._windows, self._their_hidden, strict=True))
        for ids, theirs in track(cases, "Comparing the language model with transformers"):
            ours, logits = runner.read(ids)
            next_tokens.add(logits[:-1], self._model.lm_head(theirs[:-1]), ids[1:])
            hidden.append(ours)
        found = next_tokens.measurements(exact)
        found.append(compare.relative_error("hidden states", hidden, self._their_hidden, exact))
        units = [[normalize(rows) for rows in side] for side in (hidden, self._their_hidden)]
        found.append(compare.relative_error("embeddings", units[0], units[1], exact))
        sides = {"hidden": hidden}, {"hidden": self._their_hidden}
        found += pooled_measurements(repository, manifest, *sides, exact)
        if manifest.runtime != "onnxruntime":
            found.append(self._in_a_batch(runner, exact))
        if exact or manifest.runtime != "onnxruntime":
            found.append(self._greedy_text(runner, manifest.language.context_tokens, exact))
        if image_rows:
            after = [runner.read(self._after_image, rows.numpy())[0] for rows in image_rows]
            exact = exact and _exact_vision(manifest)
            found.append(
                compare.relative_error(
                    "image to hidden states", after, self._their_states_after_images, exact
                )
            )
        return found

    @torch.no_grad()
    def vision(self, repository: Path, manifest: Manifest) -> list[Measurement]:
        """Also judges what the language model, which can magnify errors, makes of the rows."""
        ours, exact = self._our_image_rows(repository, manifest), _exact_vision(manifest)
        after = self._their_states(ours)
        return [
            compare.relative_error("image rows", ours, self._their_image_rows, exact),
            compare.relative_error(
                "image rows, once read", after, self._their_states_after_images, exact
            ),
        ]

    def _our_image_rows(self, repository: Path, manifest: Manifest) -> list[Tensor]:
        assert manifest.vision
        key = (
            manifest.runtime,
            repository,
            *(manifest.precisions[graph] for graph in layout.IMAGE_GRAPH_TENSORS),
        )
        if key not in self._image_rows:
            graphs = image_graphs(repository, manifest)
            rows: list[Tensor] = []
            # One alone and the rest together, since batches take other kernels.
            starts = range(1, len(self._images), layout.MAX_BATCH_IMAGES)
            groups = [self._images[a:b] for a, b in pairwise([0, *starts, len(self._images)])]
            for group in track(groups, "Comparing the image rows with transformers"):
                batch = np.stack([to_pixel_values(one, manifest.vision.pixels) for one in group])
                for graph in graphs:
                    batch = graph(batch)
                rows += torch.from_numpy(batch)
            self._image_rows = {key: rows}
        return self._image_rows[key]

    def _in_a_batch(self, runner: LanguageRunner, exact: bool) -> Measurement:
        """A device has other kernels for several sequences, and for each length of attention."""
        cases = [(n % len(self._windows), 11 + 3 * (n % 7)) for n in range(1, runner.num_slots)]
        ours = runner.read_together([self._longest, *(self._windows[w][:n] for w, n in cases)])
        theirs = [self._their_longest, *(self._their_hidden[w][:n] for w, n in cases)]
        return compare.relative_error("hidden states in a batch", ours, theirs, exact)

    def _their_states(self, image_rows: list[Tensor]) -> list[Tensor]:
        body = self._model.transformer
        text = body.wte(torch.tensor(self._after_image))
        batches = torch.stack([torch.cat([rows, text]) for rows in image_rows]).split(32)
        return [one for batch in batches for one in body(inputs_embeds=batch).last_hidden_state]

    def _greedy_text(self, runner: LanguageRunner, context_tokens: int, exact: bool) -> Measurement:
        prompts = [ids[: min(16, context_tokens // 2)] for ids in self._windows[:2]]
        count = min(_GREEDY_TOKENS, context_tokens // 2)
        ours = [runner.greedy(prompt, count) for prompt in prompts]
        theirs = [
            self._model(torch.tensor([prompt + tokens[:-1]]), use_cache=False).logits[0, -count:]
            for prompt, tokens in zip(prompts, ours, strict=True)
        ]
        return compare.greedy_text(ours, theirs, exact)

    @cached_property
    def _model(self) -> Any:
        say("Loading the reference in transformers")
        return reference.language_model(self._source.language_model.checkpoint)

    @cached_property
    def _their_hidden(self) -> list[Tensor]:
        body = self._model.transformer
        return [
            body(torch.tensor([ids]), use_cache=False).last_hidden_state[0]
            for ids in track(self._windows, "Running the reference language model")
        ]

    @cached_property
    def _their_longest(self) -> Tensor:
        output = self._model.transformer(torch.tensor([self._longest]), use_cache=False)
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    @cached_property
    def _their_states_after_images(self) -> list[Tensor]:
        return self._their_states(self._their_image_rows)

    @cached_property
    def _their_image_rows(self) -> list[Tensor]:
        bridge = self._source.bridge
        assert bridge
        model = reference.blip2(bridge, self._model)
        return [
            reference.image_rows(model, reference.pixel_values(bridge, [image]))[0]
            for image in track(self._images, "Running the reference vision encoder")
        ]


def _exact_vision(manifest: Manifest) -> bool:
    return all(manifest.precisions[graph] == "fp32" for graph in layout.IMAGE_GRAPH_TENSORS)
