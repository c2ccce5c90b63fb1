"""A request's `messages` as its prompt."""

import json
import re
from datetime import datetime
from typing import Any, NoReturn

import numpy as np
from tokenizers import Tokenizer

from triptych_backend.arrays import Ints, strings
from triptych_backend.context import Context
from triptych_backend.inputs.families.registry import prompt_layout
from triptych_backend.inputs.messages import (
    Message,
    as_questions,
    joined,
    parse_json,
    read_messages,
    with_images,
)
from triptych_backend.inputs.pictures import count_images
from triptych_backend.inputs.prompts import TEXT_INPUTS
from triptych_backend.inputs.request import Inputs
from triptych_contract import layout
from triptych_contract.errors import InvalidRequest

_TEMPLATE_INPUTS = ("add_generation_prompt", "documents")
# It marks the assistant's text for training, and writes nothing.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


class Chat:
    def __init__(self, context: Context, tokenizer: Tokenizer) -> None:
        manifest = context.manifest
        self._name = manifest.name
        self._tokenizer = tokenizer
        self._layout = prompt_layout(manifest, tokenizer)
        path = layout.tokenizer_path(context.repository, manifest).with_name(layout.CHAT_FILE)
        self._stored: dict[str, Any] = json.loads(path.read_bytes()) if path.exists() else {}
        # A processor's template takes each message as a list of parts, and places the images.
        self._is_processors: bool = self._stored.get("is_processors", False)
        self._template: Any = None

    def as_prompt(self, inputs: Inputs, add_generation_prompt: bool) -> Inputs:
        """The same request, with text or ids in the place of any messages.

        `add_generation_prompt` is the default of the input of that name.
        """
        if "messages" not in inputs:
            inputs.refuse(_TEMPLATE_INPUTS, "it is for a chat's messages")
            return inputs
        inputs.one_of("messages", *TEXT_INPUTS)
        wants_answer = inputs.flag("add_generation_prompt", default=add_generation_prompt)
        documents = self._documents(inputs)
        num_images = count_images(inputs)
        messages = read_messages(inputs, num_images)
        used = ("messages", *_TEMPLATE_INPUTS)
        tensors = {name: one for name, one in inputs.tensors.items() if name not in used}
        if self._is_processors:
            parts = (part for message in messages for part in message["content"])
            if not any(self._marks_an_image(part.get("text", "")) for part in parts):
                messages = with_images(messages, num_images)
            rendered = self._render(messages, wants_answer, documents)
            starts_itself = rendered.startswith(self._stored["special_tokens"].get("bos_token", ()))
            tensors["input_ids"] = self._ids(rendered, add_special_tokens=not starts_itself)
            return Inputs(tensors, inputs.settings, text_name="messages")
        messages = [joined(message, self._layout.image_mark) for message in messages]
        if self._stored:
            # The template writes the special tokens itself.
            rendered = self._render(messages, wants_answer, documents)
            tensors["input_ids"] = self._ids(rendered, add_special_tokens=False)
        elif not (wants_answer and self._layout.chats_in_questions):
            text = "\n".join(one["content"] for one in messages)
            if text or not num_images:
                tensors["text_input"] = strings([text])
        else:
            tensors["text_input"] = strings([as_questions(messages)])
        return Inputs(tensors, inputs.settings, text_name="messages")

    def as_chat_if_unmarked(self, inputs: Inputs) -> Inputs:
        """A chat model's text that comes with images, and marks no place for them, is a question.

        Such a model was trained on its template alone, and writes nonsense without it.
        """
        is_plain = count_images(inputs) and "messages" not in inputs and "input_ids" not in inputs
        if not (self._is_processors and is_plain):
            return inputs
        (text,) = inputs.texts("text_input", "max_items") or [""]
        if self._marks_an_image(text):
            return inputs
        tensors = {name: one for name, one in inputs.tensors.items() if name != "text_input"}
        chat = json.dumps([{"role": "user", "content": text}], ensure_ascii=False)
        return Inputs(tensors | {"messages": strings([chat.encode()])}, inputs.settings)

    def _marks_an_image(self, text: str) -> bool:
        assert self._layout.placeholder_id is not None
        mark = self._tokenizer.id_to_token(self._layout.placeholder_id)
        return mark is not None and mark in text

    def _ids(self, text: str, add_special_tokens: bool) -> Ints:
        (encoding,) = self._tokenizer.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )
        return np.array(encoding.ids, np.int32)

    def _documents(self, inputs: Inputs) -> list[Any] | None:
        if "documents" not in inputs:
            return None
        if not self._stored or "documents" not in self._stored["template"]:
            inputs.refuse(["documents"], f"{self._name} has no chat template that reads them")
        (text,) = inputs.texts("documents", "max_items")
        documents = parse_json("documents", text)
        if not isinstance(documents, list) or not all(isinstance(one, dict) for one in documents):
            raise InvalidRequest("documents must be a list of objects")
        return documents

    def _render(
        self, messages: list[Message], add_generation_prompt: bool, documents: list[Any] | None
    ) -> str:
        try:
            self._template = self._template or _compile(self._stored["template"])
            rendered: str = self._template.render(
                messages=messages,
                add_generation_prompt=add_generation_prompt,
                # Templates test for none, which an undefined name is not.
                tools=None,
                documents=documents,
                **self._stored["special_tokens"],
            )
            rendered.encode()  # JSON can spell a lone surrogate.
            return rendered
        except Exception as error:  # A template can raise anything.
            raise InvalidRequest(f"messages do not suit the chat template: {error}") from error


def _compile(source: str) -> Any:
    """In the sandbox, and with the helpers, that transformers gives a template."""
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda x, **more: json.dumps(
        x, **{"ensure_ascii": False} | more
    )
    environment.globals.update(
        raise_exception=refuse, strftime_now=lambda form: datetime.now().strftime(form)
    )
    plain = _GENERATION_TAG.sub(
        lambda tag: tag[1] + ("endif" if tag[2] else "if true") + tag[3], source
    )
    return environment.from_string(plain)
