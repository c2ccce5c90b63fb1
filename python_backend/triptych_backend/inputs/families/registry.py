"""The prompt layout and the image processor of each family of vision encoders."""

from dataclasses import dataclass

from tokenizers import Tokenizer

from triptych_backend.inputs.families.base import ImageProcessor, PromptLayout
from triptych_backend.inputs.families.blip2 import Blip2Layout, Blip2Processor
from triptych_backend.inputs.families.deepseek_ocr2 import PageLayout, PageProcessor
from triptych_contract.manifest import Manifest, VisionSpec
from triptych_contract.vision_families import BLIP2, DEEPSEEK_OCR2, vision_family_of


@dataclass(frozen=True, kw_only=True)
class _Entry:
    prompt_layout: type[PromptLayout]
    image_processor: type[ImageProcessor]


_FAMILIES = {
    BLIP2: _Entry(prompt_layout=Blip2Layout, image_processor=Blip2Processor),
    DEEPSEEK_OCR2: _Entry(prompt_layout=PageLayout, image_processor=PageProcessor),
}


def prompt_layout(manifest: Manifest, tokenizer: Tokenizer) -> PromptLayout:
    if not manifest.vision:
        return PromptLayout(manifest, tokenizer)
    return _FAMILIES[vision_family_of(manifest.vision)].prompt_layout(manifest, tokenizer)


def image_processor(vision: VisionSpec) -> ImageProcessor:
    return _FAMILIES[vision_family_of(vision)].image_processor(vision)
