"""What the protocols that carry a chat share: from messages and tools to a request."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, NamedTuple

from kvchat.backend.prompt.history import (
    History,
    HistoryMessage,
    Layout,
    PromptOptions,
    ToolDefinition,
)
from kvchat.backend.prompt.messages import OPENING, SYSTEM_HEADING
from kvchat.backend.prompt.parts import Content, Part, Picture, Text
from kvchat.backend.serve.constraints import schema_constraint
from kvchat.backend.serve.fields import Unsupported, refusal
from kvchat.backend.serve.parsing import ClientRequest, Parser, ServedModel
from kvchat.backend.serve.protocols.request_fields import Body, Schema, client_request
from kvchat.backend.serve.protocols.thinking_fields import ThinkingFields

_NO_PARAMETERS = {"type": "object", "properties": {}}
# kvchat gives the template these variables, and finds the messages in the prompt by them.
_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt", "bos_token", "eos_token")


class ChatFields(Body, ThinkingFields):
    """Users add llama.cpp's fields, such as `min_p`, to a request of any protocol."""

    unsupported: ClassVar[Unsupported] = {
        **Body.unsupported,
        **ThinkingFields.unsupported,
        **dict.fromkeys(("chat_template", "generation_prompt", "moderation"), ()),
        "add_special_tokens": (False,),
        "parse_tool_calls": (True,),
    }


class OfferedTool(NamedTuple):
    name: str
    description: str | None
    parameters: Schema | None
    # The place of the parameters in the request, for errors.
    field: str
    is_strict: bool = False
    # Set if the model learns of it from a message, and not from the list at the prompt's start.
    is_deferred: bool = False

    def definition(self) -> ToolDefinition:
        parameters = as_json_text(self.parameters or _NO_PARAMETERS)
        return ToolDefinition(self.name, self.description or "", parameters)


@dataclass(frozen=True)
class ToolOffer:
    """A request's tools, and what it says about calling them."""

    tools: Sequence[OfferedTool]
    mode: Literal["auto", "none", "required"] = "auto"
    # The names of those that this reply may call. None allows all.
    allowed: Sequence[str] | None = None
    in_parallel: bool = True


def chat_request(
    body: ChatFields,
    messages: Sequence[HistoryMessage],
    offer: ToolOffer,
    parser: Parser,
    model: ServedModel,
    left_out: Iterable[str] = (),
) -> ClientRequest:
    """Raises ApiError. `left_out` names what the protocol has dropped, for the log."""
    system, messages = _split_system_prompt(messages, parser.defaults.system)
    if not model.takes_roles_in_any_order:
        messages = _without_system_messages(messages)
    listed, callable_tools = _listed_and_callable(offer)
    options = PromptOptions(
        day=parser.defaults.today(),
        thinking=body.wants_thinking(parser.defaults),
        effort=body.wanted_effort(parser.defaults),
        layout=Layout.AS_SENT,
        tool_options=_tool_options(offer),
        template_arguments=_template_arguments(body, model),
        callable_tools=() if callable_tools == listed else callable_tools,
    )
    request = client_request(body, History(tuple(messages), options, system, listed), parser, model)
    if request.constraint and request.constraint.grammar:
        request = _held_to_grammar(request, body, offer, request.constraint.field)
    strict_tools = {
        tool.name: schema_constraint(tool.field, tool.parameters)
        for tool in offer.tools
        if tool.is_strict and tool.parameters
    }
    ignored = tuple(dict.fromkeys((*request.ignored, *left_out)))
    budget = body.wanted_budget(parser.defaults, model)
    sampling = replace(request.sampling, thinking_budget=budget)
    return replace(request, sampling=sampling, strict_tools=strict_tools, ignored=ignored)


def joined(contents: Iterable[Content]) -> list[Part]:
    """The parts of a message, with a newline between two texts, as llama.cpp joins them."""
    parts: list[Part] = []
    for content in contents:
        if parts and not isinstance(parts[-1], Picture) and not isinstance(content, Picture):
            content = replace(content, text="\n" + content.text)
        parts.append(content)
    return parts


def as_json_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value or {}, ensure_ascii=False)


def _split_system_prompt(
    messages: Sequence[HistoryMessage], default: str
) -> tuple[str, list[HistoryMessage]]:
    """Only a system message that comes first is the system prompt."""
    rest = list(messages)
    system = rest.pop(0).text if rest and rest[0].role == "system" else default
    if all(message.role == "system" for message in rest):
        # Many templates refuse a chat in which the user says nothing.
        rest.append(HistoryMessage.of("user", OPENING))
    return system, rest


def _without_system_messages(messages: Sequence[HistoryMessage]) -> list[HistoryMessage]:
    """For a template that takes only the first: each becomes labelled text, where it stands."""
    result: list[HistoryMessage] = []
    for message in messages:
        labelled = SYSTEM_HEADING + message.text
        if message.role != "system":
            result.append(message)
        elif result and result[-1].role == "tool":
            # A user message would end the tool turn, and templates then drop its reasoning.
            result[-1] = replace(result[-1], parts=(*result[-1].parts, Text(f"\n\n{labelled}")))
        else:
            result.append(HistoryMessage.of("user", labelled))
    return result


def _listed_and_callable(
    offer: ToolOffer,
) -> tuple[tuple[ToolDefinition, ...], tuple[ToolDefinition, ...]]:
    """The tools at the prompt's start, which a choice does not change, and those it may call."""
    listed = [tool for tool in offer.tools if not tool.is_deferred] or offer.tools
    allowed = [tool for tool in offer.tools if offer.allowed is None or tool.name in offer.allowed]
    if not allowed and (offer.mode == "required" or offer.allowed):
        raise refusal("tool_choice", "asks for a call that none of the `tools` can take.")
    return tuple(map(OfferedTool.definition, listed)), tuple(map(OfferedTool.definition, allowed))


def _tool_options(offer: ToolOffer) -> tuple[tuple[str, str | bool], ...]:
    options: dict[str, str | bool] = {}
    if offer.allowed is not None and not offer.allowed:
        options["tool_choice"] = "none"
    elif offer.mode != "auto":
        options["tool_choice"] = offer.mode
    if not offer.in_parallel:
        options["parallel_tool_calls"] = False
    return tuple(options.items())


def _template_arguments(body: ChatFields, model: ServedModel) -> str:
    """As JSON text. Those that the template never mentions change nothing, and are left out."""
    given = body.chat_template_kwargs.model_extra if body.chat_template_kwargs else None
    arguments = {}
    for name, value in (given or {}).items():
        if name in _OWN_VARIABLES:
            raise refusal(f"chat_template_kwargs.{name}", "is set by kvchat. Leave it out.")
        if not model.template or name in model.template:
            arguments[name] = value
    return as_json_text(dict(sorted(arguments.items()))) if arguments else ""


def _held_to_grammar(
    request: ClientRequest, body: ChatFields, offer: ToolOffer, field: str
) -> ClientRequest:
    """A grammar rules from the first token, so it leaves no room for reasoning or for a call."""
    if offer.tools and offer.mode != "none":
        raise refusal(field, "cannot be combined with `tools`. Send only one.")
    if body.asked_thinking:
        raise refusal(field, "cannot be combined with thinking. Turn thinking off.")
    return replace(request, history=request.history.with_options(thinking=False, effort=None))
