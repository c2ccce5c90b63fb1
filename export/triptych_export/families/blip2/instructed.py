"""InstructBLIP: BLIP-2's tower, a Q-Former that reads the prompt too, and a language model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer
from torch import Tensor

from triptych_contract import layout
from triptych_contract.manifest import Manifest, VisionSpec
from triptych_contract.vision_families import INSTRUCTBLIP
from triptych_export.checkpoint import QFORMER_TOKENIZER
from triptych_export.components import TowerComponent, VisionSide
from triptych_export.families.base import Destination, Source
from triptych_export.families.blip2 import reference
from triptych_export.families.blip2.captioning import USUAL_LANGUAGE_MODEL, picture_cases
from triptych_export.families.blip2.checkpoint import placeholder_id, read_blip2_config
from triptych_export.families.generating import GeneratingModel
from triptych_export.gate import streamed
from triptych_export.gate.checks import VisionReference
from triptych_export.gate.prompts import PromptCase, text_cases
from triptych_export.gate.running import INSTRUCTION
from triptych_export.graph_specs import grid_graph, text_inputs, tower_features
from triptych_export.language_models import open_within
from triptych_export.progress import track
from triptych_export.quantization.calibration import calibrate
from triptych_export.samples import drawings
from triptych_export.tokenizer import open_tokenizer
from triptych_export.towers import VisionTower
from triptych_export.weights import Network, check_weights
from triptych_models.configs import read_config
from triptych_models.families import matching

_CALIBRATION_INSTRUCTION = "Describe the image in one sentence."


class InstructedComponent(TowerComponent):
    def __init__(self, model: "InstructedModel", repository: Path, manifest: Manifest) -> None:
        self._model = model
        config = model.qformer.module.config
        inputs = {
            **text_inputs("rows"),
            "features": (np.float32, (1, *tower_features(model.tower))),
        }
        rows = ("lines", config.num_query_tokens, model.language_spec().width)
        graph = grid_graph("instructed_qformer", model.qformer, inputs, rows)
        path = layout.qformer_tokenizer_path(repository, manifest.name)
        model.qformer_tokenizer.save(str(path), pretty=False)
        super().__init__(model.tower, [graph], repository, manifest)

    def calibration_embeds(self) -> Tensor:
        ids = torch.tensor([self._model.qformer_tokenizer.encode(_CALIBRATION_INSTRUCTION).ids])
        text = ids, torch.arange(ids.shape[1]), torch.zeros(1, 1, 1, 1)
        _, features = self._calibration
        return torch.cat([calibrate(self._model.qformer, *text, one[None])[1] for one in features])


@dataclass(frozen=True, kw_only=True)
class InstructedModel(GeneratingModel):
    tower: VisionTower
    qformer: Network[matching.InstructedQFormer]
    qformer_tokenizer: Tokenizer

    def vision_spec(self) -> VisionSpec:
        config = self.qformer.module.config
        feature_rows, feature_width = self.tower.network.module.patches.positions.shape[1:]
        return VisionSpec(
            family=INSTRUCTBLIP.name,
            pixels=self.tower.pixels,
            rows_per_image=config.num_query_tokens,
            query_width=feature_width,
            feature_rows=feature_rows,
            instruction_tokens=config.max_position_embeddings,
            placeholder_id=placeholder_id(self.checkpoint),
        )

    def vision_side(self, destination: Destination) -> VisionSide:
        return InstructedComponent(self, destination.repository, destination.manifest)

    def load_reference(self) -> Any:
        return streamed.load(self.checkpoint, "InstructBlipForConditionalGeneration")

    def vision_reference(self) -> VisionReference:
        return VisionReference(
            sample_images=lambda: [draw() for draw in drawings.JUDGED],
            image_embeds=self._reference_image_embeds,
        )

    def prompt_cases(
        self, manifest: Manifest, load_options: dict[str, Any]
    ) -> Iterator[PromptCase]:
        yield from text_cases(self.checkpoint, manifest, load_options, chats=False)
        yield from picture_cases(self.vision_spec(), load_options)

    def _reference_image_embeds(self, model: Any, images: Sequence[Image.Image]) -> list[Tensor]:
        with self.checkpoint.subfolder(QFORMER_TOKENIZER).for_transformers() as folder:
            tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)
        ids = torch.tensor([tokenizer(INSTRUCTION)["input_ids"]])
        image_embeds = []
        for image in track(images, "Running the reference vision encoder"):
            pixels = reference.tower_pixels(self.tower, [image])
            (rows,) = model.get_image_features(pixels, ids, return_dict=True).pooler_output
            image_embeds.append(rows)
        return image_embeds


def takes(source: Source) -> bool:
    return source.checkpoint.config().get("model_type") == "instructblip"


def open_model(source: Source) -> InstructedModel:
    checkpoint = source.checkpoint
    config = read_blip2_config(checkpoint)
    qformer_tokenizer, _ = open_tokenizer(checkpoint.subfolder(QFORMER_TOKENIZER))
    language = open_within(checkpoint, USUAL_LANGUAGE_MODEL | config.text, "language_model.")
    # It was trained on bare instructions, whatever template its language model came with.
    language = replace(language, chat=None)
    sizes = read_config(
        matching.InstructedConfig, config.qformer | {"language_width": language.spec.width}
    )
    files = language.network.files
    tower = config.tower(files)
    with torch.device("meta"):
        module = matching.InstructedQFormer(sizes)
    qformer = Network(module, matching.instructed_weights(sizes), files)
    check_weights(checkpoint.source, [tower.network, qformer, *language.networks])
    return InstructedModel(
        checkpoint=checkpoint,
        language_model=language,
        tower=tower,
        qformer=qformer,
        qformer_tokenizer=qformer_tokenizer,
    )
