"""One family of errors. Each says what went wrong and what to do next."""

from typing import NamedTuple


class KvchatError(Exception):
    """A failure that the user can act on."""

    def __init__(self, problem: str, next_step: str = "") -> None:
        super().__init__(f"{problem} {next_step}".strip())
        self.problem = problem
        self.next_step = next_step


class ConfigError(KvchatError):
    """A setting has a wrong name or value."""


class ModelError(KvchatError):
    """A model cannot be found, downloaded or read."""


class EngineError(KvchatError):
    """An engine or server cannot start, or refused a request."""


class ConnectionLost(EngineError):
    """The server could not be reached, or went away in mid-answer."""


class Stalled(EngineError):
    """The server sent nothing for too long."""


class ToolsUnsupported(EngineError):
    """The model's chat template has no place for tools."""


class ProtocolError(EngineError):
    """The server's answer does not follow the protocol."""

    def __init__(self, sample: object) -> None:
        super().__init__(
            f"The server's answer makes no sense: {str(sample)[:80]!r}.",
            "Check that the address is that of an OpenAI-compatible server, and read its log.",
        )
        self.sample = str(sample)


class RequestRefused(EngineError):
    """The server answered with an error status."""

    def __init__(self, status: int, problem: str, next_step: str = "") -> None:
        super().__init__(problem, next_step)
        self.status = status
        # All that the server said, and the seconds that it asked to be left alone.
        self.reason = problem
        self.retry_after: float | None = None


class LargerContext(NamedTuple):
    """A context that the memory holds only if part of the model leaves the GPU."""

    tokens: int
    # 0 if no whole layer leaves.
    layers_moved: int

    @property
    def moved(self) -> str:
        """What leaves the GPU, in words."""
        count = self.layers_moved
        return {0: "part of the model", 1: "1 layer"}.get(count, f"{count} layers")


class ContextOverflow(KvchatError):
    """The prompt does not fit in the context window, even if that grows as far as it may."""

    def __init__(
        self,
        prompt_tokens: int | None,
        context_size: int | None,
        larger: LargerContext | None = None,
        is_model_limit: bool = False,
    ) -> None:
        needs = f"needs {prompt_tokens:,} tokens" if prompt_tokens else "is too long"
        holds = f", and the context holds {context_size:,}" if context_size else " for the context"
        grow = "Raise --ctx-size,"
        if is_model_limit:
            holds += ", which is this model's limit"
            grow = "Choose a model with a longer context,"
        elif larger:
            cost = f"moves {larger.moved} off the GPU, so replies get slower"
            grow = f"--ctx-size {larger.tokens} holds it, but {cost}. Or"
        super().__init__(
            f"The chat {needs}{holds}.",
            f"{grow} shorten the message, or make room with /compact "
            "(ask: --overflow compact or --overflow latest).",
        )
        # What the user may choose as `ctx_size`, in place of making room.
        self.larger = larger
        # If true, a larger `ctx_size` would change nothing, so no advice may suggest one.
        self.is_model_limit = is_model_limit
        self.prompt_tokens = prompt_tokens
        self.context_size = context_size


class Cancelled(Exception):
    """Work was stopped on request. Never shown as an error."""
