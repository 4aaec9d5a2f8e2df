"""Putting a history's images into the messages that are sent, or notes where none can be seen."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from kvchat.backend.errors import EngineError
from kvchat.backend.images import PLACEHOLDER, Image, image_part
from kvchat.backend.prompt.history import History, HistoryMessage
from kvchat.backend.prompt.messages import ZERO_WIDTH
from kvchat.backend.prompt.parts import Content

UNSEEN = "[An image that cannot be shown.]"


def with_image_parts(
    message: dict[str, Any], images: Mapping[str, Image], url: Callable[[Image], str]
) -> dict[str, Any]:
    """The message with each placeholder as a part of its own. One that has none is unchanged."""
    text, parts, start = message.get("content"), [], 0
    if not isinstance(text, str):
        return message
    for match in PLACEHOLDER.finditer(text):
        if image := images.get(match[1]):
            parts += [_text_part(text[start : match.start()]), image_part(url(image))]
            start = match.end()
    if not parts:
        return message
    if message["role"] not in ("user", "tool"):
        return message | {"content": _unseen(text, images)}
    parts.append(_text_part(text[start:]))
    # Some servers refuse an empty text.
    return message | {"content": [part for part in parts if part.get("text") != ""]}


def without_images(history: History) -> History:
    """The history with a note in place of each image."""
    return replace(history, messages=tuple(map(with_notes_for_images, history.messages)))


def without_marker(value: Any, marker: str) -> Any:
    """In any text the engine takes its marker for an image, so an invisible character splits it."""
    if isinstance(value, str):
        return value.replace(marker, marker[0] + ZERO_WIDTH + marker[1:])
    if isinstance(value, dict):
        return {key: without_marker(each, marker) for key, each in value.items()}
    return [without_marker(each, marker) for each in value] if isinstance(value, list) else value


def with_placeholders(prompt: str, marker: str, sent: list[Image]) -> str:
    """A rendered prompt with each marker turned into its image's placeholder."""
    first, *rests = prompt.split(marker)
    if len(rests) != len(sent):
        raise EngineError(
            f"The model's chat template shows {len(rests)} of the chat's {len(sent)} images.",
            "Choose another model, or branch from before the image.",
        )
    return first + "".join(each.placeholder + rest for each, rest in zip(sent, rests, strict=True))


def with_notes_for_images(message: HistoryMessage) -> HistoryMessage:
    if not message.images:
        return message
    images = {image.sha256: image for image in message.images}
    parts = (type(part)(_unseen(part.text, images)) for part in message.parts_of(Content))
    return message.replacing(Content, *parts)


def _unseen(text: str, images: Mapping[str, Image]) -> str:
    def note(match: re.Match[str]) -> str:
        return UNSEEN if match[1] in images else match[0]

    return PLACEHOLDER.sub(note, text)


def _text_part(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}
