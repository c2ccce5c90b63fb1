"""What each family of vision encoders puts in a repository, and which one an export has."""

from collections.abc import Mapping
from dataclasses import dataclass

from triptych_contract.manifest import VisionSpec
from triptych_contract.tensors import TensorSpec


@dataclass(frozen=True, kw_only=True, eq=False)
class VisionFamily:
    """`triptych_backend.inputs.families` has each one's prompt layout and image processing."""

    # The graphs of the vision encoder's stage, each with the names of its input and its output.
    graphs: Mapping[str, tuple[str, str]]
    # How many images, or tiles of them, those graphs take at once.
    max_batch: int
    # What the preprocess stage gives, where that is not pixel values of one size.
    preprocessed: TensorSpec | None = None
    # Whether an image's count of tokens is known only once it is decoded.
    tokens_vary: bool = False
    # What it can do beyond what every model of images does.
    tasks: tuple[str, ...] = ()


BLIP2 = VisionFamily(
    graphs={"vision_tower": ("pixel_values", "features"), "qformer": ("features", "queries")},
    max_batch=8,
)

# A page's two sizes have graphs of their own, so that every shape but the batch's is fixed.
PAGE_GRAPHS = {"view": ("view_tower", "view_flow"), "tile": ("tile_tower", "tile_flow")}
DEEPSEEK_OCR2 = VisionFamily(
    graphs={
        "view_tower": ("pixel_values", "features"),
        "view_flow": ("features", "queries"),
        "tile_tower": ("pixel_values", "features"),
        "tile_flow": ("features", "queries"),
    },
    # In an engine, each view's attention scores can take 800 MB.
    max_batch=4,
    # The RGB bytes of a page's tiles and then of its view: a quarter the size of pixel values.
    preprocessed=TensorSpec("page", "UINT8", (-1, -1)),
    tokens_vary=True,
    tasks=("ocr",),
)

VISION_FAMILIES = [BLIP2, DEEPSEEK_OCR2]


def vision_family_of(vision: VisionSpec) -> VisionFamily:
    """A manifest does not name its family, so this tells it from what the manifest holds."""
    return DEEPSEEK_OCR2 if vision.tiling else BLIP2
