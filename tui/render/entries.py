"""What the transcript lists, and how each entry looks."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, Literal, NamedTuple, Self

from kvchat.backend.units import format_seconds
from kvchat.sessions.chat.records import Attachment, Message, ToolCall, describe_attachments, new_id
from kvchat.sessions.chat.tree import Tree
from kvchat.tui.printable import one_line
from kvchat.tui.render.chrome import short_model_name
from kvchat.tui.render.counts import count_rows
from kvchat.tui.render.rows import BLANK, Row, Span, clip, plain, spread
from kvchat.tui.render.tool_steps import call_rows, result_rows
from kvchat.tui.wording import attachment_size, counted

if TYPE_CHECKING:
    from kvchat.tui.render.markdown import MarkdownStream

# A border and its spaces at the left; a space and the scroll bar at the right.
LEFT, RIGHT = 3, 2
_NAMES = {"user": "you", "assistant": "reply", "tool": "tool result"}
# A message that would fill more rows than this starts folded to its first few.
_FOLD_OVER = {"user": 20, "system": 8, "summary": 20, "assistant": 1500}
_MOST_ATTACHMENTS = 4
_FOLDED_ROWS = 4
_THUMBNAIL_COLUMNS = 56
_USUAL_STEP_REREAD = 256
_LEAST_THOUGHT_ROWS = 2
_NOTE_BORDERS = {
    "error": (" ┃ ", "error"),
    "notice": (" ┃ ", "literal"),
    "system": (" │ ", "faint"),
}


class MessageEntry(NamedTuple):
    """A message at its place among its siblings. `streaming` if this window is streaming it."""

    message: Message
    position: int = 1
    siblings: int = 1
    last: bool = False
    streaming: bool = False
    # The model that wrote it, if the chat has several.
    model: str = ""
    shows_counts: bool = True
    # For a result: the call that it answers, which is drawn above it.
    call: ToolCall | None = None
    # The calls that have no result yet, drawn at its end. None means all of the message's calls.
    unanswered: tuple[ToolCall, ...] | None = None
    # A side question or its answer, which is shown below the active branch but is not part of it.
    is_aside: bool = False

    @classmethod
    def in_tree(cls, tree: Tree, message: Message, last: bool, streaming: bool = False) -> Self:
        siblings = [each.id for each in tree.branches(message.id)]
        return cls(message, siblings.index(message.id) + 1, len(siblings), last, streaming)

    @property
    def id(self) -> str:
        return self.message.id

    @property
    def text(self) -> str:
        return self.message.text

    @property
    def is_bare_step(self) -> bool:
        """Whether it is a reply of nothing but calls, each of which is drawn with its result."""
        message = self.message
        has_title = self.siblings > 1 or message.label or self.model
        has_words = message.text.strip() or message.reasoning.strip()
        return (
            message.role == "assistant" and self.unanswered == () and not (has_title or has_words)
        )


@dataclass(frozen=True, slots=True)
class Note:
    """Something that kvchat says. It is not part of the chat and is not stored."""

    text: str
    detail: str = ""
    kind: Literal["notice", "error", "welcome", "system"] = "notice"
    id: str = field(default_factory=new_id)
    created_at: float = field(default_factory=time.time, compare=False)


Entry = MessageEntry | Note


def with_calls_at_results(entries: Sequence[Entry]) -> list[Entry]:
    """Move each tool call to the entry of its result. Calls that have none come after the last."""
    paired: list[Entry] = []
    waiting: list[ToolCall] = []
    for entry in entries:
        if not isinstance(entry, MessageEntry) or entry.message.role != "tool":
            waiting = list(entry.message.tool_calls) if isinstance(entry, MessageEntry) else []
        elif waiting and isinstance(above := paired[-1], MessageEntry):
            # An imported result may name no call, and then answers the next one.
            wanted = entry.message.tool_call_id
            call = next((each for each in waiting if not wanted or each.id == wanted), None)
            if call:
                waiting.remove(call)
            paired[-1] = above._replace(unanswered=())
            entry = entry._replace(call=call, unanswered=tuple(waiting))
        paired.append(entry)
    return paired


def has_several_models(tree: Tree, writing: str | None = None) -> bool:
    """`writing` is the model of a reply that has no run yet."""
    models = {each.run.model for each in tree if each.run and each.role == "assistant"}
    return len({short_model_name(model) for model in (*models, writing) if model}) > 1


def estimate_height(text: str, width: int) -> int:
    return len(text) // max(width, 1) + text.count("\n") + 1


class EntryRenderer:
    """Lays entries out at one width."""

    def __init__(self, width: int) -> None:
        self._width = max(width - LEFT - RIGHT, 8)
        self._stream: tuple[str, MarkdownStream] | None = None

    def rows(
        self, entry: Entry, unfolded: bool = False, source: bool = False, free_rows: int = 0
    ) -> list[Row]:
        """Reasoning that is being written takes as much as keeps the entry within `free_rows`."""
        if isinstance(entry, Note):
            border = _NOTE_BORDERS.get(entry.kind)
            rows = self._note(entry)
        else:
            role = entry.message.role
            border = {"user": (" ┃ ", "primary"), "assistant": None}.get(role, (" │ ", "faint"))
            if entry.is_aside:
                border = (" ┆ ", "primary")
            rows = self._message(entry, unfolded, source, free_rows)
        prefix = border or (" " * LEFT, "")
        if isinstance(entry, MessageEntry) and entry.message.role == "tool":
            # The calls of one step follow their reply, and each other, without a gap.
            return [row.behind((" " * LEFT, "")) for row in rows]
        if not rows:
            # The gap is the only place for the cursor to show.
            return [BLANK.behind(prefix)]
        return [BLANK, *(row.behind(prefix) for row in rows)]

    def _note(self, note: Note) -> list[Row]:
        if note.kind == "system":
            rows = plain(note.text[: self._width * (_FOLDED_ROWS + 1)], self._width, "muted")
            more = " · /system shows all of it" if len(rows) > _FOLDED_ROWS else ""
            title = self._line([("system prompt", "bold muted"), (more, "muted")])
            return [title, *rows[:_FOLDED_ROWS]]
        style = {"error": "bold error", "welcome": "heading", "notice": ""}[note.kind]
        rows = plain(note.text, self._width, style)
        if note.detail:
            rows += plain(note.detail, self._width, "" if note.kind == "error" else "muted")
        return rows

    def _message(
        self, shown: MessageEntry, unfolded: bool, source: bool, free_rows: int
    ) -> list[Row]:
        message = shown.message
        if message.role == "tool":
            return self._result(shown, unfolded or source)
        rows = self._title(shown)
        # One row goes to the gap above the entry, and one to the reasoning's heading.
        rows += self._reasoning(
            shown, unfolded, max(free_rows - len(rows) - 2, _LEAST_THOUGHT_ROWS)
        )
        rows += self._source(message.text) if source else self._body(shown, unfolded)
        rows += self._attachments(message, unfolded)
        rows += self._unanswered_calls(shown, unfolded)
        if message.run and not shown.streaming and (unfolded or not _is_routine_step(message)):
            rows += count_rows(message.run, self._width, shown.shows_counts)
        if ending := _ending(shown):
            rows += [row._replace(joint=None) for row in plain(ending, self._width, "warning")]
        return rows

    def _attachments(self, message: Message, unfolded: bool) -> list[Row]:
        """Texts and images fold apart, so that a folder does not hide a picture sent with it."""
        rows = []
        texts = [each for each in message.attachments if not each.image]
        for group in (texts, [each for each in message.attachments if each.image]):
            if len(group) > _MOST_ATTACHMENTS:
                title, size = counted(len(group), "image"), ""
                if group is texts:
                    title = one_line(describe_attachments(texts))
                    if all(each.change for each in texts):
                        title = f"changes to {title}"
                    size = f" · {sum(len(each.text) for each in texts):,} characters"
                title = f"{'▾' if unfolded else '▸'} {title}"
                rows.append(self._line([(title, "primary fold"), (size, "muted fold")]))
            if unfolded or len(group) <= _MOST_ATTACHMENTS:
                rows += [row for file in group for row in self._attachment(file)]
        return rows

    def _attachment(self, file: Attachment) -> list[Row]:
        size = f" · {attachment_size(file)}" if file.image or file.change else _amount(file.text)
        size += f" · read as {one_line(file.encoding)}" if file.encoding else ""
        title = self._line([(f"+ {one_line(file.name)}", "primary"), (size, "muted")])
        # Without colours a thumbnail would be only stripes.
        if file.image is None or "NO_COLOR" in os.environ:
            return [title]
        from kvchat.tui.render.thumbnails import thumbnail

        columns = min(self._width // 2, _THUMBNAIL_COLUMNS)
        return [title, *thumbnail(file.image, columns, columns // 4)]

    def _result(self, shown: MessageEntry, unfolded: bool) -> list[Row]:
        message = shown.message
        rows = self._title(shown) if shown.siblings > 1 or message.label else []
        if shown.call:
            rows += call_rows(shown.call, self._width, unfolded)
        rows += result_rows(message, self._width, unfolded)
        rows += self._attachments(message, unfolded)
        rows += self._unanswered_calls(shown, unfolded)
        if shown.last and message.status != "streaming":
            rows.append(self._line([("no answer yet · /continue goes on from here", "warning")]))
        return rows

    def _unanswered_calls(self, shown: MessageEntry, unfolded: bool) -> list[Row]:
        calls = shown.message.tool_calls if shown.unanswered is None else shown.unanswered
        return [row for call in calls for row in call_rows(call, self._width, unfolded)]

    def _title(self, shown: MessageEntry) -> list[Row]:
        message = shown.message
        if shown.is_aside and message.role == "user":
            remark = (" · kept in /tree; the chat goes on without it", "muted")
            return [self._line([("side question", "bold primary"), remark])]
        if (
            message.role == "assistant"
            and shown.siblings == 1
            and not (message.label or shown.model)
        ):
            return []
        style = "bold primary" if message.role == "user" else "bold muted"
        left = [(_NAMES.get(message.role, message.role), style)]
        if shown.model:
            left.append((f" · {short_model_name(shown.model)}", "muted"))
        if message.role == "summary":
            left.append((" · the model sees this in place of the older turns", "muted"))
        if message.label:
            left.append((f"  [{one_line(message.label)}]", "warning"))
        right: list[Span] = []
        if shown.siblings > 1:
            place = (f"{shown.position}/{shown.siblings}", "muted")
            right = [("‹ ", "primary previous"), place, (" ›", "primary next")]
        return [Row(spread(left, right, self._width), joint=None)]

    def _reasoning(self, shown: MessageEntry, unfolded: bool, live_rows: int) -> list[Row]:
        message = shown.message
        if not (reasoning := message.reasoning.strip()):
            return []
        thinking = shown.streaming and not (message.text or message.tool_calls)
        title = "thinking…" if thinking else "thought"
        if message.run and message.run.reasoning_ms:
            title += (
                f"{'' if thinking else ' for'} {format_seconds(message.run.reasoning_ms / 1000)}"
            )
        rows: list[Row] = []
        if unfolded or thinking:
            lines = (
                reasoning.split("\n")
                if unfolded
                else reasoning.rsplit("\n", live_rows)[-live_rows:]
            )
            rows = [row for line in lines for row in _thought(line, self._width)]
        heading = self._line([(f"{'▾' if unfolded else '▸'} {title}", "muted fold")])
        return [heading, *(rows if unfolded else rows[-live_rows:])]

    def _body(self, shown: MessageEntry, unfolded: bool) -> list[Row]:
        text, role = shown.text, shown.message.role
        if not text.strip():
            return []
        # Reuse the streamed rows of a reply that has just finished: a new layout would lag.
        if shown.streaming or (self._stream and self._stream[0] == shown.id):
            return self._streamed(shown)
        text = text.lstrip("\r\n")
        style = "" if role in ("user", "assistant") else "muted"
        if not unfolded and estimate_height(text, self._width) > _FOLD_OVER[role]:
            opening = plain(text[: self._width * (_FOLDED_ROWS + 1)], self._width, style)
            fold = self._line([(f"▸ folded{_amount(text)}", "muted fold")])
            return [*opening[:_FOLDED_ROWS], fold]
        if role != "assistant":
            return plain(text.rstrip(), self._width, style)
        from kvchat.tui.render.markdown import markdown_rows

        return markdown_rows(text, self._width)

    def _source(self, text: str) -> list[Row]:
        return [self._line([("source", "warning")]), *plain(text, self._width)]

    def _streamed(self, shown: MessageEntry) -> list[Row]:
        from kvchat.tui.render.markdown import MarkdownStream

        if self._stream is None or self._stream[0] != shown.id:
            self._stream = (shown.id, MarkdownStream(self._width))
        return self._stream[1].rows(shown.text)

    def _line(self, spans: list[Span]) -> Row:
        return Row(clip(spans, self._width), joint=None)


@lru_cache(maxsize=1024)
def _thought(line: str, width: int) -> list[Row]:
    return [row.behind(("┆ ", "faint")) for row in plain(line, width - 2, "muted italic")]


def _is_routine_step(message: Message) -> bool:
    """Whether it is a tool step that reprocessed few tokens, so that its counts stay folded."""
    reprocessed = message.run and message.run.counts.reprocessed_tokens
    return bool(message.tool_calls) and (reprocessed or 0) <= _USUAL_STEP_REREAD


def _amount(text: str) -> str:
    lines = len(text.splitlines())
    return f" · {lines:,} lines" if lines > _FOLDED_ROWS * 2 else f" · {len(text):,} characters"


def _ending(shown: MessageEntry) -> str:
    """Why a reply ends where it does, if it did not simply finish."""
    message = shown.message
    if message.role == "user" and shown.last:
        return "no reply yet · /retry asks for one"
    if shown.streaming or message.role != "assistant":
        return ""
    if message.status == "streaming":
        return "still being written in another window"
    if (warning := message.warning) is None:
        return ""
    cause = "the reply is empty" if warning == "empty" else warning
    advice = "/continue goes on from here" if message.can_continue else "/retry asks again"
    return f"{cause} · {advice}" if shown.last else cause
