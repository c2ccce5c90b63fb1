"""What each family of vision encoders puts in a repository, and which one an export has."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto

from triptych_contract.errors import TriptychError, quote
from triptych_contract.manifest import VisionSpec
from triptych_contract.tensors import SPLITTING_INPUTS, TensorSpec


class Projection(Enum):
    """How the vision encoder's rows come to have the language model's width."""

    # One matrix product, in a stage of its own.
    LINEAR = auto()
    # A Q-Former that also reads the prompt, in a stage of its own.
    INSTRUCTED = auto()
    # In the vision encoder's stage, since the tower's output is too large to send on.
    IN_ENCODER = auto()


@dataclass(frozen=True, kw_only=True, eq=False)
class VisionFamily:
    """`triptych_backend.inputs.families` has each one's prompt layout and image processing."""

    # As a manifest stores it.
    name: str
    # The graphs of the vision encoder's stage, each with the names of its input and its output.
    graphs: Mapping[str, tuple[str, str]]
    # How many images, or tiles of them, those graphs take at once.
    max_batch: int = 8
    projection: Projection = Projection.LINEAR
    # What the preprocess stage takes beyond what it takes for every family.
    preprocess_inputs: tuple[TensorSpec, ...] = ()
    # What the preprocess stage gives, where that is not pixel values of one size.
    preprocessed: TensorSpec | None = None
    # Whether an image's count of tokens is known only once it is decoded.
    tokens_vary: bool = False
    # Whether a prompt may hold more than one image.
    many_images: bool = False
    # What it can do beyond what every model of images does.
    tasks: tuple[str, ...] = ()


_TOWER = {"vision_tower": ("pixel_values", "features")}
_CONNECTED_TOWER = {**_TOWER, "connector": ("features", "image_rows")}

BLIP2 = VisionFamily(name="blip2", graphs={**_TOWER, "qformer": ("features", "queries")})
INSTRUCTBLIP = VisionFamily(name="instructblip", graphs=_TOWER, projection=Projection.INSTRUCTED)

# A page's two sizes have graphs of their own, so that every shape but the batch's is fixed.
PAGE_GRAPHS = {"view": ("view_tower", "view_flow"), "tile": ("tile_tower", "tile_flow")}
DEEPSEEK_OCR2 = VisionFamily(
    name="deepseek_ocr2",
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

IDEFICS3 = VisionFamily(
    name="idefics3",
    graphs=_CONNECTED_TOWER,
    projection=Projection.IN_ENCODER,
    preprocess_inputs=SPLITTING_INPUTS,
    # How many tiles there are down and across, and then the RGB bytes of them and of the view.
    preprocessed=TensorSpec("tiles", "UINT8", (-1, -1)),
    tokens_vary=True,
    many_images=True,
)
LLAVA = VisionFamily(
    name="llava", graphs=_CONNECTED_TOWER, projection=Projection.IN_ENCODER, many_images=True
)

IMAGE_ENCODER = VisionFamily(
    name="image_encoder", graphs={**_TOWER, "image_head": ("features", "pooled")}
)

VISION_FAMILIES = {
    one.name: one for one in (BLIP2, INSTRUCTBLIP, DEEPSEEK_OCR2, IDEFICS3, LLAVA, IMAGE_ENCODER)
}


def vision_family_of(vision: VisionSpec) -> VisionFamily:
    family = VISION_FAMILIES.get(vision.family)
    if not family:
        raise TriptychError(f"the export is of the family {quote(vision.family)}; upgrade Triptych")
    return family
