"""From a request's bytes to a history and its sampling."""

import base64
import hashlib
import json
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import date
from typing import TypeVar

from pydantic import ValidationError

from kvchat.backend.errors import KvchatError
from kvchat.backend.events import ToolCall
from kvchat.backend.images import Image
from kvchat.backend.prompt.history import (
    History,
    HistoryMessage,
    Layout,
    PromptOptions,
    ToolDefinition,
)
from kvchat.backend.prompt.parts import Part, Picture, Reasoning, Text, ToolResult
from kvchat.backend.prompt.thinking import EFFORTS
from kvchat.backend.serve.errors import ApiError
from kvchat.backend.serve.schemas import Body, ChatBody, Message, Samplers, TextBody, Tool
from kvchat.backend.turns.request import Sampling

_Body = TypeVar("_Body", bound=Body)
_NO_PARAMETERS: dict[str, object] = {"type": "object", "properties": {}}
_KEPT_IMAGES = 32
# Templates know three levels, and a word of the client's would go into the prompt undefused.
_EFFORTS = {each: each for each in EFFORTS} | {"minimal": "low", "xhigh": "high", "max": "high"}


@dataclass(frozen=True)
class Defaults:
    """What holds where a request is silent: the settings that the server was started with."""

    system: str = ""
    day: date | None = None
    thinking: bool | None = None
    reasoning_effort: str | None = None
    exact: bool = False
    seed: int | None = None
    max_tokens: int | None = None
    samplers: Mapping[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class ClientRequest:
    # As yet with no owner and no tags.
    history: History
    sampling: Sampling
    stream: bool
    include_usage: bool
    exact: bool


class Parser:
    """Its methods raise ApiError for a request that cannot be served."""

    def __init__(self, defaults: Defaults, convert_image: Callable[[bytes], Image]) -> None:
        self._defaults = defaults
        self._convert_image = convert_image
        # By the hash of their address: a client sends every image again at every turn.
        self._images: dict[bytes, Image] = {}

    def chat(self, raw: bytes) -> ClientRequest:
        body = _validated(ChatBody, raw)
        messages = [self._message(message) for message in body.messages]
        system = messages.pop(0).text if messages[0].role == "system" else self._defaults.system
        if all(message.role == "system" for message in messages):
            raise ApiError(400, "There is no user message to answer.", param="messages")
        if messages[-1].calls:
            raise ApiError(400, "The last message's tool calls need results.", param="messages")
        options = PromptOptions(
            day=self._defaults.day or date.today(),
            thinking=self._thinking(body),
            effort=_EFFORTS.get(body.reasoning_effort or "", self._defaults.reasoning_effort),
            layout=Layout.AS_SENT,
            tool_options=_tool_options(body),
        )
        return self._request(body, History(tuple(messages), options, system, _tools(body)))

    def text(self, raw: bytes) -> ClientRequest:
        body = _validated(TextBody, raw)
        prompts = [body.prompt] if isinstance(body.prompt, str) else body.prompt
        if len(prompts) != 1 or not prompts[0]:
            raise ApiError(400, "Send one prompt, which is not empty.", param="prompt")
        for name, value in (("echo", body.echo), ("suffix", body.suffix)):
            if value:
                raise ApiError(400, f"`{name}` is not supported. Leave it out.", param=name)
        options = PromptOptions(self._defaults.day or date.today(), layout=Layout.RAW_TEXT)
        return self._request(body, History((HistoryMessage.of("user", prompts[0]),), options))

    def _thinking(self, body: ChatBody) -> bool | None:
        if body.chat_template_kwargs and body.chat_template_kwargs.enable_thinking is not None:
            return body.chat_template_kwargs.enable_thinking
        if body.reasoning_effort == "none":
            return False
        if body.reasoning_effort in _EFFORTS and self._defaults.thinking is False:
            return True
        return self._defaults.thinking

    def _request(self, body: Body, history: History) -> ClientRequest:
        if (body.n or 1) != 1:
            raise ApiError(400, "Only one choice is given. Send a request for each.", param="n")
        if body.logprobs:
            raise ApiError(400, "`logprobs` is not supported. Leave it out.", param="logprobs")
        defaults = self._defaults
        samplers = body.model_dump(include=set(Samplers.model_fields), exclude_none=True)
        seed = defaults.seed if body.seed is None or body.seed < 0 else body.seed % (2**32 - 1)
        limit = body.max_completion_tokens or body.max_tokens or body.n_predict or 0
        sampling = Sampling(
            secrets.randbelow(2**31) if seed is None else seed,
            limit if limit > 0 else defaults.max_tokens,
            {**defaults.samplers, **samplers},
            schema=_schema(body),
        )
        include_usage = bool(body.stream_options and body.stream_options.include_usage)
        return ClientRequest(history, sampling, bool(body.stream), include_usage, defaults.exact)

    def _message(self, message: Message) -> HistoryMessage:
        role = "system" if message.role == "developer" else message.role
        parts: list[Part] = [Text(message.content)] if isinstance(message.content, str) else []
        for part in message.content if isinstance(message.content, list) else ():
            if part.type != "image_url":
                # llama.cpp joins text parts in this way too.
                follows_text = bool(parts) and isinstance(parts[-1], Text)
                parts.append(Text(("\n" if follows_text else "") + part.text))
            elif role in ("user", "tool"):
                address = part.image_url or ""
                image = self._image(address if isinstance(address, str) else address.url)
                parts.append(Picture.of(image))
            else:
                raise ApiError(400, "Only user and tool messages take images.", param="messages")
        if role == "assistant":
            parts.append(Reasoning(message.reasoning_content or ""))
            parts += (
                ToolCall(call.id or "", call.function.name, _as_text(call.function.arguments))
                for call in message.tool_calls or ()
            )
        elif message.tool_call_id is not None:
            parts.append(ToolResult(message.tool_call_id))
        return HistoryMessage(role, tuple(parts))

    def _image(self, address: str) -> Image:
        kind, _, encoded = address.partition(",")
        if not (kind.startswith("data:") and kind.endswith(";base64")):
            problem = "An image must be a base64 `data:` address. No other is fetched or opened."
            raise ApiError(400, problem, param="messages")
        name = hashlib.sha256(encoded.encode()).digest()
        try:
            image = self._images.pop(name, None) or self._convert_image(base64.b64decode(encoded))
        except ValueError:
            raise ApiError(400, "An image is not valid base64.", param="messages") from None
        except KvchatError as error:
            raise ApiError(400, str(error), param="messages") from None
        self._images[name] = image
        for oldest in list(self._images)[:-_KEPT_IMAGES]:
            self._images.pop(oldest, None)
        return image


def _validated(kind: type[_Body], raw: bytes) -> _Body:
    try:
        # A client that counts in UTF-16 may cut a character in half, which strict parsers refuse.
        text = json.dumps(json.loads(raw), ensure_ascii=False)
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"The request is not valid JSON: {error}.") from None
    try:
        return kind.model_validate_json(text)
    except ValidationError as error:
        # Of the alternatives for a field, the one that fitted furthest names the real fault.
        fault = max(error.errors(include_input=False), key=lambda each: len(each["loc"]))
        steps = (str(step) for step in fault["loc"] if "[" not in str(step) and step != "str")
        place = ".".join(steps)
        raise ApiError(
            400, f"{place or 'The request'}: {fault['msg']}.", param=place or None
        ) from None


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value or {}, ensure_ascii=False)


def _tools(body: ChatBody) -> tuple[ToolDefinition, ...]:
    functions = [tool.function for tool in body.tools or ()]
    if isinstance(body.tool_choice, Tool):
        # The engine ignores a choice by name, so it is shown no other tool.
        functions = [each for each in functions if each.name == body.tool_choice.function.name]
        if not functions:
            raise ApiError(400, "`tool_choice` names none of the tools.", param="tool_choice")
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


def _schema(body: Body) -> Mapping[str, object] | None:
    if (wanted := body.response_format) is None or wanted.type == "text":
        return None
    return (wanted.json_schema or wanted).value or {}
