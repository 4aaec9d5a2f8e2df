"""`kvchat list`, `show`, `search`, `delete` and `recover`."""

import shutil
import sys
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from kvchat.backend.home import Home
from kvchat.sessions.chat.filters import ChatFilter
from kvchat.sessions.chat.records import OWN_SOURCE, ChatRecord, ChatSummary, Message, SearchHit
from kvchat.sessions.chat.tree import Tree
from kvchat.sessions.exchange.exporters.text import local_time, remarks
from kvchat.tui.cli.options import json_option, yes_option
from kvchat.tui.cli.output import confirmed, for_stdout, note, print_json, styled, write
from kvchat.tui.printable import one_line
from kvchat.tui.wording import attachment_size, counted

if TYPE_CHECKING:
    from kvchat.sessions.store.chats import Store

_MOST_NAMED = 10
_SPEAKERS = {"user": "you", "assistant": "ai"}


def _open_store() -> "Store":
    # Loaded late: `kvchat --help` imports this module, and needs no database.
    from kvchat.sessions.store.chats import Store

    return Store(Home.locate())


def _quiet(text: str) -> str:
    return styled(text, dim=True)


@click.command("list")
@click.option(
    "--source", metavar="NAME", help="Only chats from this tool, such as chatgpt or kvchat."
)
@click.option("--model", metavar="NAME", help="Only chats with a model whose name holds this.")
@click.option("--since", metavar="DATE", help="Last used then or later: 2025, 2025-03-14, 7d.")
@click.option("--until", metavar="DATE", help="Last used then or earlier.")
@click.option(
    "--limit", type=click.IntRange(1, 1_000_000_000), metavar="N", help="Most chats to list."
)
@click.option("--ids", "ids_only", is_flag=True, help="Print only the ids, as `delete` takes them.")
@json_option
def list_chats(limit: int | None, ids_only: bool, as_json: bool, **filters: str | None) -> None:
    """List the chats: pinned ones (*) first, then the newest, then undated imports."""
    # An unset shell variable must not select every chat for `delete`.
    if empty := [name for name, value in filters.items() if value == ""]:
        raise click.UsageError(f"--{empty[0]} needs a value.")
    if ids_only and as_json:
        raise click.UsageError("Give --ids or --json, not both.")
    with _open_store() as store:
        found = store.list_chats(ChatFilter(**filters), limit and limit + 1)
        sources = [] if found else store.sources()
    chats = found[:limit]
    if as_json:
        print_json([asdict(chat) for chat in chats])
        return
    for chat in chats:
        write(chat.id if ids_only else _listed(chat))
    if len(found) > len(chats) and not ids_only:
        note(f"There are more. Raise --limit to see past the first {limit:,}.", dim=True)
    elif sources:
        known = f" The sources here are {', '.join(sources)}." if filters["source"] else ""
        note(f"No chat matches.{known}")
    elif not chats:
        note("There are no chats yet. Start one with `kvchat`, or use `kvchat import`.")


def _listed(chat: ChatSummary) -> str:
    count = f"{chat.message_count:>5,} message{' ' if chat.message_count == 1 else 's'}"
    about = _quiet(f"{local_time(chat.updated_at):<16} {count}")
    source = "" if chat.source == OWN_SOURCE else _quiet(f"  [{chat.source}]")
    return (
        f"{chat.id}  {about} {'*' if chat.pinned else ' '} {for_stdout(_title(chat.title))}{source}"
    )


def _title(title: str) -> str:
    """On one line, but not yet made safe for a terminal."""
    return " ".join(title.split()) or "Untitled"


@click.command()
@click.argument("chat")
@click.option("--all", "every_branch", is_flag=True, help="Every branch, with the messages' ids.")
@json_option
def show(chat: str, every_branch: bool, as_json: bool) -> None:
    """Print a chat's active path. With --json, every branch."""
    with _open_store() as store:
        record = store.load(store.find(chat))
    if as_json:
        from kvchat.sessions.exchange.importers.native import to_document

        print_json(to_document(record))
        return
    write(f"{styled(_title(record.chat.title), bold=True)}  {_quiet(record.chat.id)}")
    if system := record.chat.settings.system:
        write(f"\n{styled('system', bold=True)}\n{for_stdout(system)}")
    for message, place in _every_branch(record) if every_branch else _active_path(record):
        speaker = styled(_SPEAKERS.get(message.role, message.role), bold=True)
        about = one_line(" · ".join(place + remarks(message)))
        write(f"\n{speaker}  {_quiet(about)}" if about else f"\n{speaker}")
        for part in _body(message):
            write(part)


def _active_path(record: ChatRecord) -> Iterator[tuple[Message, list[str]]]:
    tree = Tree(record.messages)
    for message in tree.path(record.chat.active_message_id):
        siblings = [sibling.id for sibling in tree.branches(message.id)]
        branch = f"branch {siblings.index(message.id) + 1} of {len(siblings)}"
        yield message, [branch] if siblings[1:] else []


def _every_branch(record: ChatRecord) -> Iterator[tuple[Message, list[str]]]:
    """Depth first. A message that does not follow the one above it names its parent."""
    tree, above = Tree(record.messages), None
    stack = tree.children(None)[::-1]
    while stack:
        message = stack.pop()
        place = [message.id]
        if message.parent_id != above:
            place.append(f"branches from {message.parent_id or 'root'}")
        if message.id == record.chat.active_message_id:
            place.append("active")
        yield message, place
        above = message.id
        stack += tree.children(message.id)[::-1]


def _body(message: Message) -> Iterator[str]:
    if message.reasoning:
        yield _quiet(f"[reasoning, {len(message.reasoning):,} characters]")
    for file in message.attachments:
        yield _quiet(f"[attached {one_line(file.name)}, {attachment_size(file)}]")
    if message.text:
        yield for_stdout(message.text).rstrip("\n")
    for call in message.tool_calls:
        arguments = call.arguments[:200] + "…" * (len(call.arguments) > 200)
        yield _quiet(f"[calls {one_line(f'{call.name} {arguments}')}]")


# Words may start with a dash, and "-help" must not be read as -h.
@click.command(context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]})
@click.argument("words", nargs=-1, required=True)
@click.option(
    "--limit",
    type=click.IntRange(1, 1_000_000),
    default=50,
    metavar="N",
    help="Most messages to list.",
)
@json_option
def search(words: tuple[str, ...], limit: int, as_json: bool) -> None:
    """Find the messages, on any branch, that hold all the words."""
    if words == ("-h",):
        click.echo(click.get_current_context().get_help())
        return
    with _open_store() as store:
        hits = store.search(" ".join(words), limit + 1)
    if as_json:
        print_json([asdict(hit) for hit in hits[:limit]])
        return
    chats: dict[str, list[SearchHit]] = {}
    for hit in hits[:limit]:
        chats.setdefault(hit.chat_id, []).append(hit)
    for chat_id, found in chats.items():
        write(f"{chat_id}  {styled(_title(found[0].title), bold=True)}")
        for hit in found:
            about = _quiet(f"{hit.message_id} {_SPEAKERS.get(hit.role, hit.role):<4}")
            write(f"  {about} {_marked(hit)}")
    if not hits:
        note("No message holds all of these words.")
    elif hits[limit:]:
        note(f"These are the latest {limit:,}. Add words, or raise --limit.")


def _marked(hit: SearchHit) -> str:
    """The snippet with its matches in bold, cut to fit a terminal's line."""
    room = max(40, shutil.get_terminal_size().columns - 21) if sys.stdout.isatty() else None
    snippet, pieces, position = hit.snippet[:room], [], 0
    for start, end in hit.matches:
        pieces.append(for_stdout(snippet[position:start]))
        pieces.append(styled(snippet[start:end], bold=True, underline=True))
        position = end
    return "".join(pieces) + for_stdout(snippet[position:])


@click.command()
@click.argument("chats", nargs=-1, required=True, metavar="CHAT...")
@yes_option
def delete(chats: tuple[str, ...], yes: bool) -> None:
    """Delete chats for good, with their checkpoints and their copies in the backups.

    If one of them cannot be found or deleted, none is.
    """
    from kvchat.sessions.workspace import Workspace

    with Workspace() as workspace:
        store = workspace.store
        stored = store.chat_ids()
        ids = list(dict.fromkeys(each if each in stored else store.find(each) for each in chats))
        names = [
            one_line(f"“{_title(store.chat(each).title)}” ({each})") for each in ids[:_MOST_NAMED]
        ]
        what = counted(len(ids), "chat") if ids[1:] else names[0]
        listed = [*names, "…"] if ids[_MOST_NAMED:] else names if ids[1:] else []
        if not (yes or confirmed("\n".join([*listed, f"Delete {what}?"]))):
            note("Nothing was deleted.")
            return
        workspace.delete_chats(ids)
        store.scrub()
    note(f"Deleted {what}.")


@click.command()
def recover() -> None:
    """Restore a damaged chat database from its last backup. Close other kvchats first."""
    from kvchat.sessions.store import recovery

    done = recovery.recover(Home.locate())
    if done is None:
        note("The chat database is sound. Nothing was changed.")
        return
    if done.backup_time is None:
        note("There was no sound backup to restore.")
    else:
        note(f"Restored the backup of {local_time(done.backup_time)}.")
    note(f"Messages rescued from the damaged file: {done.salvaged:,}. Chats now: {done.chats:,}.")
    if done.damaged is not None:
        note(f"The damaged file is kept as {done.damaged}.")
        note("Deleting a chat does not reach that file, so remove it when you no longer need it.")
