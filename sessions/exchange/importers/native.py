"""kvchat's own JSON: the whole tree of one chat, versioned. Reading it checks every field."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, fields, is_dataclass, replace
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from kvchat.backend.errors import ConfigError
from kvchat.backend.images import Image
from kvchat.sessions.chat.old_runs import with_chat_defaults
from kvchat.sessions.chat.records import Chat, ChatRecord, Message, Origin, Run
from kvchat.sessions.chat.tools import ChatTools
from kvchat.sessions.errors import InputError
from kvchat.sessions.exchange.importers.json_values import LATEST_TIME, Json, as_object
from kvchat.sessions.exchange.importers.parsed_chat import NativeChat, single_record_format
from kvchat.sessions.exchange.importers.pictures import find_image
from kvchat.sessions.settings.chat_settings import LOCAL_SETTINGS, ChatSettings
from kvchat.sessions.settings.validation import build, is_date, without_secrets_in_addresses

# Version 2 may hold images. A chat without any is written as version 1, which 0.1.0 reads too.
VERSION = 2
LOCAL_CHOICES = "Settings ignored because a file may not choose a model, program, server or cache"
NO_CACHE = "Bundles imported without their cache (to get it, name the bundle's own file)"

_MARK = "kvchat"
_CHAT_FIELDS = ("id", "title", "created_at", "updated_at", "active_message_id", "pinned")
_SOURCE = re.compile(r"[0-9a-z.-]{1,32}")
_ID = re.compile(r"[0-9A-Za-z][0-9A-Za-z_-]{0,63}")


def to_document(record: ChatRecord) -> Json:
    """Everything but what belongs to this machine: paths, hosts, tools and the cache's scope."""
    chat = record.chat
    return {
        "format": _MARK,
        "version": VERSION if any(message.images for message in record.messages) else 1,
        **{name: getattr(chat, name) for name in _CHAT_FIELDS},
        **({"source": chat.source} if chat.source else {}),
        **({"result_limit": chat.tools.result_limit} if chat.tools.result_limit else {}),
        "settings": _portable(chat.settings.chosen()),
        "messages": [_message_document(message) for message in record.messages],
    }


def _message_document(message: Message) -> Json:
    document = {name: getattr(message, name) for name in _types(Message)}
    if message.day is None:
        del document["day"]
    document["attachments"] = [
        {"name": each.name, "text": each.text}
        | ({"line_ends": each.line_ends} if each.line_ends else {})
        | ({"change": each.change, "whole_text": each.whole_text} if each.change else {})
        | ({"image": each.image.data_url()} if each.image else {})
        for each in message.attachments
    ]
    document["tool_calls"] = [
        {"id": call.id, "name": call.name, "arguments": call.arguments}
        | ({"echo": call.echo} if call.echo else {})
        for call in message.tool_calls
    ]
    if run := message.run:
        document["run"] = {name: getattr(run, name) for name in _types(Run)} | {
            "settings": _portable(run.settings),
            "counts": asdict(run.counts),
            "logprobs": None if run.logprobs is None else list(run.logprobs),
        }
    return document


def from_document(document: Json) -> ChatRecord:
    """The chat, without any local setting that the file names. Raises InputError."""
    version = as_object(document).get("version")
    if type(version) is int and version > VERSION:
        raise InputError(
            f"The chat was exported by a newer kvchat (format {version}).", "Upgrade kvchat."
        )
    try:
        if version not in range(1, VERSION + 1) or document.get("format") != _MARK:
            raise ValueError("it names no known format and version")
        return _record(document)
    except (ValueError, ConfigError) as error:
        problem = error.problem.rstrip(".") if isinstance(error, ConfigError) else error
        raise InputError(f"The chat is damaged: {problem}.", "Export it again.") from error


def _record(document: Json) -> ChatRecord:
    # An empty id fails the check below. The default would be a new id at each import.
    given = {"id": ""} | {
        name: document[name] for name in (*_CHAT_FIELDS, "source") if name in document
    }
    settings = _portable(as_object(document, "settings"))
    known = {k: v for k, v in settings.items() if k in _types(ChatSettings) and v is not None}
    if (limit := _checked(int, document.get("result_limit", 0), "result_limit")) < 0:
        raise ValueError("result_limit is negative")
    chat = _checked(Chat, given, "chat")
    chat = replace(chat, settings=build(ChatSettings, known), tools=ChatTools(result_limit=limit))
    messages = _checked(tuple[Message, ...], document.get("messages"), "messages")
    record = ChatRecord(chat, tuple(map(_with_portable_run, messages)))
    _check_links(record)
    return record


def _portable(settings: Mapping[str, Any]) -> Json:
    return {name: value for name, value in settings.items() if name not in LOCAL_SETTINGS}


def _with_portable_run(message: Message) -> Message:
    """The message, with its run as this version would have exported it."""
    if (run := message.run) is None:
        return message
    run = replace(
        run,
        settings=_portable(run.settings),
        conditions=with_chat_defaults(run.conditions, run.settings),
        # 0.1.0 quoted a server's address with its password.
        error=run.error and without_secrets_in_addresses(run.error),
    )
    return replace(message, run=run)


def _check_links(record: ChatRecord) -> None:
    chat, seen = record.chat, set[str | None]([None])
    for message in record.messages:
        if message.id in seen or not _ID.fullmatch(message.id):
            raise ValueError(f"the message id {message.id[:64]!r} is repeated or malformed")
        if message.parent_id not in seen or message.first_kept_id not in seen:
            raise ValueError(f"message {message.id} points to one that does not come before it")
        if message.day is not None and not is_date(message.day):
            raise ValueError(f"the day {message.day[:64]!r} of message {message.id} is not a date")
        seen.add(message.id)
    if not _ID.fullmatch(chat.id):
        raise ValueError(f"the id {chat.id[:64]!r} is malformed")
    if chat.source is not None and not _SOURCE.fullmatch(chat.source):
        raise ValueError(f"the source {chat.source[:64]!r} is malformed")
    if chat.active_message_id not in seen:
        raise ValueError("its active message is missing")
    times = (chat.created_at, chat.updated_at, *(m.created_at or 0 for m in record.messages))
    if not all(0 <= time < LATEST_TIME for time in times):
        raise ValueError("a time is out of range")


@cache
def _types(kind: Any) -> dict[str, Any]:
    return {field.name: field.type for field in fields(kind)}


@cache
def _shape(kind: Any) -> tuple[Any, tuple[Any, ...]]:
    return get_origin(kind), get_args(kind)


def _checked(kind: Any, value: Any, name: str) -> Any:
    """`value` as the annotated type `kind`, or ValueError."""
    if kind is Any or (type(value) is kind and (kind is not int or abs(value) < 2**63)):
        return value
    if kind is Origin:
        # An imported chat must never make kvchat read a local file.
        return None
    if kind is Image:
        return _image(value)
    origin, arguments = _shape(kind)
    if origin in (UnionType, Union) and NoneType in arguments:
        return None if value is None else _checked(arguments[0], value, name)
    if kind is float and type(value) is int and abs(value) < 2**63:
        return float(value)
    if origin is Literal and value in arguments:
        return value
    if origin is tuple and isinstance(value, list | tuple):
        return tuple(_checked(arguments[0], item, name) for item in value)
    if origin is dict and isinstance(value, dict):
        return {key: _checked(arguments[1], item, name) for key, item in value.items()}
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(value, dict):
        types = _types(kind)
        known = {
            key: _checked(types[key], item, key) for key, item in value.items() if key in types
        }
        try:
            return kind(**known)
        except TypeError:
            raise ValueError(f"a field is missing from {name}") from None
    raise ValueError(f"{name} has a value of the wrong kind")


def _image(value: object) -> Image | None:
    """An image that kvchat exported keeps its bytes, and so the checkpoints that hold it."""
    if (file := find_image("image", value)) is None:
        raise ValueError("an image cannot be read")
    return file.image


def _read(document: Json) -> NativeChat:
    named = [as_object(document, "settings").get(name) for name in LOCAL_SETTINGS]
    ignored = sum(value is not None for value in (*named, document.get("cache_scope")))
    record = from_document(document)
    known = _types(Message)
    unknown = Counter(
        name[:40] for each in document["messages"] for name in each if name not in known
    )
    return NativeChat(record, +Counter({LOCAL_CHOICES: ignored}), unknown)


def _is_document(record: Json) -> bool:
    return record.get("format") == _MARK


def _read_bundled(manifest: Json) -> NativeChat:
    restored = _read(manifest["chat"])
    restored.left_out[NO_CACHE] += 1
    return restored


FORMAT = single_record_format(_MARK, _is_document, _read)
# A bundle that is found in a folder, a zip or a pipe still gives its chat.
BUNDLED = single_record_format(
    _MARK, lambda record: _is_document(as_object(record, "chat")), _read_bundled
)
