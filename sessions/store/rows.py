"""Turns records into rows and back."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, fields
from functools import cache
from typing import Any

from kvchat.backend.events import Counts
from kvchat.backend.images import Image
from kvchat.sessions.chat.records import Attachment, Chat, Message, Origin, Run, ToolCall
from kvchat.sessions.chat.tools import ChatTools, Tool
from kvchat.sessions.settings.chat_settings import stored_settings

Values = dict[str, Any]

_MESSAGE = [field.name for field in fields(Message) if field.name != "run"]
_COUNTS = [field.name for field in fields(Counts)]
_RUN = [field.name for field in fields(Run) if field.name != "counts"]
# What `message_from` and `runs_from` read, in order.
MESSAGE_COLUMNS = ("key", *_MESSAGE)
RUN_COLUMNS = ("message_key", *_RUN, *_COUNTS)
# A chat dated further ahead than this was dated by a wrong clock.
CLOCK_SLACK_SECONDS = 3600


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def chat_values(chat: Chat) -> Values:
    values = {field.name: getattr(chat, field.name) for field in fields(Chat)}
    return values | {"settings": to_json(chat.settings.chosen()), "tools": tools_value(chat.tools)}


def chat_from(row: Any) -> Chat:
    settings = stored_settings(json.loads(row.settings))
    parsed = {"pinned": bool(row.pinned), "settings": settings, "tools": _tools_from(row.tools)}
    return Chat(**row._asdict() | parsed)


def tools_value(tools: ChatTools) -> str | None:
    return to_json(asdict(tools)) if tools != ChatTools() else None


def _tools_from(text: str | None) -> ChatTools:
    if not text:
        return ChatTools()
    stored = json.loads(text)
    tools = tuple(Tool(**each) for each in stored["tools"])
    return ChatTools(tools, stored["result_limit"], tuple(stored["always"]))


def message_values(message: Message) -> Values:
    values = {name: getattr(message, name) for name in _MESSAGE}
    files = [
        {"name": file.name, "text": file.text}
        | ({"encoding": file.encoding} if file.encoding else {})
        | ({"line_ends": file.line_ends} if file.line_ends else {})
        | ({"change": file.change, "whole_text": file.whole_text} if file.change else {})
        | ({"origin": asdict(file.origin)} if file.origin else {})
        | ({"image": _image_values(file.image)} if file.image else {})
        for file in message.attachments
    ]
    calls = [
        {"id": call.id, "name": call.name, "arguments": call.arguments}
        | ({"echo": call.echo} if call.echo else {})
        for call in message.tool_calls
    ]
    values["attachments"] = to_json(files) if files else None
    values["tool_calls"] = to_json(calls) if calls else None
    return values


def run_values(key: int, run: Run) -> Values:
    values = {name: getattr(run, name) for name in _RUN}
    values |= {name: getattr(run.counts, name) for name in _COUNTS}
    values["settings"] = to_json(run.settings) if run.settings else None
    values["conditions"] = to_json(run.conditions) if run.conditions else None
    values["logprobs"] = None if run.logprobs is None else to_json(run.logprobs)
    return values | {"message_key": key}


def message_from(row: Sequence[Any], run: Run | None = None) -> Message:
    # By position, since this runs thousands of times before a long chat is drawn.
    attachments, calls = row[9], row[10]
    return Message(
        *row[1:9],  # type: ignore[call-arg]
        tuple(map(attachment_from, json.loads(attachments))) if attachments else (),
        tuple(ToolCall(**each) for each in json.loads(calls)) if calls else (),
        row[11],
        row[12],
        run,
        row[13],
    )


def _image_values(image: Image) -> Values:
    """All but its bytes, which have a table of their own."""
    return {name: getattr(image, name) for name in ("sha256", "media_type", "width", "height")}


def attachment_from(values: Values) -> Attachment:
    if values.get("image"):
        values["image"] = Image(**values["image"])
    if values.get("origin"):
        values["origin"] = Origin(**values["origin"])
    return Attachment(**values)


def runs_from(rows: Iterable[Sequence[Any]]) -> Iterator[tuple[int, Run]]:
    # Most runs of a chat repeat the same settings, system prompt included.
    parse = cache(json.loads)
    counts_at = 1 + len(_RUN)
    for row in rows:
        key, model, seed, settings, conditions, *facts, logprobs, error = row[:counts_at]
        yield (
            key,
            Run(
                model,
                seed,
                dict(parse(settings)) if settings else {},
                dict(parse(conditions)) if conditions else {},
                Counts(*row[counts_at:]),
                *facts,
                logprobs=None if logprobs is None else tuple(json.loads(logprobs)),  # type: ignore[misc]
                error=error,
            ),
        )
