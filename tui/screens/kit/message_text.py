"""How a message reads in a row and in a preview."""

from collections.abc import Iterator, Sequence

from textual.content import Content

from kvchat.backend.units import format_seconds
from kvchat.sessions.chat.records import BranchCost, Message
from kvchat.tui.printable import one_line
from kvchat.tui.render.chrome import short_model_name
from kvchat.tui.render.tool_steps import call_text
from kvchat.tui.screens.kit.formatting import age, excerpt, first_match, marked, wrap
from kvchat.tui.wording import attachment_size, counted

_ROLE_NAMES = {"user": "you", "assistant": "ai", "system": "sys", "summary": "sum"}
_ROLE_STYLES = {"user": "bold $primary", "assistant": "$accent"}
_UNFINISHED = {"streaming": "writing", "interrupted": "cut off", "failed": "failed"}
_LONGEST_LABEL = 24


def role_tag(role: str) -> Content:
    return Content.styled(_ROLE_NAMES.get(role, role).ljust(4), _ROLE_STYLES.get(role, "dim"))


def gist(message: Message, width: int, words: Sequence[str] = ()) -> Content:
    """The message on one line, or what it holds in place of text."""
    if text := excerpt(message.text, width, words):
        return marked(text, words, "" if message.role in _ROLE_STYLES else "dim")
    # A search may have matched any part of the arguments, so then none is left out.
    parts = [
        f"{call.name} {call.arguments}" if words else call_text(call, width)
        for call in message.tool_calls
    ]
    parts += [attachment.name for attachment in message.attachments]
    stand_in = ", ".join(parts) or ("(only reasoning)" if message.reasoning else "(empty)")
    return marked(excerpt(stand_in, width, words), words, "dim italic")


def badges(message: Message) -> Content:
    """Its label, and whether it is unfinished. Each has a space before it."""
    shown = Content()
    if message.label:
        label = Content(one_line(message.label)).truncate(_LONGEST_LABEL, ellipsis=True)
        shown += Content.styled(f" [{label.plain}]", "bold $warning")
    if state := _UNFINISHED.get(message.status) or (message.text and message.warning):
        shown += Content.styled(f" ({state})", "$error" if state == "failed" else "dim")
    return shown


def short_cost(cost: BranchCost) -> Content:
    if not cost.tokens:
        return Content.assemble(("● ", "$success"), ("instant", "dim"))
    time = "" if cost.seconds is None else f" · {format_seconds(cost.seconds)}"
    return Content.assemble(("○ ", "$error"), (f"{_tokens(cost)}{time or ' tokens'}", "dim"))


def long_cost(cost: BranchCost) -> Content:
    if not cost.tokens:
        return Content.assemble(("● instant", "$success"), (": nothing to re-read", "dim"))
    time = "" if cost.seconds is None else f", about {format_seconds(cost.seconds)}"
    noun = "token" if cost.tokens == 1 else "tokens"
    return Content.assemble(("○ ", "$error"), f"{_tokens(cost)} {noun} to re-read{time}")


def byline(message: Message, *facts: str) -> Content:
    """Who wrote it, with its badges, then `facts`, when and with which model."""
    found = [*facts, age(message.created_at) if message.created_at else ""]
    if message.run and message.run.model:
        found.append(short_model_name(message.run.model))
    details = "".join(f" · {fact}" for fact in found if fact)
    return Content.assemble(role_tag(message.role).rstrip(), badges(message), (details, "dim"))


def body_lines(message: Message, width: int, words: Sequence[str] = ()) -> Iterator[Content]:
    """The whole message, or from just before the first match when that is far down."""
    for attachment in message.attachments:
        size = attachment_size(attachment)
        yield from wrap(f"Attached: {attachment.name} ({size})", width, "dim", words)
    start = _start_near(message.text, first_match(message.text, words), width)
    if start:
        yield Content.styled(f"… {counted(start, 'character')} before this", "dim")
    yield from wrap(message.text, width, words=words, start=start)
    for call in message.tool_calls:
        yield from wrap(f"Calls {call.name} {call.arguments}", width, "dim", words)
    if message.run and message.run.error:
        yield from wrap(message.run.error, width, "$error")
    if message.reasoning.strip():
        if message.text:
            yield Content()
        yield from wrap(f"Reasoning: {message.reasoning.strip()}", width, "dim italic")


def step_lines(steps: Sequence[Message], width: int) -> Iterator[Content]:
    """A line for each call and each result."""
    for message in steps:
        if message.role == "tool":
            start = Content.assemble(" ", badges(message), " ")
            yield start + gist(message, max(width - start.cell_length, 1))
        for call in message.tool_calls:
            yield Content(excerpt(call_text(call, width), width, ()))


def _start_near(text: str, match: int, width: int) -> int:
    if match < 2 * width and text.count("\n", 0, match) < 3:
        return 0
    earliest = max(match - width, 0)
    line = text.rfind("\n", earliest, match)
    return (line if line >= 0 else max(text.find(" ", earliest, match), earliest - 1)) + 1


def _tokens(cost: BranchCost) -> str:
    return f"{'~' if cost.estimated else ''}{cost.tokens:,}"
