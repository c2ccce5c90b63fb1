"""A request's images, before any of them is decoded."""

from collections.abc import Sequence

import numpy as np

from triptych_backend.arrays import Tensors, strings
from triptych_backend.inputs.families.registry import image_processor
from triptych_backend.inputs.images import check_size
from triptych_backend.inputs.items import Picture
from triptych_backend.inputs.request import Inputs, item_name
from triptych_contract import tensors
from triptych_contract.errors import InvalidRequest, about_item, quote
from triptych_contract.manifest import Manifest, row_width

IMAGE_INPUTS = ("image", "pixel_values", "image_embeds")
# OpenAI's. The last is read as `high`.
_DETAILS = ("auto", "low", "high", "original")


def count_images(inputs: Inputs) -> int:
    if "image" in inputs:
        return len(inputs.items("image", "max_items"))
    return int(any(name in inputs for name in IMAGE_INPUTS))


def read_pictures(inputs: Inputs, manifest: Manifest) -> list[Picture]:
    vision = manifest.vision
    if not vision:
        inputs.refuse(IMAGE_INPUTS, f"{manifest.name} reads text only")
        return []
    processor = image_processor(vision)
    processor.check_request(inputs)
    given = inputs.one_of(*IMAGE_INPUTS)
    if given == "pixel_values":
        pixels = inputs.floats(given, (3, vision.pixels.size, vision.pixels.size))
        return [Picture(pixels=pixels, num_tokens=vision.rows_per_image)]
    if given == "image_embeds":
        embeds = inputs.floats(given, (-1, row_width(manifest)))
        return [processor.from_embeds(embeds)]
    files = inputs.items("image", "max_items")
    pictures = []
    for index, (file, detail) in enumerate(zip(files, _details(inputs, len(files)), strict=True)):
        with about_item(index):
            name = item_name("image", index, len(files))
            check_size(file, inputs.settings.limits.max_image_bytes, name)
        pictures.append(processor.from_file(file, detail))
    return pictures


def _details(inputs: Inputs, num_images: int) -> list[str]:
    details = inputs.texts("detail", "max_items") or ["auto"]
    for detail in details:
        if detail not in _DETAILS:
            raise InvalidRequest(
                f"detail must be one of {', '.join(_DETAILS)}, not {quote(detail)}"
            )
    if len(details) == 1:
        return details * num_images
    if len(details) != num_images:
        raise InvalidRequest(
            f"detail has {len(details)} values for {num_images} images; give one, or one for each"
        )
    return details


def preprocess_inputs(pictures: Sequence[Picture], first_item: int | None) -> Tensors:
    """What an ensemble that starts at the preprocess stage takes for these pictures."""
    first = pictures[0]
    request: Tensors = {}
    if first.instruction is not None:
        request[tensors.INSTRUCTIONS.name] = strings([one.instruction for one in pictures])
    if first.pixels is not None:
        return request | {"ready_pixels": first.pixels[None]}
    request["image_files"] = strings([picture.file for picture in pictures])
    if first.splits is not None:
        request["split_image"] = np.array([first.splits])
    if first_item is not None:
        request["first_item"] = np.array([first_item], np.int32)
    return request
