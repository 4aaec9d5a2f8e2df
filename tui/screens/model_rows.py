"""What the model screen offers on this machine, in words for someone new to local models."""

import glob
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from kvchat.backend.errors import ModelError
from kvchat.backend.events import ignore
from kvchat.backend.gpu import detect, install
from kvchat.backend.home import Home
from kvchat.backend.models import catalogue, resolve
from kvchat.backend.models.discover import LocalModel, find_models
from kvchat.backend.models.header import read_header
from kvchat.backend.units import format_bytes

Kind = Literal["caption", "local", "download", "typed", "gpu", "server"]


@dataclass(frozen=True)
class ModelRow:
    kind: Kind
    title: str
    name: str = ""
    bytes: int | None = None
    tag: str = ""
    remark: str = ""
    details: str = ""


@dataclass(frozen=True)
class ModelOptions:
    """The rows to offer, and the name on which the cursor opens."""

    rows: list[ModelRow]
    suggested: str
    hardware: str
    gpu_to_set_up: str | None


def find_options(home: Home, folders: Sequence[str], current: str | None) -> ModelOptions:
    """Look at the disk and the hardware, which can take a moment."""
    gpus, memory, best = detect.detect_gpus(), detect.model_memory(), detect.recommended_model()
    ram_for_experts = detect.ram_for_experts()
    in_use = resolve.local_model(home, current) if current else None
    found = find_models(home, folders)
    if current and in_use and not any(in_use.samefile(model.path) for model in found):
        found.insert(0, LocalModel(current, in_use, in_use.stat().st_size, "folder"))
    local = [_local_row(model, in_use, best.name, memory) for model in found]
    downloads = [
        _download_row(entry, current, best.name, entry.fits(memory, ram_for_experts))
        for entry in catalogue.load_catalogue()
        if resolve.local_model(home, entry.name) is None
    ]
    rows = _section("On this computer", local) + _section("To download", downloads)
    unused = install.gpu_without_engine(home)
    gpu = unused.name if unused else None
    if gpu:
        # It comes first, because the catalogue fills a small screen.
        offer = ModelRow("gpu", f"Set up your {gpu}", details=gpu_offer(gpu))
        rows = _section("Speed", [offer]) + rows
    # With no GPU, suggest the default: it is quick, and if it cannot be downloaded kvchat
    # falls back on the starter model.
    default = catalogue.default_entry()
    fresh = default if not detect.worth_using(gpus) and default.fits(memory) else best
    names = [row.name for row in (*local, *downloads) if row.tag == "in use"]
    names += [row.name for row in local if row.tag == "recommended"]
    names += [row.name for row in local if not row.tag]
    hardware = f"{gpus[0].name if gpus else 'no GPU'} · {format_bytes(memory)} for a model"
    return ModelOptions(rows, next(iter(names), fresh.name), hardware, gpu)


def with_server_models(
    options: ModelOptions, names: Sequence[str], current: str | None
) -> ModelOptions:
    """The same options below those of the chat's server."""
    details = "The server lists it, so there is nothing to download."
    rows = [
        ModelRow("server", name, name, tag="in use" * (name == current), details=details)
        for name in names
    ]
    suggested = current if current and current in names else next(iter(names), options.suggested)
    return replace(
        options, rows=_section("On the server", rows) + options.rows, suggested=suggested
    )


def gpu_offer(gpu: str) -> str:
    return (
        f"Your {gpu} can answer many times faster than the processor. kvchat needs to download "
        "an engine for it, once, into its own folder. Any chat that you already have is then "
        "read again, once."
    )


def filtered(rows: Sequence[ModelRow], text: str) -> list[ModelRow]:
    """The rows that match, and the text itself where it may name some other model."""
    if not text:
        return list(rows)
    words = text.casefold().split()
    kept = [
        row
        for row in rows
        if row.kind != "caption"
        and all(word in f"{row.title} {row.name} {row.remark}".casefold() for word in words)
    ]
    if kept and not re.search(r"[/\\:]|\.gguf$", text):
        return kept
    details = (
        "A path to a model file (.gguf), or a model on huggingface.co, written as owner/name or "
        "pasted as its address. Tab completes a path."
    )
    return [ModelRow("typed", f"Use {text}", text, details=details), *kept]


def checked_name(home: Home, typed: str) -> str:
    """A name that means the same from any folder. Raises ModelError if it names no model."""
    # A file dragged into a terminal arrives quoted, or with its spaces escaped.
    name = typed.strip("'\"")
    name = name if os.name == "nt" else name.replace("\\ ", " ")
    if resolve.local_model(home, name) is None and resolve.hub_name(name):
        return name
    if re.match("https?://", name):
        raise ModelError(
            "That is not the address of a model on huggingface.co.",
            "To chat with a running server, start kvchat with --url and its address.",
        )
    path = resolve.resolve_model(home, name, ignore)
    read_header(path)
    return str(path) if os.path.exists(os.path.expanduser(name)) else name  # noqa: PTH110, PTH111


def completions(typed: str) -> list[str]:
    """The folders and model files whose paths start with `typed`."""
    expanded = os.path.expanduser(typed)  # noqa: PTH111
    found = []
    for match in sorted(glob.glob(glob.escape(expanded) + "*")):  # noqa: PTH207
        if os.path.isdir(match):  # noqa: PTH112
            found.append(typed + match[len(expanded) :] + os.sep)
        elif match.lower().endswith(".gguf"):
            found.append(typed + match[len(expanded) :])
    return found


def _section(title: str, rows: list[ModelRow]) -> list[ModelRow]:
    return [ModelRow("caption", title), *rows, ModelRow("caption", "")] if rows else []


def _local_row(model: LocalModel, in_use: Path | None, best: str, memory: int) -> ModelRow:
    title = model.path.stem if model.name == str(model.path) else model.name
    chosen = in_use is not None and in_use.samefile(model.path)
    tag = _tag(chosen, model.name == best, model.bytes <= memory)
    remark = f"in {model.path.parent.name}" if model.source == "folder" else f"from {model.source}"
    details = f"Already here, so there is nothing to download.{_warning(tag)}\n{model.path}"
    return ModelRow("local", title, model.name, model.bytes, tag, remark, details)


def _download_row(
    entry: catalogue.CatalogueEntry, current: str | None, best: str, fits: bool
) -> ModelRow:
    tag = _tag(entry.name == current, entry.name == best, fits)
    size = entry.download_bytes
    details = (
        f"{entry.note} It is downloaded once ({format_bytes(size)}), and then works "
        f"offline.{_warning(tag)}\nhuggingface.co/{entry.repository}"
    )
    return ModelRow("download", entry.name, entry.name, size, tag, entry.note, details)


def _tag(in_use: bool, recommended: bool, fits: bool) -> str:
    if in_use or recommended:
        return "in use" if in_use else "recommended"
    return "" if fits else "too large"


def _warning(tag: str) -> str:
    return " It needs more memory than there is: it may be very slow." * (tag == "too large")
