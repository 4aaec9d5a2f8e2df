"""Joining a home's engine, or starting it. The caller is first in the home's queue."""

import json
import secrets
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import asdict, replace
from functools import cache
from importlib.metadata import version as installed_version
from pathlib import Path
from typing import Any

from kvchat.backend.cancel import Cancel
from kvchat.backend.checkpoints.staging import Staging
from kvchat.backend.engine.fingerprint import depends_on_context, own_fingerprint, state_format
from kvchat.backend.engine.fit import LARGEST_DEFAULT_CONTEXT, state_bytes_per_token
from kvchat.backend.engine.handle import Drain, Engine
from kvchat.backend.engine.identity import Model, known_model
from kvchat.backend.engine.launch import (
    Launch,
    batch_size,
    command,
    contexts,
    launches,
    partial_offload_notice,
)
from kvchat.backend.engine.log import (
    device_in,
    failure_in,
    read_log,
    read_start_log,
    unreached_servers_in,
)
from kvchat.backend.engine.spec import EngineSpec
from kvchat.backend.engine.state import (
    ContextSizes,
    EngineFacts,
    EngineState,
    RunFolder,
    running_engine,
    stop_engine,
)
from kvchat.backend.engine.vision import can_count_images, marker_in, vision_of
from kvchat.backend.errors import ConnectionLost, EngineError, LargerContext, RequestRefused
from kvchat.backend.events import EngineReady, Notice, Report, Status
from kvchat.backend.home import Home, private_folder, private_opener
from kvchat.backend.http.api import Api
from kvchat.backend.http.transport import Transport
from kvchat.backend.waiting import Wait, current_cancel

_POLL_SECONDS = 0.02
_ANSWER_SECONDS = 1
_LOADING = 503
# The engine rounds its context up to a multiple of this.
_CONTEXT_PADDING = 256


class LocalEngines:
    """Owns starting and replacing the engine. `save_slots` is called before one is replaced."""

    def __init__(self, home: Home, client: str, save_slots: Callable[[Engine], None]) -> None:
        self._save_slots = save_slots
        self._home = home
        self._run = RunFolder(home.run)
        self._staging = Staging(self._run.staging, client, own=True)
        self._joined: Engine | None = None

    def join(self, spec: EngineSpec) -> Engine | None:
        """The running engine, if it is ready and is the one that `spec` asks for."""
        state = running_engine(self._home)
        if state is None or state.facts is None or not _serves(state, spec):
            return None
        engine = self._joined
        if engine is None or engine.instance != state.instance:
            engine = self._joined = self._handle(spec.model, state, state.facts)
        engine = replace(engine, signature=spec.signature)
        return engine if spec.target.ctx_size else _with_growth(engine, state.contexts)

    def ensure(
        self, spec: EngineSpec, drain: Drain, report: Report, cancel: Cancel, avoid_gpu: bool
    ) -> Engine:
        self._await_answer(spec)
        if engine := self.join(spec):
            return engine
        state = running_engine(self._home)
        if state and state.facts is None and _serves(state, spec):
            # Whoever started it left before it had loaded.
            report(Status(f"loading {spec.model.name}"))
            if engine := self._await(spec, state, cancel):
                return engine
        if state and state.signature == spec.engine_signature and not state.ctx_size:
            # Its other users still need the context that it has, and would replace it again.
            target = replace(
                spec.target,
                largest_context=spec.target.largest_context or state.largest_context,
                min_context=max(spec.target.min_context, state.contexts.chosen),
            )
            spec = replace(spec, target=target)
        with drain(self._run.slots / state.instance, state.slots) if state else nullcontext():
            if state and state.kvchat_version == _kvchat_version():
                self._save_before_stopping(state)
            stop_engine(self._home)
        return self._start(spec, report, cancel, avoid_gpu)

    def _save_before_stopping(self, state: EngineState) -> None:
        if state.facts and (model := known_model(self._home, Path(state.model))):
            self._save_slots(self._handle(model, state, state.facts))

    def _await_answer(self, spec: EngineSpec) -> None:
        """A frozen engine takes requests and never answers, so say that before sending any."""
        wait = Wait(lambda: "the engine, which does not answer; `kvchat engine stop` ends it")
        while (engine := self.join(spec)) and engine.api.is_frozen(_ANSWER_SECONDS):
            wait.check()

    def _start(self, spec: EngineSpec, report: Report, cancel: Cancel, avoid_gpu: bool) -> Engine:
        report(Status(f"loading {spec.model.name}"))
        problem = next_step = ""
        for launch in launches(spec, avoid_gpu):
            if problem:
                place = "on the GPU" if launch.on_gpu else "on the CPU"
                report(Notice(f"{problem} Falling back to the built-in engine {place}."))
            if engine := self._try_launch(spec, launch, report, cancel):
                log, context = read_log(self._home.engine_log), engine.about.context_size or 0
                for address in unreached_servers_in(log):
                    missing = f"The RPC server at {address} did not answer, so it is not in use."
                    report(Notice(f"{missing} Start it, then run `kvchat engine stop`."))
                if notice := partial_offload_notice(spec, launch, log, context):
                    report(Notice(notice))
                return engine
            cause, next_step = failure_in(read_log(self._home.engine_log))
            problem = f"The {launch.kind} engine could not start {spec.model.name}: {cause}."
        raise EngineError(problem, f"{next_step} Its log is {self._home.engine_log}.".strip())

    def _try_launch(
        self, spec: EngineSpec, launch: Launch, report: Report, cancel: Cancel
    ) -> Engine | None:
        """A grown context that turns out too large shrinks, before another engine is tried."""
        sizes: ContextSizes | None = contexts(spec, launch)
        failed = 0
        while sizes:
            state = self._spawn(spec, launch, sizes)
            if state and (engine := self._await(spec, state, cancel)):
                if failed:
                    problem = f"The engine could not start with a context of {failed:,} tokens"
                    report(Notice(f"{problem}, so it has {sizes.chosen:,}."))
                return engine
            stop_engine(self._home)
            failed = sizes.chosen
            sizes = None if spec.target.ctx_size else sizes.after_failure()
        return None

    def _spawn(self, spec: EngineSpec, launch: Launch, sizes: ContextSizes) -> EngineState | None:
        settings = spec.target.settings
        state = EngineState(
            instance=secrets.token_hex(8),
            signature=spec.engine_signature,
            projector=spec.projector.digest if spec.projector else None,
            largest_context=spec.target.largest_context,
            ctx_size=spec.target.ctx_size,
            contexts=sizes,
            kind=launch.kind,
            version=launch.version,
            model=str(spec.model.path),
            port=_free_port(),
            key=secrets.token_urlsafe(32),
            slots=settings.slots,
            draft_tokens=spec.max_drafted,
            batch_size=batch_size(spec, launch),
            kvchat_version=_kvchat_version(),
        )
        slots = private_folder(self._run.staging)
        job = {
            "state": asdict(state),
            "command": command(self._home, spec, launch, sizes.chosen, state.port, slots),
            "environment": launch.environment,
            "idle_seconds": settings.idle_seconds,
        }
        supervisor = self._detach(json.dumps(job).encode())
        while supervisor.poll() is None:
            if running := running_engine(self._home):
                if running.instance == state.instance:
                    return running
                # A process that was killed had just started a supervisor, which took the lock
                # before this one could. It ends by itself once its state is gone.
                self._run.state.unlink(missing_ok=True)
            current_cancel().check_stopped()
            time.sleep(_POLL_SECONDS)
        return None

    def _detach(self, job: bytes) -> "subprocess.Popen[bytes]":
        log = private_folder(self._home.logs) / self._home.engine_log.name
        with suppress(OSError):
            log.replace(log.with_suffix(".previous.log"))
        detached: dict[str, Any] = {"start_new_session": True}
        if sys.platform == "win32":
            flags = subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP
            detached = {"creationflags": flags}
        module = ["-P", "-m", "kvchat.backend.engine.supervisor", str(self._run.path)]
        with open(log, "wb", opener=private_opener) as output:
            supervisor = subprocess.Popen(
                [sys.executable, *module],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                **detached,
            )
        assert supervisor.stdin is not None
        with suppress(OSError), supervisor.stdin as pipe:
            pipe.write(job)
        # Collects its exit status, if it ends before this process does.
        threading.Thread(target=supervisor.wait, daemon=True).start()
        return supervisor

    def _await(self, spec: EngineSpec, state: EngineState, cancel: Cancel) -> Engine | None:
        """Wait for the model to load, and note what the engine says of itself."""
        api = Api(Transport(state.url, state.key))
        while (running := running_engine(self._home)) and running.instance == state.instance:
            cancel.check_stopped()
            try:
                facts = self._facts(spec, api, api.props(cancel))
            except (ConnectionLost, RequestRefused) as error:
                if isinstance(error, RequestRefused) and error.status != _LOADING:
                    stop_engine(self._home)
                    raise
                time.sleep(_POLL_SECONDS)
            else:
                replace(state, facts=facts).write(self._run)
                return self.join(spec)
        return None

    def _facts(self, spec: EngineSpec, api: Api, props: dict[str, Any]) -> EngineFacts:
        log = read_start_log(self._home.engine_log)
        context = int(props["default_generation_settings"]["n_ctx"])
        fingerprint = own_fingerprint(spec, api, log, context)
        version, marker = state_format(api, self._staging), marker_in(props)
        fingerprint["state_format"] = version or "unknown"
        can_save = marker is None or (version is not None and can_count_images(api))
        template, build = str(props.get("chat_template")), str(props.get("build_info"))
        return EngineFacts(*device_in(log), context, template, build, fingerprint, marker, can_save)

    def _handle(self, model: Model, state: EngineState, facts: EngineFacts) -> Engine:
        header, kv_type = model.header, facts.fingerprint["kv_type"].partition("/")[0]
        about = (state.kind, facts.context_size, facts.device, facts.gpu_layers, header.family)
        build = f"{state.kind} {state.version or facts.build}"
        # A projector among the extra arguments is part of the fingerprint already.
        projector = (state.projector or "extra") if facts.can_save else None
        vision = None
        if facts.marker:
            vision = vision_of(self._home, facts.marker, projector, facts.fingerprint, build)
        return Engine(
            vision=vision,
            api=Api(Transport(state.url, state.key)),
            about=EngineReady(model.name, *about),
            signature=state.signature,
            instance=state.instance,
            is_own=True,
            # llama-server's default, which the built-in engine lacks. It also spares a re-read.
            template_defaults={"preserve_reasoning": True},
            model_path=str(model.path),
            header=header,
            template=facts.template,
            build=build,
            fingerprint=facts.fingerprint,
            arithmetic=f"{build} {facts.device} {facts.gpu_layers} {state.batch_size}",
            pool=self._run.slots / state.instance,
            slot_dir=self._run.staging,
            slots=state.slots,
            draft_tokens=state.draft_tokens,
            token_bytes=state_bytes_per_token(header, kv_type),
        )


def _serves(state: EngineState, spec: EngineSpec) -> bool:
    """A chat without images shares an engine that has a projector, unless that stops its saves."""
    if state.kvchat_version != _kvchat_version() or state.signature != spec.engine_signature:
        return False
    if not _has_context_for(state, spec):
        return False
    if spec.projector or state.projector is None:
        return state.projector == (spec.projector and spec.projector.digest)
    return state.facts is not None and state.facts.can_save


def _has_context_for(state: EngineState, spec: EngineSpec) -> bool:
    """A chat with no `ctx_size` takes any context that is large enough, whoever asked for it."""
    target, sizes = spec.target, state.contexts
    if target.ctx_size:
        return sizes.chosen == target.ctx_size
    if depends_on_context(spec):
        # The largest context is the usual one, unless the usual limit cut that.
        is_largest = state.largest_context or sizes.chosen < LARGEST_DEFAULT_CONTEXT
        return not state.ctx_size and (is_largest or not target.largest_context)
    wants_all = target.largest_context and not state.largest_context
    wanted = sizes.limit if wants_all else min(target.min_context, sizes.limit)
    return sizes.chosen >= max(wanted, sizes.usual)


def _with_growth(engine: Engine, sizes: ContextSizes) -> Engine:
    context = engine.about.context_size or 0
    if not sizes.chosen <= context < sizes.chosen + _CONTEXT_PADDING:
        # An extra argument sets the context, so a restart would not change it.
        return engine
    about = replace(engine.about, grows_to=sizes.limit if sizes.limit > context else None)
    costly = tuple(LargerContext(size, layers) for size, layers in sizes.costly if size > context)
    return replace(engine, about=about, costly_contexts=costly)


@cache
def _kvchat_version() -> str:
    """Read once, so that a process that outlives an upgrade keeps the version of its own code."""
    return installed_version("kvchat")


def _free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return int(listener.getsockname()[1])
