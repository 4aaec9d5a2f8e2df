"""Claude Code's session files: a line for each block of a message, among lines of bookkeeping."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

from kvchat.sessions.chat.records import Role, title_from
from kvchat.sessions.exchange.importers.content import Content, holds_content, kind_of
from kvchat.sessions.exchange.importers.json_values import (
    Json,
    as_bool,
    as_object,
    first_id,
    first_text,
    first_time,
    join_paragraphs,
)
from kvchat.sessions.exchange.importers.parsed_chat import (
    HIDDEN,
    Format,
    ParsedChat,
)
from kvchat.sessions.exchange.importers.sources import Source

NOTICES = "Claude Code's own notices left out"

# The field that holds each kind of title. Later kinds win.
_TITLES = {"summary": "summary", "ai-title": "aiTitle", "custom-title": "customTitle"}
_BOOKKEEPING = (
    "file-history-snapshot",
    "queue-operation",
    "permission-mode",
    "last-prompt",
    "progress",
    "agent-name",
    "mode",
    # These repeat what was sent to the model.
    "api-request",
    "api-request-blob",
    "api-request-route",
    "api-request-shape",
)
# Claude Code writes these as the user's words.
_CONTEXT_TAGS = ("system-reminder", "ide_opened_file", "ide_selection", "local-command-caveat")
_OUTPUT_TAGS = ("local-command-stdout", "local-command-stderr", "bash-stdout", "bash-stderr")
_INTERRUPTIONS = ("[Request interrupted by user]", "[Request interrupted by user for tool use]")
_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def _starts_chat(record: Json) -> bool:
    kind = record.get("type")
    if "parentUuid" in record or (kind == "summary" and "leafUuid" in record):
        return True
    if kind == "file-history-snapshot":
        return "snapshot" in record
    known = kind in (*_BOOKKEEPING, *_TITLES, "user", "assistant", "system", "attachment")
    return known and ("sessionId" in record or record.keys() >= {"session_id", "uuid"})


def _read(first: Json, rest: Iterator[Any], source: Source) -> Iterator[ParsedChat]:
    session = _Session()
    for line in map(as_object, chain([first], rest)):
        if session.ends_before(line):
            yield session.finish()
            session = _Session()
        session.take(line)
    yield session.finish()


@dataclass(eq=False)
class _Step:
    """A message, with the results of its tool calls."""

    key: str
    parent: "_Step | None"
    role: Role
    content: Content
    facts: Json
    # The lines of one reply share this id.
    reply_id: str = ""


class _Session:
    """Joins the lines of each reply. Their links would make parallel tool calls look like forks."""

    def __init__(self) -> None:
        self._parsed = ParsedChat(keeps_empty_results=True)
        self._steps: list[_Step] = []
        # For each line: the step that it is part of, or else the nearest one above it.
        self._by_line: dict[str | None, _Step | None] = {}
        self._by_call: dict[str | None, _Step] = {}
        self._last: _Step | None = None
        self._last_outside_subagents: _Step | None = None
        self._kept_line: str | None = None
        self._titles: list[Json] = []
        self._own_questions: list[str] = []
        # Messages that were typed during a reply and taken into it, and have no step yet.
        self._absorbed: list[Json] = []
        self._absorbed_before: set[tuple[str, str]] = set()
        self._typed_since_reply: set[str] = set()

    def ends_before(self, line: Json) -> bool:
        """Whether another session's file was joined on here."""
        is_root = line.get("parentUuid", "") is None and not line.get("logicalParentUuid")
        if not is_root or self._parsed.source_id in (None, _session_id(line)):
            return False
        # A subagent that starts while its call has no result yet was logged in this same file.
        caller = self._last_outside_subagents
        is_waiting = caller and len(caller.content.calls) > len(caller.content.results)
        is_ours = first_id(line.get("sessionId")) == self._parsed.source_id
        return not (is_waiting and is_ours)

    def take(self, line: Json) -> None:
        kind, key = line.get("type"), first_id(line.get("uuid"))
        if kind in tuple(_TITLES):
            self._titles.append(line)
        elif kind == "queue-operation":
            self._take_queue_operation(line)
        # A resumed session can repeat earlier lines.
        elif key is None or key not in self._by_line:
            step = self._take_entry(line, self._parent(line))
            if key is not None:
                self._by_line[key] = step

    def finish(self) -> ParsedChat:
        parsed = self._parsed
        self._add_absorbed(self._last_outside_subagents)
        # A subagent's prompt has the user's role, but only the user's own words make a title.
        questions = sorted(self._own_questions, key=lambda text: text.startswith("/"))
        parsed.title = next(filter(None, map(title_from, questions)), "")
        ends: dict[str, str | None] = {}
        for step in self._steps:
            # The link gives a summary a key to name as the first message that it keeps.
            above = ends[step.parent.key] if step.parent else None
            parsed.active = parsed.add_link(step.key, above).key
            parsed.append_steps(step.role, [step.content], **step.facts)
            ends[step.key] = parsed.active
        if active := self._last_outside_subagents or self._last:
            parsed.active = ends[active.key]
        for kind, name in _TITLES.items():
            for line in self._titles:
                # A file also holds the summaries of other sessions.
                is_ours = kind != "summary" or first_id(line.get("leafUuid")) in self._by_line
                if line["type"] == kind and is_ours:
                    parsed.title = first_text(line.get(name), parsed.title)
        return parsed

    def _parent(self, line: Json) -> _Step | None:
        link = first_id(line.get("parentUuid"), line.get("logicalParentUuid"))
        if link is None and "parentUuid" in line and line.get("subtype") != "compact_boundary":
            return None
        # The file is a log, so a line whose parent was never written follows the last message.
        return self._by_line.get(link, self._last)

    def _take_entry(self, line: Json, parent: _Step | None) -> _Step | None:
        kind = line.get("type")
        if kind == "assistant":
            return self._take_reply(line, parent)
        if kind == "user":
            return self._take_user(line, _content(line), parent)
        if kind == "attachment":
            return self._take_attachment(line, parent)
        if kind != "system":
            if kind not in _BOOKKEEPING and (holds_content(line) or not kind):
                self._parsed.unknown[kind_of(line)] += 1
        elif line.get("subtype") == "local_command":
            return self._take_user(line, Content().read(line.get("content")), parent)
        elif line.get("subtype") == "compact_boundary":
            kept = as_object(line, "compactMetadata", "preservedSegment")
            self._kept_line = first_id(kept.get("headUuid"))
        elif line.get("content"):
            self._parsed.left_out[NOTICES] += 1
        return parent

    def _take_queue_operation(self, line: Json) -> None:
        """A message that a running turn took from the queue may be logged nowhere else."""
        is_absorbed = line.get("reason") in (None, "absorbed_mid_turn")
        text = first_text(line.get("content"))
        identity = first_text(line.get("timestamp")), text
        if (
            line.get("operation") == "remove"
            and is_absorbed
            and text
            and identity not in self._absorbed_before
        ):
            self._absorbed_before.add(identity)
            self._absorbed.append({"sessionId": self._parsed.source_id} | line)

    def _add_absorbed(self, parent: _Step | None) -> _Step | None:
        """Add those that no other line has given, and return the step that the next one follows."""
        lines, self._absorbed = self._absorbed, []
        typed = set(self._typed_since_reply)
        for line in lines:
            if line["content"].strip() not in typed:
                parent = self._take_user(line, Content().read(line["content"]), parent)
        return parent

    def _take_reply(self, line: Json, parent: _Step | None) -> _Step:
        message = as_object(line, "message")
        reply_id = first_text(message.get("id"))
        if parent and reply_id and parent.reply_id == reply_id:
            step = parent
            step.content.read(message.get("content"))
        else:
            if not as_bool(line.get("isSidechain")):
                parent = self._add_absorbed(parent)
                self._typed_since_reply.clear()
            model = first_text(message.get("model")).removeprefix("<synthetic>")
            status = "failed" if as_bool(line.get("isApiErrorMessage")) else "done"
            step = self._add(line, parent, "assistant", _content(line), model=model, status=status)
            step.reply_id = reply_id
        self._by_call.update((call.id, step) for call in step.content.calls)
        return step

    def _take_user(self, line: Json, content: Content, parent: _Step | None) -> _Step | None:
        for result in content.results:
            parent = self._by_call.get(result[0], parent) or self._add(
                line, None, "assistant", Content()
            )
            parent.content.results.append(result)
        content.results = []
        self._typed_since_reply.update(text.strip() for text in content.texts)
        texts = [text for text in content.texts if not _is_context(text)]
        hidden = as_bool(line.get("isMeta")) and content.has_text
        self._parsed.left_out[HIDDEN] += hidden or len(texts) < len(content.texts)
        content.texts = [text for text in texts if text not in _INTERRUPTIONS]
        if parent and parent.role == "assistant" and len(content.texts) < len(texts):
            parent.facts["status"] = "interrupted"
        if hidden or not (
            content.has_text or content.media or content.attachments or content.unknown
        ):
            return parent
        if as_bool(line.get("isCompactSummary")):
            kept = self._by_line.get(self._kept_line)
            return self._add(line, parent, "summary", content, keeps_from=kept and kept.key)
        role: Role = "user"
        if len(content.texts) == 1:
            role, content.texts[0] = _unwrap(content.texts[0])
        if role == "user" and not as_bool(line.get("isSidechain")):
            self._own_questions.append(join_paragraphs(content.texts))
        return self._add(line, parent, role, content, tool_call_id="")

    def _take_attachment(self, line: Json, parent: _Step | None) -> _Step | None:
        attachment = as_object(line, "attachment")
        file = as_object(attachment, "content", "file")
        if attachment.get("type") == "queued_command":
            # What the user typed while a reply was under way.
            return self._take_user(line, Content().read(attachment.get("prompt")), parent)
        if file and parent and parent.role == "user":
            parent.content.attach(first_text(file.get("filePath")), first_text(file.get("content")))
        else:
            self._parsed.left_out[HIDDEN] += 1
        return parent

    def _add(
        self, line: Json, parent: _Step | None, role: Role, content: Content, **facts: Any
    ) -> _Step:
        facts["created_at"] = first_time(line.get("timestamp"))
        self._last = _Step(str(len(self._steps)), parent, role, content, facts)
        self._steps.append(self._last)
        if not as_bool(line.get("isSidechain")):
            self._last_outside_subagents = self._last
        # A fork's file starts with lines of the session that it came from, so the last id counts.
        if self._last_outside_subagents in (None, self._last):
            self._parsed.source_id = _session_id(line)
        return self._last


def _session_id(line: Json) -> str | None:
    """A subagent's file has its parent's session id, and is a chat of its own."""
    session = first_id(line.get("sessionId"), line.get("session_id"))
    agent = first_id(line.get("agentId")) if as_bool(line.get("isSidechain")) else None
    return f"{session}/{agent}" if agent else session


def _content(line: Json) -> Content:
    message = as_object(line, "message")
    if "content" not in message:
        return Content(unknown=[f"{line['type']} line without content"])
    return Content().read(message["content"])


def _is_context(text: str) -> bool:
    text = text.strip()
    return any(text == f"<{tag}>{_inside(text, tag)}</{tag}>" for tag in _CONTEXT_TAGS)


def _inside(text: str, tag: str) -> str:
    return text.partition(f"<{tag}>")[2].partition(f"</{tag}>")[0]


def _unwrap(text: str) -> tuple[Role, str]:
    """A slash command or shell command as it was typed, and its output as a tool result."""
    tag = (
        text[1:40].partition(">")[0] if text.startswith("<") and text.rstrip().endswith(">") else ""
    )
    if tag in ("command-name", "command-message") and (name := _inside(text, "command-name")):
        return "user", f"{name} {_inside(text, 'command-args')}".strip()
    if tag == "bash-input":
        return "user", f"!{_inside(text, tag)}"
    if tag in _OUTPUT_TAGS:
        output = join_paragraphs([_inside(text, each) for each in _OUTPUT_TAGS])
        return "tool", _TERMINAL_CODES.sub("", output)
    return "system" if tag == "task-notification" else "user", text


FORMAT = Format("Claude Code", _starts_chat, _read, lambda record: True)
