"""Every slash command. Completion, the palette, /help and the manual all read this list."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from kvchat.backend.errors import KvchatError
from kvchat.sessions.settings.prompts import prompt_files
from kvchat.tui.chat.controller import ChatController
from kvchat.tui.commands import (
    arguments,
    branches,
    changes,
    chats,
    compact,
    files,
    interface,
    messages,
    models,
    reports,
    settings,
    tools,
    write,
)
from kvchat.tui.commands.prompts import describe_prompts
from kvchat.tui.widgets.menu import Suggestion

# A second slash makes it a path, such as /usr/bin, which is a message like any other.
_TYPED = re.compile(r"/([^\s/]+)(?:\s+(.*))?", re.DOTALL)
_LIKE_A_COMMAND = re.compile(r"[a-z]+(?:-[a-z]+)*")


class Command(NamedTuple):
    name: str
    # Brackets mark what may be left out. Empty for a command that takes nothing.
    arguments: str
    summary: str
    handler: Callable[[ChatController, str], None]
    suggest: Callable[[ChatController, str], Sequence[Suggestion]] | None = None

    @property
    def usage(self) -> str:
        return f"/{self.name} {self.arguments}".strip()

    @property
    def needs_argument(self) -> bool:
        return bool(self.arguments) and not self.arguments.startswith("[")

    def run(self, controller: ChatController, argument: str = "") -> None:
        if argument and not self.arguments:
            raise KvchatError(
                f"/{self.name} takes nothing after it.",
                "To send this as a message, start it with //.",
            )
        if self.needs_argument and not argument:
            raise KvchatError(f"/{self.name} needs more.", f"Type {self.usage}.")
        self.handler(controller, argument)


def _show_help(controller: ChatController, argument: str) -> None:
    sections = [
        (title, [(command.usage, command.summary.replace("`", "")) for command in commands])
        for title, commands in GROUPS.items()
    ]
    if own := describe_prompts(controller, prompt_names(controller)):
        sections.append(("Your prompts", [(each.label, each.detail) for each in own]))
    interface.show_help(controller, sections)


_SWITCH = arguments.words("on", "off")
GROUPS: dict[str, list[Command]] = {
    "Messages": [
        Command("tree", "", "Show every branch, and go on from any", messages.tree),
        Command(
            "retry",
            "[MODEL]",
            "Ask for another reply, or another model's, as a branch",
            messages.retry,
            arguments.models,
        ),
        Command(
            "alternatives",
            "[N]",
            "Write N more replies, and pick one side by side",
            branches.alternatives,
        ),
        Command(
            "btw", "QUESTION", "Ask a side question, which the chat goes on without", branches.btw
        ),
        Command("continue", "", "Continue a reply that was cut off", messages.extend),
        Command("answer", "", "End the reasoning, and get the answer now", messages.answer),
        Command(
            "edit",
            "[reply]",
            "Edit your last message, or the reply, as a branch",
            messages.edit,
            arguments.words("reply"),
        ),
        Command(
            "copy",
            "[code|N]",
            "Copy the last reply, or one of its code blocks",
            messages.copy,
            arguments.words("code"),
        ),
        Command(
            "write",
            "[N] [PATH]",
            "Write a code block to a file, after showing the difference",
            write.write,
            arguments.write_targets,
        ),
        Command("label", "[TEXT]", "Label the last message, to find it in /tree", messages.label),
        Command(
            "attach",
            "[PATH]",
            "Attach a file, folder, glob or address; alone, detach all",
            files.attach,
            arguments.attachments,
        ),
        Command("detach", "[NAME]", "Take an attachment off the message", files.detach),
        Command(
            "changes",
            "",
            "Leave changed files out of the message, or put them back",
            changes.toggle_changes,
        ),
        Command("paste", "", "Attach the image on the clipboard", files.paste),
        Command("compact", "[INSTRUCTIONS]", "Summarise older turns to make room", compact.compact),
    ],
    "Chats": [
        Command("new", "", "Start a new chat", chats.new),
        Command(
            "afresh", "", "Start a new chat from this one's current files", changes.start_afresh
        ),
        Command("resume", "[WORDS]", "Choose a chat, or search every message", chats.pick_chat),
        Command("fork", "", "Copy this branch into a new chat", chats.fork),
        Command("rename", "[TITLE]", "Rename this chat", chats.rename),
        Command("pin", "", "Pin this chat to the top of the list, or unpin it", chats.pin),
        Command("delete", "", "Delete this chat", chats.delete),
        Command(
            "undo",
            "[import]",
            "Take back the last /write or deletion, or an import",
            chats.undo,
            arguments.words("import"),
        ),
        Command(
            "import",
            "FILE",
            "Import chats from a file, a folder or a zip",
            files.import_chats,
            arguments.paths,
        ),
        Command(
            "export",
            "[FORMAT] [FILE]",
            "Save as markdown, html, json, openai or bundle",
            files.export,
            arguments.export_targets,
        ),
    ],
    "Model": [
        Command("model", "[NAME]", "Switch model", models.model, arguments.models),
        Command("system", "[TEXT]", "Set or edit the system prompt", settings.system),
        Command(
            "preset",
            "[NAME|save NAME]",
            "Apply a preset, or save these settings as one",
            settings.preset,
            arguments.presets,
        ),
        Command(
            "set",
            "[NAME [VALUE]]",
            "Show or change a setting; `default` clears it",
            settings.set_value,
            arguments.setting_names,
        ),
        Command(
            "think",
            "[on|off|EFFORT]",
            "Turn reasoning on or off, or make it low, medium or high",
            settings.think,
            arguments.words("on", "off", "low", "medium", "high"),
        ),
        Command(
            "tools",
            "[SETS|off|refresh]",
            "Choose the tools that the model may call",
            tools.tools,
            arguments.tool_sets,
        ),
    ],
    "Cache": [
        Command("stats", "", "Plot what each turn reused and how long it took", reports.stats),
        Command("cache", "", "Show the cache's size by chat, and what it saved", reports.cache),
        Command(
            "replay",
            "[MODEL]",
            "Ask every message again and compare the replies",
            reports.replay,
            arguments.models,
        ),
        Command(
            "background",
            "[on|off]",
            "Turn warming and reading ahead on or off",
            settings.background,
            _SWITCH,
        ),
    ],
    "Interface": [
        Command("theme", "[NAME]", "Change the colours", interface.theme, arguments.themes),
        Command(
            "counts", "[on|off]", "Show or hide the counts under replies", settings.counts, _SWITCH
        ),
        Command("editor", "", "Write the message in $EDITOR", interface.external_editor),
        Command("help", "", "List the commands and keys", _show_help),
        Command("quit", "", "Quit", interface.leave),
    ],
}
COMMANDS = {command.name: command for group in GROUPS.values() for command in group}
_ALIASES = {"exit": "quit", "clear": "new", "search": "resume"}
# Even with no argument these change the chat or a file. /write would take the next pasted lines
# for a file's name and for consent.
_NEVER_HARMLESS = ("delete", "attach", "compact", "write", "undo")


def parse(text: str, prompts: Collection[str] = ()) -> tuple[str, str] | None:
    """The name and argument of a typed command or prompt, or None for a message."""
    if not (typed := _TYPED.fullmatch(text.rstrip())):
        return None
    name = typed[1].lower()
    return (name, typed[2] or "") if name in prompts or _LIKE_A_COMMAND.fullmatch(name) else None


def prompt_names(controller: ChatController | None) -> list[str]:
    """The user's own prompts. A command keeps its name, so a file can never change what it does."""
    files = prompt_files(controller.workspace.home) if controller else {}
    return [name for name in files if not is_built_in(name)]


def is_built_in(name: str) -> bool:
    return _ALIASES.get(name, name) in COMMANDS


def is_harmless(name: str, argument: str) -> bool:
    """Whether a command may run although it could be a pasted line.

    An argument can name a file, an address or a program, so none that has one is harmless.
    """
    return not argument and _ALIASES.get(name, name) not in _NEVER_HARMLESS


def find(name: str, prompts: Collection[str] = ()) -> Command:
    if command := COMMANDS.get(_ALIASES.get(name, name)):
        return command
    from difflib import get_close_matches

    close = get_close_matches(name, [*COMMANDS, *prompts], n=1)
    hint = f"Did you mean /{close[0]}?" if close else "/help lists them."
    raise KvchatError(
        f"There is no command /{name}.", f"{hint} To send this as a message, start it with //."
    )
