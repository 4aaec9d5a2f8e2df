"""Keeps the start of a served conversation's prompt as it was first read.

Some clients put today's date into the system prompt, and some leave their tools out when they ask
for a summary. Either would have the whole conversation read again. What is needed to undo that is
kept beside the checkpoints, so it outlives a restart and is erased with them.
"""

import threading
from dataclasses import asdict, dataclass, field, replace
from datetime import date

from kvchat.backend.events import Notice, Report
from kvchat.backend.prompt.dates import with_date_note
from kvchat.backend.prompt.history import History, HistoryMessage, ToolDefinition
from kvchat.backend.serve.dates import backdated
from kvchat.backend.service import Backend
from kvchat.backend.tokens import digest_of

# The names of the cache's two tables of recent values, and how many values each keeps.
_STARTS, _MAX_CONVERSATIONS = "served starts", 256
_TOOL_LISTS, _MAX_TOOL_LISTS = "served tools", 8
# A client may switch between a few system prompts in one conversation.
_MAX_SYSTEM_PROMPTS = 4


@dataclass(frozen=True)
class _Start:
    """What is remembered of one system prompt in one conversation. Days are in ISO form."""

    system_digest: str
    first_day: str
    # The digest of the tools that last came with it. Empty if none ever did.
    tools_digest: str = ""
    # By a message's tag: the new date that the model was told with that message.
    told_dates: dict[str, str] = field(default_factory=dict)


class PromptStarts:
    """Any thread may call it. Histories must be tagged, and have today as their day."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._guard = threading.Lock()

    def with_first_date(self, owner: str, history: History, report: Report) -> History:
        """Remember the history's start, and undo a change of date in its system prompt.

        The messages keep their tags, which name them as the client sends them.
        """
        if history.is_text:
            return history
        with self._guard:
            starts = self._load(owner)
            start, system, stated = _match(starts, history)
            others = [each for each in starts if each is not start]
            if history.tools:
                start = replace(start, tools_digest=digest_of(history.tools))
            is_backdated = system != history.system
            is_news = is_backdated and _last_told(start, history) != stated
            if is_news:
                told = {_next_message(history).tag: stated}
                start = replace(start, told_dates=start.told_dates | told)
            if history.tools and (starts[-1:] != [start] or not self._tools(start)):
                self._backend.remember(
                    _TOOL_LISTS, start.tools_digest, history.tools, _MAX_TOOL_LISTS
                )
            if starts[-1:] != [start]:
                self._store(owner, [*others, start])
        if not is_backdated:
            return history
        if is_news:
            changed = f"Only the system prompt's date changed, from {start.first_day} to {stated}."
            report(
                Notice(f"{changed} The earlier text is kept, and the model is told the new date.")
            )
        messages = (_with_told_date(each, start) for each in history.messages)
        return replace(history, system=system, messages=tuple(messages))

    def earlier_tools(self, owner: str, history: History) -> tuple[ToolDefinition, ...]:
        """The tools that last came with this history's system prompt in the conversation."""
        return self._tools(_match(self._load(owner), history)[0])

    def is_foreign(self, owner: str, history: History) -> bool:
        """Whether the conversation has tools, and has never had this history's system prompt."""
        starts = self._load(owner)
        has_tools = any(each.tools_digest for each in starts)
        return has_tools and _match(starts, history)[0] not in starts

    def inherit(self, owner: str, parent: str) -> None:
        """Let a fork begin with what is remembered of the conversation that it came from."""
        with self._guard:
            if starts := self._load(parent):
                self._store(owner, starts)

    def _tools(self, start: _Start) -> tuple[ToolDefinition, ...]:
        stored = self._backend.recall(_TOOL_LISTS, start.tools_digest)
        return tuple(ToolDefinition(*each) for each in stored or ())

    def _load(self, owner: str) -> list[_Start]:
        return [_Start(**each) for each in self._backend.recall(_STARTS, owner) or ()]

    def _store(self, owner: str, starts: list[_Start]) -> None:
        stored = [asdict(each) for each in starts[-_MAX_SYSTEM_PROMPTS:]]
        self._backend.remember(_STARTS, owner, stored, _MAX_CONVERSATIONS)


def _match(starts: list[_Start], history: History) -> tuple[_Start, str, str]:
    """The start that a history has, that start's system prompt, and the day that it now states."""
    system, today = history.system, history.options.day.isoformat()
    digest = digest_of(system)
    if same := next((each for each in starts if each.system_digest == digest), None):
        return same, system, today
    for start in reversed(starts):
        # A client that runs past midnight may go on stating the day on which it was started.
        for stated in dict.fromkeys([today, *reversed(start.told_dates.values())]):
            days = date.fromisoformat(stated), date.fromisoformat(start.first_day)
            for earlier in backdated(system, *days):
                if digest_of(earlier) == start.system_digest:
                    return start, earlier, stated
    return _Start(digest, today), system, today


def _last_told(start: _Start, history: History) -> str | None:
    told = (start.told_dates.get(message.tag) for message in reversed(history.messages))
    return next(filter(None, told), None)


def _next_message(history: History) -> HistoryMessage:
    """The message that is being answered. A reply that is to be continued may follow it."""
    others = [message for message in history.messages if message.role != "assistant"]
    return (others or history.messages)[-1]


def _with_told_date(message: HistoryMessage, start: _Start) -> HistoryMessage:
    day = start.told_dates.get(message.tag)
    return with_date_note(message, day) if day else message
