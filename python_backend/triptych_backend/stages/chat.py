"""A request's `messages` as its prompt."""

import json
import re
from datetime import datetime
from typing import Any, NoReturn

import numpy as np
from tokenizers import Tokenizer

from triptych_backend.stages.context import Context
from triptych_backend.stages.inputs import Inputs, strings
from triptych_backend.stages.prompts import IMAGE_INPUTS, TEXT_INPUTS
from triptych_contract import layout
from triptych_contract.errors import InvalidRequest, quote

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
# It marks the assistant's text for training, and writes nothing.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")

Message = dict[str, str]


class Chat:
    def __init__(self, context: Context, tokenizer: Tokenizer) -> None:
        manifest = context.manifest
        self._tokenizer = tokenizer
        self._reads_pages = bool(manifest.tiling)
        path = layout.tokenizer_path(context.repository, manifest).with_name(layout.CHAT_FILE)
        self._stored = json.loads(path.read_bytes()) if path.exists() else None
        self._template: Any = None

    def as_prompt(self, inputs: Inputs) -> Inputs:
        """The same request, with text or ids in the place of its messages."""
        inputs.one_of("messages", *TEXT_INPUTS)
        has_image = any(name in inputs for name in IMAGE_INPUTS)
        (text,) = inputs.texts("messages", "max_items")
        messages = read_messages(text, has_image, "<image>\n" if self._reads_pages else "")
        tensors = {name: one for name, one in inputs.tensors.items() if name != "messages"}
        if self._stored:
            # The template writes the special tokens itself.
            (encoding,) = self._tokenizer.encode_batch([self._render(messages)], False, False)
            tensors["input_ids"] = np.array(encoding.ids, np.int32)
        elif self._reads_pages:
            tensors["text_input"] = strings(["\n".join(one["content"] for one in messages)])
        else:
            tensors["text_input"] = strings([as_questions(messages)])
        return Inputs(tensors, inputs.settings)

    def _render(self, messages: list[Message]) -> str:
        assert self._stored
        try:
            self._template = self._template or _compile(self._stored["template"])
            # Templates test for none, which an undefined name is not.
            names = {"tools": None, "documents": None, **self._stored["special_tokens"]}
            return str(
                self._template.render(messages=messages, add_generation_prompt=True, **names)
            )
        except Exception as error:  # A template can raise anything.
            raise InvalidRequest(f"messages do not suit the chat template: {error}") from error


def read_messages(text: str, has_image: bool, image_mark: str = "") -> list[Message]:
    """Checked, and each with its parts joined."""
    try:
        given = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"messages is not JSON ({error})") from None
    if not isinstance(given, list) or not given:
        raise InvalidRequest("messages must be a list of at least one message")
    messages = []
    for index, one in enumerate(given):
        name, role = f"messages[{index}]", one.get("role") if isinstance(one, dict) else None
        if not isinstance(role, str) or role not in _ROLES:
            raise InvalidRequest(f"{name} needs a role of {', '.join(_ROLES)}, not {quote(role)}")
        parts = one["content"] if isinstance(one.get("content"), list) else [one.get("content")]
        if role == "assistant" and parts == [None]:
            parts = []
        content = ""
        for part in parts:
            kind = part.get("type") if isinstance(part, dict) else None
            if kind == "image" and has_image:
                content += image_mark
            elif isinstance(words := part.get("text") if kind == "text" else part, str):
                content += "\n" * (bool(content) and not content.endswith("\n")) + words
            else:
                raise InvalidRequest(
                    f"{name} has the content {quote(part)}; it takes text, and a part of type "
                    "image to mark the place of the input image"
                )
        message = {"role": _ROLES[role], "content": content}
        if (speaker := one.get("name")) is not None:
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
