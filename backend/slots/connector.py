"""From a target to a slot: finding its engine, and waiting for a turn at it."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from kvchat.backend.cancel import Cancel
from kvchat.backend.checkpoints.cache import Cache
from kvchat.backend.checkpoints.staging import sweep
from kvchat.backend.engine.handle import Engine
from kvchat.backend.engine.local import LocalEngines
from kvchat.backend.engine.server import Servers, server_pool
from kvchat.backend.engine.spec import EngineSpec, resolve
from kvchat.backend.engine.state import RunFolder, running_engine, stop_engine
from kvchat.backend.engine.target import LocalTarget, ServerTarget, Target
from kvchat.backend.errors import ConnectionLost, EngineError
from kvchat.backend.events import Event, Notice, Report, Status
from kvchat.backend.gpu.automatic import set_up_gpu
from kvchat.backend.gpu.installed import installed_engine
from kvchat.backend.home import Home
from kvchat.backend.models.catalogue import defaults_for
from kvchat.backend.slots.checkpoints import save_unsaved
from kvchat.backend.slots.pool import admit, drained, wait_for_slots
from kvchat.backend.slots.queue import Queue, Rejoin, Ticket
from kvchat.backend.slots.slot import Slot
from kvchat.backend.waiting import POLL_SECONDS, cancellable

_BACKOFF_SECONDS = (0.25, 0.5, 1, 2, 4, 4)


def is_up(home: Home, engine: Engine) -> bool:
    """False once kvchat's own engine has ended. Only a request can tell that of a server."""
    if not engine.is_own:
        return True
    state = running_engine(home)
    return state is not None and state.instance == engine.instance


class QueueHead:
    """First place in an engine's queue: nobody else can replace the engine or take a slot."""

    def __init__(
        self, home: Home, cache: Cache, target: Target, engine: Engine, ticket: Ticket
    ) -> None:
        self.target = target
        self.engine = engine
        self.queue = ticket.queue
        self.leave = ticket.leave
        self._home = home
        self._ticket = ticket
        self._save_unsaved = partial(save_unsaved, cache)

    def take_slot(self, owner: str, need: int) -> Slot:
        """Wait for a slot with room for `need` tokens, then leave the queue. May raise Rejoin."""
        assert self.engine.pool is not None
        wait = wait_for_slots(self.engine.pool, self.engine.slots)
        while (slot := admit(self.engine, owner, need, self._save_unsaved)) is None:
            wait.pause()
            self._ticket.check_place()
            if not is_up(self._home, self.engine):
                raise Rejoin
        self.leave()
        return slot

    def reset_engine(self) -> None:
        """Make the engine forget all that it holds, once no reply is in progress."""
        if (engine := self.engine).pool:
            with drained(engine.pool, engine.slots):
                if engine.is_own:
                    stop_engine(self._home)
                else:
                    engine.api.clear(0)


class Connector:
    """Owns this process's connections: starts or joins kvchat's engine, or reaches a server."""

    def __init__(self, home: Home, cache: Cache) -> None:
        self._cache = cache
        self._home = home
        self._run = RunFolder(home.run)
        self._local = LocalEngines(home, cache.client, self._save_before_replacing)
        self._servers = Servers(home, cache.client)
        self._resolving = threading.Lock()
        self._engines: dict[Target, Engine] = {}
        self._told: set[Notice] = set()
        self._swept: set[Path] = set()
        self._default_model: str | None = None

    @contextmanager
    def queue_head(
        self,
        target: Target,
        report: Report,
        cancel: Cancel,
        images: bool = False,
        background: bool = False,
        avoid_gpu: bool = False,
        only: Engine | None = None,
    ) -> Iterator[QueueHead]:
        """Wait to be first in the target's queue, with its engine running.

        With `images`, the engine has the model's projector. With `only`, no engine is started:
        EngineError is raised unless that one is still running.
        """
        progress = partial(self._report, report, cancel)
        with cancellable(report, cancel):
            connect: Callable[[], Engine]
            if isinstance(target, ServerTarget):
                pool = server_pool(self._home, target)
                connect = partial(self._reach_server, target, progress, cancel, images)
            elif only:
                pool, connect = self._run.pool, lambda: only
            else:
                pool, spec = self._run.pool, self._resolve(target, progress, cancel, images)
                connect = partial(self._local.ensure, spec, drained, progress, cancel, avoid_gpu)
            with Queue(pool).head(background) as ticket:
                engine = connect()
                if only and not (engine.instance == only.instance and is_up(self._home, engine)):
                    raise EngineError("the engine has stopped")
                if isinstance(target, LocalTarget):
                    defaults = defaults_for(engine.about.model, target.settings.extra_args)
                    engine = replace(engine, defaults=defaults)
                self._engines[target] = engine
                report(engine.about)
                yield QueueHead(self._home, self._cache, target, engine, ticket)

    def last_engine(self, target: Target) -> Engine | None:
        return self._engines.get(target)

    def answering_engine(self, target: Target) -> Engine | None:
        """The target's last engine, if it can render prompts and a call to it would not hang."""
        engine = self._engines.get(target)
        if engine and engine.dialect.renders_prompts and is_up(self._home, engine):
            return None if engine.api.is_frozen(1) else engine
        return None

    def tell_once(self, report: Report, notice: Notice) -> None:
        """Report a fact about a model or an engine, unless this process has done so."""
        if notice not in self._told:
            self._told.add(notice)
            report(notice)

    def was_reached(self, target: ServerTarget) -> bool:
        return self._servers.knows(target)

    def reconnect(self, target: ServerTarget, report: Report, cancel: Cancel) -> bool:
        """Wait a while for a server that went away. True once it answers again."""
        report(Status("reconnecting to the server"))
        for seconds in _BACKOFF_SECONDS:
            cancel.sleep(seconds)
            try:
                self._servers.ping(target, cancel)
            except ConnectionLost:
                continue
            return True
        return False

    def _reach_server(
        self, target: ServerTarget, report: Report, cancel: Cancel, images: bool
    ) -> Engine:
        engine = self._servers.connect(target, drained, report, cancel)
        if images:
            engine = self._servers.with_projector(target, engine, drained)
        # No supervisor watches a server's folder, so clear out what killed processes left there.
        if engine.slot_dir and engine.slot_dir not in self._swept:
            sweep(engine.slot_dir, self._run.clients)
            self._swept.add(engine.slot_dir)
        return engine

    def _save_before_replacing(self, engine: Engine) -> None:
        """The caller holds the locks of all the engine's slots."""
        with suppress(EngineError):
            for number in range(engine.slots):
                save_unsaved(self._cache, Slot(engine, number, unlock=lambda: None))

    def _resolve(
        self, target: LocalTarget, report: Report, cancel: Cancel, images: bool
    ) -> EngineSpec:
        # One download at a time: a send waits for the one that opening the chat began, and that
        # one goes on reporting its progress.
        while not self._resolving.acquire(timeout=POLL_SECONDS):
            cancel.check()
        try:
            # Whether the default can be downloaded is found out once in a process.
            target = replace(target, last_model=target.last_model or self._default_model)
            spec = resolve(self._home, target, report, images)
            if target.model is None:
                self._default_model = str(spec.model.path)
            return self._with_gpu_engine(spec, report)
        finally:
            self._resolving.release()

    def _with_gpu_engine(self, spec: EngineSpec, report: Report) -> EngineSpec:
        """Before an engine starts on the CPU, install one for the GPU if the machine has a GPU."""
        has_chosen = spec.target.llama_server or spec.target.settings.gpu_layers == 0
        if has_chosen or spec.installed or running_engine(self._home):
            return spec
        set_up_gpu(self._home, self._cache.has_checkpoints, report)
        return replace(spec, installed=installed_engine(self._home))

    def _report(self, report: Report, cancel: Cancel, event: Event) -> None:
        """Each report is also a chance to stop a download or a hash."""
        cancel.check_stopped()
        if isinstance(event, Notice):
            self.tell_once(report, event)
        else:
            report(event)
