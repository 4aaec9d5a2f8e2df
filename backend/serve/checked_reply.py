"""Answering a request so that the client gets a reply that keeps its constraints, or an error."""

import re
from collections.abc import Callable
from dataclasses import replace

from kvchat.backend.errors import RequestRefused
from kvchat.backend.events import Delta, Event, Report
from kvchat.backend.prompt.tool_messages import parse_arguments
from kvchat.backend.replies.request import Outcome
from kvchat.backend.serve.errors import ApiError
from kvchat.backend.serve.fields import refusal
from kvchat.backend.serve.parsing import ClientRequest, ServedModel

# Generates one reply, and returns its outcome.
Generate = Callable[[ClientRequest, Report], Outcome]
# llama.cpp fails to "initialize samplers" when the start of a continued reply breaks the schema.
_ABOUT_A_CONSTRAINT = re.compile("grammar|schema|initialize samplers", re.IGNORECASE)
_UNREADABLE_CALL = "The model wrote a tool call that could not be read. Ask again."


def generate_checked(
    generate: Generate, request: ClientRequest, model: ServedModel, report: Report
) -> None:
    """Raises ApiError if the finished reply breaks a constraint of the request."""
    constraint = request.constraint
    tool_choice = dict(request.history.options.tool_options).get("tool_choice")
    may_call = bool(request.history.tools) and tool_choice != "none"
    streamed_calls = 0

    def watch(event: Event) -> None:
        nonlocal streamed_calls
        if request.stream and isinstance(event, Delta):
            streamed_calls = max(streamed_calls, len(event.calls))
        report(event)

    try:
        if may_call and request.sampling.schema is not None and not model.calls_tools_under_schema:
            outcome = _call_or_follow_schema(generate, request, watch)
        else:
            outcome = generate(request, watch)
    except RequestRefused as error:
        if constraint and _ABOUT_A_CONSTRAINT.search(error.problem):
            raise refusal(constraint.field, f"cannot be enforced here. {error.problem}") from error
        raise
    # A reply that was cut off says so in its finish reason.
    if outcome.finish_reason not in ("length", "content_filter"):
        # The start of a call cannot be taken back, so only an error keeps a client from running it.
        is_broken = any(parse_arguments(call.arguments) is None for call in outcome.calls)
        if is_broken or streamed_calls > len(outcome.calls):
            raise ApiError(502, _UNREADABLE_CALL, code="unreadable_tool_call")
        _check(request, outcome)


def _check(request: ClientRequest, outcome: Outcome) -> None:
    for call in outcome.calls:
        if parameters := request.strict_tools.get(call.name):
            parameters.check(call.arguments)
    constraint = request.constraint
    if constraint is None or outcome.calls:
        return
    text = "".join(outcome.text)
    if constraint.grammar and not text and any(outcome.reasoning):
        raise refusal(
            constraint.field, "applied to the reasoning: this model cannot stop thinking."
        )
    last = request.history.messages[-1]
    constraint.check(text, begun=last.text if last.role == "assistant" else "")


def _call_or_follow_schema(generate: Generate, request: ClientRequest, report: Report) -> Outcome:
    """For an engine that cannot offer tools and enforce a schema at once.

    The first reply is free, and is held back. If it calls no tool, it is replaced by a reply that
    follows the schema.
    """

    def hold_back(event: Event) -> None:
        if not isinstance(event, Delta):
            report(event)

    free = generate(replace(request, sampling=replace(request.sampling, schema=None)), hold_back)
    if free.calls:
        report(Delta("".join(free.text), "".join(free.reasoning), calls=free.calls))
        return free
    options = dict(request.history.options.tool_options) | {"tool_choice": "none"}
    history = request.history.with_options(tool_options=tuple(options.items()))
    return generate(replace(request, history=history), report)
