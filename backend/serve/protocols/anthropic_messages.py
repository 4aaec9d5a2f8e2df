"""Anthropic's messages, as Claude Code and the `anthropic` SDK speak them."""

import json
import re
import secrets
from collections.abc import Iterator
from itertools import groupby, takewhile
from typing import ClassVar, Literal

from pydantic import AliasChoices, Field

from kvchat.backend.events import ToolCall
from kvchat.backend.prompt.history import HistoryMessage
from kvchat.backend.prompt.parts import Content, File, Part, Picture, Reasoning, Text, ToolResult
from kvchat.backend.prompt.tool_messages import parse_arguments
from kvchat.backend.replies.request import Outcome
from kvchat.backend.serve.constraints import Constraint, schema_constraint
from kvchat.backend.serve.errors import ApiError
from kvchat.backend.serve.fields import ClosedFields, Fields, Unsupported, read_fields, refusal
from kvchat.backend.serve.parsing import ClientRequest, Parser, ServedModel
from kvchat.backend.serve.protocols.blocks import Block, BlockWriter
from kvchat.backend.serve.protocols.chat_request import (
    ChatFields,
    OfferedTool,
    ToolOffer,
    as_json_text,
    chat_request,
    joined,
)
from kvchat.backend.serve.protocols.interface import Json, ReplyWriter
from kvchat.backend.serve.protocols.openai_reply import kvchat_counts
from kvchat.backend.serve.protocols.request_fields import Schema, Strings
from kvchat.backend.serve.protocols.thinking_fields import Effort, Thinking

# Claude Code opens its system prompt with this line, which differs from session to session.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
# Claude Code's own notes to the model, which it puts into the user's messages.
_REMINDER = "<system-reminder>"
# The starts of the types of tools that Anthropic's servers run, and that a request can do without.
_TOOL_SEARCH = "tool_search_tool"
_HOSTED_TOOLS = ("web_search", "web_fetch", _TOOL_SEARCH)
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class Source(Fields):
    type: Literal["base64", "text"]
    media_type: str = ""
    data: str


class ContentBlock(Fields):
    """Any kind of block. Each kind uses a few of the fields."""

    type: Literal[
        "text",
        "image",
        "document",
        "thinking",
        "redacted_thinking",
        "tool_use",
        "tool_result",
        "tool_reference",
    ]
    text: str = ""
    source: Source | None = None
    title: str | None = None
    context: str | None = None
    citations: Schema | list[Schema] | None = None
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Schema | None = None
    tool_use_id: str = ""
    content: "list[ContentBlock] | str | None" = None
    is_error: bool | None = None
    tool_name: str = ""


class Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: list[ContentBlock] | str


class Tool(Fields):
    type: str | None = None
    name: str = Field(min_length=1)
    description: str | None = None
    input_schema: Schema | None = None
    input_examples: list[Schema] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class ToolChoice(ClosedFields):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class MessageThinking(Thinking):
    # The whole reasoning is always given, since the client must send it back.
    display: str | None = None


class OutputFormat(ClosedFields):
    type: Literal["json_schema"]
    value: Schema = Field(alias="schema")


class OutputConfig(ClosedFields):
    effort: Effort | None = None
    format: OutputFormat | None = None


class MessagesBody(ChatFields):
    unsupported: ClassVar[Unsupported] = {
        **ChatFields.unsupported,
        **dict.fromkeys(("mcp_servers", "container", "compaction", "thread", "resumption"), ()),
    }

    messages: list[Message] = Field(min_length=1)
    system: list[ContentBlock] | str | None = None
    tools: list[Tool] | None = None
    tool_choice: ToolChoice | None = None
    stop: str | Strings | None = Field(
        None, validation_alias=AliasChoices("stop_sequences", "stop")
    )
    thinking: MessageThinking | None = None
    output_config: OutputConfig | None = None
    # The earlier name of `output_config.format`.
    output_format: OutputFormat | None = None

    @property
    def _effort(self) -> Effort | None:
        return (self.output_config and self.output_config.effort) or super()._effort

    def own_constraints(self) -> Iterator[Constraint]:
        if self.output_config and self.output_config.format:
            yield schema_constraint("output_config.format", self.output_config.format.value)
        if self.output_format:
            yield schema_constraint("output_format", self.output_format.value)


class AnthropicMessages:
    path = "/v1/messages"
    name = "messages"

    def parse(
        self, raw: bytes, parser: Parser, model: ServedModel
    ) -> tuple[ClientRequest, ReplyWriter]:
        body = read_fields(MessagesBody, raw)
        offer, left_out = _tool_offer(body)
        messages = _MessageReader(parser, offer).read(body)
        if messages and messages[-1].calls:
            raise refusal("messages", "ends in tool calls, which need results.")
        if body.thinking and body.thinking.budget_tokens is not None and not model.ends_reasoning:
            # This protocol demands a budget with `enabled`, so a client could not leave it out.
            body.thinking.budget_tokens = None
            left_out.append("thinking.budget_tokens")
        request = chat_request(body, messages, offer, parser, model, left_out)
        return request, MessageWriter(model.name, body.shows_reasoning)

    def error_body(self, error: ApiError) -> Json:
        return _error_body(error)


def _tool_offer(body: MessagesBody) -> tuple[ToolOffer, list[str]]:
    """Also returns the names of the tools that are left out."""
    given = body.tools or []
    # The search that Anthropic's servers run is left out, so nothing could find a deferred tool.
    can_defer = not any((tool.type or "").startswith(_TOOL_SEARCH) for tool in given)
    tools, left_out = [], []
    for number, tool in enumerate(given):
        if (tool.type or "").startswith(_HOSTED_TOOLS):
            left_out.append(f"the tool {tool.name}")
            continue
        if tool.type not in (None, "custom"):
            raise refusal(f"tools.{number}.type", "is not supported. Give an `input_schema`.")
        examples = [f"Example input: {as_json_text(each)}" for each in tool.input_examples or ()]
        description = "\n".join(filter(None, [tool.description, *examples]))
        field = f"tools.{number}.input_schema"
        is_strict, is_deferred = bool(tool.strict), can_defer and bool(tool.defer_loading)
        tools.append(
            OfferedTool(tool.name, description, tool.input_schema, field, is_strict, is_deferred)
        )
    choice = body.tool_choice or ToolChoice(type="auto")
    offer = ToolOffer(
        tools,
        mode=choice.type if choice.type in ("auto", "none") else "required",
        allowed=[choice.name] if choice.type == "tool" else None,
        in_parallel=not choice.disable_parallel_tool_use,
    )
    return offer, left_out


class _MessageReader:
    """Turns blocks into a history's messages, in which each tool result is one of its own."""

    def __init__(self, parser: Parser, offer: ToolOffer) -> None:
        self._parser = parser
        self._tools = {tool.name: tool for tool in offer.tools}

    def read(self, body: MessagesBody) -> list[HistoryMessage]:
        contents = self._contents(_blocks(body.system), "system")
        texts = [_BILLING_LINE.sub("", content.text) for content in contents]
        system = "\n".join(filter(None, texts))
        messages = [HistoryMessage.of("system", system)] if system else []
        # Anthropic's API takes neighbours of one role as one message.
        for role, group in groupby(body.messages, key=lambda message: message.role):
            blocks = [block for message in group for block in _blocks(message.content)]
            if role == "assistant":
                messages.append(self._reply(blocks))
            elif role == "user":
                messages += self._results_and_question(blocks)
            else:
                messages.append(HistoryMessage(role, tuple(joined(self._contents(blocks, role)))))
        return messages

    def _reply(self, blocks: list[ContentBlock]) -> HistoryMessage:
        parts: list[Part] = []
        for block in blocks:
            if block.type == "thinking":
                parts.append(Reasoning(block.thinking))
            elif block.type == "tool_use":
                parts.append(ToolCall(block.id, block.name, as_json_text(block.input)))
            elif block.type != "redacted_thinking":
                parts += self._contents([block], "assistant")
        return HistoryMessage("assistant", tuple(parts))

    def _results_and_question(self, blocks: list[ContentBlock]) -> list[HistoryMessage]:
        messages = [self._result(block) for block in blocks if block.type == "tool_result"]
        rest = self._contents([block for block in blocks if block.type != "tool_result"], "user")
        reminders = list(takewhile(lambda each: each.text.lstrip().startswith(_REMINDER), rest))
        if messages and len(reminders) == len(rest):
            # As a user message, a reminder would end the tool turn that it is a part of.
            *earlier, last = messages
            notes = (Text(f"\n\n{content.text}") for content in rest)
            return [*earlier, HistoryMessage("tool", (*last.parts, *notes))]
        # Every session opens with the same reminders, which include CLAUDE.md. As attachments they
        # get a checkpoint before the user's own words.
        rest[: len(reminders)] = (File(each.text) for each in reminders)
        return [*messages, HistoryMessage("user", tuple(joined(rest)))]

    def _result(self, block: ContentBlock) -> HistoryMessage:
        label = [Text("[Error]")] if block.is_error else []
        parts = joined([*label, *self._contents(_blocks(block.content), "tool")])
        return HistoryMessage("tool", (*parts, ToolResult(block.tool_use_id)))

    def _contents(self, blocks: list[ContentBlock], role: str) -> list[Content]:
        return [self._content(block, role) for block in blocks]

    def _content(self, block: ContentBlock, role: str) -> Content:
        if block.type == "text":
            return Text(block.text)
        if block.type == "tool_reference":
            return Text(self._describe_tool(block.tool_name))
        if block.type not in ("image", "document") or role not in ("user", "tool"):
            raise refusal("messages", f"cannot have a block of type {block.type} as {role} text.")
        if (source := block.source) is None:
            raise refusal("messages", f"has a block of type {block.type} with no `source`.")
        address = f"data:{source.media_type};base64,{source.data}"
        if block.type == "image":
            return Picture.of(self._parser.images.from_address(address))
        if isinstance(block.citations, dict) and block.citations.get("enabled"):
            raise refusal("citations", "is not supported. Leave it out.")
        name = ": ".join(filter(None, (block.title or "document", block.context)))
        if source.type == "text":
            return self._parser.files.from_text(name, source.data)
        return self._parser.files.from_address(name, address)

    def _describe_tool(self, name: str) -> str:
        """A tool that a search has found is described here, so the prompt's start stays still."""
        tool = self._tools.get(name)
        if tool is None or not tool.is_deferred:
            return f"The tool {name} is available."
        about = {"name": name, "description": tool.description, "parameters": tool.parameters}
        return f"You can now call this tool: {json.dumps(about, ensure_ascii=False)}"


def _blocks(content: list[ContentBlock] | str | None) -> list[ContentBlock]:
    return [ContentBlock(type="text", text=content)] if isinstance(content, str) else content or []


class MessageWriter(BlockWriter):
    def __init__(self, model: str, shows_reasoning: bool) -> None:
        super().__init__(shows_reasoning)
        name = f"msg_{secrets.token_hex(12)}"
        self._head: Json = {"id": name, "type": "message", "role": "assistant", "model": model}

    def whole_reply(self, outcome: Outcome) -> Json:
        # A call that was cut off has no input that JSON could hold.
        blocks = [b for b in self.blocks if b.kind != "call" or parse_arguments(b.text) is not None]
        content = [_content_block(block) for block in blocks]
        return self._head | {"content": content} | _stop(outcome) | _counts(outcome)

    def started(self) -> list[Json]:
        # The counts are not known yet. Clients take them from `message_delta`.
        usage = {"input_tokens": 0, "output_tokens": 0}
        message: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return [{"type": "message_start", "message": self._head | message}]

    def still_working(self) -> Json:
        return {"type": "ping"}

    def opened(self, block: Block) -> list[Json]:
        content = _content_block(block)
        return [{"type": "content_block_start", "index": block.index, "content_block": content}]

    def grew(self, block: Block, piece: str) -> Json:
        deltas = {
            "reasoning": {"type": "thinking_delta", "thinking": piece},
            "text": {"type": "text_delta", "text": piece},
            "call": {"type": "input_json_delta", "partial_json": piece},
        }
        return {"type": "content_block_delta", "index": block.index, "delta": deltas[block.kind]}

    def closed(self, block: Block) -> list[Json]:
        return [{"type": "content_block_stop", "index": block.index}]

    def finished(self, outcome: Outcome) -> list[Json]:
        last: Json = {"type": "message_delta", "delta": _stop(outcome)}
        return [last | _counts(outcome), {"type": "message_stop"}]

    def failure(self, error: ApiError) -> str:
        return self.written([_error_body(error)])


def _content_block(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    values = parse_arguments(block.text)
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": values}


def _stop(outcome: Outcome) -> Json:
    if outcome.stopped_at and not outcome.calls:
        return {"stop_reason": "stop_sequence", "stop_sequence": outcome.stopped_at}
    cut_short = {"length": "max_tokens", "content_filter": "refusal", "refusal": "refusal"}
    reason = cut_short.get(outcome.finish_reason or "", "tool_use" if outcome.calls else "end_turn")
    return {"stop_reason": reason, "stop_sequence": None}


def _counts(outcome: Outcome) -> Json:
    """Anthropic's `input_tokens` leaves out the cached ones. Its clients need numbers in both."""
    cached = outcome.counts.reused_tokens
    usage = {
        "input_tokens": (outcome.counts.prompt_tokens or 0) - (cached or 0),
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": outcome.completion_tokens or 0,
    }
    return {"usage": usage, "kvchat": kvchat_counts(outcome)}


def _error_body(error: ApiError) -> Json:
    general_type = "invalid_request_error" if error.status < 500 else "api_error"
    message = error.message
    if overflow := error.overflow:
        # These are Anthropic's words. Clients match them, and then shorten the chat.
        message = "prompt is too long"
        if overflow.prompt_tokens and overflow.context_size:
            message += f": {overflow.prompt_tokens} tokens > {overflow.context_size} maximum"
    fields = {"type": _ERROR_TYPES.get(error.status, general_type), "message": message}
    return {"type": "error", "error": fields}
