"""Options that several commands share."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from kvchat.backend.errors import ConfigError, KvchatError
from kvchat.sessions.settings.chat_settings import NO_TOOLS, ChatSettings
from kvchat.sessions.settings.validation import build, unknown_name
from kvchat.tui.cli.output import note

_FLAGS = {
    "model": "MODEL",
    "mmproj": "PATH",
    "url": "URL",
    "server": "NAME",
    "slot_dir": "DIR",
    "llama_server": "PATH",
    "ctx_size": "N",
    "system": "TEXT",
    "seed": "N",
    "temperature": "X",
    "max_tokens": "N",
    "reasoning_effort": "low|medium|high",
    "thinking_budget": "N",
}
_SHORT_FLAGS = {"model": ["-m"]}
_MOST_FILE_BYTES = 10_000_000

yes_option = click.option(
    "-y", "--yes", is_flag=True, help="Do not ask first. Scripts are never asked."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


def _names(values: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(filter(None, (name.strip() for value in values for name in value.split(","))))


def _tool_sets(values: tuple[str, ...]) -> tuple[str, ...] | None:
    """None if the flag is not given, which leaves a chat the tools that it has."""
    return tuple(name for name in _names(values) if name not in NO_TOOLS) if values else None


tools_option = click.option(
    "--tools",
    "tool_sets",
    multiple=True,
    metavar="SET[,SET]",
    callback=lambda context, option, values: _tool_sets(values),
    help="Servers of mcp.json, the built-in `files`, or `none`. The chat remembers them.",
)
allow_option = click.option(
    "--allow",
    multiple=True,
    metavar="NAME[,NAME]",
    callback=lambda context, option, values: _names(values),
    help="Sets or tools that run without asking.",
)


def chat_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the flags that choose a model and its settings. They arrive as `settings`."""

    @functools.wraps(command)
    def with_settings(*args: object, **options: Any) -> None:
        flags = {name: options.pop(name) for name in (*_FLAGS, "exact", "thinking")}
        if system_file := options.pop("system_file"):
            if flags["system"] is not None:
                raise click.UsageError("Use --system or --system-file, not both.")
            flags["system"] = read_option_file(system_file, "--system-file").strip()
        given = _assignments(options.pop("assignments"))
        given |= {name: value for name, value in flags.items() if value is not None}
        # A chat remembers these, and may be continued from another folder. A model's name
        # is left to `with_model_path`, which knows whether the chat runs on a server.
        for name in given.keys() & {"mmproj", "slot_dir", "llama_server"}:
            if given[name] and (path := Path(str(given[name])).expanduser()).exists():
                given[name] = str(path.absolute())
        try:
            settings = build(ChatSettings, given)
        except ConfigError as error:
            raise click.UsageError(str(error)) from error
        if (preset := options.pop("preset")) is not None:
            settings = settings.over(_preset(preset))
        command(*args, settings=settings, **options)

    docs = {field.name: field.metadata["doc"].replace("`", "") for field in fields(ChatSettings)}
    options = [
        click.option(
            *_SHORT_FLAGS.get(name, ()),
            f"--{name.replace('_', '-')}",
            metavar=metavar,
            help=docs[name],
        )
        for name, metavar in _FLAGS.items()
    ]
    options.append(click.option("--exact/--no-exact", default=None, help=docs["exact"]))
    options.append(
        click.option("--think/--no-think", "thinking", default=None, help=docs["thinking"])
    )
    options += [
        click.option(
            "--system-file",
            type=click.Path(path_type=Path),
            metavar="FILE",
            help="Read the system prompt from this file.",
        ),
        click.option("--preset", metavar="NAME", help="Start from a preset. Other flags beat it."),
        click.option(
            "--set",
            "assignments",
            multiple=True,
            metavar="NAME=VALUE",
            help="Any chat setting, such as top_k=20. May be repeated.",
        ),
    ]
    decorated: Callable[..., None] = with_settings
    for option in reversed(options):
        decorated = option(decorated)
    return decorated


def read_option_file(path: Path, flag: str) -> str:
    """Its text. It may be a pipe, as a shell's `<(command)` is."""
    from kvchat.sessions.decoding import decode_text

    try:
        with path.expanduser().open("rb") as file:
            raw = file.read(_MOST_FILE_BYTES + 1)
    except OSError as error:
        raise KvchatError(
            f"Cannot read {path}: {error.strerror}.", f"Give {flag} a file."
        ) from error
    if len(raw) > _MOST_FILE_BYTES:
        raise KvchatError(f"{path} is over the limit of 10 MB.", f"Give {flag} a smaller file.")
    text, encoding, _ = decode_text(raw, str(path))
    if encoding:
        note(f"{path} was read as {encoding}.")
    return text


def _assignments(typed: Sequence[str]) -> dict[str, object]:
    values: dict[str, object] = {}
    for name, equals, value in (each.partition("=") for each in typed):
        if not equals:
            raise click.UsageError("--set takes NAME=VALUE, such as top_k=20.")
        values[name.strip().lower().replace("-", "_")] = value
    return values


def _preset(name: str) -> ChatSettings:
    from kvchat.backend.home import Home
    from kvchat.sessions.settings.config import load_config

    if name not in (presets := load_config(Home.locate()).presets):
        raise click.UsageError(str(unknown_name(name, presets, "preset")))
    return presets[name]
