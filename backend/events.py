"""What the backend reports while it works."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

CacheSource = Literal["memory", "disk", "none", "unknown"]


@dataclass(frozen=True, slots=True)
class Counts:
    """How a prompt was read: prompt = reused + reprocessed + new. None means not reported."""

    prompt_tokens: int | None = None
    reused_tokens: int | None = None
    reprocessed_tokens: int | None = None
    new_tokens: int | None = None
    cache_source: CacheSource = "unknown"
    miss_reason: str | None = None


@dataclass(frozen=True, slots=True)
class Status:
    """A slow step: loading, hashing, downloading, waiting. Amounts are bytes."""

    text: str
    done: int | None = None
    total: int | None = None


@dataclass(frozen=True, slots=True)
class Waiting(Status):
    """A slow step that is a wait for something else, which `what` names."""

    what: str = ""

    @classmethod
    def on(cls, what: str) -> "Waiting":
        return cls(f"waiting for {what}", what=what)


@dataclass(frozen=True, slots=True)
class Downloading(Status):
    """A slow step that is a download. Even a script is told of it, once its `total` is known."""


@dataclass(frozen=True, slots=True)
class Notice:
    """Something that the user should be told once."""

    text: str


@dataclass(frozen=True, slots=True)
class EngineReady:
    """The engine that will answer, as it describes itself."""

    model: str
    kind: str
    context_size: int | None = None
    device: str | None = None
    gpu_layers: int | None = None
    family: str | None = None
    # Set if kvchat would restart it with a larger context, up to this one, without asking.
    grows_to: int | None = None

    @property
    def largest_context(self) -> int | None:
        """The most that a chat can fill without the user being asked anything."""
        return self.grows_to or self.context_size


@dataclass(frozen=True, slots=True)
class Reading:
    """The user is waiting for the prompt. `position` tokens are in place, reused ones included."""

    counts: Counts
    position: int
    seconds_left: float | None


@dataclass(frozen=True, slots=True)
class Background:
    """Tokens are being read ahead of the user. `position` of `total` are in place."""

    activity: Literal["restoring", "warming", "reading ahead"]
    position: int
    total: int
    seconds_left: float | None = None


@dataclass(frozen=True, slots=True)
class Restored:
    """A checkpoint put `tokens` in place in `seconds`.

    `read_seconds` is what reading them would take at the engine's measured speed, if it has one.
    """

    tokens: int
    seconds: float
    read_seconds: float | None = None


@dataclass(frozen=True, slots=True)
class SaveState:
    """Whether a restart now would keep the `tokens` that have been read."""

    state: Literal["saving", "saved", "unsaved", "unavailable"]
    tokens: int | None = None
    reason: str | None = None
    # Set if it is unsaved only because the save waits for a pause.
    is_deferred: bool = False


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str
    # JSON that the server sent with the call and wants back, such as a signature. See `echoes`.
    echo: str = field(default="", repr=False)


@dataclass(frozen=True, slots=True)
class Delta:
    """More of a reply. `generated` is the engine's count of tokens so far, where it gives one."""

    text: str = ""
    reasoning: str = ""
    generated: int | None = None
    tokens_per_second: float | None = None
    # Once the reply calls tools: all its calls so far, the last perhaps unfinished.
    calls: tuple[ToolCall, ...] = ()


Event = Status | Notice | EngineReady | Reading | Background | Restored | SaveState | Delta
Report = Callable[[Event], None]


def ignore(event: object) -> None:
    """A listener for callers that want no progress."""
