"""The records that make up a chat. Times are seconds since the epoch."""

import os
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from kvchat.backend.events import Counts
from kvchat.backend.events import ToolCall as ToolCall
from kvchat.backend.images import Image
from kvchat.sessions.chat.tools import ChatTools
from kvchat.sessions.settings.chat_settings import ChatSettings

Role = Literal["system", "user", "assistant", "tool", "summary"]
MessageStatus = Literal["streaming", "done", "interrupted", "failed"]
# How an attachment updates an earlier one: as a unified diff, as the whole file, or by its removal.
Change = Literal["diff", "replacement", "deletion"]
CHANGE_WORDS = {"diff": "diff", "replacement": "new version", "deletion": "deleted"}
# By finish reason.
_EARLY_ENDS = {
    "length": "cut off at the length limit",
    "content_filter": "stopped by the server's content filter",
    "refusal": "refused by the model",
    "error": "ended by an error of the server",
}

# The `updated_at` of an imported chat whose file has no dates. It sorts below every dated chat.
UNDATED = 0.0
# What lists call the source of a chat that began here.
OWN_SOURCE = "kvchat"


def new_id() -> str:
    return os.urandom(6).hex()


@dataclass(frozen=True, slots=True)
class Origin:
    """Where on this machine an attached file was read. It is never exported or imported."""

    # The working folder, or for a file outside it the folder that held the file. It is absolute,
    # and the other paths start from it, so that they still hold after it has moved.
    base: str
    path: str
    # The folder whose rule let the file in, and the glob within it. None for a file named alone.
    folder: str | None = None
    pattern: str = ""
    # The lines that were asked for, such as "10-40".
    lines: str | None = None
    # The file's size, times and inode just before it was read. None if they cannot show a change.
    stamp: str | None = None
    # Where the file was when the chat first got it, if its folder has moved since.
    first_location: str | None = None
    # Which tile of a tall image this is, from 0.
    tile: int = 0
    # The absolute path that the user named, if it led to the file through a link.
    link: str | None = None

    @property
    def location(self) -> str:
        return f"{self.base.rstrip(os.sep)}{os.sep}{self.path}"

    @property
    def key(self) -> tuple[str, str | None]:
        """The same for every version of one attached file."""
        return self.first_location or self.location, self.lines


@dataclass(frozen=True, slots=True)
class Attachment:
    """The text of a file, or an image, kept with the message that it came with."""

    name: str
    text: str
    # What the file was read as, where that was not UTF-8.
    encoding: str | None = field(default=None, compare=False)
    image: Image | None = None
    # The file's own line ends, such as "CRLF", where they were not all LF as they are in `text`.
    line_ends: str | None = None
    # What of a document or a tall image is missing here, such as "2 pictures". It is not stored.
    left_out: str | None = field(default=None, compare=False)
    # None for a file that is attached whole, and not as an update of an earlier attachment.
    change: Change | None = None
    # With a diff in `text`: the file's text after that diff.
    whole_text: str | None = None
    # None for all that is not a local file, such as a page, a command's output or an import.
    origin: Origin | None = field(default=None, compare=False, repr=False)


def images_of(attachments: Iterable[Attachment]) -> tuple[Image, ...]:
    return tuple(each.image for each in attachments if each.image)


@dataclass(frozen=True, slots=True)
class Run:
    """The facts of one reply. An imported one may know only its model."""

    model: str | None = None
    seed: int | None = None
    # The system prompt, samplers and template arguments that were in force.
    settings: dict[str, Any] = field(default_factory=dict)
    # What the engine's state depended on, so that a later miss can name what changed.
    conditions: dict[str, str] = field(default_factory=dict)
    counts: Counts = field(default_factory=Counts)
    completion_tokens: int | None = None
    finish_reason: str | None = None
    ttft_ms: float | None = None
    tokens_per_second: float | None = None
    reasoning_ms: float | None = None
    drafted_tokens: int | None = None
    accepted_tokens: int | None = None
    logprobs: tuple[float, ...] | None = None
    error: str | None = None


@dataclass(frozen=True, slots=True)
class Message:
    """One node of a chat's tree. Once it is finished only its label changes."""

    id: str
    parent_id: str | None
    role: Role
    text: str
    reasoning: str = ""
    status: MessageStatus = "done"
    created_at: float | None = None
    label: str | None = None
    attachments: tuple[Attachment, ...] = ()
    tool_calls: tuple[ToolCall, ...] = ()
    # On a tool result: the call that it answers.
    tool_call_id: str | None = None
    # On a summary: the first earlier message that the model still sees. None keeps none.
    first_kept_id: str | None = None
    run: Run | None = None
    # On a user message: the date that the model is told, such as 2026-12-31. It is None as long
    # as the chat is still on its first day.
    day: str | None = None

    @property
    def images(self) -> tuple[Image, ...]:
        return images_of(self.attachments)

    @property
    def warning(self) -> str | None:
        """Why a reply is not a whole answer, in a few words. None if it is one."""
        if self.role != "assistant" or self.status == "streaming":
            return None
        finish = self.run.finish_reason if self.run else None
        is_empty = not (self.text.strip() or self.tool_calls)
        if finish == "length" and is_empty and self.reasoning:
            return "cut off at the length limit while still thinking"
        if finish in _EARLY_ENDS:
            return _EARLY_ENDS[finish]
        if self.status != "done":
            return self.status
        if is_empty:
            return "all reasoning, with no answer" if self.reasoning else "empty"
        return None

    @property
    def can_continue(self) -> bool:
        """Whether it is a reply that stopped short, and has something to go on from."""
        was_cut = self.status == "interrupted" or (self.run and self.run.finish_reason == "length")
        return bool(was_cut and (self.text or self.reasoning))


@dataclass(frozen=True, slots=True)
class Chat:
    id: str = field(default_factory=new_id)
    title: str = ""
    created_at: float = field(default_factory=time.time)
    updated_at: float = field(default_factory=time.time)
    active_message_id: str | None = None
    pinned: bool = False
    settings: ChatSettings = field(default_factory=ChatSettings)
    # The id of the bundle whose checkpoints this chat alone may use.
    cache_scope: str | None = None
    # The tool that it was imported from, such as "chatgpt". None if it began in kvchat.
    source: str | None = None
    # Only its limit on results is exported or imported: a file must not turn a tool on.
    tools: ChatTools = field(default_factory=ChatTools)


@dataclass(frozen=True, slots=True)
class ChatRecord:
    """A whole chat, parents before their children and siblings oldest first."""

    chat: Chat
    messages: tuple[Message, ...]


@dataclass(frozen=True, slots=True)
class ChatSummary:
    id: str
    title: str
    updated_at: float
    message_count: int
    pinned: bool
    source: str = OWN_SOURCE


@dataclass(frozen=True, slots=True)
class ImportSummary:
    id: str
    imported_at: float
    # How many of the chats that it added or extended are still here, and their sources.
    chats: int
    sources: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class UndoneImport:
    """The ids of an import's chats, by what became of them."""

    id: str
    deleted: list[str]
    # They were here before, and lost only the messages that the import added.
    reverted: list[str]
    # They have changed since, and were left as they are.
    kept: list[str]


@dataclass(frozen=True, slots=True)
class SearchHit:
    chat_id: str
    title: str
    message_id: str
    role: Role
    snippet: str
    # Start and end of each match within `snippet`.
    matches: tuple[tuple[int, int], ...]


@dataclass(frozen=True, slots=True)
class BranchCost:
    """What the engine would read again to go on from a message. 0 tokens is instant."""

    tokens: int
    seconds: float | None
    # True when the count comes from the length of the text rather than from the engine.
    estimated: bool = False


def describe_attachments(attachments: Sequence[Attachment]) -> str:
    """Two by name, and more by their number and the folder that they share."""
    names = [each.name for each in attachments]
    if len(names) <= 2:
        return ", ".join(names)
    shared = os.path.commonprefix(names)  # noqa: RUF071
    folder = shared[: shared.rfind("/") + 1]
    return f"{len(names):,} files{f' in {folder}' if folder else ''}"


TITLE_LENGTH = 60


def title_from(text: str) -> str:
    """A title from a message's opening words. Asking the model would overwrite the chat's slot."""
    words = " ".join(text[: TITLE_LENGTH * 20].strip().partition("\n")[0].split()).lstrip("#>*` ")
    if len(words) <= TITLE_LENGTH:
        return words
    cut = words[:TITLE_LENGTH]
    return (cut.rpartition(" ")[0] if " " in cut[TITLE_LENGTH // 2 :] else cut).rstrip(",;:") + "…"
