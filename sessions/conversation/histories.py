"""What the model sees of a chat: a pure function of the path and the settings."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, date, datetime

from kvchat.backend.cache_policy import CachePolicy, Keep
from kvchat.backend.images import Image
from kvchat.backend.prompt.chat_defaults import ChatDefaults
from kvchat.backend.prompt.history import (
    ROOT_TAG,
    History,
    HistoryMessage,
    PromptOptions,
    Role,
)
from kvchat.backend.prompt.parts import (
    Content,
    Day,
    File,
    Part,
    PipedInput,
    Reasoning,
    Text,
    ToolResult,
    stored_think_tags,
)
from kvchat.sessions.chat.records import Attachment, Chat, Message
from kvchat.sessions.chat.steps import is_step
from kvchat.sessions.chat.tools import UNKNOWN_OUTCOME, ChatTools
from kvchat.sessions.chat.tree import Tree, is_prepared_summary, last_summary_id
from kvchat.sessions.settings.chat_settings import ChatSettings

_SUMMARY_OPENING = "Our conversation so far, in summary:\n\n"
_SUMMARY_ANSWER = "Understood."
# These are part of stored chats' prompts, so a new wording would cost their checkpoints.
_CHANGE_NOTES = {
    "diff": "{} has changed. In this diff, - marks removed lines and + marks added lines.\n",
    "replacement": "{} has changed. This version replaces the earlier one.\n",
    "deletion": "{} has been deleted or moved. Its earlier text no longer applies.",
}
_CHARACTERS_A_TOKEN = 4
_FRAMING_TOKENS = 4


def context_path(path: Sequence[Message]) -> list[Message]:
    """The last summary, the messages that it keeps, and those after it."""
    last = next((i for i in reversed(range(len(path))) if path[i].role == "summary"), None)
    if last is None:
        return list(path)
    summary = path[last]
    start = next((i for i in range(last) if path[i].id == summary.first_kept_id), last)
    kept = [message for message in path[start:last] if message.role != "summary"]
    return [summary, *kept, *path[last + 1 :]]


def content_parts(text: str, attachments: Iterable[Attachment]) -> list[Content]:
    """A message as the model gets it. Files come first, to be read while the user still types."""
    parts: list[Content] = []
    for part in [*map(_labelled, attachments), *([Text(text)] if text else [])]:
        parts += [Text("\n\n"), part] if parts else [part]
    return parts


def prompt_text(text: str, attachments: Iterable[Attachment]) -> str:
    return "".join(part.text for part in content_parts(text, attachments))


def _labelled(file: Attachment) -> File:
    note = _CHANGE_NOTES[file.change].format(file.name) if file.change else ""
    if file.change == "deletion":
        return File(note)
    if file.image:
        # A request cannot end in an image, so the checkpoint after it needs words to end on.
        # They are not tags, which a small model would repeat as its answer.
        text = f"{note}{file.text}{file.image.placeholder}\n(Image: {file.name})"
        return File(text, (file.image,))
    line_ends = f' line_ends="{file.line_ends}"' if file.line_ends else ""
    tag = "diff" if file.change == "diff" else "file"
    return File(f'{note}<{tag} name="{file.name}"{line_ends}>\n{file.text}\n</{tag}>')


class MessageConverter:
    """Turns one chat's messages into the backend's, with what only this process knows of them."""

    def __init__(self) -> None:
        # By message id: how many characters at the end of its text were piped in.
        self.piped_lengths: dict[str, int] = {}
        # Each request of a long turn holds all its earlier steps, so a step is converted once.
        self._steps: dict[str, tuple[Message, HistoryMessage]] = {}

    def __call__(self, message: Message) -> HistoryMessage:
        if not is_step(message):
            return history_message(message, self.piped_lengths.get(message.id, 0))
        known = self._steps.get(message.id)
        if known is None or not (known[0] is message or known[0] == message):
            known = self._steps[message.id] = (message, history_message(message))
        return known[1]


def build_history(
    chat: Chat, settings: ChatSettings, tree: Tree, end: str | None, convert: MessageConverter
) -> History:
    path = with_results_as_seen(tree.path(end), chat.tools)
    seen = context_path(path)
    began = datetime.fromtimestamp(max(chat.created_at, 0), UTC).date()
    options = PromptOptions(
        day=date.fromisoformat(settings.date) if settings.date else began,
        thinking=settings.thinking,
        effort=settings.reasoning_effort,
        defaults=ChatDefaults.from_conditions(_last_conditions(path, tree) or {}),
    )
    is_summarised = seen and seen[0].role == "summary"
    messages = _summarised(path, seen, convert) if is_summarised else tuple(map(convert, seen))
    return History(messages, options, settings.system or "", chat.tools.definitions)


def build_cache_policy(
    chat: Chat, settings: ChatSettings, tree: Tree, end: str | None, is_temporary: bool
) -> CachePolicy:
    path = tree.path(end)
    return CachePolicy(
        owner=chat.id,
        scope=chat.cache_scope,
        exact=bool(settings.exact),
        keep=Keep.NOTHING if is_temporary else Keep.CHECKPOINTS,
        summary=last_summary_id(path),
        conditions=_last_conditions(path, tree),
    )


def _last_conditions(path: Sequence[Message], tree: Tree) -> Mapping[str, str] | None:
    """How the chat was last read, by the latest run on the path. For a new root, any will do."""
    runs = (message.run for messages in (path[::-1], tree) for message in messages)
    return next((run.conditions for run in runs if run and run.conditions), None)


def history_message(message: Message, piped_length: int = 0) -> HistoryMessage:
    """The last `piped_length` characters of the message's text become a part of their own."""
    parts: list[Part] = [*content_parts(message.text, message.attachments)]
    if piped_length:
        typed, piped = message.text[:-piped_length], message.text[-piped_length:]
        parts[-1:] = [Text(typed), PipedInput(piped)] if typed else [PipedInput(piped)]
    parts += message.tool_calls
    if message.day:
        parts.append(Day(message.day))
    tags = stored_think_tags(message.run and message.run.settings.get("think_tags"))
    if message.reasoning or tags:
        parts.append(Reasoning(message.reasoning, tags))
    if message.tool_call_id is not None:
        parts.append(ToolResult(message.tool_call_id))
    role: Role = "user" if message.role == "summary" else message.role
    return HistoryMessage(role, tuple(parts), message.id, message.status == "interrupted")


def preamble(history: History) -> str:
    """The text that comes before the messages, for estimating its size."""
    return history.system + "".join(map("".join, history.tools))


def with_results_as_seen(messages: list[Message], tools: ChatTools) -> list[Message]:
    """The messages, with each tool's result as the model gets it."""
    if not (limit := tools.result_limit):
        return messages
    return [_cut_result(each, limit) if each.role == "tool" else each for each in messages]


def result_text(result: Message) -> str:
    """A kill leaves a result without text, which alone would read as an empty success."""
    is_unfinished = result.status in ("streaming", "interrupted")
    return result.text or (UNKNOWN_OUTCOME if is_unfinished else "")


def _cut_result(result: Message, limit: int) -> Message:
    text = result_text(result)
    if len(text) > limit:
        text = f"{text[:limit]}\n[Cut: these are the first {limit:,} of {len(text):,} characters.]"
    return result if text == result.text else replace(result, text=text)


def _summarised(
    path: Sequence[Message], seen: Sequence[Message], convert: MessageConverter
) -> tuple[HistoryMessage, ...]:
    """The summary is an exchange of its own, so that the system prompt's checkpoint still fits."""
    summary, later = seen[0], len(path) - 1 - path.index(seen[0])
    parts = content_parts(_SUMMARY_OPENING + summary.text, summary.attachments)
    opening = [
        HistoryMessage("user", tuple(parts), "summary"),
        HistoryMessage.of("assistant", _SUMMARY_ANSWER, tag="answer"),
        *map(convert, seen[1 : len(seen) - later]),
    ]
    # After a summary the kept messages have another prefix, so their boundaries need other tags.
    retagged = [replace(each, tag=f"{summary.id}/{each.tag}") for each in opening[:-1]]
    retagged.append(replace(opening[-1], tag=summary.id))
    return (*retagged, *map(convert, seen[len(seen) - later :]))


def live_tags(tags: Iterable[str], messages: Iterable[Message]) -> set[str]:
    """The tags that belong to these messages, or to the root."""
    ids = {ROOT_TAG, *(message.id for message in messages)}
    return {tag for tag in tags if tag.partition("/")[0] in ids}


def branch_tag(message: Message) -> str:
    """The boundary that branching at this message starts from."""
    return (message.parent_id or ROOT_TAG) if message.role == "user" else message.id


def pinned_tags(tree: Tree) -> set[str]:
    """Forks and labelled messages: the places that users come back to."""
    marked = [m for m in tree if m.label or (m.role == "user" and _is_fork(tree, m))]
    # A side question must not change how long the checkpoint before it is kept.
    wanted = [m for m in marked if not (tree.is_aside(m) or is_prepared_summary(m))]
    # A prepared summary waits to be used. Any later summary, such as its own copy, ends the wait.
    last_summary = next((m for m in reversed(list(tree)) if m.role == "summary"), None)
    if last_summary and tree.is_aside(last_summary):
        wanted.append(last_summary)
    return set(map(branch_tag, wanted))


def _is_fork(tree: Tree, question: Message) -> bool:
    return len(tree.branches(question.id)) > 1 or len(tree.children(question.id)) > 1


def estimate_tokens(text: str) -> int:
    # Text in other scripts takes about a token for every three bytes.
    size = len(text) if text.isascii() else len(text.encode(errors="replace")) * 4 // 3
    return -(-size // _CHARACTERS_A_TOKEN)


def estimate_image(image: Image) -> int:
    """Models differ widely. Some take a token for every 32 × 32 pixels, and some always 256."""
    return max(image.width * image.height // 1024, 256)


def estimate_message(message: Message) -> int:
    parts = [message.text, *(each.text for each in message.attachments)]
    parts += [call.arguments for call in message.tool_calls]
    images = sum(map(estimate_image, message.images))
    return sum(map(estimate_tokens, parts)) + images + _FRAMING_TOKENS
