"""A request to a matching checkpoint, checked whole before any work starts."""

from dataclasses import dataclass

from triptych_backend.context import Reply
from triptych_backend.inputs.encode_options import read_task
from triptych_backend.inputs.encode_request import EncodeReader, check_output_size
from triptych_backend.inputs.items import Item
from triptych_backend.inputs.pictures import read_pictures
from triptych_backend.inputs.prompts import TEXT_INPUTS, read_truncate
from triptych_backend.inputs.request import Inputs
from triptych_backend.pooling.methods import Pooling
from triptych_contract.errors import InvalidRequest
from triptych_contract.manifest import Manifest
from triptych_contract.pooler import SEQUENCE_POOLINGS

_FOREIGN = ("image_embeds", "dimensions", "prompt_name", "step_tag_id", "returned_token_ids")


@dataclass(frozen=True)
class MatchingRequest:
    """`items` are all images or all texts. `method` and `seconds` are those of a score.

    `activate` means unit length for vectors, and a probability for `cross`.
    """

    items: list[Item]
    pooling: Pooling
    activate: bool
    method: str | None
    seconds: list[Item]


def read_matching(
    inputs: Inputs, manifest: Manifest, reader: EncodeReader, reply: Reply
) -> MatchingRequest:
    task = read_task(inputs, manifest)
    prompts = reader.prompts
    inputs = reader.chat.as_prompt(inputs, add_generation_prompt=False)
    inputs.refuse(_FOREIGN, f"{manifest.name} matches images with texts, and has no use for it")
    if pictures := read_pictures(inputs, manifest):
        inputs.refuse(TEXT_INPUTS, "an item is an image or a text; score takes texts in text_pair")
    keep, fit = read_truncate(inputs)
    side = inputs.choice("truncation_side", "right", ("right", "left"))
    cut = side if fit else None

    method = None
    seconds = []
    pooling = "all" if task == "token_embed" else manifest.pooling
    if task == "score":
        method = inputs.choice(
            "score_method", "cross" if pictures else "cosine", ("cross", "cosine")
        )
        if method == "cross" and not pictures:
            raise InvalidRequest("score_method cross needs an image; for two texts, use cosine")
        if "text_pair" not in inputs:
            raise InvalidRequest("the task score needs text_pair, the texts to score against")
        inputs.refuse(["pooling", "normalize"], "a score is made of all queries, at unit length")
        texts = inputs.texts("text_pair", "max_items")
        prompts.check_pairing(inputs, len(texts))
        seconds = list(
            reader.fitted(prompts.texts("text_pair", texts, keep, side, ""), reply, True, cut)
        )
        pooling = "all"
    else:
        inputs.refuse(["score_method", "text_pair"], f"the task is {task}, not score")
        allowed = ["all"] if task == "token_embed" else [*SEQUENCE_POOLINGS, "all"]
        pooling = inputs.choice("pooling", pooling, allowed)
    if method != "cross":
        inputs.refuse(["activation"], f"{method or task} gives no probability")

    items = [Item("image", [], pictures=(picture,)) for picture in pictures]
    if not items:
        items = list(reader.fitted(prompts.items(inputs, keep, side), reply, True, cut))
    rows = items[0].num_image_tokens if pictures and pooling == "all" else 1
    check_output_size(inputs, len(items) * rows, 1 if method else manifest.language.width)
    activate = inputs.flag("activation" if method else "normalize", default=True)
    return MatchingRequest(
        items=items, pooling=Pooling(pooling), activate=activate, method=method, seconds=seconds
    )
