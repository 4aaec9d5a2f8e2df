"""OpenAI's chat completions."""

from dataclasses import replace
from itertools import takewhile
from typing import ClassVar, Literal

from pydantic import AliasChoices, Field

from kvchat.backend.events import Delta, ToolCall
from kvchat.backend.prompt.history import HistoryMessage, Role
from kvchat.backend.prompt.parts import Content, Part, Picture, Reasoning, Text, ToolResult
from kvchat.backend.replies.request import Outcome
from kvchat.backend.serve.errors import ApiError
from kvchat.backend.serve.fields import Fields, Unsupported, read_fields, refusal
from kvchat.backend.serve.parsing import ClientRequest, Parser, ServedModel
from kvchat.backend.serve.protocols.chat_request import (
    ChatFields,
    OfferedTool,
    ToolOffer,
    as_json_text,
    chat_request,
    joined,
)
from kvchat.backend.serve.protocols.interface import Json, ReplyWriter
from kvchat.backend.serve.protocols.openai_reply import CompletionWriter, error_body
from kvchat.backend.serve.protocols.request_fields import Schema


class ImageAddress(Fields):
    url: str


class AttachedFile(Fields):
    unsupported: ClassVar[Unsupported] = {"file_id": ()}

    filename: str | None = None
    file_data: str = ""


class ContentPart(Fields):
    type: Literal["text", "refusal", "image_url", "file"]
    text: str = Field("", validation_alias=AliasChoices("text", "refusal"))
    image_url: ImageAddress | str | None = None
    file: AttachedFile | None = None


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


class Allowed(Fields):
    mode: Literal["auto", "required"] = "auto"
    tools: list[Tool]


class AllowedTools(Fields):
    type: Literal["allowed_tools"]
    allowed_tools: Allowed


class ChatBody(ChatFields):
    unsupported: ClassVar[Unsupported] = {
        **ChatFields.unsupported,
        **dict.fromkeys(("functions", "audio", "documents", "image_config", "system"), ()),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "verbosity": ("medium", "auto"),
    }

    messages: list[ChatMessage] = Field(min_length=1)
    tools: list[Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | Tool | AllowedTools | None = None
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
        messages = [_message(message, parser) for message in body.messages]
        request = chat_request(body, messages, _tool_offer(body), parser, model)
        return request, ChatWriter(model.name, body.wants_usage, body.shows_reasoning)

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
    if body.messages[-1].tool_calls:
        raise refusal("messages", "ends in tool calls, which need results.")
    continues = body.messages[-1].role == "assistant"
    problem = "cannot be obeyed: the last message is continued if, and only if, it is a reply."
    asks_to_continue = body.continue_final_message
    if asks_to_continue is not None and bool(asks_to_continue) != continues:
        raise refusal("continue_final_message", problem)
    if body.add_generation_prompt == continues:
        raise refusal("add_generation_prompt", problem)


def _message(message: ChatMessage, parser: Parser) -> HistoryMessage:
    role = "system" if message.role == "developer" else message.role
    content = message.content or message.refusal or ""
    parts: list[Part] = (
        [Text(content)]
        if isinstance(content, str)
        else joined(_content(part, role, parser) for part in content)
    )
    if role == "assistant":
        parts.append(Reasoning(message.reasoning_content or message.reasoning or ""))
        parts += (
            ToolCall(call.id or "", call.function.name, as_json_text(call.function.arguments))
            for call in message.tool_calls or ()
        )
    elif message.tool_call_id is not None:
        parts.append(ToolResult(message.tool_call_id))
    return HistoryMessage(role, tuple(parts), name=message.name or "")


def _content(part: ContentPart, role: Role, parser: Parser) -> Content:
    if part.type in ("text", "refusal"):
        return Text(part.text)
    if role not in ("user", "tool"):
        problem = "may have images and files only in user messages and tool results."
        raise refusal("messages", problem)
    if part.type == "file":
        if part.file is None:
            raise refusal("messages", "has a part of type file with no `file`.")
        return parser.files.from_address(part.file.filename or "file", part.file.file_data)
    address = part.image_url or ""
    url = address if isinstance(address, str) else address.url
    return Picture.of(parser.images.from_address(url))


def _tool_offer(body: ChatBody) -> ToolOffer:
    tools = []
    for number, function in enumerate(tool.function for tool in body.tools or ()):
        field, is_strict = f"tools.{number}.function.parameters", bool(function.strict)
        tools.append(
            OfferedTool(function.name, function.description, function.parameters, field, is_strict)
        )
    offer = ToolOffer(tools, in_parallel=body.parallel_tool_calls is not False)
    choice = body.tool_choice or "auto"
    if isinstance(choice, Tool):
        return replace(offer, mode="required", allowed=[choice.function.name])
    if isinstance(choice, AllowedTools):
        names = [tool.function.name for tool in choice.allowed_tools.tools]
        return replace(offer, mode=choice.allowed_tools.mode, allowed=names)
    return replace(offer, mode=choice)
