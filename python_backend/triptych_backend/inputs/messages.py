"""Reading a chat's messages."""

import json
import re
from typing import Any

from triptych_backend.inputs.request import Inputs
from triptych_contract.errors import InvalidRequest, quote

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
# Of a message. A template would write them, so they cannot be dropped.
_UNREAD_KEYS = ("tool_calls", "function_call", "audio")
_IMAGE = {"type": "image"}

# As a chat template takes it.
Message = dict[str, Any]


def parse_json(name: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"{name} is not JSON ({error})") from None


def read_messages(inputs: Inputs, num_images: int) -> list[Message]:
    """Checked, and each with a list of parts as its content."""
    (text,) = inputs.texts("messages", "max_items")
    given = parse_json("messages", text)
    if not isinstance(given, list) or not given:
        raise InvalidRequest("messages must be a list of at least one message")
    messages = [
        _read_message(f"messages[{index}]", one, has_image=num_images > 0)
        for index, one in enumerate(given)
    ]
    num_marks = _count_marks(messages)
    if num_marks and num_marks != num_images:
        raise InvalidRequest(
            f"messages have {num_marks} parts of type image, and the number of images is "
            f"{num_images}; each part takes the next image"
        )
    return messages


def _read_message(name: str, given: Any, has_image: bool) -> Message:
    role = given.get("role") if isinstance(given, dict) else None
    if not isinstance(role, str) or role not in _ROLES:
        raise InvalidRequest(f"{name} needs a role of {', '.join(_ROLES)}, not {quote(role)}")
    for key in _UNREAD_KEYS:
        if given.get(key):
            raise InvalidRequest(f"{name} has {key}, which is not supported")
    content = given.get("content")
    parts = content if isinstance(content, list) else [content]
    if role == "assistant" and parts == [None]:
        parts = []
    message: Message = {
        "role": _ROLES[role],
        "content": [_read_part(name, part, has_image) for part in parts],
    }
    speaker = given.get("name")
    if speaker is not None:
        if not isinstance(speaker, str):
            raise InvalidRequest(f"{name} has the name {quote(speaker)}; it must be text")
        message["name"] = speaker
    texts = [speaker or "", *(part.get("text", "") for part in message["content"])]
    if re.search("[\ud800-\udfff]", "".join(texts)):
        raise InvalidRequest(f"{name} is not valid Unicode")
    return message


def _read_part(name: str, part: Any, has_image: bool) -> dict[str, str]:
    kind = part.get("type") if isinstance(part, dict) else None
    if has_image and kind in ("image", "image_url"):
        return _IMAGE
    text = part.get("text") if kind == "text" else part
    if not isinstance(text, str):
        raise InvalidRequest(
            f"{name} has the content {quote(part)}; it takes text, and a part of type "
            "image to mark the place of the input image"
        )
    return {"type": "text", "text": text}


def _count_marks(messages: list[Message]) -> int:
    return sum(message["content"].count(_IMAGE) for message in messages)


def with_images(messages: list[Message], num_images: int) -> list[Message]:
    """Images that no part stands for go at the start of the user's last message."""
    if _count_marks(messages) or not num_images:
        return messages
    from_user = [index for index, one in enumerate(messages) if one["role"] == "user"]
    if not from_user:
        raise InvalidRequest("messages need one from the user, which the images then belong to")
    index = from_user[-1]
    shown = messages[index] | {"content": [_IMAGE] * num_images + messages[index]["content"]}
    return [*messages[:index], shown, *messages[index + 1 :]]


def joined(message: Message, image_mark: str) -> Message:
    """With one text as its content."""
    content = ""
    for part in message["content"]:
        if part == _IMAGE:
            content += image_mark
            continue
        if content and not content.endswith("\n"):
            content += "\n"
        content += part["text"]
    return message | {"content": content}


def as_questions(messages: list[Message]) -> str:
    """BLIP-2's format, for any model without a template. A picture with no words gets a caption."""
    turns = []
    for one in messages:
        if text := one["content"].strip():
            if one["role"] == "assistant" and not text.endswith((".", "?", "!")):
                text += "."
            turns.append(f"Question: {text} Answer:" if one["role"] == "user" else text)
    return " ".join(turns)
