"""Write the parts of the manual that come from the code: commands, keys and settings."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import Field, fields
from pathlib import Path
from typing import Any

import click

from kvchat.sessions.settings.chat_settings import ChatSettings
from kvchat.sessions.settings.config import NAMED_SECTIONS, SECTIONS
from kvchat.tui.cli.main import kvchat
from kvchat.tui.commands.registry import GROUPS
from kvchat.tui.keys import key_sections

DOCS = Path(__file__).resolve().parent.parent / "docs"
_SETTINGS_BLOCK = re.compile(r"(<!-- settings: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
# The page says once which commands have this option.
_JSON_HELP = "Print the result as JSON."
_COMMANDS_PAGE = """\
# Commands and keys

<!-- Written by scripts/reference.py from the code. Change the code, then run it. -->

## Slash commands

Type these in the editor, or find them in the palette (Ctrl+P). To send a message that starts like
a command, start it with `//`.

{slash}

## Keys

Remap a key by its id under `[keys]` in [config.toml](configuration.md#keys).

{keys}

## Command line

CHAT and MESSAGE accept a unique prefix of an id, and CHAT also `last`. Results go to stdout, and
notices to stderr. [Scripts](scripts.md#exit-status) explains the exit status. Each command under
[JSON output](json.md) also takes `--json`.

{command_line}
"""


def pages() -> dict[Path, str]:
    """What each page should hold."""
    configuration = DOCS / "configuration.md"
    return {
        DOCS / "commands.md": _COMMANDS_PAGE.format(
            slash="\n\n".join(_slash_commands()),
            keys="\n\n".join(_keys()),
            command_line="\n\n".join(_command_line(click.Context(kvchat, info_name="kvchat"))),
        ),
        configuration: _SETTINGS_BLOCK.sub(
            lambda block: f"{block[1]}{_settings(block[2])}\n{block[3]}",
            configuration.read_text(encoding="utf-8"),
        ),
    }


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    cells = ([cell.replace("|", "\\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def _slash_commands() -> Iterator[str]:
    for title, commands in GROUPS.items():
        yield _table([title, "What it does"], [(f"`{c.usage}`", c.summary) for c in commands])


def _keys() -> Iterator[str]:
    for title, bindings in key_sections().items():
        rows = [(f"`{b.key.replace(',', '` `')}`", b.description, f"`{b.id}`") for b in bindings]
        yield f"### {title}\n\n{_table(['Key', 'What it does', 'Id'], rows)}"


def _command_line(context: click.Context) -> Iterator[str]:
    command = context.command
    yield f"### {context.command_path}"
    if (pieces := command.collect_usage_pieces(context)) != ["[OPTIONS]"]:
        yield f"`{' '.join([context.command_path, *pieces])}`"
    yield from filter(None, map(_paragraph, (command.help or "").split("\n\n")))
    options = _options(context)
    of_root = _options(context.find_root())
    shared = {name: text for name, text in of_root.items() if _is_model_option(name)}
    if context.parent and shared.items() <= options.items():
        options = {name: text for name, text in options.items() if name not in shared}
        yield "It takes the [model options](#kvchat) too."
    if options:
        yield _table(["Option", "What it does"], [(f"`{n}`", text) for n, text in options.items()])
    if isinstance(command, click.Group):
        for name in command.list_commands(context):
            if (child := command.get_command(context, name)) and not child.hidden:
                yield from _command_line(click.Context(child, parent=context, info_name=name))


def _paragraph(text: str) -> str:
    """Click keeps the lines of a paragraph that starts with a backspace."""
    if "\b" in text:
        lines = [line.strip() for line in text.replace("\b", "").strip().splitlines()]
        return "\n".join(["```", *lines, "```"])
    return " ".join(text.split())


def _options(context: click.Context) -> dict[str, str]:
    options = (each for each in context.command.params if isinstance(each, click.Option))
    records = filter(None, (option.get_help_record(context) for option in options))
    return {name: text for name, text in records if text != _JSON_HELP}


def _is_model_option(option: str) -> bool:
    return not option.startswith(("-c,", "-r,", "--tools", "--allow", "--version"))


def _settings(section: str) -> str:
    kind = {"chat": ChatSettings, **SECTIONS, **NAMED_SECTIONS}[section]
    rows = [(f"`{each.name}`", _default(each), _meaning(each)) for each in fields(kind)]
    if not any(default for _, default, _ in rows):
        return _table(["Setting", "Meaning"], [(name, meaning) for name, _, meaning in rows])
    return _table(["Setting", "Default", "Meaning"], rows)


def _default(field: Field[Any]) -> str:
    value = field.default
    if value in (None, "", ()):
        return ""
    return f"`{value:g}`" if isinstance(value, float) else f"`{str(value).lower()}`"


def _meaning(field: Field[Any]) -> str:
    limits = field.metadata
    words = limits["doc"]
    if "choices" in limits:
        return f"{words} One of {', '.join(f'`{each}`' for each in limits['choices'])}."
    if "least" in limits and limits.get("most", 2**31) < 2**30:
        return f"{words} From {limits['least']} to {limits['most']}."
    return str(words)


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
