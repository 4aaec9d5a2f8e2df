"""How `ask` reports the steps of a turn."""

from dataclasses import asdict
from typing import TYPE_CHECKING

from kvchat.backend.prompt.tool_messages import parse_arguments
from kvchat.sessions.chat.records import Message, Run, ToolCall
from kvchat.sessions.chat.steps import Step, last_result, last_turn
from kvchat.sessions.chat.tools import UNKNOWN_OUTCOME
from kvchat.tui.printable import one_line
from kvchat.tui.render.tool_steps import call_text

if TYPE_CHECKING:
    from kvchat.sessions.chat.tree import Tree

_SHOWN_CHARACTERS = 160


def turn_fields(tree: "Tree", reply: Message, is_stored: bool) -> dict[str, object]:
    """The JSON fields that depend on the whole turn that ends in `reply`."""
    path = tree.path(last_result(tree, reply.id).id)
    question = next((each.id for each in reversed(path) if each.role == "user"), None)
    return {
        "user_message_id": question if is_stored else None,
        "steps": [_step_fields(step, is_stored) for step in last_turn(path)],
    }


def describe_progress(message: Message) -> list[str]:
    """Lines for a terminal: the calls of a reply that has ended, or a call's failure."""
    lines = [f"calls {call_text(call, _SHOWN_CHARACTERS)}" for call in message.tool_calls]
    if message.role == "tool" and message.status == "failed":
        lines.append(f"  failed: {message.text}")
    return [one_line(line[:_SHOWN_CHARACTERS]) for line in lines]


def _step_fields(step: Step, is_stored: bool) -> dict[str, object]:
    reply, run = step.reply, step.reply.run or Run()
    return {
        "message_id": reply.id if is_stored else None,
        "text": reply.text,
        "reasoning": reply.reasoning,
        "finish_reason": run.finish_reason,
        **asdict(run.counts),
        "completion_tokens": run.completion_tokens,
        "tool_calls": [_call_fields(call, step.result_of(call)) for call in reply.tool_calls],
    }


def _call_fields(call: ToolCall, result: Message | None) -> dict[str, object]:
    arguments = parse_arguments(call.arguments)
    is_unknown = result is not None and result.status == "interrupted"
    return {
        "name": call.name,
        "arguments": call.arguments if arguments is None else arguments,
        "result": UNKNOWN_OUTCOME if is_unknown else result and result.text,
        "is_error": result is None or result.status != "done",
    }
