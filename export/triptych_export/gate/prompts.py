"""The gate for text handling: the server's prompt ids, against the checkpoint's own processor.

The networks are compared from token ids on, so nothing else would notice a lost chat template.
"""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import transformers
from jinja2 import TemplateError
from PIL import Image

from triptych_backend.arrays import Tensors, strings
from triptych_backend.context import Context
from triptych_backend.inputs.chat import Chat
from triptych_backend.inputs.items import Item
from triptych_backend.inputs.prompts import Prompts
from triptych_backend.inputs.request import Inputs
from triptych_contract.errors import InvalidRequest, quote
from triptych_contract.manifest import (
    EncoderManifest,
    Manifest,
    Measurement,
)
from triptych_contract.settings import Settings
from triptych_export.checkpoint import Checkpoint
from triptych_export.families import blip2
from triptych_export.gate import streamed
from triptych_export.progress import say

_TEXTS = (
    "The capital of France is",
    " A space at each end ",
    "Two  spaces,\ta tab\nand a line\r\n",
    "Ünïcödé, 日本語 and 😊",
    "Question: what is it? Answer:",
)
_SYSTEM = {"role": "system", "content": "Be brief."}
_QUESTION = {"role": "user", "content": " What is 猫? "}
_ANSWER = {"role": "assistant", "content": "A cat."}
_CHATS = ([_QUESTION], [_SYSTEM, _QUESTION], [_QUESTION, _ANSWER, _QUESTION])


@dataclass(frozen=True)
class _Case:
    """A request, and what transformers makes of it. `segments` are its token types, if read."""

    label: str
    request: Tensors
    ids: list[int]
    segments: list[int] | None = None


def prompt_ids(
    checkpoint: Checkpoint, repository: Path, manifest: Manifest, trust_remote_code: bool
) -> Measurement:
    context = Context(repository, manifest, Settings(), _no_other_stage)
    tokenizer = context.load_tokenizer()
    prompts, chat = Prompts(context, tokenizer), Chat(context, tokenizer)

    def read(request: Tensors) -> Item:
        inputs = chat.as_prompt(Inputs(request, context.settings), add_generation_prompt=True)
        seconds = inputs.texts("text_pair", "max_items") or None
        (item,) = prompts.items(inputs, None, "right", seconds=seconds)
        return item

    def agrees(case: _Case) -> bool:
        try:
            item = read(case.request)
        except InvalidRequest as error:
            say(f"The server would refuse {case.label}: {error}")
            return False
        if item.ids != case.ids or case.segments not in (None, item.segments):
            say(f"The ids of {case.label} are {item.ids}, and the processor's are {case.ids}")
            return False
        return True

    with _their_own(checkpoint) as place:
        options = {**place, "trust_remote_code": trust_remote_code}
        try:
            cases = list(_cases(checkpoint, manifest, options))
        except Exception as error:  # transformers has no one base class for its failures.
            raise streamed.cannot_load(checkpoint, error) from error
    # The server refuses an id that the network has no row for.
    cases = [one for one in cases if max(one.ids, default=0) < manifest.language.vocab_size]
    share = sum(map(agrees, cases)) / max(1, len(cases))
    return Measurement("prompt ids: share the same", share, "at least", 1.0)


def _no_other_stage(role: str, request: Tensors) -> NoReturn:
    raise AssertionError("reading a prompt calls no other stage")


@contextmanager
def _their_own(checkpoint: Checkpoint) -> Iterator[dict[str, Any]]:
    """On the hub, transformers chooses the files for itself, so one that we missed shows."""
    with ExitStack() as stack:
        place: str | Path = checkpoint.source
        if not checkpoint.revision:
            place = stack.enter_context(checkpoint.for_transformers())
        yield {"pretrained_model_name_or_path": place, "revision": checkpoint.revision}


def _cases(checkpoint: Checkpoint, manifest: Manifest, options: dict[str, Any]) -> Iterator[_Case]:
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(**options)
    if manifest.tiling:
        yield from _page_cases(tokenizer, manifest)
        return
    lowers = checkpoint.json("sentence_bert_config.json").get("do_lower_case")
    reads_segments = (
        isinstance(manifest, EncoderManifest) and "token_type_ids" in manifest.encoder.inputs
    )
    for texts in [*([text] for text in _TEXTS), _TEXTS[:2], _TEXTS[2:4]]:
        theirs = tokenizer(*(text.lower() if lowers else text for text in texts))
        request = {
            name: strings([one])
            for name, one in zip(("text_input", "text_pair"), texts, strict=False)
        }
        segments = theirs["token_type_ids"] if reads_segments else None
        yield _Case(quote(texts), request, theirs["input_ids"], segments)
    if tokenizer.chat_template:
        yield from _chat_cases(tokenizer)
    if manifest.generates and checkpoint.config().get("model_type") == blip2.MODEL_TYPE:
        yield from _picture_cases(manifest, options)


def _chat_cases(tokenizer: Any) -> Iterator[_Case]:
    for messages in _CHATS:
        try:
            theirs = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        except (TemplateError, ValueError):  # Some templates refuse a system message.
            continue
        request = {"messages": strings([json.dumps(messages)])}
        yield _Case(f"a chat of {len(messages)} messages", request, theirs["input_ids"])


def _picture_cases(manifest: Manifest, options: dict[str, Any]) -> Iterator[_Case]:
    """The processor's placeholders come first, where the server puts the image's rows."""
    assert manifest.vision
    processor: Any = transformers.AutoProcessor.from_pretrained(**options)
    for text in ("", *_TEXTS):
        (ids,) = processor(Image.new("RGB", (32, 32)), text)["input_ids"]
        num_rows = manifest.vision.rows_per_image
        if ids[:num_rows] == [manifest.vision.placeholder_id] * num_rows:
            ids = ids[num_rows:]
        request = {"image": strings([b"not decoded"]), "text_input": strings([text])}
        yield _Case(f"a picture with {quote(text)}", request, ids)


def _page_cases(tokenizer: Any, manifest: Manifest) -> Iterator[_Case]:
    """A page's prompt has one BOS, and a placeholder for each of the page's rows."""
    assert manifest.generates
    assert manifest.vision
    for text in _TEXTS:
        widened = "<image>" * manifest.vision.rows_per_image + text
        ids: list[Any] = [
            manifest.language.bos_id,
            *tokenizer.encode(widened, add_special_tokens=False),
        ]
        request = {"image": strings([b"not decoded"]), "text_input": strings([f"<image>{text}"])}
        yield _Case(f"a page with {quote(text)}", request, ids)
