"""What every dialect offers: a request body, its stream, and facts about what the server can do."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field

from kvchat.backend.cancel import Cancel
from kvchat.backend.events import ToolCall
from kvchat.backend.http.chunks import Chunk
from kvchat.backend.http.connection import Json


@dataclass(frozen=True)
class ReplySpec:
    """What is asked of a model, in no server's terms. Messages and tools have OpenAI's shape."""

    seed: int
    messages: Sequence[Json] = ()
    # The whole prompt of a text completion, which has no messages.
    text: str | None = None
    # Whether the last message is a reply that the model should go on with.
    continues: bool = False
    tools: Sequence[Json] = ()
    # Fields that steer the calls, such as `tool_choice`.
    tool_options: Mapping[str, object] = field(default_factory=dict)
    # The stored calls that `messages` show, in the same order.
    calls: Sequence[ToolCall] = ()
    # By llama.cpp's names.
    samplers: Mapping[str, object] = field(default_factory=dict)
    max_tokens: int | None = None
    schema: Mapping[str, object] | None = None
    logprobs: bool = False
    # None leaves it to the model.
    thinking: bool | None = None
    effort: str | None = None
    thinking_budget: int | None = None
    template_arguments: Mapping[str, object] = field(default_factory=dict)


class Dialect(ABC):
    """How to ask one model of one server for a reply. It lives as long as the connection does.

    The attributes are what is assumed of a server that does not describe itself.
    """

    # Whether it shows and tokenises a prompt without evaluating it: `Api.render` and `tokenize`.
    renders_prompts = False
    # Whether reasoning that came between <think> tags goes back inside the reply's text.
    keeps_reasoning_tags = False
    # Whether it is known to refuse a prompt that does not fit. Other servers may cut the prompt.
    refuses_long_prompts = False
    # Whether the model may be sent images although kvchat knows of no projector.
    may_take_images = True
    # Whether a reply that is held to a schema can call tools.
    calls_tools_under_schema = True
    gives_logprobs_with_tools = True
    # Whether a GBNF grammar may be among the samplers, as `grammar`.
    takes_grammars = False
    # Whether it can make a model stop reasoning: after a budget, or by `Api.end_reasoning`.
    ends_reasoning = False

    @property
    def calls_tools(self) -> bool:
        return True

    @property
    def calls_tools_in_parallel(self) -> bool:
        """Whether one reply can hold several calls."""
        return True

    @property
    def takes_roles_in_any_order(self) -> bool:
        """Whether all messages reach the model, even where their roles do not take turns."""
        return True

    def tool_fields(self, tools: Sequence[Json], options: Mapping[str, object]) -> Json:
        """What a request with tools needs beside its messages."""
        return {"tools": list(tools), **options} if tools else {}

    @abstractmethod
    def request_body(self, spec: ReplySpec) -> Json:
        """The body for `chat`. Building it evaluates nothing."""

    @abstractmethod
    def chat(self, body: Json, cancel: Cancel) -> Generator[Chunk, None, None]:
        """Stream the reply. Closing the generator stops the server's work."""
