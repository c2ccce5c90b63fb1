"""A chat model whose tower reaches its language model through a small connector."""

import json
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from io import BytesIO
from typing import Any

import transformers
from jinja2 import TemplateError
from PIL import Image
from torch import Tensor

from triptych_backend.arrays import Tensors, strings
from triptych_contract.errors import TriptychError, quote
from triptych_contract.manifest import Manifest, VisionSpec
from triptych_export.checkpoint import Checkpoint
from triptych_export.components import TowerComponent, VisionSide
from triptych_export.families.base import Destination
from triptych_export.families.generating import GeneratingModel
from triptych_export.gate.checks import VisionReference
from triptych_export.gate.prompts import CHATS, PromptCase, picture_file, text_cases
from triptych_export.graph_specs import image_graph, tower_features
from triptych_export.language_models import LanguageModel, open_within, valid_ids
from triptych_export.progress import track
from triptych_export.quantization.calibration import calibrate
from triptych_export.towers import VisionTower, open_image_processor
from triptych_export.weights import Network

LANGUAGE_PREFIX = "language_model."
_IMAGE = {"type": "image"}


class ConnectedComponent(TowerComponent):
    def __init__(self, model: "ConnectedModel", destination: Destination) -> None:
        self._connector = model.connector
        rows = model.vision.rows_per_image, model.vision.query_width
        graph = image_graph("connector", model.connector, tower_features(model.tower), rows)
        super().__init__(
            model.tower,
            [graph],
            destination.repository,
            destination.manifest,
            tries_amx=not destination.precision_is_named,
        )

    def calibration_embeds(self) -> Tensor:
        _, features = self._calibration
        rows: Tensor = calibrate(self._connector, features)[1]
        return rows


@dataclass(frozen=True, kw_only=True)
class ConnectedModel(GeneratingModel):
    tower: VisionTower
    connector: Network[Any]
    vision: VisionSpec

    @abstractmethod
    def sample_images(self) -> list[Image.Image]:
        """What the gate judges, unless the user gives images."""

    def vision_spec(self) -> VisionSpec:
        return self.vision

    def vision_side(self, destination: Destination) -> VisionSide:
        return ConnectedComponent(self, destination)

    def vision_reference(self) -> VisionReference:
        return VisionReference(
            sample_images=self.sample_images, image_embeds=self._reference_image_embeds
        )

    def prompt_cases(
        self, manifest: Manifest, load_options: dict[str, Any]
    ) -> Iterator[PromptCase]:
        yield from text_cases(self.checkpoint, manifest, load_options, chats=False)
        processor: Any = transformers.AutoProcessor.from_pretrained(**load_options)
        wide, tall = picture_file(90, 20), picture_file(37, 61)
        text = f"Is {processor.image_token} like{processor.image_token}\n?"
        (ids,) = processor(images=list(map(_opened, (wide, tall))), text=text)["input_ids"]
        request: Tensors = {"text_input": strings([text]), "image": strings([wide, tall])}
        yield PromptCase(f"two pictures in {quote(text)}", request, ids)
        if not processor.chat_template:
            return
        question = {"type": "text", "text": "What is this?"}
        first = {"role": "user", "content": [_IMAGE, question]}
        answer = {"role": "assistant", "content": [{"type": "text", "text": "A cat."}]}
        second = {"role": "user", "content": [question, _IMAGE, question]}
        chats: list[tuple[list[Any], list[bytes]]] = [(chat, []) for chat in CHATS]
        chats += [([first], [wide]), ([first, answer, second], [tall, wide])]
        for messages, files in chats:
            try:
                ids = _chat_ids(processor, messages, files)
            except (TemplateError, ValueError):  # Some templates refuse a system message.
                continue
            request = {"messages": strings([json.dumps(messages)])}
            if files:
                request["image"] = strings(files)
            yield PromptCase(f"{len(messages)} messages and {len(files)} pictures", request, ids)

    def _reference_image_embeds(self, model: Any, images: Sequence[Image.Image]) -> list[Tensor]:
        processor = open_image_processor(self.checkpoint)
        image_embeds = []
        for image in track(images, "Running the reference vision encoder"):
            pixels = processor([image], return_tensors="pt")["pixel_values"]
            (rows,) = model.get_image_features(pixels, return_dict=True).pooler_output
            image_embeds.append(rows)
        return image_embeds


def open_language_side(checkpoint: Checkpoint, renames: dict[str, str]) -> LanguageModel:
    """`renames` brings its weights' keys under `LANGUAGE_PREFIX`."""
    text = {"model_type": "llama", **checkpoint.section("text")}
    if checkpoint.config().get("tie_word_embeddings"):
        text["tie_word_embeddings"] = True
    model = open_within(checkpoint, text, LANGUAGE_PREFIX, renames)
    # As in transformers, the generation config's end tokens take the place of the config's.
    stated = checkpoint.json("generation_config.json").get("eos_token_id")
    eos_ids = valid_ids(model.spec.vocab_size, stated) or model.spec.eos_ids
    return replace(model, spec=replace(model.spec, eos_ids=eos_ids), chat=_chat_format(checkpoint))


def image_token_id(checkpoint: Checkpoint, model: LanguageModel, usual: int) -> int:
    values = checkpoint.config()
    found = values.get("image_token_index", values.get("image_token_id", usual))
    if not valid_ids(model.spec.vocab_size, found) or not model.tokenizer.id_to_token(found):
        raise TriptychError(f"the image token of {checkpoint.source}, {quote(found)}, is no token")
    return int(found)


def _chat_format(checkpoint: Checkpoint) -> dict[str, Any] | None:
    try:
        with checkpoint.for_transformers() as folder:
            processor: Any = transformers.AutoProcessor.from_pretrained(folder)
    except Exception as error:  # transformers has no one base class for its failures.
        raise TriptychError(f"cannot load the processor of {checkpoint.source}: {error}") from error
    template = processor.chat_template
    if isinstance(template, dict):
        template = template.get("default")
    if not template:
        return None
    special_tokens = processor.tokenizer.special_tokens_map
    return {"template": template, "special_tokens": special_tokens, "is_processors": True}


def _opened(file: bytes) -> Image.Image:
    return Image.open(BytesIO(file))


def _chat_ids(processor: Any, messages: list[Any], files: list[bytes]) -> list[int]:
    pictures = map(_opened, files)

    def parts(content: Any) -> list[Any]:
        if isinstance(content, str):
            return [{"type": "text", "text": content}]
        return [_IMAGE | {"image": next(pictures)} if one == _IMAGE else one for one in content]

    chat = [message | {"content": parts(message["content"])} for message in messages]
    ids: list[int] = processor.apply_chat_template(
        chat, add_generation_prompt=True, tokenize=True, return_dict=True
    )["input_ids"][0]
    return ids
