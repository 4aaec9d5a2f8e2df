"""OpenAI's chat completions."""

import json
from dataclasses import replace
from itertools import takewhile
from typing import ClassVar, Literal

from pydantic import AliasChoices, Field

from kvchat.backend.events import Delta, ToolCall
from kvchat.backend.prompt.history import (
    History,
    HistoryMessage,
    Layout,
    PromptOptions,
    ToolDefinition,
)
from kvchat.backend.prompt.parts import Part, Picture, Reasoning, Text, ToolResult
from kvchat.backend.replies.request import Outcome
from kvchat.backend.serve.constraints import Constraint, schema_constraint
from kvchat.backend.serve.errors import ApiError
from kvchat.backend.serve.fields import Fields, Unsupported, read_fields, refusal
from kvchat.backend.serve.image_cache import ImageCache
from kvchat.backend.serve.parsing import ClientRequest, Parser, ServedModel
from kvchat.backend.serve.protocols.interface import Json, ReplyWriter
from kvchat.backend.serve.protocols.openai_reply import CompletionWriter, error_body
from kvchat.backend.serve.protocols.openai_request import Body, Schema, client_request
from kvchat.backend.serve.protocols.openai_thinking import ThinkingFields

_NO_PARAMETERS: Json = {"type": "object", "properties": {}}
# kvchat gives the template these variables, and finds the messages in the prompt by them.
_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt", "bos_token", "eos_token")


class ImageAddress(Fields):
    url: str


class ContentPart(Fields):
    type: Literal["text", "refusal", "image_url"]
    text: str = Field("", validation_alias=AliasChoices("text", "refusal"))
    image_url: ImageAddress | str | None = None


class CalledFunction(Fields):
    name: str
    arguments: str | Schema | None = None


class Call(Fields):
    id: str | None = None
    function: CalledFunction


class ChatMessage(Fields):
    unsupported: ClassVar[Unsupported] = dict.fromkeys(
        ("function_call", "audio", "images", "tools"), ()
    )

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[ContentPart] | str | None = None
    name: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[Call] | None = None
    tool_call_id: str | None = None


class Function(Fields):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function


class ChatBody(Body, ThinkingFields):
    unsupported: ClassVar[Unsupported] = {
        **Body.unsupported,
        **ThinkingFields.unsupported,
        **dict.fromkeys(("functions", "audio", "moderation", "documents", "image_config"), ()),
        **dict.fromkeys(("system", "chat_template", "generation_prompt"), ()),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "verbosity": ("medium", "auto"),
        "add_special_tokens": (False,),
        "parse_tool_calls": (True,),
    }

    messages: list[ChatMessage] = Field(min_length=1)
    tools: list[Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | Tool | None = None
    parallel_tool_calls: bool | None = None
    continue_final_message: bool | Literal["content"] | None = None
    add_generation_prompt: bool | None = None
    # Even an empty object asks for a search.
    web_search_options: Schema | None = None


class ChatCompletions:
    path = "/v1/chat/completions"
    name = "chat"

    def parse(
        self, raw: bytes, parser: Parser, model: ServedModel
    ) -> tuple[ClientRequest, ReplyWriter]:
        body = read_fields(ChatBody, raw)
        if body.web_search_options is not None:
            raise refusal("web_search_options", "is not supported. Leave it out.")
        _check_last_message(body)
        messages = [_message(message, parser.images) for message in body.messages]
        system = messages.pop(0).text if messages[0].role == "system" else parser.defaults.system
        options = PromptOptions(
            day=parser.defaults.today(),
            thinking=body.wants_thinking(parser.defaults),
            effort=body.wanted_effort(parser.defaults),
            layout=Layout.AS_SENT,
            tool_options=_tool_options(body),
            template_arguments=_template_arguments(body, model),
        )
        history = History(tuple(messages), options, system, _tools(body))
        request = client_request(body, history, parser, model)
        if request.constraint and request.constraint.grammar:
            request = _held_to_grammar(request, body, request.constraint.field)
        writer = ChatWriter(model.name, body.wants_usage, body.shows_reasoning)
        return replace(request, strict_tools=_strict_tools(body)), writer

    def error_body(self, error: ApiError) -> Json:
        return error_body(error)


class ChatWriter(CompletionWriter):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, model: str, include_usage: bool, shows_reasoning: bool) -> None:
        super().__init__(model, include_usage)
        self._shows_reasoning = shows_reasoning
        self._has_sent_role = False
        # How many characters of each call's arguments have been streamed.
        self._sent_lengths: list[int] = []

    def whole_choice(self, outcome: Outcome) -> Json:
        text = "".join(outcome.text)
        message: Json = {"role": "assistant", "content": text or (None if outcome.calls else "")}
        if self._shows_reasoning and (reasoning := "".join(outcome.reasoning)):
            message["reasoning_content"] = reasoning
        if outcome.calls:
            message["tool_calls"] = [_call(call) for call in outcome.calls]
        return {"message": message}

    def next_choices(self, delta: Delta) -> list[Json]:
        fields = {
            "content": delta.text,
            "reasoning_content": delta.reasoning if self._shows_reasoning else "",
            "tool_calls": self._call_pieces(delta.calls),
        }
        said = {name: value for name, value in fields.items() if value}
        if not said:
            return []
        role: Json = {"delta": {"role": "assistant", "content": None}}
        opening = [] if self._has_sent_role else [role]
        self._has_sent_role = True
        return [*opening, {"delta": said}]

    def last_choice(self) -> Json:
        return {"delta": {} if self._has_sent_role else {"role": "assistant"}}

    def _call_pieces(self, calls: tuple[ToolCall, ...]) -> list[Json]:
        pieces: list[Json] = []
        # A call's name goes in its first piece only, and a server may send the name late.
        for index, call in enumerate(takewhile(lambda each: each.name, calls)):
            if index == len(self._sent_lengths):
                self._sent_lengths.append(0)
                pieces.append({"index": index} | _call(call))
            elif more := call.arguments[self._sent_lengths[index] :]:
                pieces.append({"index": index, "function": {"arguments": more}})
            self._sent_lengths[index] = len(call.arguments)
        return pieces


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _check_last_message(body: ChatBody) -> None:
    """A final assistant message is always continued, and any other is always answered."""
    if all(message.role in ("system", "developer") for message in body.messages):
        raise refusal("messages", "has no user message to answer.")
    if body.messages[-1].tool_calls:
        raise refusal("messages", "ends in tool calls, which need results.")
    continues = body.messages[-1].role == "assistant"
    problem = "cannot be obeyed: the last message is continued if, and only if, it is a reply."
    asks_to_continue = body.continue_final_message
    if asks_to_continue is not None and bool(asks_to_continue) != continues:
        raise refusal("continue_final_message", problem)
    if body.add_generation_prompt == continues:
        raise refusal("add_generation_prompt", problem)


def _message(message: ChatMessage, image_cache: ImageCache) -> HistoryMessage:
    role = "system" if message.role == "developer" else message.role
    content = message.content or message.refusal or ""
    parts: list[Part] = [Text(content)] if isinstance(content, str) else []
    for part in () if isinstance(content, str) else content:
        if part.type != "image_url":
            # llama.cpp joins text parts in this way too.
            follows_text = bool(parts) and isinstance(parts[-1], Text)
            parts.append(Text(("\n" if follows_text else "") + part.text))
        elif role in ("user", "tool"):
            address = part.image_url or ""
            url = address if isinstance(address, str) else address.url
            parts.append(Picture.of(image_cache.from_address(url)))
        else:
            raise refusal("messages", "may have images only in user messages and tool results.")
    if role == "assistant":
        parts.append(Reasoning(message.reasoning_content or message.reasoning or ""))
        parts += (
            ToolCall(call.id or "", call.function.name, _as_text(call.function.arguments))
            for call in message.tool_calls or ()
        )
    elif message.tool_call_id is not None:
        parts.append(ToolResult(message.tool_call_id))
    return HistoryMessage(role, tuple(parts), name=message.name or "")


def _template_arguments(body: ChatBody, model: ServedModel) -> str:
    """As JSON text. Those that the template never mentions change nothing, and are left out."""
    given = body.chat_template_kwargs.model_extra if body.chat_template_kwargs else None
    arguments = {}
    for name, value in (given or {}).items():
        if name in _OWN_VARIABLES:
            raise refusal(f"chat_template_kwargs.{name}", "is set by kvchat. Leave it out.")
        if not model.template or name in model.template:
            arguments[name] = value
    return _as_text(dict(sorted(arguments.items()))) if arguments else ""


def _held_to_grammar(request: ClientRequest, body: ChatBody, field: str) -> ClientRequest:
    """A grammar rules from the first token, so it leaves no room for reasoning or for a call."""
    if body.tools and body.tool_choice != "none":
        raise refusal(field, "cannot be combined with `tools`. Send only one.")
    if body.asked_thinking:
        raise refusal(field, "cannot be combined with thinking. Turn thinking off.")
    return replace(request, history=request.history.with_options(thinking=False, effort=None))


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value or {}, ensure_ascii=False)


def _tools(body: ChatBody) -> tuple[ToolDefinition, ...]:
    functions = [tool.function for tool in body.tools or ()]
    if isinstance(body.tool_choice, Tool):
        # The engine ignores a choice by name, so it is shown no other tool.
        functions = [each for each in functions if each.name == body.tool_choice.function.name]
    if not functions and body.tool_choice not in (None, "auto", "none"):
        raise refusal("tool_choice", "asks for a call that none of the `tools` can take.")
    return tuple(
        ToolDefinition(f.name, f.description or "", _as_text(f.parameters or _NO_PARAMETERS))
        for f in functions
    )


def _tool_options(body: ChatBody) -> tuple[tuple[str, str | bool], ...]:
    options: dict[str, str | bool] = {}
    if body.tool_choice not in (None, "auto"):
        options["tool_choice"] = "none" if body.tool_choice == "none" else "required"
    if body.parallel_tool_calls is False:
        options["parallel_tool_calls"] = False
    return tuple(options.items())


def _strict_tools(body: ChatBody) -> dict[str, Constraint]:
    functions = enumerate(tool.function for tool in body.tools or ())
    return {
        each.name: schema_constraint(f"tools.{number}.function.parameters", each.parameters)
        for number, each in functions
        if each.strict and each.parameters
    }
