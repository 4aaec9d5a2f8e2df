"""OpenAI's responses, as Codex and the `openai` SDK speak them. No response is stored."""

import itertools
import secrets
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import ClassVar, Literal, NamedTuple

from pydantic import AliasChoices, Field

from kvchat.backend.events import ToolCall
from kvchat.backend.prompt.history import HistoryMessage, Role
from kvchat.backend.prompt.parts import Content, Part, Picture, Reasoning, Text, ToolResult
from kvchat.backend.prompt.tool_messages import parse_arguments
from kvchat.backend.replies.request import Outcome
from kvchat.backend.serve.constraints import Constraint
from kvchat.backend.serve.errors import ApiError
from kvchat.backend.serve.fields import ClosedFields, Fields, Unsupported, read_fields, refusal
from kvchat.backend.serve.parsing import ClientRequest, Parser, ServedModel
from kvchat.backend.serve.protocols import thinking_fields
from kvchat.backend.serve.protocols.blocks import Block, BlockWriter
from kvchat.backend.serve.protocols.chat_request import (
    ChatFields,
    OfferedTool,
    ToolOffer,
    chat_request,
    joined,
)
from kvchat.backend.serve.protocols.interface import Json, ReplyWriter
from kvchat.backend.serve.protocols.openai_reply import error_body, kvchat_counts
from kvchat.backend.serve.protocols.request_fields import ResponseFormat, Schema

# The starts of the types of tools that OpenAI's servers run, and that agents offer unasked.
_HOSTED_TOOLS = ("web_search", "image_generation", "tool_search")
_INCOMPLETE_REASONS = {"length": "max_output_tokens", "content_filter": "content_filter"}
_STREAMED_FIELDS = {
    "reasoning": "reasoning_text",
    "text": "output_text",
    "call": "function_call_arguments",
}
# A response repeats these fields of its request. The values are for a request that lacks them.
_REPEATED: Json = {
    **dict.fromkeys(("instructions", "temperature", "top_p", "max_output_tokens")),
    **{"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "metadata": {}},
}


class ContentPart(Fields):
    unsupported: ClassVar[Unsupported] = {"file_id": (), "file_url": ()}

    type: Literal[
        "input_text",
        "output_text",
        "text",
        "refusal",
        "reasoning_text",
        "summary_text",
        "input_image",
        "input_file",
    ]
    text: str = Field("", validation_alias=AliasChoices("text", "refusal"))
    image_url: str | None = None
    filename: str | None = None
    file_data: str | None = None


class Item(Fields):
    """Any kind of item. Each kind uses a few of the fields."""

    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: list[ContentPart] | str | None = None
    summary: list[ContentPart] | None = None
    call_id: str = ""
    namespace: str | None = None
    name: str | None = None
    arguments: str = ""
    output: list[ContentPart] | str | None = None


class Tool(Fields):
    type: str = "function"
    name: str = ""
    description: str | None = None
    parameters: Schema | None = None
    strict: bool | None = None
    # Those of a namespace.
    tools: "list[Tool] | None" = None


class NamedChoice(Fields):
    type: Literal["function"]
    namespace: str | None = None
    name: str


class AllowedTools(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[NamedChoice]


class TextOptions(ClosedFields):
    unsupported: ClassVar[Unsupported] = {"verbosity": ("medium",), **ClosedFields.unsupported}

    format: ResponseFormat | None = None


class ReasoningOptions(thinking_fields.Reasoning):
    unsupported: ClassVar[Unsupported] = {
        "generate_summary": ("auto", "concise", "detailed"),
        "context": ("auto",),
        "mode": ("standard",),
        **ClosedFields.unsupported,
    }


class ResponsesBody(ChatFields):
    unsupported: ClassVar[Unsupported] = {
        **ChatFields.unsupported,
        **dict.fromkeys(("prompt", "messages", "image"), ()),
        "background": (False,),
        "truncation": ("disabled",),
    }

    input: list[Item] | str = ""
    instructions: str | None = None
    tools: list[Tool] | None = None
    tool_choice: Literal["auto", "none", "required"] | NamedChoice | AllowedTools | None = None
    parallel_tool_calls: bool | None = None
    max_output_tokens: int | None = Field(None, ge=1, lt=2**31)
    reasoning: ReasoningOptions | None = None
    text: TextOptions | None = None
    include: list[str] | None = None
    previous_response_id: str | None = None
    conversation: Schema | str | None = None

    def own_constraints(self) -> Iterator[Constraint]:
        if self.text and self.text.format:
            yield from self.text.format.constraints("text.format")


class _ToolName(NamedTuple):
    """As the client knows a tool."""

    namespace: str | None
    name: str


class Responses:
    path = "/v1/responses"
    name = "responses"

    def parse(
        self, raw: bytes, parser: Parser, model: ServedModel
    ) -> tuple[ClientRequest, ReplyWriter]:
        body = read_fields(ResponsesBody, raw)
        _refuse_what_is_not_kept(body)
        body.max_completion_tokens = body.max_output_tokens or body.max_completion_tokens
        tools = _flattened(body.tools or [])
        names = {key: tool.name for key, tool in tools.items()}
        messages = _messages(body, names, parser)
        left_out = [f"the tool {tool.type}" for tool in body.tools or () if _is_hosted(tool)]
        left_out += ["include"] if body.include else []
        offer = _tool_offer(body, tools)
        request = chat_request(body, messages, offer, parser, model, left_out)
        given = body.model_dump(include=set(_REPEATED), exclude_none=True)
        return request, ResponseWriter(model.name, body.shows_reasoning, names, _REPEATED | given)

    def error_body(self, error: ApiError) -> Json:
        return error_body(error)


def _refuse_what_is_not_kept(body: ResponsesBody) -> None:
    for field in ("previous_response_id", "conversation"):
        if getattr(body, field):
            advice = "Send the whole history in `input`: it is not read again."
            raise refusal(field, f"is not supported, since no response is stored. {advice}")
    if any("logprobs" in name for name in body.include or ()):
        raise refusal("include", "asks for log-probabilities, which are not supported.")


def _is_hosted(tool: Tool) -> bool:
    return tool.type.startswith(_HOSTED_TOOLS)


def _flattened(given: list[Tool]) -> dict[_ToolName, OfferedTool]:
    """Templates know no namespaces. A tool keeps its short name unless another has that too."""
    tools = dict(_functions(given, "tools", None))
    uses = Counter(key.name for key in tools)
    for key, tool in tools.items():
        if key.namespace and uses[key.name] > 1:
            tools[key] = tool._replace(name=f"{key.namespace}__{key.name}")
    return tools


def _functions(
    given: list[Tool], field: str, namespace: Tool | None
) -> Iterator[tuple[_ToolName, OfferedTool]]:
    for number, tool in enumerate(given):
        place = f"{field}.{number}"
        if tool.type == "namespace" and namespace is None:
            yield from _functions(tool.tools or [], f"{place}.tools", tool)
        elif tool.type == "function" and tool.name:
            lines = [tool.description]
            if namespace:
                # What holds for the whole namespace is said once, with its first tool.
                lines += [f"Part of {namespace.name}.", None if number else namespace.description]
            description = "\n".join(filter(None, lines))
            offered = OfferedTool(
                tool.name, description, tool.parameters, f"{place}.parameters", bool(tool.strict)
            )
            yield _ToolName(namespace.name if namespace else None, tool.name), offered
        elif tool.type == "function":
            raise refusal(f"{place}.name", "is missing.")
        elif not _is_hosted(tool):
            raise refusal(f"{place}.type", f"cannot be {tool.type}. Offer a function instead.")


def _tool_offer(body: ResponsesBody, tools: Mapping[_ToolName, OfferedTool]) -> ToolOffer:
    def flat_name(named: NamedChoice) -> str:
        tool = tools.get(_ToolName(named.namespace, named.name))
        return tool.name if tool else named.name

    offer = ToolOffer(list(tools.values()), in_parallel=body.parallel_tool_calls is not False)
    choice = body.tool_choice or "auto"
    if isinstance(choice, NamedChoice):
        return replace(offer, mode="required", allowed=[flat_name(choice)])
    if isinstance(choice, AllowedTools):
        return replace(offer, mode=choice.mode, allowed=[flat_name(each) for each in choice.tools])
    return replace(offer, mode=choice)


def _messages(
    body: ResponsesBody, names: Mapping[_ToolName, str], parser: Parser
) -> list[HistoryMessage]:
    if not (body.input or body.instructions):
        raise refusal("input", "is empty. Send a text, or a list of items.")
    items = body.input or []
    if isinstance(items, str):
        items = [Item(role="user", content=items)]
    messages = [HistoryMessage.of("system", body.instructions)] if body.instructions else []
    for number, item in enumerate(items):
        message = _message(item, f"input.{number}", names, parser)
        if message.role == "assistant" and messages and messages[-1].role == "assistant":
            # The reasoning, the text and each call of one reply are items of their own.
            earlier = messages.pop()
            gap = [Text("\n\n")] if earlier.text and message.text else []
            message = HistoryMessage("assistant", (*earlier.parts, *gap, *message.parts))
        messages.append(message)
    if messages[-1].calls:
        raise refusal("input", "ends in function calls, which need outputs.")
    return messages


def _message(
    item: Item, field: str, names: Mapping[_ToolName, str], parser: Parser
) -> HistoryMessage:
    if item.type == "reasoning":
        pieces = _parts(item.content or item.summary, "assistant", field, parser)
        return HistoryMessage("assistant", (Reasoning(HistoryMessage("user", pieces).text),))
    if item.type == "function_call":
        if not item.name:
            raise refusal(f"{field}.name", "is missing.")
        name = names.get(_ToolName(item.namespace, item.name), item.name)
        return HistoryMessage("assistant", (ToolCall(item.call_id, name, item.arguments),))
    if item.type == "function_call_output":
        output = _parts(item.output, "tool", field, parser)
        return HistoryMessage("tool", (*output, ToolResult(item.call_id)))
    if item.role is None:
        raise refusal(f"{field}.role", "is missing.")
    role: Role = "system" if item.role == "developer" else item.role
    return HistoryMessage(role, _parts(item.content, role, field, parser))


def _parts(
    content: list[ContentPart] | str | None, role: Role, field: str, parser: Parser
) -> tuple[Part, ...]:
    def read(part: ContentPart) -> Content:
        if part.type not in ("input_image", "input_file"):
            return Text(part.text)
        if role not in ("user", "tool"):
            raise refusal(field, "has an image or a file, but is no user message or output.")
        if part.type == "input_image":
            return Picture.of(parser.images.from_address(part.image_url or ""))
        return parser.files.from_address(part.filename or "file", part.file_data or "")

    return (Text(content),) if isinstance(content, str) else tuple(joined(map(read, content or ())))


class ResponseWriter(BlockWriter):
    def __init__(
        self, model: str, shows_reasoning: bool, names: Mapping[_ToolName, str], repeated: Json
    ) -> None:
        super().__init__(shows_reasoning)
        self._id = secrets.token_hex(12)
        self._client_names = {flat: name for name, flat in names.items()}
        self._repeated = repeated
        self._sequence = itertools.count()
        self._head: Json = {
            **{"id": f"resp_{self._id}", "object": "response", "created_at": int(time.time())},
            **{"model": model, "store": False, "status": "in_progress", "output": []},
            **dict.fromkeys(("error", "incomplete_details", "usage")),
        }

    def whole_reply(self, outcome: Outcome) -> Json:
        output = [self._item(block, "completed") for block in self.blocks]
        response = self._head | self._repeated | {"status": "completed", "output": output}
        if reason := _INCOMPLETE_REASONS.get(outcome.finish_reason or ""):
            response |= {"status": "incomplete", "incomplete_details": {"reason": reason}}
            output[-1:] = [self._item(block, "incomplete") for block in self.blocks[-1:]]
        return response | {"usage": _usage(outcome), "kvchat": kvchat_counts(outcome)}

    def started(self) -> list[Json]:
        created: Json = {"type": "response.created", "response": self._head | self._repeated}
        return [created, self.still_working()]

    def still_working(self) -> Json:
        """Codex gives up after 300 seconds without an event, however many comments come."""
        return {"type": "response.in_progress", "response": self._head | _REPEATED}

    def opened(self, block: Block) -> list[Json]:
        item = self._item(block, "in_progress")
        if block.kind == "call":
            return [_item_event("added", block, item)]
        part = self._event("content_part.added", block, part=_part(block))
        return [_item_event("added", block, item | {"content": []}), part]

    def grew(self, block: Block, piece: str) -> Json:
        return self._event(f"{_STREAMED_FIELDS[block.kind]}.delta", block, delta=piece)

    def closed(self, block: Block) -> list[Json]:
        is_cut_off = block.kind == "call" and parse_arguments(block.text) is None
        item = self._item(block, "incomplete" if is_cut_off else "completed")
        kind = f"{_STREAMED_FIELDS[block.kind]}.done"
        if block.kind == "call":
            events = [self._event(kind, block, name=item["name"], arguments=block.text)]
        else:
            part = self._event("content_part.done", block, part=_part(block))
            events = [self._event(kind, block, text=block.text), part]
        return [*events, _item_event("done", block, item)]

    def finished(self, outcome: Outcome) -> list[Json]:
        response = self.whole_reply(outcome)
        return [{"type": f"response.{response['status']}", "response": response}]

    def failure(self, error: ApiError) -> str:
        code = error.code or ("invalid_prompt" if error.status < 500 else "server_error")
        cause: Json = {"code": code, "message": error.message}
        response = self._head | self._repeated | {"status": "failed", "error": cause}
        # The SDK raises an error only for the first of these events, and Codex reads the second.
        raised: Json = {"type": "error", **cause, "param": error.param, **error_body(error)}
        return self.written([raised, {"type": "response.failed", "response": response}])

    def written(self, events: list[Json]) -> str:
        return super().written([e | {"sequence_number": next(self._sequence)} for e in events])

    def _item(self, block: Block, status: str) -> Json:
        item: Json = {"id": self._item_id(block), "status": status}
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": [_part(block)]}
        namespace, name = self._client_names.get(block.name, (None, block.name))
        item |= {"type": "function_call", "call_id": block.call_id, "name": name}
        return item | {"arguments": block.text} | ({"namespace": namespace} if namespace else {})

    def _item_id(self, block: Block) -> str:
        prefix = {"reasoning": "rs", "text": "msg", "call": "fc"}[block.kind]
        return f"{prefix}_{self._id}{block.index:02}"

    def _event(self, kind: str, block: Block, **fields: object) -> Json:
        """An event about the inside of an item."""
        event: Json = {"type": f"response.{kind}", "item_id": self._item_id(block)}
        event["output_index"] = block.index
        if block.kind != "call":
            event["content_index"] = 0
        if kind.startswith("output_text"):
            event["logprobs"] = []
        return event | fields


def _item_event(stage: str, block: Block, item: Json) -> Json:
    return {"type": f"response.output_item.{stage}", "output_index": block.index, "item": item}


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": []}


def _usage(outcome: Outcome) -> Json | None:
    """Codex needs a number in every field, so a count that a server does not give is 0."""
    prompt, generated = outcome.counts.prompt_tokens, outcome.completion_tokens
    if prompt is None or generated is None:
        return None
    cached = outcome.counts.reused_tokens or 0
    return {
        "input_tokens": prompt,
        "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
        "output_tokens": generated,
        "output_tokens_details": {"reasoning_tokens": outcome.reasoning_tokens},
        "total_tokens": prompt + generated,
    }
