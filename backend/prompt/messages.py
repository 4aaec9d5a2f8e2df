"""The one function that builds the messages which are both tokenised and sent."""

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache

from kvchat.backend.prompt.history import History, HistoryMessage, Layout

ZERO_WIDTH = "\u200b"
OPENING = "[The chat begins.]"
SYSTEM_HEADING = "[System]\n"
# What control tokens usually look like, for a model whose vocabulary is out of reach.
_USUAL_CONTROLS = (
    r"<[|｜][^<>\s]{1,48}>|<[^<>\s]{1,48}[|｜]>|</?s>|<(?:bos|eos|(?:start|end)_of_turn)>|"
    r"\[/?(?:INST|SYSTEM_PROMPT|TOOL_CALLS|TOOL_RESULTS|AVAILABLE_TOOLS|gMASK)\]|<</?SYS>>"
)
_SURROGATE = re.compile("[\ud800-\udfff]")


def build_messages(history: History, controls: tuple[str, ...] | None) -> list[dict[str, str]]:
    """At most one system message, then user and assistant in turn: what any template accepts."""
    if history.options.layout is Layout.AS_SENT:
        return _as_sent(history, controls)
    messages: list[dict[str, str]] = []
    for role, text, reasoning in _spoken(history):
        if role == "assistant" and (not messages or messages[-1]["role"] == "system"):
            messages.append({"role": "user", "content": OPENING})
        if not messages or messages[-1]["role"] != role:
            messages.append({"role": role, "content": ""})
        message = messages[-1]
        message["content"] = _joined([message["content"], defused(text, controls)])
        if reasoning:
            earlier = message.get("reasoning_content", "")
            message["reasoning_content"] = _joined([earlier, defused(reasoning, controls)])
    return messages


def _as_sent(history: History, controls: tuple[str, ...] | None) -> list[dict[str, str]]:
    messages = []
    system = [HistoryMessage.of("system", history.system)] if history.system else []
    for turn in (*system, *history.messages):
        role, text = ("system", turn.text) if turn.role == "system" else _as_spoken(turn)
        messages.append({"role": role, "content": defused(text, controls)})
        if turn.name and role == turn.role:
            messages[-1]["name"] = defused(turn.name, controls)
        if turn.reasoning:
            messages[-1]["reasoning_content"] = defused(turn.reasoning, controls)
    return messages


def _spoken(history: History) -> Iterator[tuple[str, str, str]]:
    if history.system:
        yield "system", history.system, ""
    begun = False
    for turn in history.messages:
        begun = begun or turn.role != "system"
        role, text = _as_spoken(turn) if begun else ("system", turn.text)
        if text or turn.reasoning or turn.role == "user":
            yield role, text, turn.reasoning if role == "assistant" else ""


def _as_spoken(turn: HistoryMessage) -> tuple[str, str]:
    """Many templates know no tools, so in a chat that has none their traffic becomes text."""
    if turn.role == "assistant":
        calls = (f"[Called {call.name} with {call.arguments}]" for call in turn.calls)
        return "assistant", _joined([turn.text, *calls])
    heading = {"system": SYSTEM_HEADING, "tool": "[Tool result]\n"}.get(turn.role, "")
    return "user", heading + turn.text


def _joined(parts: Iterable[str]) -> str:
    return "\n\n".join(part for part in parts if part)


def defused(text: str, controls: tuple[str, ...] | None) -> str:
    """The engine obeys control tokens in any text, so each is split by an invisible character."""
    if not text.isascii():
        text = _SURROGATE.sub("\ufffd", text)
    return _finder(controls).sub(rf"\g<0>{ZERO_WIDTH}", text) if controls != () else text


@lru_cache(maxsize=4)
def _finder(controls: tuple[str, ...] | None) -> re.Pattern[str]:
    """Matches the first character of each control token, those that overlap included."""
    if controls is None:
        return re.compile(rf"(?={_USUAL_CONTROLS}).")
    rests: dict[str, list[str]] = {}
    for token in controls:
        if len(token) > 1:
            rests.setdefault(token[0], []).append(re.escape(token[1:]))
    starts = (f"{re.escape(first)}(?={'|'.join(rest)})" for first, rest in rests.items())
    return re.compile("|".join(starts) or "(?!)")
