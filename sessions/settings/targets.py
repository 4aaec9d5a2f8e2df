"""Which settings are in force for a chat, and what they ask to run on."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, date, datetime
from difflib import get_close_matches
from pathlib import Path

from kvchat.backend.engine.target import LocalTarget, ServerTarget, Target
from kvchat.sessions.errors import InputError
from kvchat.sessions.settings.chat_settings import ChatSettings
from kvchat.sessions.settings.config import Config, ServerProfile
from kvchat.sessions.settings.validation import unknown_name

# A chat stores these from its start: following a later change of config would cause a re-read.
_TARGET_SETTINGS = ("model", "server", "url", "slot_dir", "mmproj")
_MAX_MODELS_NAMED = 10


def first_settings(flags: ChatSettings, config: Config) -> ChatSettings:
    """What a new chat remembers."""
    # The prompt opens with the first day for good. Later days are told with their messages.
    start = ChatSettings(
        system=config.chat.system or "",
        date=config.chat.date or date.today().isoformat(),
        follow_date=_first_follow_date(config),
    )
    return with_flags(flags, start, config)


def _first_follow_date(config: Config) -> bool | None:
    chosen = config.chat.follow_date
    return True if chosen is None and not config.chat.date else chosen


def set_by_user(remembered: ChatSettings, began: float, config: Config) -> ChatSettings:
    """A chat's settings, less those that `first_settings` filled in at the time `began`."""
    start = datetime.fromtimestamp(max(began, 0), UTC)
    days = (config.chat.date, start.date().isoformat(), start.astimezone().date().isoformat())
    if remembered.date in days:
        remembered = replace(remembered, date=None)
    if remembered.follow_date == _first_follow_date(config):
        remembered = replace(remembered, follow_date=None)
    if remembered.system == (config.chat.system or ""):
        remembered = replace(remembered, system=None)
    return remembered


def active_preset(settings: ChatSettings, presets: Mapping[str, ChatSettings]) -> str | None:
    """The preset whose values are all in force. Of several, the one that sets the most."""
    values = settings.chosen().items()
    sizes = {
        name: len(chosen)
        for name, preset in presets.items()
        if (chosen := preset.chosen()) and all(item in values for item in chosen.items())
    }
    return max(sizes, key=sizes.__getitem__, default=None)


def with_flags(flags: ChatSettings, remembered: ChatSettings, config: Config) -> ChatSettings:
    """The chat's settings once `flags` are applied. It takes the config's model if it has none."""
    if not _names_target(remembered):
        target = {name: getattr(config.chat, name) for name in _TARGET_SETTINGS}
        target["mmproj"] = remembered.mmproj or target["mmproj"]
        remembered = replace(remembered, **target)
    return with_model_path(flags, remembered).over(remembered)


def with_model_path(flags: ChatSettings, base: ChatSettings) -> ChatSettings:
    """`flags`, with a model's file named absolutely, so that the chat goes on from any folder.

    A model's name on a server is no path, even if the working folder has an entry of that name.
    """
    chosen = flags.over(base)
    if not flags.model or chosen.url or chosen.server:
        return flags
    # Unlike Path's methods, these raise nothing for an unknown ~user or an overlong name.
    path = os.path.expanduser(flags.model)  # noqa: PTH111
    return replace(flags, model=str(Path(path).absolute())) if os.path.lexists(path) else flags


def require_listed(name: str, listed: Sequence[str]) -> None:
    """Raises InputError unless a server's list of models is empty or holds `name`."""
    # Ollama and Gemini take a name without these parts, which their lists show.
    short_names = (each.removesuffix(":latest").removeprefix("models/") for each in listed)
    if not listed or name in (*listed, *short_names):
        return
    nearest = get_close_matches(name, listed, n=_MAX_MODELS_NAMED, cutoff=0)
    more = f", and {len(listed) - len(nearest):,} more" if len(listed) > len(nearest) else ""
    raise InputError(
        f'The server has no model named "{name}".', f"It has {', '.join(nearest)}{more}."
    )


def in_force(remembered: ChatSettings, config: Config) -> ChatSettings:
    """The chat's settings, with gaps filled from the config."""
    defaults = config.chat
    if _names_target(remembered):
        defaults = replace(defaults, **dict.fromkeys(_TARGET_SETTINGS))
    return remembered.over(defaults)


def target_for(settings: ChatSettings, config: Config, last_model: str | None = None) -> Target:
    if settings.url or settings.server:
        return _server(settings, config)
    engine = config.engine
    if settings.exact:
        # Drafts and other chats' tokens would share batches with this chat's, and change them.
        engine = replace(engine, slots=1, speculation="off")
    last_model = None if settings.model else last_model
    chosen = (settings.ctx_size, settings.llama_server, last_model, settings.mmproj)
    return LocalTarget(settings.model, engine, *chosen)


def _server(settings: ChatSettings, config: Config) -> ServerTarget:
    profile = ServerProfile()
    if settings.server:
        if settings.server not in config.servers:
            raise unknown_name(settings.server, config.servers, "server profile")
        profile = config.servers[settings.server]
    return ServerTarget(
        url=settings.url or profile.url,
        model=settings.model or profile.model,
        slot_dir=settings.slot_dir or profile.slot_dir,
        api_key_env=profile.api_key_env,
        timeout=profile.timeout,
        ctx_size=settings.ctx_size,
        headers=tuple((profile.headers or {}).items()),
        body=json.dumps(profile.body or {}),
    )


def _names_target(settings: ChatSettings) -> bool:
    return bool(settings.model or settings.url or settings.server)
