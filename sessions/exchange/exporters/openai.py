"""A chat's active path as OpenAI messages. Each chat takes one line, so several make JSONL."""

from collections.abc import Iterable
from typing import Any, TextIO

from kvchat.backend.images import image_part, with_results_images_apart
from kvchat.sessions.chat.records import ChatRecord, Message
from kvchat.sessions.conversation.histories import prompt_text, result_text
from kvchat.sessions.exchange.exporters.text import active_path, json_text


def write(records: Iterable[ChatRecord], out: TextIO) -> None:
    for record in records:
        system = record.chat.settings.system
        messages = [{"role": "system", "content": system}] if system else []
        messages += with_results_images_apart([_message(each) for each in active_path(record)])
        out.write(json_text({"messages": messages}) + "\n")


def _message(message: Message) -> dict[str, Any]:
    texts = (file for file in message.attachments if not file.image)
    text = result_text(message) if message.role == "tool" else message.text
    entry: dict[str, Any] = {
        "role": "system" if message.role == "summary" else message.role,
        "content": prompt_text(text, texts),
    }
    if images := message.images:
        parts = [image_part(image.data_url()) for image in images]
        entry["content"] = [*parts, {"type": "text", "text": entry["content"]}]
    if message.reasoning:
        entry["reasoning_content"] = message.reasoning
    if message.tool_calls:
        entry["tool_calls"] = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": call.arguments},
            }
            for call in message.tool_calls
        ]
    if message.role == "tool":
        entry["tool_call_id"] = message.tool_call_id or f"call_{message.id}"
    return entry
