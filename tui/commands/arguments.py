"""Completions for the arguments of commands."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import fields

from kvchat.backend.errors import KvchatError
from kvchat.sessions.settings.chat_settings import SAMPLERS, ChatSettings
from kvchat.tui.chat.controller import ChatController
from kvchat.tui.chat.paths import suggest_paths
from kvchat.tui.commands.files import EXPORTS
from kvchat.tui.commands.interface import THEMES
from kvchat.tui.commands.settings import describe_preset, describe_value
from kvchat.tui.commands.write import split_argument
from kvchat.tui.widgets.menu import Suggestion


def words(*choices: str) -> Callable[[ChatController, str], list[Suggestion]]:
    return lambda controller, typed: _among(dict.fromkeys(choices, ""), typed)


def themes(controller: ChatController, typed: str) -> list[Suggestion]:
    return _among(THEMES, typed)


def paths(controller: ChatController, typed: str) -> list[Suggestion]:
    return suggest_paths(typed)


def attachments(controller: ChatController, typed: str) -> list[Suggestion]:
    return suggest_paths(typed, fuzzy=True)


def export_targets(controller: ChatController, typed: str) -> list[Suggestion]:
    first, space, rest = typed.partition(" ")
    if space and first in EXPORTS:
        return suggest_paths(rest) if rest else []
    formats = {name: export.summary for name, export in EXPORTS.items()}
    return _among(formats, typed) or suggest_paths(typed)


def write_targets(controller: ChatController, typed: str) -> list[Suggestion]:
    path = split_argument(typed)[1]
    return suggest_paths(path) if path else []


def models(controller: ChatController, typed: str) -> list[Suggestion]:
    from kvchat.backend.models.catalogue import load_catalogue

    catalogue = {entry.name: entry.note for entry in load_catalogue()}
    files = suggest_paths(typed) if typed else []
    usable = [each for each in files if each.text.lower().endswith(("/", ".gguf"))]
    return _among(catalogue, typed) + usable


def tool_sets(controller: ChatController, typed: str) -> list[Suggestion]:
    choices = {"off": "No tools", "refresh": "Take in what the sets offer now"}
    # /tools itself reports a broken mcp.json.
    with suppress(KvchatError):
        choices = dict.fromkeys(controller.workspace.tool_catalogue.names(), "") | choices
    return _among(choices, typed.replace(",", " ").rpartition(" ")[2]) if typed else []


def presets(controller: ChatController, typed: str) -> list[Suggestion]:
    known = controller.workspace.config.presets
    return _among({name: describe_preset(preset) for name, preset in known.items()}, typed)


def setting_names(controller: ChatController, typed: str) -> list[Suggestion]:
    current = controller.conversation.settings
    return [
        Suggestion(
            f"{field.name} ",
            len(typed),
            f"{field.name} {describe_value(getattr(current, field.name))}",
            field.metadata["doc"].replace("`", ""),
        )
        for field in sorted(fields(ChatSettings), key=lambda field: field.name not in SAMPLERS)
        if field.name.startswith(typed)
    ]


def _among(choices: Mapping[str, str], typed: str) -> list[Suggestion]:
    return [
        Suggestion(name, len(typed), name, detail, final=True)
        for name, detail in choices.items()
        if name.lower().startswith(typed.lower())
    ]
