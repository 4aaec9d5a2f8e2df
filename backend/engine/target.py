"""What a chat asks to run on."""

from dataclasses import dataclass, field

from kvchat.backend.settings import EngineSettings

# Values of `llama_server` that name one of kvchat's own engines in place of a program.
BUILTIN, INSTALLED = "builtin", "installed"
# The version of the slot files that the built-in engine writes and reads.
BUILTIN_STATE_FORMAT = "4"


@dataclass(frozen=True)
class LocalTarget:
    """An engine that kvchat starts. With no model, the default one is used."""

    model: str | None
    settings: EngineSettings
    ctx_size: int | None = None
    llama_server: str | None = None
    # With no model chosen: the file that the chat last ran on, to use before any download.
    last_model: str | None = None
    # The model's image projector, where it is not found by itself.
    mmproj: str | None = None
    # With no `ctx_size`: take all the context that fits, and not only what a chat needs.
    largest_context: bool = False

    # These two count only with no `ctx_size`, and do not make it another target.

    # About how long the chat is, so that an engine that has to start anyway starts with room.
    chat_tokens: int = field(default=0, compare=False)
    # An engine with a smaller context is replaced, if its context can grow.
    min_context: int = field(default=0, compare=False)


@dataclass(frozen=True)
class ServerTarget:
    """A server that someone else started."""

    url: str
    model: str | None = None
    slot_dir: str | None = None
    api_key_env: str | None = None
    timeout: float = 600.0
    ctx_size: int | None = None
    # A profile's headers, and its body fields as JSON. Either may hold a key.
    headers: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    body: str = field(default="{}", repr=False)


Target = LocalTarget | ServerTarget
