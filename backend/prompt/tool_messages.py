"""The messages and tool list of a chat that has tools. Calls and results go as what they are."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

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


class _Step(NamedTuple):
    """All that decides how one reply with calls is sent, besides that reply itself."""

    # The messages between the step before and the reply, and the results that follow the reply.
    before: tuple[HistoryMessage, ...]
    results: tuple[HistoryMessage, ...]
    earlier_calls: int
    system: str
    layout: Layout
    controls: Controls
    parallel: bool


class _BuiltStep(NamedTuple):
    source: _Step
    messages: list[Json]
    # An imported result that answers no call stays as text, before the next step.
    unmatched: tuple[HistoryMessage, ...]


# Each request of a long turn holds all the earlier steps, so a step is built once and kept for as
# long as its reply is in use.
_built_steps: WeakKeyDictionary[HistoryMessage, _BuiltStep] = WeakKeyDictionary()


def build_tool_messages(history: History, controls: Controls, parallel: bool) -> list[Json]:
    """Every call is followed by one result. Without `parallel`, each is a message of its own."""
    system, layout = history.system, history.options.layout
    built: list[Json] = []
    plain: list[HistoryMessage] = []
    calls = 0
    rest = list(reversed(history.messages))
    while rest:
        message = rest.pop()
        if message.role != "assistant" or not message.calls:
            plain.append(message)
            continue
        results = []
        while rest and rest[-1].role == "tool":
            results.append(rest.pop())
        step = _Step(tuple(plain), tuple(results), calls, system, layout, controls, parallel)
        known = _built_steps.get(message)
        if known is None or known.source != step:
            known = _built_steps[message] = _build_step(history, message, step)
        built += map(dict, known.messages)
        plain = list(known.unmatched)
        calls += len(message.calls)
    if plain or not built:
        built += _plain_messages(history, plain, controls, after_result=bool(built))
    return built


def _build_step(history: History, reply: HistoryMessage, step: _Step) -> _BuiltStep:
    defuse = partial(_as_text, controls=step.controls)
    after_result = step.earlier_calls > 0
    # Gemma 4 ends its reasoning with a newline, and its template adds another.
    reasoning = Reasoning(reply.reasoning.removesuffix("\n"))
    spoken = reply.replacing(ToolCall).replacing(Reasoning, reasoning)
    built = _plain_messages(history, [*step.before, spoken], step.controls, after_result)
    if not after_result and (not built or built[-1]["role"] == "system"):
        built.append({"role": "user", "content": OPENING})
    results = list(step.results)
    # Mistral's templates take only ids of nine characters.
    answered = [
        (f"call{number:05}", call, _take_result(call, reply, results))
        for number, call in enumerate(reply.calls, step.earlier_calls + 1)
    ]
    for group in [answered] if step.parallel else [[each] for each in answered]:
        if not built or built[-1]["role"] != "assistant":
            built.append({"role": "assistant", "content": ""})
        built[-1]["tool_calls"] = [_call(id, call, defuse) for id, call, _ in group]
        built += [
            {"role": "tool", "tool_call_id": id, "content": defuse(result) or _EMPTY_RESULT}
            for id, _, result in group
        ]
    return _BuiltStep(step, built, tuple(results))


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
