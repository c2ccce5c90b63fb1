"""What the stages ask of a family. None of it loads torch."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import numpy.typing as npt
from PIL.Image import Image
from tokenizers import Tokenizer

from triptych_backend.arrays import Floats
from triptych_backend.inputs.items import Item, Picture
from triptych_backend.inputs.request import Inputs
from triptych_contract import layout
from triptych_contract.manifest import Manifest, VisionSpec

if TYPE_CHECKING:  # It brings ONNX Runtime, which a stage with no graph does not need.
    from triptych_backend.runtime.loading import Loader

# One image as the preprocess stage gives it.
Preprocessed = npt.NDArray[Any]


@dataclass(frozen=True, kw_only=True)
class PlacedImage:
    """A prompt's ids, with a placeholder for each of an image's tokens from `image_start` on."""

    ids: list[int]
    image_start: int
    # The ids before this one are not text, so the penalties for repeating leave them out.
    text_start: int = 0


class PromptLayout:
    """Where an image goes in a prompt. A model that reads text alone uses this class as it is."""

    # The text that takes the place of an image among a chat's messages.
    image_mark = ""
    # Whether a chat becomes questions and answers, for a checkpoint that has no chat template.
    chats_in_questions = True
    # Whether an arranged item's ids already have a placeholder for each of its image's tokens.
    ids_hold_image = False

    def __init__(self, manifest: Manifest, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.bos_id = manifest.language.bos_id if manifest.generates else None
        self.placeholder_id = manifest.vision.placeholder_id if manifest.vision else None

    def from_processor(self, ids: list[int]) -> list[int]:
        """Ids that came with an image, perhaps from transformers' processor, for `arrange`."""
        return ids

    def arrange(self, item: Item, picture: Picture | None, keep: int | None, side: str) -> Item:
        """The item with its picture, and with at most `keep` tokens beside the picture's."""
        return item if keep is None else item.cut(len(item.ids) - keep, side)

    def place_image(self, ids: list[int], num_tokens: int) -> PlacedImage:
        """From the ids of an arranged item. By default, the image goes before them."""
        placeholders = [self.placeholder_id or 0] * num_tokens
        return PlacedImage(ids=placeholders + ids, image_start=0, text_start=num_tokens)


class ImageGraphs(Protocol):
    def __call__(self, items: Sequence[Preprocessed]) -> list[Floats]:
        """For each item, [tokens, width]."""

    def warm_up(self) -> None: ...

    def metrics(self) -> dict[str, int]: ...


class ChainedGraphs:
    """A stage's graphs, run in a row. Items that may differ in length go through one by one."""

    def __init__(self, loader: "Loader", role: str) -> None:
        (spec,) = layout.stages(loader.export.manifest)[role].inputs
        self._shape = spec.dims
        self._lengths_vary = -1 in spec.dims[1:]
        self._graph = loader.stage_graphs(role)

    def __call__(self, items: Sequence[Preprocessed]) -> list[Floats]:
        if self._lengths_vary:
            return [self._graph(item[None])[0] for item in items]
        return list(self._graph(np.stack(items)))

    def warm_up(self) -> None:
        self._graph(np.zeros([abs(size) for size in self._shape], np.float32))

    def metrics(self) -> dict[str, int]:
        return {}


class ImageProcessor(ABC):
    """From a decoded image to the output of the vision encoder's stage."""

    # How many images one call of the preprocess stage may carry.
    max_images = layout.MAX_BATCH_IMAGES

    def __init__(self, vision: VisionSpec) -> None:
        self.vision = vision

    @abstractmethod
    def preprocess(self, image: Image) -> Preprocessed: ...

    def num_tokens(self, preprocessed: Preprocessed) -> int:
        """How many tokens of a prompt the image becomes."""
        return self.vision.rows_per_image

    def check_request(self, inputs: Inputs) -> None:  # noqa: B027
        """Refuse the forms of an image that a public model of this family cannot take."""

    @abstractmethod
    def check_preprocess_request(self, inputs: Inputs) -> None:
        """The same for the preprocess stage, which any caller can reach."""

    def load_encoder(self, loader: "Loader") -> ImageGraphs:
        return ChainedGraphs(loader, layout.VISION_ENCODER)
