"""DeepSeek-OCR-2 as export and the gate see it."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from PIL.Image import Image
from torch import Tensor

from triptych_backend.arrays import strings
from triptych_contract.errors import quote
from triptych_contract.manifest import Manifest, VisionSpec
from triptych_export.components import VisionSide
from triptych_export.families.base import Destination, Source
from triptych_export.families.deepseek import layouts
from triptych_export.families.deepseek.component import PageComponent
from triptych_export.families.deepseek.opening import PLACEHOLDER, PageReader, open_deepseek
from triptych_export.families.generating import GeneratingModel
from triptych_export.gate import streamed
from triptych_export.gate.checks import VisionReference
from triptych_export.gate.prompts import TEXTS, PromptCase, picture_file
from triptych_export.progress import track
from triptych_export.samples import pages
from triptych_export.weights import WeightFiles


@dataclass(frozen=True)
class _StreamedExperts:
    """In the place of a parameter that stacks all of a layer's experts."""

    files: WeightFiles
    key: str

    def __getitem__(self, expert: Tensor) -> Tensor:
        names = layouts.expert_names(self.key, int(expert))
        return torch.cat([self.files.read(name) for name in names])


@dataclass(frozen=True, kw_only=True)
class DeepSeekModel(GeneratingModel):
    page_reader: PageReader

    def vision_spec(self) -> VisionSpec:
        return self.page_reader.spec

    def vision_side(self, destination: Destination) -> VisionSide:
        return PageComponent(self.page_reader, destination.repository, destination.manifest)

    def load_reference(self) -> Any:
        config = deepcopy(self.page_reader.config)
        config._experts_implementation = "eager"  # The one that asks for an expert at a time.
        files = self.language_model.network.files
        return streamed.build(
            self.checkpoint,
            "DeepseekOcr2ForConditionalGeneration",
            config,
            files,
            key_of=layouts.makers_name,
            experts=partial(_StreamedExperts, files),
        )

    def vision_reference(self) -> VisionReference:
        tiling = self.page_reader.spec.tiling
        assert tiling
        return VisionReference(
            sample_images=partial(pages.judged_pages, tiling.tile_size),
            image_embeds=self._reference_image_embeds,
            bos_comes_first=True,
        )

    def prompt_cases(
        self, manifest: Manifest, load_options: dict[str, Any]
    ) -> Iterator[PromptCase]:
        """A page's prompt has one BOS, and a placeholder for each of the page's tokens."""
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(**load_options)
        for text in TEXTS:
            widened = PLACEHOLDER * self.page_reader.spec.rows_per_image + text
            ids: list[Any] = [
                self.language_model.bos_id,
                *tokenizer.encode(widened, add_special_tokens=False),
            ]
            request = {
                "image": strings([picture_file(32, 32)]),
                "text_input": strings([PLACEHOLDER + text]),
            }
            yield PromptCase(f"a page with {quote(text)}", request, ids)

    def _reference_image_embeds(self, model: Any, images: Sequence[Image]) -> list[Tensor]:
        side = model.config.vision_config.sam_config.image_size
        usual = {"size": {"height": side, "width": side}, "tile_size": side * 3 // 4}
        processor = transformers.DeepseekOcr2ImageProcessorPil.from_dict(
            usual | self.checkpoint.image_processor()
        )
        image_embeds = []
        for image in track(images, "Running the reference vision encoder"):
            pixels = processor([image], return_tensors="pt")
            (page,) = model.get_image_features(**pixels).pooler_output
            image_embeds.append(page)
        return image_embeds


def takes(source: Source) -> bool:
    return layouts.is_deepseek_ocr2(source.checkpoint.config())


def open_model(source: Source) -> DeepSeekModel:
    page_reader, language_model = open_deepseek(source.checkpoint)
    return DeepSeekModel(
        checkpoint=source.checkpoint, language_model=language_model, page_reader=page_reader
    )
