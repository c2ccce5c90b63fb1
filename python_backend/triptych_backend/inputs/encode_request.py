"""A pooling request as items to read, and their finished rows as its answer.

The whole request is checked here, before any work starts.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from triptych_backend.arrays import Floats, Tensors, strings
from triptych_backend.context import Context, Reply
from triptych_backend.inputs.chat import Chat
from triptych_backend.inputs.encode_options import EncodeOptions, read_encode_options
from triptych_backend.inputs.items import Item, Picture
from triptych_backend.inputs.prompts import Prompts, read_truncate
from triptych_backend.inputs.request import Inputs
from triptych_backend.pooling.methods import Pooling
from triptych_backend.workers import stop_if_cancelled
from triptych_contract.errors import InvalidItem, InvalidRequest, NotFinite

_POLL_S = 0.05


@dataclass(frozen=True)
class Side:
    """Items that are pooled alike. A request has two when it compares first texts with second."""

    items: list[Item]
    pooling: Pooling

    def row_counts(self) -> list[int]:
        if not self.pooling.per_token:
            return [1] * len(self.items)
        return [len(self.pooling.kept(item.ids, item.num_tokens)) for item in self.items]


@dataclass(frozen=True)
class EncodeRequest:
    options: EncodeOptions
    sides: list[Side]
    with_offsets: bool = False

    def answer(self, rows: Sequence[Floats]) -> Tensors:
        """`rows` has each side's finished rows."""
        first, output = self.sides[0], rows[0]
        counts, tokens = first.row_counts(), [item.num_tokens for item in first.items]
        if len(self.sides) == 2:
            output = _similarities(*(_split(*side) for side in zip(rows, self.sides, strict=True)))
            seconds = self.sides[1].items
            tokens = [tokens[n % len(tokens)] + item.num_tokens for n, item in enumerate(seconds)]
            counts = [1] * len(seconds)
        spans = []
        for item in first.items if self.with_offsets else ():
            every = [(0, 0)] * item.num_image_tokens + (item.spans or [])
            spans += [every[row] for row in first.pooling.kept(item.ids, item.num_tokens)]
        return encode_outputs(output, counts, tokens, self.options.labels, spans)


def encode_outputs(
    output: Floats,
    counts: Sequence[int],
    tokens: Sequence[int],
    labels: Sequence[str] = (),
    spans: Sequence[tuple[int, int]] = (),
) -> Tensors:
    if not np.isfinite(output).all():
        raise NotFinite
    return {
        "output": output,
        "row_counts": np.array(counts, np.int32),
        "num_input_tokens": np.array(tokens, np.int32),
        "labels": strings(labels),
        "offsets": np.array(spans, np.int32).reshape(-1, 2),
    }


def check_output_size(inputs: Inputs, num_rows: int, width: int) -> None:
    most = inputs.settings.limits.max_output_bytes
    if 4 * num_rows * width > most:
        raise InvalidItem(
            f"the output would pass max_output_bytes ({most}); send fewer items at a time"
        )


def _split(rows: Floats, side: Side) -> list[Floats]:
    return np.split(rows, np.cumsum(side.row_counts())[:-1])


def _similarities(firsts: list[Floats], seconds: list[Floats]) -> Floats:
    """MaxSim: for each first row, its best product with a second one, summed.

    With one unit row on each side, that is the cosine.
    """
    scores = [
        (firsts[n % len(firsts)] @ second.T).max(1).sum() if len(second) else 0
        for n, second in enumerate(seconds)
    ]
    return np.array(scores, np.float32)[:, None]


class EncodeReader:
    def __init__(self, context: Context) -> None:
        self._manifest = context.manifest
        tokenizer = context.load_tokenizer()
        self.prompts = Prompts(context, tokenizer)
        self.chat = Chat(context, tokenizer)

    def read(
        self, inputs: Inputs, task: str, reply: Reply, measured: Sequence[Picture] = ()
    ) -> EncodeRequest:
        options = read_encode_options(inputs, self._manifest, task)
        inputs = self.chat.as_prompt(inputs, add_generation_prompt=False)
        keep, fit = read_truncate(inputs)
        cut = inputs.choice("truncation_side", "right", ("right", "left"))
        seconds = inputs.texts("text_pair", "max_items") if "text_pair" in inputs else None
        if task == "score" and seconds is None:
            raise InvalidRequest("the task score needs text_pair, the texts to score against")
        prompt, usual = self._prompt(inputs)
        if options.score_method in ("cosine", "maxsim"):
            assert seconds is not None
            self.prompts.check_pairing(inputs, len(seconds))
            sources = [
                (self.prompts.items(inputs, keep, cut, prompt, None, measured), prompt),
                (self.prompts.texts("text_pair", seconds, keep, cut, usual), usual),
            ]
        else:
            sources = [(self.prompts.items(inputs, keep, cut, prompt, seconds, measured), prompt)]

        sides = []
        num_rows = 0
        for items, prefix in sources:
            side = Side([], replace(options.pooling, skip=self._tokens_to_skip(prefix)))
            for item in self.fitted(items, reply, keep is not None, cut if fit else None):
                side.items.append(item)
                num_rows += item.num_tokens if options.pooling.per_token else 1
                check_output_size(inputs, num_rows, options.width)
            sides.append(side)
        offsets = options.pooling.per_token and task != "score" and "text_input" in inputs
        return EncodeRequest(options, sides, offsets)

    def _prompt(self, inputs: Inputs) -> tuple[str, str]:
        """The text to put before this request's items, and the checkpoint's default for that."""
        pooler = self._manifest.pooler
        usual = pooler.prompts.get(pooler.default_prompt or "", "")
        if "input_ids" in inputs:
            inputs.refuse(["prompt_name"], "a prompt is text, and input_ids are read as they are")
            return "", usual
        if "prompt_name" not in inputs:
            return usual, usual
        if not pooler.prompts:
            inputs.refuse(["prompt_name"], f"{self._manifest.name} has no prompts")
        return pooler.prompts[inputs.choice("prompt_name", "", list(pooler.prompts))], usual

    def _tokens_to_skip(self, prompt: str) -> int:
        if self._manifest.pooler.include_prompt or not prompt:
            return 0
        (alone,) = self.prompts.texts("the prompt", [prompt], None, "right", "")
        return len(alone.ids) - min(1, alone.num_after)

    def fitted(
        self, items: Iterator[Item], reply: Reply, length_given: bool, cut: str | None
    ) -> Iterator[Item]:
        most, limit = self.prompts.max_length, self.prompts.limit_text
        own = self._manifest.pooler.max_tokens
        if own and own < most and not length_given:
            most, limit = own, f"the checkpoint's maximum length of {own}"
        next_poll = time.monotonic() + _POLL_S
        for index, item in enumerate(items):
            if time.monotonic() > next_poll:  # Tokenising can take minutes, or microseconds.
                stop_if_cancelled(reply)
                next_poll = time.monotonic() + _POLL_S
            if cut:
                item = item.cut(item.num_tokens - most, cut)
            if item.num_tokens > most:
                raise InvalidItem(
                    f"{item.name} makes {item.num_tokens} tokens, more than {limit}; "
                    "shorten it, or set truncate to -1",
                    index,
                )
            yield item
