"""The gate for text handling: the server's prompt ids, against the checkpoint's own processor.

The networks are compared from token ids on, so nothing else would notice a lost chat template.
"""

import io
import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import transformers
from jinja2 import TemplateError
from PIL import Image

from triptych_backend.arrays import Tensors, strings
from triptych_backend.context import Context
from triptych_backend.inputs.chat import Chat
from triptych_backend.inputs.items import Item
from triptych_backend.inputs.pictures import read_pictures
from triptych_backend.inputs.prompts import Prompts
from triptych_backend.inputs.request import Inputs
from triptych_backend.stages.preprocess import PreprocessStage
from triptych_backend.stages.prompt_images import measure
from triptych_contract.errors import InvalidRequest, quote
from triptych_contract.manifest import (
    EncoderManifest,
    Manifest,
    Measurement,
)
from triptych_contract.settings import Settings
from triptych_export.checkpoint import Checkpoint
from triptych_export.gate import compare, streamed
from triptych_export.progress import say

TEXTS = (
    "The capital of France is",
    " A space at each end ",
    "Two  spaces,\ta tab\nand a line\r\n",
    "Ünïcödé, 日本語 and 😊",
    "Question: what is it? Answer:",
)
_SYSTEM = {"role": "system", "content": "Be brief."}
_QUESTION = {"role": "user", "content": " What is 猫? "}
_ANSWER = {"role": "assistant", "content": "A cat."}
CHATS = ([_QUESTION], [_SYSTEM, _QUESTION], [_QUESTION, _ANSWER, _QUESTION])


@dataclass(frozen=True)
class PromptCase:
    """A request, and what transformers makes of it. `segments` are its token types, if read."""

    label: str
    request: Tensors
    ids: list[int]
    segments: list[int] | None = None


MakeCases = Callable[[Manifest, dict[str, Any]], Iterator[PromptCase]]


def prompt_ids(
    checkpoint: Checkpoint,
    repository: Path,
    manifest: Manifest,
    trust_remote_code: bool,
    make_cases: MakeCases | None = None,
) -> Measurement:
    """For a model that reads text. The cases are `text_cases`, unless the family makes its own."""
    make_cases = make_cases or partial(text_cases, checkpoint)

    def preprocess(role: str, request: Tensors) -> Tensors:
        with closing(PreprocessStage(context)) as stage:
            return stage.answer(Inputs(request, context.settings))

    context = Context(repository, manifest, Settings(), call=preprocess)
    tokenizer = context.load_tokenizer()
    prompts = Prompts(context, tokenizer)
    chat = Chat(context, tokenizer)

    def read(request: Tensors) -> Item:
        inputs = chat.as_chat_if_unmarked(Inputs(request, context.settings))
        inputs = chat.as_prompt(inputs, add_generation_prompt=True)
        pictures = [measure(context, one, None) for one in read_pictures(inputs, manifest)]
        seconds = inputs.texts("text_pair", "max_items") or None
        (item,) = prompts.items(
            inputs, None, "right", seconds=seconds, measured=pictures, together=True
        )
        return item

    def agrees(case: PromptCase) -> bool:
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
            cases = list(make_cases(manifest, options))
        except Exception as error:  # transformers has no one base class for its failures.
            raise streamed.cannot_load(checkpoint, error) from error
    # The server refuses an id that the network has no row for.
    cases = [one for one in cases if max(one.ids, default=0) < manifest.language.vocab_size]
    share = sum(map(agrees, cases)) / max(1, len(cases))
    return compare.at_least("prompt ids: share the same", share, limit=1.0)


def picture_file(width: int, height: int) -> bytes:
    file = io.BytesIO()
    Image.new("RGB", (width, height)).save(file, "PNG")
    return file.getvalue()


@contextmanager
def _their_own(checkpoint: Checkpoint) -> Iterator[dict[str, Any]]:
    """On the hub, transformers chooses the files for itself, so one that we missed shows."""
    with ExitStack() as stack:
        place: str | Path = checkpoint.source
        if not checkpoint.revision:
            place = stack.enter_context(checkpoint.for_transformers())
        yield {"pretrained_model_name_or_path": place, "revision": checkpoint.revision}


def text_cases(
    checkpoint: Checkpoint, manifest: Manifest, options: dict[str, Any], chats: bool = True
) -> Iterator[PromptCase]:
    """Texts, pairs and chats. `options` tell `from_pretrained` where the checkpoint is."""
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(**options)
    lowers = checkpoint.json("sentence_bert_config.json").get("do_lower_case")
    reads_segments = (
        isinstance(manifest, EncoderManifest) and "token_type_ids" in manifest.encoder.inputs
    )
    for texts in [*([text] for text in TEXTS), TEXTS[:2], TEXTS[2:4]]:
        theirs = tokenizer(*(text.lower() if lowers else text for text in texts))
        request = {
            name: strings([one])
            for name, one in zip(("text_input", "text_pair"), texts, strict=False)
        }
        segments = theirs["token_type_ids"] if reads_segments else None
        yield PromptCase(quote(texts), request, theirs["input_ids"], segments)
    if chats and tokenizer.chat_template:
        yield from _chat_cases(tokenizer)


def _chat_cases(tokenizer: Any) -> Iterator[PromptCase]:
    for messages in CHATS:
        try:
            theirs = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        except (TemplateError, ValueError):  # Some templates refuse a system message.
            continue
        request = {"messages": strings([json.dumps(messages)])}
        yield PromptCase(f"a chat of {len(messages)} messages", request, theirs["input_ids"])
