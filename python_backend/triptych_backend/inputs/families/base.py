"""What the stages ask of a family. None of it loads torch."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import numpy.typing as npt
from PIL.Image import Image
from tokenizers import Tokenizer

from triptych_backend.arrays import Floats, Tensors
from triptych_backend.inputs.images import to_pixel_values
from triptych_backend.inputs.items import Item, Picture
from triptych_backend.inputs.request import Inputs
from triptych_contract import layout
from triptych_contract.errors import InvalidRequest
from triptych_contract.manifest import Manifest, VisionSpec

if TYPE_CHECKING:  # It brings ONNX Runtime, which a stage with no graph does not need.
    from triptych_backend.runtime.loading import Loader

# One image as the preprocess stage gives it.
Preprocessed = npt.NDArray[Any]


@dataclass(frozen=True, kw_only=True)
class PlacedImages:
    """A prompt's ids, and the runs of placeholders in them, one for each of its images' tokens."""

    ids: list[int]
    runs: list[range]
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
        self.name = manifest.name
        self.tokenizer = tokenizer
        self.bos_id = manifest.language.bos_id if manifest.generates else None
        self.placeholder_id = manifest.vision.placeholder_id if manifest.vision else None

    def from_processor(self, ids: list[int]) -> list[int]:
        """Ids that came with an image, perhaps from transformers' processor, for `arrange`."""
        return ids

    def arrange(self, item: Item, pictures: Sequence[Picture], keep: int | None, side: str) -> Item:
        """The item with its pictures, and with at most `keep` tokens beside theirs."""
        return item if keep is None else item.cut(len(item.ids) - keep, side)

    def pictures_of(self, item: Item) -> Sequence[Picture]:
        """As they go to the vision encoder, once the item has its final length."""
        return item.pictures

    def place_images(self, ids: list[int], num_tokens: int) -> PlacedImages:
        """From the ids of an arranged item. By default, the image goes before them."""
        placeholders = [self.placeholder_id or 0] * num_tokens
        return PlacedImages(ids=placeholders + ids, runs=[range(num_tokens)], text_start=num_tokens)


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
    def preprocess(self, image: Image, options: Inputs) -> Preprocessed:
        """`options` is the request to the preprocess stage."""

    def from_file(self, file: bytes, detail: str) -> Picture:
        """`detail` matters only to a family that has more than one way to read an image."""
        return Picture(file=file, num_tokens=self.vision.rows_per_image)

    def from_embeds(self, embeds: Floats) -> Picture:
        return Picture(embeds=embeds, num_tokens=len(embeds))

    def measuring_inputs(self) -> Tensors:
        """What to add to a request to the preprocess stage whose answer goes to `measured`."""
        return {}

    def measured(self, picture: Picture, preprocessed: Preprocessed) -> Picture:
        """Of a picture that `from_file` left unmeasured."""
        return picture

    def check_request(self, inputs: Inputs) -> None:  # noqa: B027
        """Refuse the forms of an image that a public model of this family cannot take."""

    @abstractmethod
    def check_preprocess_request(self, inputs: Inputs) -> None:
        """The same for the preprocess stage, which any caller can reach."""

    def load_encoder(self, loader: "Loader") -> ImageGraphs:
        return ChainedGraphs(loader, layout.VISION_ENCODER)


class SquareProcessor(ImageProcessor):
    """For the families that read an image as one square."""

    def preprocess(self, image: Image, options: Inputs) -> Floats:
        return to_pixel_values(image, self.vision.pixels)

    def check_preprocess_request(self, inputs: Inputs) -> None:
        given = inputs.one_of("image_files", "ready_pixels")
        if not given or not 1 <= len(inputs.tensors[given]) <= self.max_images:
            raise InvalidRequest(f"give 1 to {self.max_images} image_files or ready_pixels")
