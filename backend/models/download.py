"""From a name on the hub to a model in kvchat's library."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kvchat.backend.errors import ModelError
from kvchat.backend.events import Notice, Report
from kvchat.backend.home import Home
from kvchat.backend.models import hub
from kvchat.backend.models.catalogue import starter_entry
from kvchat.backend.models.companions import PROJECTOR, CompanionKind, named_for
from kvchat.backend.models.fetch import bytes_missing, fetch_files
from kvchat.backend.models.library import Download, draft_of, models_folder, remove
from kvchat.backend.models.naming import (
    HubName,
    choose_file,
    is_model_file,
    nearest_file,
    quant_of,
    split_parts,
)
from kvchat.backend.models.search_paths import hub_cache_copies, is_file
from kvchat.backend.models.transfers import require_room

_STARTER_SOURCES = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")


def download_model(home: Home, name: HubName, report: Report, or_nearest: bool = False) -> Path:
    """With `or_nearest`, a file that the repository no longer has gives way to the most similar."""
    file = split_parts(name.file)[0] if name.file else _choose(name)
    download = Download(home, name.repository, file)
    try:
        with download.turn(report):
            if download.finished:
                return download.path
            if download.name == starter_entry().hub_name:
                _make_starter(download, report)
            else:
                download = _download(download, report, or_nearest)
                download_companion(download, PROJECTOR, report)
    except OSError as error:
        raise ModelError(
            f"Cannot store {name} in {models_folder(home)}: {error.strerror or error}.",
            "Check the free space and permissions, then try again.",
        ) from error
    return download.path


def download_companion(download: Download, kind: CompanionKind, report: Report) -> None:
    """Fetch it if the repository has one. The model runs without it, so a failure is only told.

    The caller has the download's turn.
    """
    try:
        for name in named_for(download.file, hub.list_files(download.repository), kind)[:1]:
            if not is_file(download.folder / name):
                companion = Download(download.home, download.repository, name)
                _fetch(companion, [name], download.folder, report)
    except (ModelError, OSError) as error:
        report(Notice(f"The model's {kind.description} was not downloaded. {error}"))


def _choose(name: HubName) -> str:
    files = hub.list_files(name.repository)
    if file := choose_file(name, files):
        return file
    raise _not_among(name, files)


def _not_among(name: HubName, files: Sequence[str]) -> ModelError:
    models = list(filter(is_model_file, files))
    if not models:
        return ModelError(
            f"{name.repository} has no GGUF model, which is the format that the engine reads.",
            f"Look on the hub for a conversion, usually named "
            f"OWNER/{name.repository.partition('/')[2].removesuffix('-GGUF')}-GGUF, "
            "or make one with llama.cpp's convert_hf_to_gguf.py.",
        )
    choices = dict.fromkeys(file if name.file else quant_of(file) or file for file in models)
    return ModelError(
        f"{name.repository} has no {name.file or name.quant}.",
        f"It has: {', '.join(sorted(choices))}.",
    )


def _download(download: Download, report: Report, or_nearest: bool) -> Download:
    """Returns what was downloaded."""
    try:
        _fetch(download, split_parts(download.file), download.folder, report)
    except hub.NoSuchFile as error:
        files = hub.list_files(download.repository)
        if download.file in files:
            raise
        if not (or_nearest and (nearest := nearest_file(download.file, files))):
            raise _not_among(download.name, files) from error
        report(Notice(f"{download.repository} no longer has {download.file}. Using {nearest}."))
        download = replace(download, file=nearest, stands_for=download.file)
        _fetch(download, split_parts(nearest), download.folder, report)
    return download


def _fetch(
    download: Download, names: Sequence[str], folder: Path, report: Report, extra_bytes: int = 0
) -> None:
    files = [hub.describe_file(download.repository, name) for name in names]
    needed = bytes_missing(files, folder) + extra_bytes
    require_room(models_folder(download.home), needed, download.path.name, ModelError)
    download.begin()
    fetch_files(files, folder, download.path.stem, report)


def _make_starter(download: Download, report: Report) -> None:
    own_sources, size = draft_of(download.path, "source"), starter_entry().bytes
    sources = _cached_sources(download.repository)
    if sources:
        require_room(models_folder(download.home), size, download.path.name, ModelError)
        download.begin()
    else:
        _fetch(download, _STARTER_SOURCES, own_sources, report, extra_bytes=size)
    from kvchat.backend.models.convert import convert_starter

    convert_starter(sources or own_sources, download.path, report)
    remove(own_sources)


def _cached_sources(repository: str) -> Path | None:
    folders = (copy.folder for copy in hub_cache_copies() if copy.repository == repository)
    return next((f for f in folders if all(is_file(f / name) for name in _STARTER_SOURCES)), None)
