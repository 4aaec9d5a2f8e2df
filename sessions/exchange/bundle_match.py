"""Finding, on this machine, the model and engine that a bundle's states were made with."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from kvchat.backend.engine.fingerprint import arguments_digest
from kvchat.backend.engine.identity import identify
from kvchat.backend.engine.target import BUILTIN, BUILTIN_STATE_FORMAT, INSTALLED
from kvchat.backend.errors import KvchatError
from kvchat.backend.gpu.installed import installed_engine
from kvchat.backend.models.discover import find_models
from kvchat.backend.models.resolve import local_model, resolve_model
from kvchat.backend.service import CacheError, StatesManifest
from kvchat.sessions.chat.events import Listener
from kvchat.sessions.conversation.conversation import Conversation


@dataclass
class Match:
    """Settings that make the chat use its bundle's states, and what the user must still do."""

    settings: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)


def match_bundle(
    conversation: Conversation,
    cache: StatesManifest,
    model: str | None,
    listener: Listener,
    confirm: Callable[[str], bool] | None,
) -> Match:
    """Raises CacheError if what the user has chosen here rules the states out."""
    match, fingerprint = Match(), cache["fingerprint"]
    if "rope" not in fingerprint:
        match.warnings.append(
            "The checkpoints were made on a server that kvchat did not start. They serve only a "
            "server that computes exactly the same, given with --url and --slot-dir."
        )
        return match
    engine = conversation.workspace.config.engine
    if fingerprint.get("kv_type") != f"{engine.kv_type}/{engine.kv_type}":
        made_with = fingerprint.get("kv_type", "").partition("/")[0]
        raise CacheError(f"it was made with the KV type {made_with}, not {engine.kv_type}")
    if (fingerprint.get("flash_attention") == "enabled") != engine.flash_attention:
        raise CacheError("it was made with another flash attention setting")
    if fingerprint.get("arguments") != arguments_digest(engine.extra_args):
        raise CacheError("it was made with other engine.extra_args")
    if made_on := fingerprint.get("exact"):
        match.warnings.append(f"These exact checkpoints serve only the same engine: {made_on}.")
    _match_model(conversation, cache, model, listener, match)
    if not conversation.settings.llama_server:
        _match_engine(conversation, cache, listener, confirm, match)
    return match


def _match_model(
    conversation: Conversation,
    cache: StatesManifest,
    named: str | None,
    listener: Listener,
    match: Match,
) -> None:
    home, name = conversation.workspace.home, cache["model"]

    def same_weights(path: Path) -> bool:
        try:
            return bool(
                identify(home, path, listener).weights == cache["fingerprint"].get("weights")
            )
        except KvchatError:
            return False

    configured = conversation.settings.model
    if named:
        chosen: Path | None = resolve_model(home, named, listener)
        candidates = []
    else:
        chosen = local_model(home, configured) if configured else None
        found = find_models(home, conversation.workspace.config.models.folders)
        candidates = [each.path for each in found if name in (each.path.stem, each.name)]
    if path := next(filter(same_weights, [chosen, *candidates] if chosen else candidates), None):
        match.settings["model"] = str(path.absolute())
    elif chosen:
        raise CacheError(f"it was made with {name}, and {chosen.name} has other weights")
    else:
        match.warnings.append(
            f"The checkpoints need the model {name}, which was not found here. "
            "Name its file with --model when you continue the chat."
        )


def _match_engine(
    conversation: Conversation,
    cache: StatesManifest,
    listener: Listener,
    confirm: Callable[[str], bool] | None,
    match: Match,
) -> None:
    home = conversation.workspace.home
    installed, (kind, _, version) = installed_engine(home), cache["engine"].partition(" ")
    if installed and installed.version == version:
        match.settings["llama_server"] = INSTALLED
        return
    if cache["fingerprint"].get("state_format") == BUILTIN_STATE_FORMAT:
        if installed:
            match.settings["llama_server"] = BUILTIN
            match.warnings.append("This chat will use the built-in engine, which reads its states.")
        return
    problem = (
        f"The checkpoints come from llama.cpp {version}, which the built-in engine cannot read."
    )
    if kind not in ("cuda", "vulkan") or not re.fullmatch(r"\d+(\.\d+)*", version):
        match.warnings.append(f"{problem} Continue the chat with --llama-server and such a build.")
        return
    if confirm and confirm(f"{problem} Install that version for this chat?"):
        from kvchat.backend.gpu.install import install_engine

        try:
            install_engine(home, "vulkan", listener, version)
        except KvchatError as error:
            match.warnings.append(str(error))
        else:
            match.settings["llama_server"] = INSTALLED
            return
    match.warnings.append(
        f"{problem} Run `kvchat engine install --backend vulkan --version {version}`, "
        f"then continue the chat with `--llama-server {INSTALLED}`."
    )
