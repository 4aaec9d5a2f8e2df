"""The files through which every kvchat process finds a home's engine.

Every start of an engine waits for its supervisor to import this module, so it imports little.
"""

import json
import os
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from kvchat.backend.checkpoints.staging import sweep
from kvchat.backend.home import Home, write_private
from kvchat.backend.locks import is_held
from kvchat.backend.waiting import POLL_SECONDS, Wait

_STOP_SECONDS = 10


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def state(self) -> Path:
        return self.path / "engine.json"

    @property
    def lock(self) -> Path:
        """Held by the supervisor for as long as it lives."""
        return self.path / "engine.lock"

    @property
    def clients(self) -> Path:
        return self.path / "clients"

    @property
    def staging(self) -> Path:
        return self.path / "staging"

    @property
    def pool(self) -> Path:
        return self.path / "pool"

    @property
    def slots(self) -> Path:
        """The slots' locks and records, in a folder for each start of the engine.

        A suspended process keeps its lock, and that must not hold up the next engine. The records
        hold a chat's tokens, so they go when the engine does.
        """
        return self.pool / "slots"


@dataclass(frozen=True)
class EngineFacts:
    """What an engine said of itself once it was up."""

    device: str
    gpu_layers: int
    context_size: int
    template: str
    build: str
    fingerprint: dict[str, str]
    # What stands for an image in a prompt, if it takes images.
    marker: str | None = None
    # Older engines save nothing, or cannot count an image's tokens, while they have a projector.
    can_save: bool = True


@dataclass(frozen=True)
class ContextSizes:
    """All in tokens. They are worked out before the engine starts, while its memory is free."""

    # What the engine is started with.
    chosen: int = 0
    # What it would be started with for a short chat that sets no `ctx_size`.
    usual: int = 0
    # The most that it may grow to without asking the user.
    limit: int = 0
    # Larger contexts that the memory holds, each with the number of layers that it moves off the
    # GPU, wholly or only their experts.
    costly: Sequence[tuple[int, int]] = ()

    def after_failure(self) -> "ContextSizes | None":
        """What to try if the engine could not start with a grown context. It then grows no more."""
        if not self.usual < self.chosen <= self.limit:
            return None
        smaller = max(self.chosen // 2, self.usual)
        return replace(self, chosen=smaller, limit=smaller, costly=())


@dataclass(frozen=True)
class EngineState:
    instance: str
    signature: str
    kind: str
    version: str
    model: str
    port: int
    key: str
    slots: int
    batch_size: int
    draft_tokens: int
    # Another version of kvchat may keep other locks and records, so it replaces the engine.
    kvchat_version: str
    supervisor_pid: int = 0
    pid: int = 0
    facts: EngineFacts | None = None
    # The digest of the projector that it was started with.
    projector: str | None = None
    largest_context: bool = False
    # The setting of the chat that it was started for.
    ctx_size: int | None = None
    contexts: ContextSizes = field(default_factory=ContextSizes)

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def write(self, run: RunFolder) -> None:
        write_private(run.state, json.dumps(asdict(self)).encode())


def read_state(run: RunFolder) -> EngineState | None:
    try:
        values = json.loads(run.state.read_bytes())
        values["facts"] = values["facts"] and EngineFacts(**values["facts"])
        values["contexts"] = ContextSizes(**values.get("contexts", {}))
        return EngineState(**values)
    except (OSError, ValueError, TypeError, LookupError):
        return None


def running_engine(home: Home) -> EngineState | None:
    run = RunFolder(home.run)
    state = read_state(run)
    return state if state and is_held(run.lock) else None


def stop_engine(home: Home) -> bool:
    """Stop the home's engine, and wait until it is gone. False if none was running."""
    run = RunFolder(home.run)
    deadline = time.monotonic() + _STOP_SECONDS
    # A supervisor that is just starting holds the lock a moment before it writes its state.
    while (state := read_state(run)) is None and is_held(run.lock) and time.monotonic() < deadline:
        if run.state.exists() and read_state(run) is None:
            # It is another version's. A supervisor ends by itself once its state is gone.
            run.state.unlink(missing_ok=True)
        time.sleep(POLL_SECONDS)
    if state is None:
        sweep(run.staging, run.clients)
        return False
    was_running = is_held(run.lock)
    _end(state.supervisor_pid, str(run.path), deadline)
    # A supervisor that was killed outright leaves its state, and on some systems its engine.
    _end(state.pid, str(run.staging), deadline)
    if not is_held(run.lock):
        run.state.unlink(missing_ok=True)
        shutil.rmtree(run.slots, ignore_errors=True)
        sweep(run.staging, run.clients)
    return was_running


def _end(pid: int, argument: str, deadline: float) -> None:
    """End a process, if its command line shows that the id is still that of ours."""
    import psutil

    with suppress(psutil.Error):
        process = psutil.Process(pid)
        if not any(part.rstrip(os.sep) == argument for part in process.cmdline()):
            return
        process.terminate()
        if process.status() == psutil.STATUS_STOPPED:
            process.resume()
        wait = Wait(lambda: f"the engine to end (process {pid})", False, silent_for=2)
        while process.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                process.kill()
                return
            wait.pause()
