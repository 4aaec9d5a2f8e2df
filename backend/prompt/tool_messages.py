"""The messages and tool list of a chat that has tools. Calls and results go as what they are."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import count, takewhile
from typing import Any

from kvchat.backend.events import ToolCall
from kvchat.backend.prompt.history import History, HistoryMessage, Layout, ToolDefinition
from kvchat.backend.prompt.messages import OPENING, ZERO_WIDTH, build_messages, defused
from kvchat.backend.prompt.parts import Reasoning

Json = dict[str, Any]
Controls = tuple[str, ...] | None

NO_RESULT = "No result is recorded for this call."
_EMPTY_RESULT = "(no output)"
# Some templates refuse a user message straight after a result.
_NO_ANSWER = HistoryMessage.of("assistant", "[Stopped before answering.]")
_TOOL_TAG = re.compile(r"<(?=/?tool_(?:call|response)>)")
_STAND_IN = HistoryMessage.of("user", "-")


def parse_arguments(arguments: str) -> Json | None:
    """None unless the text is a JSON object. No text at all stands for an empty one."""

    def refuse(constant: str) -> None:
        raise ValueError(constant)

    try:
        value = json.loads(arguments.strip() or "{}", parse_constant=refuse)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def build_tools(tools: Sequence[ToolDefinition], controls: Controls) -> list[Json]:
    functions = (
        {"name": t.name, "description": t.description, "parameters": json.loads(t.parameters)}
        for t in tools
    )
    defuse = partial(_as_text, controls=controls)
    return [{"type": "function", "function": _with_texts(each, defuse)} for each in functions]


def build_tool_messages(history: History, controls: Controls, parallel: bool) -> list[Json]:
    """Every call is followed by one result. Without `parallel`, each is a message of its own."""
    defuse = partial(_as_text, controls=controls)
    # Mistral's templates take only ids of nine characters.
    ids = (f"call{number:05}" for number in count(1))
    built: list[Json] = []
    for plain, step in _split_at_steps(history.messages):
        built += _plain_messages(history, plain, controls, after_result=bool(built))
        pairs = [(next(ids), call, result) for call, result in step]
        for group in [pairs] if parallel and pairs else [[pair] for pair in pairs]:
            if not built or built[-1]["role"] == "system":
                built.append({"role": "user", "content": OPENING})
            if built[-1]["role"] != "assistant":
                built.append({"role": "assistant", "content": ""})
            built[-1]["tool_calls"] = [_call(id, call, defuse) for id, call, _ in group]
            built += [
                {"role": "tool", "tool_call_id": id, "content": defuse(result) or _EMPTY_RESULT}
                for id, _, result in group
            ]
    return built


def _split_at_steps(
    messages: Sequence[HistoryMessage],
) -> Iterator[tuple[list[HistoryMessage], list[tuple[ToolCall, str]]]]:
    """Plain messages up to a reply's text, then that reply's calls with their results."""
    plain: list[HistoryMessage] = []
    rest = list(reversed(messages))
    while rest:
        message = rest.pop()
        if message.role != "assistant" or not message.calls:
            plain.append(message)
            continue
        results = list(takewhile(lambda each: each.role == "tool", reversed(rest)))
        del rest[len(rest) - len(results) :]
        # Gemma 4 ends its reasoning with a newline, and its template adds another.
        reasoning = Reasoning(message.reasoning.removesuffix("\n"))
        plain.append(message.replacing(ToolCall).replacing(Reasoning, reasoning))
        yield plain, [(call, _take_result(call, message, results)) for call in message.calls]
        # An imported result that answers no call stays as text.
        plain = results
    if plain or not messages:
        yield plain, []


def _take_result(call: ToolCall, reply: HistoryMessage, results: list[HistoryMessage]) -> str:
    ids = {each.id for each in reply.calls}
    own = [each for each in results if each.call_id == call.id]
    if not (found := own or [each for each in results if each.call_id not in ids]):
        return NO_RESULT
    results.remove(found[0])
    return found[0].text


def _plain_messages(
    history: History, plain: list[HistoryMessage], controls: Controls, after_result: bool
) -> list[Json]:
    if not after_result:
        return list(build_messages(replace(history, messages=tuple(plain)), controls))
    said = (each for each in plain if each.text or each.reasoning or each.role == "user")
    first = next(said, _NO_ANSWER)
    may_follow = first.role == "assistant" or history.options.layout is Layout.AS_SENT
    lead = (_STAND_IN,) if may_follow else (_STAND_IN, _NO_ANSWER)
    return list(build_messages(replace(history, system="", messages=(*lead, *plain)), controls)[1:])


def _as_text(text: str, controls: Controls) -> str:
    """Many templates frame calls and results with tags that are not control tokens."""
    return _TOOL_TAG.sub(f"<{ZERO_WIDTH}", defused(text, controls))


def _call(call_id: str, call: ToolCall, defuse: Callable[[str], str]) -> Json:
    # Broken arguments, such as those of a call that was cut off, would fail the whole request.
    values = _with_texts(parse_arguments(call.arguments) or {}, defuse)
    function = {"name": defuse(call.name), "arguments": json.dumps(values, ensure_ascii=False)}
    return {"id": call_id, "type": "function", "function": function}


def _with_texts(value: object, change: Callable[[str], str]) -> object:
    if isinstance(value, dict):
        return {change(key): _with_texts(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value
