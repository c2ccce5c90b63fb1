"""From a request's text, ids and image to the items that the language model reads.

Both public models build their items here, so they follow the same rules.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import numpy.typing as npt
from tokenizers import Tokenizer

from triptych_backend.arrays import Floats, Tensors
from triptych_backend.stages.context import Context
from triptych_backend.stages.inputs import Inputs, item_name, strings
from triptych_contract.errors import InvalidRequest

TEXT_INPUTS = ("text_input", "input_ids")
IMAGE_INPUTS = ("image", "pixel_values", "image_embeds")
_NO_SPAN = (0, 0)

Span = tuple[int, int]


@dataclass(frozen=True)
class Picture:
    """An image in one of its three forms, and how many rows it becomes."""

    num_rows: int
    file: bytes | None = None
    pixels: Floats | None = None
    rows: Floats | None = None


@dataclass(frozen=True)
class Item:
    """The first `num_before` and last `num_after` ids were added to the text, and are never cut.

    `spans` has each id's place in the text, in characters; it is None when ids were given.
    """

    name: str
    ids: list[int]
    spans: list[Span] | None = None
    num_before: int = 0
    num_after: int = 0
    picture: Picture | None = None

    @property
    def num_image_rows(self) -> int:
        return self.picture.num_rows if self.picture else 0

    @property
    def num_rows(self) -> int:
        return self.num_image_rows + len(self.ids)

    def cut(self, excess: int, side: str) -> "Item":
        """Drop up to `excess` of the text's own tokens from its `left` or `right`; one stays."""
        first, end = self.num_before, len(self.ids) - self.num_after
        if (excess := min(excess, end - first - 1)) <= 0:
            return self
        start, stop = (first, first + excess) if side == "left" else (end - excess, end)
        spans = self.spans and self.spans[:start] + self.spans[stop:]
        return replace(self, ids=self.ids[:start] + self.ids[stop:], spans=spans)


def preprocess_inputs(pictures: Sequence[Picture], first_item: int | None) -> Tensors:
    """What an ensemble that starts at the preprocess stage takes for these pictures."""
    if (pixels := pictures[0].pixels) is not None:
        return {"ready_pixels": pixels[None]}
    tensors: Tensors = {"image_files": strings([picture.file for picture in pictures])}
    if first_item is not None:
        tensors["first_item"] = np.array([first_item], np.int32)
    return tensors


class Prompts:
    def __init__(self, context: Context, tokenizer: Tokenizer) -> None:
        self._manifest = context.manifest
        self._tokenizer = tokenizer
        self._max_text_bytes = context.settings.max_text_bytes
        context_tokens = context.manifest.language.context_tokens
        self.max_rows = min(context_tokens, context.settings.cache_tokens)
        whose = "the context" if self.max_rows == context_tokens else "cache_tokens"
        self.limit_text = f"{whose} of {self.max_rows}"

    def pictures(self, inputs: Inputs) -> list[Picture]:
        if not (vision := self._manifest.vision):
            inputs.refuse(IMAGE_INPUTS, f"{self._manifest.name} reads text only")
            return []
        given, side = inputs.one_of(*IMAGE_INPUTS), vision.pixels.size
        if given == "pixel_values":
            return [Picture(vision.rows_per_image, pixels=inputs.floats(given, (3, side, side)))]
        if given == "image_embeds":
            rows = inputs.floats(given, (-1, self._manifest.language.width))
            return [Picture(len(rows), rows=rows)]
        return [Picture(vision.rows_per_image, file) for file in inputs.items("image", "max_items")]

    def items(self, inputs: Inputs, keep: int | None, side: str) -> Iterator[Item]:
        """The request's items, each with at most `keep` tokens of text.

        Lazy, so that a caller can refuse one without the rest being tokenised.
        """
        pictures = self.pictures(inputs)
        given = inputs.one_of(*TEXT_INPUTS)
        texts = inputs.texts("text_input", "max_items")
        count = 1 if given == "input_ids" else len(texts)
        if pictures and count and count != len(pictures):
            raise InvalidRequest(
                f"there are {len(pictures)} images and {count} texts; they are paired one to one"
            )
        if not (pictures or count):
            wanted = TEXT_INPUTS + (IMAGE_INPUTS if self._manifest.vision else ())
            raise InvalidRequest(f"the request is empty; give one of {', '.join(wanted)}")
        for index in range(count or len(pictures)):
            if given == "input_ids":
                item = Item(given, self.checked_ids(given, inputs.tensors[given]))
            else:
                name = item_name("text_input" if texts else "image", index, count or len(pictures))
                item = self._tokenize(name, texts[index] if texts else "")
            if not pictures and len(item.ids) == item.num_before + item.num_after:
                raise InvalidRequest(f"{item.name} is empty")
            if keep is not None:
                item = item.cut(len(item.ids) - keep, side)
            yield self._after(pictures[index], item) if pictures else item

    def checked_ids(self, name: str, ids: npt.ArrayLike) -> list[int]:
        array, vocab_size = np.asarray(ids, np.int64), self._manifest.language.vocab_size
        if array.size > (most := self._max_text_bytes):
            raise InvalidRequest(f"{name} has {array.size} ids; max_text_bytes allows {most}")
        if (outside := np.flatnonzero((array < 0) | (array >= vocab_size))).size:
            raise InvalidRequest(
                f"{name} has the id {array[outside[0]]} at position {outside[0]}; "
                f"the vocabulary is 0 to {vocab_size - 1}"
            )
        checked: list[int] = array.tolist()
        return checked

    def _tokenize(self, name: str, text: str) -> Item:
        # The batch form releases the interpreter lock, which the engine's thread needs.
        (encoding,) = self._tokenizer.encode_batch([text])
        ids, added = self.checked_ids(name, encoding.ids), encoding.special_tokens_mask
        num_before = added.index(0) if 0 in added else len(added)
        return Item(name, ids, encoding.offsets, num_before, sum(added) - num_before)

    def _after(self, picture: Picture, item: Item) -> Item:
        """BLIP-2 is trained on image rows, then BOS, then text."""
        bos_id = self._manifest.language.bos_id
        if bos_id is None or item.ids[:1] == [bos_id]:
            return replace(
                item, picture=picture, num_before=max(item.num_before, bos_id is not None)
            )
        spans = None if item.spans is None else [_NO_SPAN, *item.spans]
        ids = [bos_id, *item.ids]
        return Item(item.name, ids, spans, item.num_before + 1, item.num_after, picture)


def read_truncate(inputs: Inputs) -> tuple[int | None, bool]:
    """How many tokens of text to keep, and whether to cut to whatever fits instead."""
    truncate = inputs.integer("truncate", 0, least=-1)
    if "truncate" in inputs and truncate == 0:
        raise InvalidRequest("truncate must be at least 1, or -1 for as many tokens as fit, not 0")
    return (truncate if truncate > 0 else None), truncate == -1
