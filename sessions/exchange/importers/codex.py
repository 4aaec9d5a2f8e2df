"""Codex's rollout files: the items sent to and from the model, among events that repeat them."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from kvchat.sessions.chat.records import MessageStatus
from kvchat.sessions.exchange.importers.codex_history import inherited_lines
from kvchat.sessions.exchange.importers.content import Content, holds_content, kind_of, result_text
from kvchat.sessions.exchange.importers.json_values import (
    Json,
    as_int,
    as_list,
    as_object,
    first_id,
    first_text,
    first_time,
    join_paragraphs,
    parse_json,
    role_of,
)
from kvchat.sessions.exchange.importers.parsed_chat import (
    HIDDEN,
    UNREADABLE,
    Format,
    ParsedChat,
    single_record_format,
)
from kvchat.sessions.exchange.importers.sources import Source

ENCRYPTED = "Codex summaries left out because they are encrypted (the messages are all kept)"
NO_BASE = (
    "Codex sessions whose start is missing, because the file that they were rewound or forked "
    "from was not found whole (import all of ~/.codex/sessions)"
)

_NAME = "Codex"
_LINE_TYPES = ("session_meta", "response_item", "event_msg", "turn_context", "compacted")
# Codex sends these as the user's words, each as a part of its own.
_CONTEXT_TAGS = (
    "environment_context",
    "user_instructions",
    "skill",
    "turn_aborted",
    "subagent_notification",
    "recommended_plugins",
)
_EVENT_ROLES = {"user_message": "user", "agent_message": "assistant"}
_UUID_LENGTH = 36


def _is_bare_header(record: Json) -> bool:
    """Early files have no `type` and `payload` around their header and items."""
    fits = {"id", "timestamp"} <= record.keys() <= {"id", "timestamp", "instructions", "git"}
    return fits and len(first_text(record["id"])) == _UUID_LENGTH


def _starts_chat(record: Json) -> bool:
    return (record.get("type") in _LINE_TYPES and "payload" in record) or _is_bare_header(record)


def _read_lines(first: Json, rest: Iterator[Any], source: Source) -> Iterator[ParsedChat]:
    session = _Session({})
    for line in map(as_object, chain([first], rest)):
        if line.get("type") != "session_meta" and not _is_bare_header(line):
            session.take(line)
            continue
        header = as_object(line, "payload") or line
        # A fork's own header is followed by that of the session that it came from.
        if session.has_own_messages and first_id(header.get("id")) != session.id:
            yield session.finish()
        elif session.id is not None:
            continue
        session = _Session(header)
        session.inherit(*inherited_lines(header, source.open_rollout))
    yield session.finish()


def _read_json(record: Json) -> ParsedChat:
    session = _Session(as_object(record, "session"))
    for item in map(as_object, as_list(record["items"])):
        session.take(item)
    return session.finish()


class _Session:
    def __init__(self, header: Json) -> None:
        self.id = first_id(header.get("id"))
        self.has_own_messages = False
        self._parsed = ParsedChat(
            source_id=self.id,
            keeps_empty_results=True,
            created_at=first_time(header.get("timestamp")),
        )
        self._model = first_text(header.get("model"))
        self._time: float | None = None
        # Reasoning, text and calls are separate items, which gather here to make one reply.
        self._reply = Content()
        # The node that each question on the active path follows.
        self._before_questions: list[str | None] = []
        self._event_lines: list[Json] = []

    def inherit(self, lines: list[Json], is_whole: bool) -> None:
        for line in lines:
            self.take(line)
        self._end_reply()
        self.has_own_messages = False
        self._event_lines.clear()
        self._parsed.left_out[NO_BASE] += not is_whole

    def take(self, line: Json) -> None:
        kind, payload = line.get("type"), as_object(line, "payload")
        if kind == "response_item":
            self._take_item(payload, first_time(line.get("timestamp")))
        elif kind == "event_msg":
            self._take_event(line)
        elif kind == "turn_context":
            self._end_reply()
            self._model = first_text(payload.get("model"), self._model)
        elif kind == "compacted":
            self._take_summary(
                first_text(payload.get("message")), first_time(line.get("timestamp"))
            )
        elif "payload" in line:
            if holds_content(payload):
                self._parsed.unknown[kind_of(line)] += 1
        elif "record_type" not in line:
            self._take_item(line, None)

    def finish(self) -> ParsedChat:
        # Events repeat the messages, so they count only in a file that has nothing else.
        for line in [] if self.has_own_messages else self._event_lines:
            event = line["payload"]
            message = {"role": _EVENT_ROLES[event["type"]], "content": event.get("message")}
            self._take_item(message, first_time(line.get("timestamp")))
        self._end_reply()
        return self._parsed

    def _take_event(self, line: Json) -> None:
        parsed, event = self._parsed, as_object(line, "payload")
        kind = first_text(event.get("type"))
        if kind in _EVENT_ROLES:
            self._event_lines.append(line)
        elif kind == "thread_name_updated":
            parsed.title = first_text(event.get("thread_name"))
        elif kind == "turn_aborted":
            self._end_reply("interrupted")
        elif kind == "thread_rolled_back" and (turns := as_int(event.get("num_turns")) or 0) > 0:
            self._end_reply()
            parsed.active = next(iter(self._before_questions[-turns:]), parsed.active)
            del self._before_questions[-turns:]

    def _take_item(self, item: Json, when: float | None) -> None:
        kind = first_text(item.get("type"), "message")
        if kind == "message":
            self._take_message(item, when)
        elif kind == "reasoning":
            words = Content().read(item.get("content") or item.get("summary"))
            reply = self._open_reply(when, after_text=False)
            reply.add_reasoning(join_paragraphs(words.texts + words.reasoning))
            reply.unknown += words.unknown
        elif kind.endswith("_output"):
            self._end_reply()
            output = Content([_output_text(item.get("output", item.get("tools")))])
            call_id = first_id(item.get("call_id")) or ""
            self._parsed.append("tool", output, created_at=when, tool_call_id=call_id)
        elif kind.endswith("_call"):
            call = {"name": kind.removesuffix("_call"), "parameters": item.get("action")} | item
            self._open_reply(when, after_text=True).add_call(call)
            if kind == "image_generation_call":
                self._reply.attach("image", "", item.get("result"))
        elif kind in ("compaction", "context_compaction"):
            self._take_summary("", when)
        elif kind != "ghost_snapshot":
            self._parsed.unknown[kind_of(item)] += 1

    def _take_message(self, item: Json, when: float | None) -> None:
        parsed, role = self._parsed, role_of(item.get("role"))
        content = Content().read(item.get("content"))
        if role == "assistant":
            self.has_own_messages = True
            self._open_reply(when, after_text=False).read(item.get("content"))
            return
        if role != "user":
            parsed.left_out[HIDDEN if role else UNREADABLE] += 1
            return
        said = [text for text in content.texts if not _is_context(text.strip())]
        parsed.left_out[HIDDEN] += len(said) < len(content.texts)
        content.texts = [text for text in said if not (content.media and _is_image_tag(text))]
        if content.has_text or content.media or content.unknown:
            self.has_own_messages = True
            self._end_reply()
            self._before_questions.append(parsed.active)
            parsed.append("user", content, created_at=when)

    def _take_summary(self, text: str, when: float | None) -> None:
        self._end_reply()
        if text:
            self._parsed.append("summary", Content([text]), created_at=when)
        else:
            self._parsed.left_out[ENCRYPTED] += 1

    def _open_reply(self, when: float | None, after_text: bool) -> Content:
        """The reply that an item joins. Only calls may follow its text or another call."""
        if not after_text and (self._reply.has_text or self._reply.calls):
            self._end_reply()
        self._time = self._time or when
        return self._reply

    def _end_reply(self, status: MessageStatus = "done") -> None:
        if self._reply != Content():
            self._parsed.append(
                "assistant", self._reply, created_at=self._time, model=self._model, status=status
            )
        self._reply, self._time = Content(), None


def _is_context(text: str) -> bool:
    if text.startswith("# AGENTS.md instructions") and text.endswith("</INSTRUCTIONS>"):
        return True
    return any(text.startswith(f"<{tag}>") and text.endswith(f"</{tag}>") for tag in _CONTEXT_TAGS)


def _is_image_tag(text: str) -> bool:
    """Codex puts a part before and after each picture."""
    return text in ("<image>", "</image>") or (
        text.startswith("<image name=") and text.endswith(">")
    )


def _output_text(output: object) -> str:
    """The shell tool's output can come as JSON, with its exit code and duration beside it."""
    wrapped = as_object(parse_json(output))
    return result_text(wrapped["output"] if wrapped.keys() == {"output", "metadata"} else output)


LINES = Format(_NAME, _starts_chat, _read_lines, lambda record: True)
# The first, TypeScript, version saved one object.
JSON = single_record_format(
    _NAME, lambda record: "id" in as_object(record, "session") and "items" in record, _read_json
)
