"""What the editor offers for the text before the cursor."""

import re

from kvchat.sessions.settings.prompts import prompt_files
from kvchat.tui.chat.controller import ChatController
from kvchat.tui.chat.paths import suggest_mentions
from kvchat.tui.commands.prompts import describe_prompts
from kvchat.tui.commands.registry import COMMANDS, prompt_names
from kvchat.tui.widgets.menu import Suggestion

_COMMAND = re.compile(r"/([^\s/]*)(?: +(.*))?")


def suggest(controller: ChatController | None, before: str) -> list[Suggestion]:
    if not (typed := _COMMAND.fullmatch(before)):
        return suggest_mentions(before)
    name, argument = typed[1].lower(), typed[2]
    if argument is None:
        found = _commands(name)
        if controller:
            own = [each for each in prompt_names(controller) if each.startswith(name)]
            found += describe_prompts(controller, own, len(typed[1]) + 1)
            found += _hidden_prompt(controller, name)
        # A name typed in full comes first, so that one Enter runs it.
        return sorted(found, key=lambda each: each.text.strip() != f"/{name}")
    if (command := COMMANDS.get(name)) is None:
        return suggest_mentions(before)
    return list(command.suggest(controller, argument)) if controller and command.suggest else []


def _hidden_prompt(controller: ChatController, name: str) -> list[Suggestion]:
    """Say why the user's prompt of this name is not offered, if a command has the name."""
    if name not in prompt_files(controller.workspace.home) or name in prompt_names(controller):
        return []
    reason = f"Your prompt needs another name: /{name} is built in"
    return [Suggestion(f"/{name} ", len(name) + 1, f"{name}.md", reason, eager=True, final=True)]


def _commands(start: str) -> list[Suggestion]:
    matches = [command for name, command in COMMANDS.items() if name.startswith(start)]
    return [
        Suggestion(
            f"/{command.name}{' ' if command.arguments else ''}",
            len(start) + 1,
            command.usage,
            command.summary.replace("`", ""),
            eager=True,
            final=not command.needs_argument,
        )
        for command in matches
    ]
