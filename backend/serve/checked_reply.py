"""Answering a request so that the client gets a reply that keeps its constraints, or an error."""

from collections.abc import Callable
from dataclasses import replace

from kvchat.backend.events import Delta, Event, Report
from kvchat.backend.serve.parsing import ClientRequest, ServedModel
from kvchat.backend.turns.request import Outcome

# Generates one reply, and returns its outcome.
Generate = Callable[[ClientRequest, Report], Outcome]


def generate_checked(
    generate: Generate, request: ClientRequest, model: ServedModel, report: Report
) -> None:
    """Raises ApiError if the finished reply breaks a constraint of the request."""
    tool_choice = dict(request.history.options.tool_options).get("tool_choice")
    may_call = bool(request.history.tools) and tool_choice != "none"
    if may_call and request.sampling.schema is not None and not model.calls_tools_under_schema:
        outcome = _call_or_follow_schema(generate, request, report)
    else:
        outcome = generate(request, report)
    # A reply that was cut off says so in its finish reason.
    if outcome.finish_reason in ("length", "content_filter"):
        return
    for call in outcome.calls:
        if constraint := request.strict_tools.get(call.name):
            constraint.check(call.arguments)
    if request.constraint and not outcome.calls:
        text = "".join(outcome.text)
        last = request.history.messages[-1]
        # The text of a continued reply may complete what the client began.
        if last.role != "assistant" or request.constraint.fault_in(last.text + text):
            request.constraint.check(text)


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
