"""A request's `messages` as its prompt."""

import json
import re
from datetime import datetime
from typing import Any, NoReturn

import numpy as np
from tokenizers import Tokenizer

from triptych_backend.arrays import strings
from triptych_backend.context import Context
from triptych_backend.inputs.families.registry import prompt_layout
from triptych_backend.inputs.prompts import IMAGE_INPUTS, TEXT_INPUTS
from triptych_backend.inputs.request import Inputs
from triptych_contract import layout
from triptych_contract.errors import InvalidRequest, quote

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_TEMPLATE_INPUTS = ("add_generation_prompt", "documents")
# Of a message. A template would write them, so they cannot be dropped.
_UNREAD_KEYS = ("tool_calls", "function_call", "audio")
# It marks the assistant's text for training, and writes nothing.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")

Message = dict[str, str]


class Chat:
    def __init__(self, context: Context, tokenizer: Tokenizer) -> None:
        manifest = context.manifest
        self._name = manifest.name
        self._tokenizer = tokenizer
        self._layout = prompt_layout(manifest, tokenizer)
        path = layout.tokenizer_path(context.repository, manifest).with_name(layout.CHAT_FILE)
        self._stored = json.loads(path.read_bytes()) if path.exists() else None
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
        has_image = any(name in inputs for name in IMAGE_INPUTS)
        (text,) = inputs.texts("messages", "max_items")
        messages = read_messages(text, has_image, self._layout.image_mark)
        used = ("messages", *_TEMPLATE_INPUTS)
        tensors = {name: one for name, one in inputs.tensors.items() if name not in used}
        if self._stored:
            rendered = self._render(messages, wants_answer, documents)
            # The template writes the special tokens itself.
            (encoding,) = self._tokenizer.encode_batch_fast([rendered], add_special_tokens=False)
            tensors["input_ids"] = np.array(encoding.ids, np.int32)
        elif not (wants_answer and self._layout.chats_in_questions):
            joined = "\n".join(one["content"] for one in messages)
            if joined or not has_image:
                tensors["text_input"] = strings([joined])
        else:
            tensors["text_input"] = strings([as_questions(messages)])
        return Inputs(tensors, inputs.settings, text_name="messages")

    def _documents(self, inputs: Inputs) -> list[Any] | None:
        if "documents" not in inputs:
            return None
        if not self._stored or "documents" not in self._stored["template"]:
            inputs.refuse(["documents"], f"{self._name} has no chat template that reads them")
        (text,) = inputs.texts("documents", "max_items")
        documents = _parse("documents", text)
        if not isinstance(documents, list) or not all(isinstance(one, dict) for one in documents):
            raise InvalidRequest("documents must be a list of objects")
        return documents

    def _render(
        self, messages: list[Message], add_generation_prompt: bool, documents: list[Any] | None
    ) -> str:
        assert self._stored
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


def _parse(name: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"{name} is not JSON ({error})") from None


def read_messages(text: str, has_image: bool, image_mark: str = "") -> list[Message]:
    """Checked, and each with its parts joined."""
    given = _parse("messages", text)
    if not isinstance(given, list) or not given:
        raise InvalidRequest("messages must be a list of at least one message")
    messages = []
    for index, one in enumerate(given):
        name = f"messages[{index}]"
        role = one.get("role") if isinstance(one, dict) else None
        if not isinstance(role, str) or role not in _ROLES:
            raise InvalidRequest(f"{name} needs a role of {', '.join(_ROLES)}, not {quote(role)}")
        for key in _UNREAD_KEYS:
            if one.get(key):
                raise InvalidRequest(f"{name} has {key}, which is not supported")
        parts = one["content"] if isinstance(one.get("content"), list) else [one.get("content")]
        if role == "assistant" and parts == [None]:
            parts = []
        content = ""
        for part in parts:
            kind = part.get("type") if isinstance(part, dict) else None
            words = part.get("text") if kind == "text" else part
            if kind == "image" and has_image:
                content += image_mark
            elif isinstance(words, str):
                if content and not content.endswith("\n"):
                    content += "\n"
                content += words
            else:
                raise InvalidRequest(
                    f"{name} has the content {quote(part)}; it takes text, and a part of type "
                    "image to mark the place of the input image"
                )
        message = {"role": _ROLES[role], "content": content}
        speaker = one.get("name")
        if speaker is not None:
            if not isinstance(speaker, str):
                raise InvalidRequest(f"{name} has the name {quote(speaker)}; it must be text")
            message["name"] = speaker
        if re.search("[\ud800-\udfff]", "".join(message.values())):
            raise InvalidRequest(f"{name} is not valid Unicode")
        messages.append(message)
    return messages


def as_questions(messages: list[Message]) -> str:
    """BLIP-2's format, for any model without a template. A picture with no words gets a caption."""
    turns = []
    for one in messages:
        if text := one["content"].strip():
            if one["role"] == "assistant" and not text.endswith((".", "?", "!")):
                text += "."
            turns.append(f"Question: {text} Answer:" if one["role"] == "user" else text)
    return " ".join(turns)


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
