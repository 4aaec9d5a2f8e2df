"""What a request of any protocol becomes, and the steps of parsing that all protocols share."""

import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import date
from enum import Enum, auto

from kvchat.backend.images import Image
from kvchat.backend.prompt.history import History
from kvchat.backend.replies.request import Sampling
from kvchat.backend.serve.constraints import Constraint
from kvchat.backend.serve.file_cache import FileCache, ReadFile
from kvchat.backend.serve.image_cache import ImageCache


@dataclass(frozen=True)
class Defaults:
    """What holds where a request is silent: the settings that the server was started with."""

    system: str = ""
    day: date | None = None
    thinking: bool | None = None
    reasoning_effort: str | None = None
    thinking_budget: int | None = None
    exact: bool = False
    seed: int | None = None
    max_tokens: int | None = None
    samplers: Mapping[str, object] = field(default_factory=dict)

    def today(self) -> date:
        return self.day or date.today()


@dataclass(frozen=True)
class ServedModel:
    """The facts about the model that decide whether a request can be obeyed."""

    name: str
    context_size: int | None = None
    # The chat template's source. Empty for a server that does not show it.
    template: str = ""
    takes_grammars: bool = False
    calls_tools_under_schema: bool = True
    takes_roles_in_any_order: bool = True
    ends_reasoning: bool = False


class Errand(Enum):
    """What a client may want besides the next turn of its conversation."""

    TITLE = auto()
    SUMMARY = auto()


@dataclass(frozen=True)
class ClientHints:
    """What the client says about a request. Anything that it does not say is empty or None."""

    session: str = ""
    # Set if a subagent of the session sent the request. Each subagent has its own conversation.
    subagent: str = ""
    errand: Errand | None = None


@dataclass(frozen=True)
class ClientRequest:
    # As yet with no owner and no tags.
    history: History
    sampling: Sampling
    stream: bool
    exact: bool
    constraint: Constraint | None = None
    # By a tool's name: what the arguments of its calls must follow.
    strict_tools: Mapping[str, Constraint] = field(default_factory=dict)
    # The names of the fields and tools that were left out.
    ignored: tuple[str, ...] = ()
    hints: ClientHints = ClientHints()


class Parser:
    """Fills in the server's defaults, and converts images and files."""

    def __init__(
        self, defaults: Defaults, convert_image: Callable[[bytes], Image], read_file: ReadFile
    ) -> None:
        self.defaults = defaults
        self.images = ImageCache(convert_image)
        self.files = FileCache(read_file)

    def sampling(
        self,
        seed: int | None,
        max_tokens: int | None,
        samplers: Mapping[str, object],
        constraint: Constraint | None,
    ) -> Sampling:
        """A negative seed or limit leaves the choice to the server, as None does."""
        seed = self.defaults.seed if seed is None or seed < 0 else seed % (2**32 - 1)
        samplers = {**self.defaults.samplers, **samplers}
        if constraint and constraint.grammar:
            samplers["grammar"] = constraint.grammar
        return Sampling(
            secrets.randbelow(2**31) if seed is None else seed,
            self.defaults.max_tokens if max_tokens is None or max_tokens < 0 else max_tokens,
            samplers,
            schema=constraint.schema if constraint else None,
        )
