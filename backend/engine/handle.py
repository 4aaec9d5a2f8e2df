"""A connected engine, whoever started it."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from kvchat.backend.checkpoints.slotfile import FIRST_VERSION_WITH_APPENDIX
from kvchat.backend.engine.growth import grown_context
from kvchat.backend.engine.vision import Vision
from kvchat.backend.errors import LargerContext, ModelError
from kvchat.backend.events import EngineReady
from kvchat.backend.models.catalogue import ModelDefaults
from kvchat.backend.models.header import ModelHeader
from kvchat.backend.models.shape import read_shape

if TYPE_CHECKING:
    from kvchat.backend.http.api import Api
    from kvchat.backend.http.dialects.base import Dialect

# Waits until this many slots of a pool are all idle, and keeps them so for the length of a block.
Drain = Callable[[Path, int], AbstractContextManager[None]]


@dataclass(frozen=True)
class Engine:
    """The facts about one running engine or server, and the calls that reach it. Never changes."""

    api: "Api"
    about: EngineReady
    # Names the target that led here, for looking up its checkpoints with no engine running.
    signature: str
    # Changes when the process does, and with it all that its slots held.
    instance: str = ""
    # Whether kvchat started it. Any other may have clients that take no locks.
    is_own: bool = False
    template_defaults: dict[str, object] = field(default_factory=dict)
    # Empty for a server, whose owner has chosen its defaults.
    defaults: ModelDefaults = field(default_factory=ModelDefaults)
    model_path: str | None = None
    header: ModelHeader | None = None
    template: str = ""
    build: str = ""
    fingerprint: dict[str, str] = field(default_factory=dict)
    # What else decides the last bit of a result, for exact mode.
    arithmetic: str = ""
    # The folder of the slots' locks. None for a server that cannot save its state.
    pool: Path | None = None
    # Where the engine reads and writes states, if that can be reached from here.
    slot_dir: Path | None = None
    slots: int = 1
    draft_tokens: int = 0
    token_bytes: int = 0
    # Set if llama.cpp has a projector loaded.
    vision: Vision | None = None
    # Contexts beyond `about.largest_context`, the smallest first.
    costly_contexts: tuple[LargerContext, ...] = ()

    def trained_context(self) -> int | None:
        """The longest context that the model takes, from its file. None if that cannot be read."""
        if self.is_own and self.model_path:
            with suppress(ModelError):
                return read_shape(Path(self.model_path)).trained_context
        return None

    def larger_context(self, tokens: int) -> int | None:
        """What its context should grow to for `tokens`. None if it need not, or cannot."""
        context = self.about.context_size or 0
        grown = grown_context(context, tokens, self.about.grows_to or 0)
        return grown if grown > context else None

    @property
    def dialect(self) -> "Dialect":
        """What it can do, and how it is asked for a reply. All copies of an Engine share it."""
        return self.api.dialect

    @property
    def may_see(self) -> bool:
        """False if the model is known not to take images. Many servers do not say."""
        return self.vision is not None or self.dialect.may_take_images

    @property
    def projector_token(self) -> int:
        """What ends each image among a state's tokens. 0 if no state with images can be used."""
        return self.vision.projector_token if self.vision else 0

    @property
    def erases_own_checkpoints(self) -> bool:
        """Whether erasing a slot is known to drop the engine's checkpoints of what it held.

        b9222 keeps them. Builds that write them into their slot files do not.
        """
        version = self.fingerprint.get("state_format", "")
        return version.isdigit() and int(version) >= FIRST_VERSION_WITH_APPENDIX

    @property
    def can_cut_back(self) -> bool:
        """Whether a state is still right after its end is removed. Only a dense one is."""
        return self.header is not None and self.header.family == "dense"
