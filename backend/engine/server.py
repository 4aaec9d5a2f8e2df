"""Connecting to a server that someone else started."""

import json
import os
import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar, cast

from kvchat.backend.cancel import Cancel
from kvchat.backend.checkpoints.staging import Staging
from kvchat.backend.engine.fingerprint import PROBE, adapters, state_format
from kvchat.backend.engine.fit import state_bytes_per_token
from kvchat.backend.engine.handle import Drain, Engine
from kvchat.backend.engine.identity import Model, identify
from kvchat.backend.engine.target import ServerTarget
from kvchat.backend.engine.vision import (
    Vision,
    can_count_images,
    marker_in,
    probe_projector,
    vision_of,
)
from kvchat.backend.errors import (
    ConfigError,
    EngineError,
    ModelError,
    ProtocolError,
    RequestRefused,
)
from kvchat.backend.events import EngineReady, Notice, Report, Status
from kvchat.backend.home import Home, write_private
from kvchat.backend.http.address import parse_address
from kvchat.backend.http.api import Api
from kvchat.backend.http.connection import Connection, ServerOptions
from kvchat.backend.http.dialects.base import Dialect
from kvchat.backend.http.dialects.ollama import Ollama, has_ollama_version, show_model
from kvchat.backend.http.dialects.openai import OpenAiStyle
from kvchat.backend.http.transport import Transport
from kvchat.backend.tokens import digest_of

T = TypeVar("T")

DEFAULT_KEY_VARIABLE = "KVCHAT_API_KEY"
_LOADING, _NOT_SUPPORTED = 503, 501
_LOADING_SECONDS = 600


def base_url(target: ServerTarget) -> str:
    address = parse_address(target.url)
    return f"{address.root}?{address.query}" if address.query else address.root


def server_signature(target: ServerTarget) -> str:
    return digest_of([base_url(target), target.model, target.slot_dir])


def server_pool(home: Home, target: ServerTarget) -> Path:
    return home.run / "servers" / digest_of(base_url(target))


class Servers:
    """Owns what this process knows of each server: its kind, its model and its fingerprint."""

    def __init__(self, home: Home, client: str) -> None:
        self._home = home
        self._client = client
        # With the stamp of its `/props`: "" if it has none, None if that is still to be found out.
        self._known: dict[ServerTarget, tuple[str | None, Engine]] = {}

    def knows(self, target: ServerTarget) -> bool:
        return target in self._known

    def ping(self, target: ServerTarget, cancel: Cancel) -> None:
        """Raises ConnectionLost unless something answers."""
        with suppress(RequestRefused, ProtocolError):
            Api(_transport(target)).props(cancel)

    def connect(self, target: ServerTarget, drain: Drain, report: Report, cancel: Cancel) -> Engine:
        """Asked before each turn, since the server may have been restarted with another model."""
        if target in self._known:
            stamp, engine = self._known[target]
            if stamp == "" or (stamp and _unchanged(engine.api, stamp, cancel)):
                return engine
        transport, options = _transport(target), _options(target)
        api = Api(transport, server=options)
        props = _props(api, report, cancel)
        name = target.model
        if not props or props.get("role") == "router":
            listed = _listed(api, target, cancel)
            name = name or str(listed.get("id", ""))
            api = Api(transport, name, options)
            props = props and _props(api, report, cancel)
        if props:
            engine = self._llama(api, target, props, drain, report)
            self._known[target] = (_stamp(props), engine)
            return engine
        connection = Connection(transport, name, options)
        ollama, is_certain = _as_ollama(connection, target, cancel)
        if ollama:
            engine = _uncached(connection, target, ollama, ollama.context_size)
        else:
            refusals = self._home.cache / "servers" / f"{digest_of([base_url(target), name])}.json"
            reported = listed.get("max_model_len")
            context = target.ctx_size or (reported if isinstance(reported, int) else None)
            dialect = OpenAiStyle(connection, refusals, listed)
            engine = _uncached(connection, target, dialect, context)
        self._known[target] = ("" if props is not None and is_certain else None, engine)
        return engine

    def with_projector(self, target: ServerTarget, engine: Engine, drain: Drain) -> Engine:
        """The server, with its projector told apart from others.

        That encodes an image, so it is done only for a chat that has images.
        """
        if engine.vision is None or engine.pool is None or engine.projector_token:
            return engine
        api, marker = engine.api, engine.vision.marker

        def probe() -> str | None:
            return probe_projector(api, marker) if can_count_images(api) else None

        note = engine.pool / f"{engine.signature}.projector.json"
        projector = _once_per_start(engine, note, drain, probe)
        # Its limit on an image's tokens is unknown, so counts hold for this start only.
        engine = replace(engine, vision=vision_of(self._home, marker, projector, engine.instance))
        self._known[target] = (self._known[target][0], engine)
        return engine

    def _llama(
        self, api: Api, target: ServerTarget, props: dict[str, Any], drain: Drain, report: Report
    ) -> Engine:
        path = str(props.get("model_path") or "")
        model = self._model(path, report) if api.transport.is_local else None
        header = model.header if model else None
        name = Path(str(props.get("model_alias") or path)).name.removesuffix(".gguf")
        reported = props["default_generation_settings"].get("n_ctx")
        context = reported if isinstance(reported, int) and reported > 0 else target.ctx_size
        # The media marker is drawn anew at each start, which makes the stamp tell starts apart.
        instance = _stamp(props) if "media_marker" in props else secrets.token_hex(8)
        engine = Engine(
            api=api,
            about=EngineReady(name, "server", context, family=header.family if header else None),
            signature=server_signature(target),
            instance=instance,
            header=header,
            template=str(props.get("chat_template") or ""),
            build=f"server {props.get('build_info')}",
            vision=Vision(marker) if (marker := marker_in(props)) else None,
            arithmetic=str(props.get("build_info")),
            token_bytes=state_bytes_per_token(header, "f16") if header else 0,
        )
        pool = server_pool(self._home, target)
        note = pool / f"{engine.signature}.json"
        found = _once_per_start(engine, note, drain, lambda: self._probe(api, target))
        if found is None:
            lack = "has no --slot-save-path"
            lack += ", or cannot save with a projector loaded" if engine.vision else ""
            report(Notice(f"This server {lack}, so a restart re-reads the chat."))
            return replace(engine, fingerprint={"weights": model.weights if model else name})
        reachable = "state_format" in found
        if target.slot_dir and not reachable:
            report(
                Notice(
                    f"The server's states do not appear in {target.slot_dir}, so only a few are "
                    "kept, on its side. Give its --slot-save-path as --slot-dir."
                )
            )
        return replace(
            engine,
            fingerprint={"weights": model.weights if model else name, **found},
            pool=pool,
            slot_dir=Path(target.slot_dir).expanduser() if reachable and target.slot_dir else None,
        )

    def _probe(self, api: Api, target: ServerTarget) -> dict[str, str] | None:
        """The server's part of the fingerprint. None if it cannot save."""
        try:
            api.erase(0)
        except RequestRefused as error:
            if error.status in (_NOT_SUPPORTED, 404):
                return None
            raise
        found = {"probe": digest_of(api.probe(0, PROBE)), "adapters": adapters(api)}
        folder = Path(target.slot_dir).expanduser() if target.slot_dir else None
        staging = folder and folder.is_dir() and Staging(folder, self._client, own=False)
        if staging and (version := state_format(api, staging)):
            return found | {"state_format": version}
        return found | {"server": digest_of(api.transport.url)}

    def _model(self, path: str, report: Report) -> Model | None:
        with suppress(ModelError, OSError):
            # A relative path is relative to the server's folder, which is not known.
            if Path(path).is_absolute() and Path(path).is_file():
                return identify(self._home, Path(path), report)
        return None


def server_models(target: ServerTarget, cancel: Cancel) -> list[str]:
    api = Api(_transport(target), server=_options(target))
    return [str(model["id"]) for model in api.models(cancel)]


def _once_per_start(engine: Engine, note: Path, drain: Drain, probe: Callable[[], T]) -> T:
    """A probe's result, kept in a file of the server's pool. Probing empties the slot."""
    with suppress(OSError, ValueError, TypeError):
        instance, noted = json.loads(note.read_bytes())
        if instance == engine.instance:
            return cast(T, noted)
    with drain(note.parent, 1):
        found = probe()
    write_private(note, json.dumps([engine.instance, found]).encode())
    return found


def _transport(target: ServerTarget) -> Transport:
    address = parse_address(target.url)
    headers = {name: _header(name, value) for name, value in target.headers}
    return Transport(address.root, _key(target), target.timeout, headers, address.query)


def _options(target: ServerTarget) -> ServerOptions:
    return ServerOptions(parse_address(target.url).prefixes, json.loads(target.body))


def _header(name: str, template: str) -> str:
    def variable(found: re.Match[str]) -> str:
        if not (value := os.environ.get(found[1], "").strip()):
            raise ConfigError(f"{found[1]} is not set.", f"The profile's {name} header needs it.")
        return value

    value = re.sub(r"\$\{(\w+)\}", variable, template).strip()
    if not (value.isascii() and value.isprintable()):
        raise ConfigError(
            f"The {name} header holds characters that no header can.", "Keep to ASCII."
        )
    return value


def _key(target: ServerTarget) -> str | None:
    key = os.environ.get(target.api_key_env or DEFAULT_KEY_VARIABLE, "").strip()
    if target.api_key_env and not key:
        raise ConfigError(f"{target.api_key_env} is not set.", "Put the server's key in it.")
    if not (key.isascii() and key.isprintable()):
        raise ConfigError("The server's key holds characters that no key has.", "Set it again.")
    return key or None


def _props(api: Api, report: Report, cancel: Cancel) -> dict[str, Any] | None:
    """llama.cpp's description of itself. Empty from other servers; None after a passing fault."""
    for waited in range(_LOADING_SECONDS):
        try:
            props = api.props(cancel)
        except RequestRefused as error:
            if error.status != _LOADING or "loading" not in error.problem.lower():
                return None if _may_pass(error) else {}
            if not waited:
                report(Status("waiting for the server to load its model"))
            cancel.sleep(1)
        except ProtocolError:
            return {}
        else:
            return props if isinstance(props.get("default_generation_settings"), dict) else {}
    raise EngineError("The server is still loading its model.", "Read its log, then try again.")


def _may_pass(error: RequestRefused) -> bool:
    """Whether the same call may work later."""
    return error.status in (408, 429) or (error.status >= 500 and error.status != _NOT_SUPPORTED)


def _stamp(props: dict[str, Any]) -> str:
    return digest_of({name: value for name, value in props.items() if name != "is_sleeping"})


def _unchanged(api: Api, stamp: str, cancel: Cancel) -> bool:
    try:
        props = api.props(cancel)
    except RequestRefused:
        return False
    return _stamp(props) == stamp and ("media_marker" in props or api.last_task() is not None)


def _listed(api: Api, target: ServerTarget, cancel: Cancel) -> dict[str, Any]:
    """The server's entry for the model. With none named: one that is loaded, or the first."""
    name = target.model
    # A whole endpoint may stand for one model, and have no list.
    needs_list = name is None and not parse_address(target.url).is_endpoint
    try:
        models = api.models(cancel)
    except (RequestRefused, ProtocolError) as error:
        if needs_list or (isinstance(error, RequestRefused) and error.status in (401, 429)):
            raise
        return {}
    if name:
        return next((model for model in models if model["id"] == name), {})
    if not models:
        raise EngineError("The server lists no model.", "Load one there, or name one with --model.")
    loaded = (
        m for m in models if isinstance(s := m.get("status"), dict) and s.get("value") == "loaded"
    )
    return next(loaded, models[0])


def _as_ollama(
    connection: Connection, target: ServerTarget, cancel: Cancel
) -> tuple[Ollama | None, bool]:
    """Ollama's dialect if the server is Ollama, and whether that answer holds for later turns."""
    try:
        if not (connection.model and has_ollama_version(connection, cancel)):
            return None, True
    except RequestRefused as error:
        return None, not _may_pass(error)
    try:
        model = show_model(connection)
    except RequestRefused as error:
        if _may_pass(error):
            raise
        # The model may be pulled before the next turn, which must then not go through /v1.
        return None, False
    return (Ollama(connection, model, target.ctx_size) if model else None), True


def _uncached(
    connection: Connection, target: ServerTarget, dialect: Dialect, context: int | None
) -> Engine:
    """A server that has none of llama.cpp's own calls."""
    name = connection.model or parse_address(target.url).root.rpartition("/")[2]
    return Engine(
        Api(connection.transport, connection.model, _options(target), dialect),
        EngineReady(name, "server", context),
        server_signature(target),
        fingerprint={"weights": name},
    )
