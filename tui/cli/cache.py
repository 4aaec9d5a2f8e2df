"""`kvchat cache` and `kvchat warm`."""

from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from kvchat.backend.cache_policy import PILE_GROUP
from kvchat.backend.errors import KvchatError
from kvchat.backend.home import Home
from kvchat.backend.units import format_bytes, format_seconds
from kvchat.sessions.settings.chat_settings import ChatSettings
from kvchat.sessions.settings.config import load_config
from kvchat.tui.cli.options import chat_options, json_option
from kvchat.tui.cli.output import Progress, print_json, print_table, say

if TYPE_CHECKING:
    from kvchat.backend.checkpoints.store import CheckpointStore


@click.group(invoke_without_command=True)
@json_option
@click.pass_context
def cache(context: click.Context, as_json: bool) -> None:
    """Show what the checkpoints take on disk, and what they have saved."""
    if context.invoked_subcommand:
        return
    stats = _store().stats()
    deduplicated = max(stats.state_bytes - stats.bytes, 0)
    served_count = stats.checkpoints_by_group.get("served", 0)
    pile_count = stats.checkpoints_by_group.get(PILE_GROUP, 0)
    if as_json:
        fields = asdict(stats) | {"path": str(stats.path), "served_checkpoints": served_count}
        del fields["checkpoints_by_group"], fields["usage"]
        print_json(fields | {"each_checkpoints": pile_count, "deduplicated_bytes": deduplicated})
        return
    saved = f"{stats.tokens_saved:,} tokens not read again"
    if stats.seconds_saved:
        saved += f", about {format_seconds(stats.seconds_saved)} of waiting"
    served = f", {served_count:,} of them for `kvchat serve`" if served_count else ""
    piles = f", {pile_count:,} of them for `kvchat ask --each`" if pile_count else ""
    print_table(
        [
            ("folder", str(stats.path)),
            ("size", f"{format_bytes(stats.bytes)} of a {format_bytes(stats.budget)} budget"),
            ("checkpoints", f"{stats.checkpoints:,}{served}{piles}"),
            ("deduplication", f"saved {format_bytes(deduplicated)}"),
            ("so far", saved),
        ]
    )


@cache.command()
@click.option("--each", "only_piles", is_flag=True, help="Only those of `kvchat ask --each`.")
def clear(only_piles: bool) -> None:
    """Delete every checkpoint. Chats stay, and are read again when they are next used."""
    store = _store()
    size = store.stats().bytes
    if only_piles:
        store.release(dict.fromkeys(store.boundary_index.owners(PILE_GROUP)))
        size = max(size - store.stats().bytes, 0)
    else:
        store.clear()
    say(f"Freed {format_bytes(size)}.")


@click.command()
@click.argument("chat")
@json_option
@chat_options
def warm(chat: str, as_json: bool, settings: ChatSettings) -> None:
    """Read a chat now, so that going on or branching later is instant."""
    from kvchat.sessions.workspace import Workspace

    with Workspace() as workspace, Progress() as progress:
        conversation = workspace.open_chat(chat, settings)
        result = conversation.warm(progress)
        progress.clear()
        if result.problem and not result.checkpoints:
            raise KvchatError(
                f"No checkpoint could be made: {result.problem}.", "`kvchat doctor` tells more."
            )
        if as_json:
            print_json(
                {
                    "chat_id": conversation.chat.id,
                    "tokens": result.tokens,
                    "evaluated_tokens": result.evaluated,
                    "checkpoints": result.checkpoints,
                    "warning": result.problem,
                }
            )
            return
        say(f"Read {result.evaluated:,} tokens. The chat has {result.checkpoints:,} checkpoints.")
        if result.problem:
            say(f"Its end has none: {result.problem}.")


def _store() -> "CheckpointStore":
    from kvchat.backend.checkpoints.store import CheckpointStore

    home = Home.locate()
    return CheckpointStore(home, load_config(home).cache)
