"""The kinds of SOURCE that can be exported.

The families of language models are one entry here, and have their own list in
`triptych_contract.language_families`.
"""

from triptych_export.families import generating, idefics3, llava
from triptych_export.families.any_encoder import model as any_encoder
from triptych_export.families.base import Family, Source, SourceModel, UnknownFamily
from triptych_export.families.blip2 import captioning, instructed, matching, trained_bridge
from triptych_export.families.deepseek import model as deepseek
from triptych_export.families.image_encoder import model as image_encoder

ANY_ENCODER = Family(
    name="any text model that transformers loads",
    takes=lambda _: True,
    open=any_encoder.open_model,
    generates=False,
    reads_images=False,
)

# The first that takes a SOURCE opens it.
FAMILIES = [
    Family(
        name="a bridge from `triptych bridge`",
        takes=trained_bridge.takes,
        open=trained_bridge.open_model,
        generates=True,
        reads_images=True,
    ),
    Family(
        name="BLIP-2 for matching",
        takes=matching.takes,
        open=matching.open_model,
        generates=False,
        reads_images=True,
    ),
    Family(
        name="BLIP-2 for captions",
        takes=captioning.takes,
        open=captioning.open_model,
        generates=True,
        reads_images=True,
    ),
    Family(
        name="DeepSeek-OCR-2",
        takes=deepseek.takes,
        open=deepseek.open_model,
        generates=True,
        reads_images=True,
    ),
    Family(
        name="InstructBLIP",
        takes=instructed.takes,
        open=instructed.open_model,
        generates=True,
        reads_images=True,
    ),
    Family(
        name="Idefics3 and SmolVLM",
        takes=idefics3.takes,
        open=idefics3.open_model,
        generates=True,
        reads_images=True,
    ),
    Family(
        name="LLaVA 1.5",
        takes=llava.takes,
        open=llava.open_model,
        generates=True,
        reads_images=True,
    ),
    Family(
        name="the image encoders ViT, DINOv2, CLIP and SigLIP",
        takes=image_encoder.takes,
        open=image_encoder.open_model,
        generates=False,
        reads_images=True,
    ),
    Family(
        name="a language model",
        takes=generating.takes,
        open=generating.open_model,
        generates=True,
        reads_images=False,
    ),
    ANY_ENCODER,
]


def family_of(source: Source) -> Family:
    return next(family for family in FAMILIES if family.takes(source))


def open_as(family: Family, source: Source) -> SourceModel:
    try:
        return family.open(source)
    except UnknownFamily as error:
        known = ", ".join(one.name for one in FAMILIES if one.reads_images)
        raise UnknownFamily(
            f"{error}. Triptych exports {ANY_ENCODER.name}, and these models of images: {known}"
        ) from None
