"""What `kvchat ask` gives the model besides TEXT: attachments, piped input, a schema and tools."""

import json
import os
import select
import stat
import sys
import threading
from collections.abc import Callable, Sequence
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING

import click

from kvchat.backend.errors import KvchatError
from kvchat.backend.home import Home
from kvchat.sessions.chat.events import Listener
from kvchat.sessions.chat.records import Attachment
from kvchat.sessions.errors import InputError
from kvchat.tui.cli.options import read_option_file
from kvchat.tui.cli.output import note
from kvchat.tui.wording import material_facts

if TYPE_CHECKING:
    from kvchat.sessions.attachments.changes import FileChanges
    from kvchat.sessions.attachments.material import Material
    from kvchat.sessions.attachments.piles import PileFile
    from kvchat.sessions.conversation.conversation import Conversation

_MAX_PIPED_BYTES = 80_000_000
_SOCKET_WAIT_SECONDS = 3
_SILENT_SECONDS = 2.0
# Joins the paths that follow one `--attach` or `--each`. No argument can hold this character.
_SEPARATOR = "\0"
_PIPED = "-"
_WAITING = "Waiting for piped input to end. To leave stdin alone, pass --no-stdin."


class AttachingCommand(click.Command):
    """Lets `--attach` and `--each` take all the paths that a shell made of an unquoted glob."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        kept: list[str] = []
        # For each use of these options, the paths that follow its own value.
        following: dict[str, list[list[str]]] = {"--attach": [], "--each": []}
        rest = list(args)
        while rest and rest[0] != "--":
            kept.append(rest.pop(0))
            option, has_value, _ = kept[-1].partition("=")
            if len(kept) > 1 and kept[-2] in following:
                count = _count_paths(rest)
                following[kept[-2]].append(rest[:count])
                del rest[:count]
            elif has_value and option in following:
                following[option].append([])
        unparsed = super().parse_args(ctx, kept + rest)
        for option, paths in following.items():
            values = zip(ctx.params.get(option[2:]) or (), paths, strict=False)
            ctx.params[option[2:]] = tuple(
                _SEPARATOR.join([first, *more]) for first, more in values
            )
        return unparsed


def _count_paths(following: list[str]) -> int:
    """How many of these are more attachments, and not the start of an unquoted question."""
    paths = list(takewhile(lambda word: word[:1] != "-" and os.path.lexists(word), following))
    after = following[len(paths) : len(paths) + 1]
    if after and " " not in after[0] and not after[0].startswith("-"):
        # In `--attach a.py tests pass?`, the word is not the folder that it happens to name.
        while paths and paths[-1].isalpha():
            paths.pop()
    return len(paths)


def read_materials(
    sources: Sequence[str], changes: Callable[[], "FileChanges"] | None = None
) -> tuple[list["Material"], tuple[Attachment, ...]]:
    """What each source gave, and the attachments of them all.

    `changes` are those of the chat's files. With them, a source may name what has been deleted.
    """
    if not sources:
        return [], ()
    from kvchat.sessions.attachments.material import attachments_of, read_expanded

    materials = []
    piped_positions = []
    for source in dict.fromkeys(sources):
        first, *more = source.split(_SEPARATOR)
        if more and first != _PIPED and os.path.lexists(first):
            materials.append(read_expanded([first, *more]))
            continue
        if first == _PIPED:
            piped_positions.append(len(materials))
        else:
            materials.append(_read_source(first, changes))
        if more:
            materials.append(read_expanded(more))
    # A pipe can be read only once, so that waits until every path has proved readable.
    if piped_positions:
        materials.insert(piped_positions[0], _read_piped_material())
    return materials, attachments_of(materials)


def _read_source(source: str, changes: Callable[[], "FileChanges"] | None) -> "Material":
    from kvchat.sessions.attachments.material import Material, read_material

    try:
        return read_material(source)
    except InputError:
        if changes and (losses := changes().losses_in(source)):
            return Material(source, losses)
        raise


def is_piped_attached(sources: Sequence[str]) -> bool:
    return any(source.partition(_SEPARATOR)[0] == _PIPED for source in sources)


def list_each(source: str) -> list["PileFile"]:
    from kvchat.sessions.attachments.piles import list_pile

    return list_pile(source.split(_SEPARATOR))


def _read_piped_material() -> "Material":
    from kvchat.sessions.attachments.files import parts_of_bytes
    from kvchat.sessions.attachments.material import Material

    if not (raw := _read_pipe(optional=False)):
        raise KvchatError("Nothing was piped in for --attach -.", "Pipe a command's output in.")
    return Material("stdin", parts_of_bytes(raw, "stdin"))


def print_costs(
    conversation: "Conversation", materials: Sequence["Material"], after: str | None = None
) -> None:
    """`after` is the message that the one with these materials follows."""
    for material in materials:
        sent = conversation.files.only_changes(material.attachments, after)
        facts = material_facts(material, sent, *conversation.count_attached(sent))
        note(f"{material.name}: {', '.join(facts)}")
        if material.left_out_summary:
            note(f"  left out: {material.left_out_summary}")


def apply_tool_flags(
    conversation: "Conversation",
    tool_sets: Sequence[str] | None,
    allow: Sequence[str],
    listener: Listener,
) -> None:
    """`tool_sets` is None without --tools, which leaves the chat the tools that it has."""
    if tool_sets is not None:
        conversation.tools.use(*tool_sets, listener=listener)
    if allow:
        conversation.tools.allow(*allow)


def expand_prompt(name: str, words: Sequence[str]) -> str:
    """The user's prompt, filled in with `words`. One quoted argument is split into its words."""
    from kvchat.sessions.settings.prompts import load_prompt, word_spans

    arguments = " ".join(words)
    if len(words) == 1:
        words = [arguments[start:end] for start, end in word_spans(arguments)]
    return load_prompt(Home.locate(), name).expand(arguments, words)


def read_schema(path: Path | None) -> dict[str, object] | None:
    if path is None:
        return None
    from kvchat.sessions.conversation.schemas import checked_schema

    try:
        schema = json.loads(read_option_file(path, "--schema"))
    except (ValueError, RecursionError) as error:
        raise KvchatError(f"{path} is not JSON: {error}.", "Correct the schema.") from error
    if not isinstance(schema, dict):
        raise KvchatError(f"{path} is not a JSON object.", 'Start it like {"type": "array"}.')
    return checked_schema(schema)


def _read_pipe(optional: bool) -> bytes:
    if sys.stdin is None or sys.stdin.isatty() or (optional and not _has_input()):
        return b""
    telling = threading.Timer(_SILENT_SECONDS, note, [_WAITING])
    telling.start()
    try:
        raw = sys.stdin.buffer.read(_MAX_PIPED_BYTES + 1)
    finally:
        telling.cancel()
    if len(raw) > _MAX_PIPED_BYTES:
        raise KvchatError("The piped input is over the limit of 80 MB.", "Send it in parts.")
    return raw


def read_piped(optional: bool) -> str:
    if not (raw := _read_pipe(optional)):
        return ""
    from kvchat.sessions.decoding import decode_exactly

    # A message has no label that could name its line ends, so it keeps them.
    piped, encoding, _ = decode_exactly(raw, "The piped input")
    if encoding:
        note(f"The piped input was read as {encoding}.")
    return piped.rstrip("\r\n")


def _has_input() -> bool:
    """A pipe is always waited for. A socket is often just a parent's idle stdin."""
    try:
        if not stat.S_ISSOCK(os.fstat(sys.stdin.fileno()).st_mode):
            return True
        return bool(select.select([sys.stdin], [], [], _SOCKET_WAIT_SECONDS)[0])
    except (OSError, ValueError):
        return True
