"""`kvchat models`: list, download and delete."""

from collections.abc import Sequence
from dataclasses import asdict

import click

from kvchat.backend.home import Home
from kvchat.backend.models.catalogue import CatalogueEntry, load_catalogue
from kvchat.backend.models.discover import LocalModel, find_models
from kvchat.backend.models.header import read_header
from kvchat.backend.models.library import list_downloads
from kvchat.backend.models.removal import remove_model
from kvchat.backend.models.resolve import local_model, resolve_model
from kvchat.backend.units import format_bytes
from kvchat.sessions.settings.config import load_config
from kvchat.tui.cli.options import json_option
from kvchat.tui.cli.output import Progress, note, print_json, say
from kvchat.tui.printable import printable

# One long path should not push every other row off the screen.
_WIDEST_NAME = 52

Row = tuple[str, int, str]


def _complete_catalogue(context: click.Context, parameter: click.Parameter, text: str) -> list[str]:
    return [entry.name for entry in load_catalogue() if entry.name.startswith(text)]


def _complete_downloads(context: click.Context, parameter: click.Parameter, text: str) -> list[str]:
    own = (model.name for model in find_models(Home.locate()) if model.source == "kvchat")
    return [name for name in own if name.startswith(text)]


@click.group("models", invoke_without_command=True)
@json_option
@click.pass_context
def models(context: click.Context, /, as_json: bool) -> None:
    """List the models on this machine and in the catalogue."""
    if context.invoked_subcommand is not None:
        if as_json:
            raise click.UsageError("--json goes with `kvchat models` alone.")
        return
    from kvchat.backend.gpu.detect import recommended_model

    home = Home.locate()
    local = find_models(home, load_config(home).models.folders)
    offered = [entry for entry in load_catalogue() if not local_model(home, entry.name)]
    if as_json:
        print_json(_as_json(home, local, offered, recommended_model()))
    else:
        _print_tables(home, local, offered, recommended_model())


@models.command("pull")
@click.argument("name", shell_complete=_complete_catalogue)
def pull(name: str) -> None:
    """Download a model and print its path.

    NAME is a catalogue name, owner/repo, owner/repo:quant or owner/repo/file.gguf. An interrupted
    download goes on from where it stopped.
    """
    with Progress() as progress:
        path = resolve_model(Home.locate(), name, progress)
    read_header(path)
    note(f"Ready. Chat with it: kvchat --model {name}")
    say(str(path))


@models.command("rm")
@click.argument("name", shell_complete=_complete_downloads)
def rm(name: str) -> None:
    """Delete a model that kvchat downloaded."""
    with Progress() as progress:
        freed = remove_model(Home.locate(), name, progress)
    say(f"Deleted {name} and freed {format_bytes(freed)}.")


def _as_json(
    home: Home, local: Sequence[LocalModel], offered: Sequence[CatalogueEntry], best: CatalogueEntry
) -> list[dict[str, object]]:
    best_path = local_model(home, best.name)
    here = [
        asdict(model) | {"path": str(model.path), "recommended": model.path == best_path}
        for model in local
    ]
    return here + [
        {name: getattr(entry, name) for name in ("name", "repository", "file", "bytes", "note")}
        | {"path": None, "source": "catalogue", "recommended": entry == best}
        for entry in offered
    ]


def _print_tables(
    home: Home, local: Sequence[LocalModel], offered: Sequence[CatalogueEntry], best: CatalogueEntry
) -> None:
    best_path = local_model(home, best.name)
    tables: dict[str, list[Row]] = {
        "On this machine (kvchat --model NAME)": [
            (model.name, model.bytes, _marked(model.source, model.path == best_path))
            for model in local
        ],
        "Unfinished (kvchat models pull NAME, or rm NAME)": [
            (str(download.name), download.bytes_on_disk(), "so far")
            for download in list_downloads(home)
            if not download.finished
        ],
        "To download (kvchat models pull NAME)": [
            (entry.name, entry.download_bytes, _marked(entry.note, entry == best))
            for entry in offered
        ],
    }
    say("\n\n".join(_table(title, rows) for title, rows in tables.items() if rows))


def _marked(remark: str, recommended: bool) -> str:
    return f"{remark} (recommended)" if recommended else remark


def _table(title: str, rows: Sequence[Row]) -> str:
    width = min(max(len(name) for name, _, _ in rows), _WIDEST_NAME)
    lines = (
        f"  {printable(name):<{width}}  {format_bytes(size):>8}  {remark}"
        for name, size, remark in rows
    )
    return "\n".join([title, *lines])
