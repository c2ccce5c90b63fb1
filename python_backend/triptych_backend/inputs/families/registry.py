"""The prompt layout and the image processor of each family of vision encoders."""

from dataclasses import dataclass

from tokenizers import Tokenizer

from triptych_backend.inputs.families.base import ImageProcessor, PromptLayout, SquareProcessor
from triptych_backend.inputs.families.blip2 import Blip2Layout, InstructedLayout
from triptych_backend.inputs.families.deepseek_ocr2 import PageLayout, PageProcessor
from triptych_backend.inputs.families.idefics3 import TileLayout, TileProcessor
from triptych_backend.inputs.families.inline import InlineLayout
from triptych_contract import vision_families
from triptych_contract.manifest import Manifest, VisionSpec
from triptych_contract.vision_families import vision_family_of


@dataclass(frozen=True, kw_only=True)
class _Entry:
    prompt_layout: type[PromptLayout]
    image_processor: type[ImageProcessor] = SquareProcessor


_FAMILIES = {
    vision_families.BLIP2: _Entry(prompt_layout=Blip2Layout),
    vision_families.INSTRUCTBLIP: _Entry(prompt_layout=InstructedLayout),
    vision_families.DEEPSEEK_OCR2: _Entry(prompt_layout=PageLayout, image_processor=PageProcessor),
    vision_families.IDEFICS3: _Entry(prompt_layout=TileLayout, image_processor=TileProcessor),
    vision_families.LLAVA: _Entry(prompt_layout=InlineLayout),
    vision_families.IMAGE_ENCODER: _Entry(prompt_layout=PromptLayout),
}


def prompt_layout(manifest: Manifest, tokenizer: Tokenizer) -> PromptLayout:
    if not manifest.vision:
        return PromptLayout(manifest, tokenizer)
    return _FAMILIES[vision_family_of(manifest.vision)].prompt_layout(manifest, tokenizer)


def image_processor(vision: VisionSpec) -> ImageProcessor:
    return _FAMILIES[vision_family_of(vision)].image_processor(vision)
