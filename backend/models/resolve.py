"""From a model's name to its file. One that is on the disk needs no network and no slow import."""

import difflib
from pathlib import Path

from kvchat.backend.errors import ModelError
from kvchat.backend.events import Notice, Report
from kvchat.backend.home import Home
from kvchat.backend.models import catalogue, search_paths
from kvchat.backend.models.companions import CompanionKind
from kvchat.backend.models.gguf_reader import missing_file
from kvchat.backend.models.library import list_downloads, substitute_for
from kvchat.backend.models.naming import HubName, parse_hub_name, split_parts
from kvchat.backend.units import format_bytes

# The homes whose user this process has told why the starter is in use.
_told_of_starter: set[Path] = set()
# Most models have no projector or head, so the hub is asked once in a process.
_asked_for: set[tuple[Path, CompanionKind]] = set()


def resolve_model(home: Home, name: str, report: Report) -> Path:
    """The file that `name` means, downloaded if need be."""
    if path := local_model(home, name):
        return path
    if wanted := hub_name(name):
        from kvchat.backend.models.download import download_model

        return download_model(home, wanted, report, or_nearest=bool(catalogue.find_entry(name)))
    raise _unknown(name)


def local_model(home: Home, name: str | None) -> Path | None:
    """The file that `name` means, if it is here. None means the default."""
    if name is None:
        name = catalogue.default_entry().name
    if search_paths.is_file(path := search_paths.expand(name).absolute()):
        first = path.with_name(split_parts(path.name)[0])
        return first if search_paths.is_file(first) else path
    if name.startswith(search_paths.OLLAMA_PREFIX):
        models = search_paths.ollama_models()
        return models.get(name) or models.get(f"{name}:latest")
    if wanted := hub_name(name):
        copy = search_paths.find_copy(wanted, search_paths.repository_copies(home))
        if copy is None and catalogue.find_entry(name):
            substitute = substitute_for(home, wanted)
            return substitute.path if substitute and substitute.finished else None
        return copy
    inside = (
        list(search_paths.models_in(path, depth=0)) if name and search_paths.is_folder(path) else []
    )
    return inside[0] if len(inside) == 1 else None


def fetch_missing(home: Home, model: Path, kind: CompanionKind, report: Report) -> None:
    """Download a model's projector or head, if kvchat downloaded the model and there is one."""
    if (model, kind) in _asked_for:
        return
    for download in list_downloads(home):
        if download.path == model and download.name != catalogue.starter_entry().hub_name:
            from kvchat.backend.models.download import download_companion

            with download.turn(report):
                download_companion(download, kind, report)
    _asked_for.add((model, kind))


def default_model(home: Home, report: Report) -> Path:
    """The default model or, this time only, the starter."""
    default, starter = catalogue.default_entry(), catalogue.starter_entry()
    try:
        return resolve_model(home, default.name, report)
    except ModelError as error:
        if home.config_file not in _told_of_starter:
            _told_of_starter.add(home.config_file)
            report(Notice(_starter_notice(home, error)))
    try:
        return resolve_model(home, starter.name, report)
    except ModelError as error:
        raise ModelError(
            f"The starter model is not available either. {error.problem}", error.next_step
        ) from error


def _starter_notice(home: Home, why: ModelError) -> str:
    starter = catalogue.starter_entry()
    is_here = local_model(home, starter.name)
    size = "" if is_here else f" (a {format_bytes(starter.download_bytes)} download)"
    return (
        f"The default model is not available. {why.problem} "
        f"Using the small starter model, {starter.name}{size}, in its place. "
        f"New chats try the default again. To keep the starter, type /model {starter.name} "
        f'or put model = "{starter.name}" in {home.config_file}.'
    )


def hub_name(name: str) -> HubName | None:
    """What `name` means on the hub, unless it is meant as a path."""
    if entry := catalogue.find_entry(name):
        return entry.hub_name
    wanted = parse_hub_name(name)
    if wanted is None or search_paths.is_folder(Path(name).parent if wanted.file else Path(name)):
        return None
    starter = catalogue.starter_entry()
    return starter.hub_name if str(wanted).lower() == starter.repository.lower() else wanted


def _unknown(name: str) -> ModelError:
    path = search_paths.expand(name)
    if name.startswith(search_paths.OLLAMA_PREFIX):
        wanted = name.removeprefix(search_paths.OLLAMA_PREFIX)
        return ModelError(
            f"Ollama has no model named {wanted} on this machine.",
            "See the names in `kvchat models`.",
        )
    if name and search_paths.is_folder(path):
        count = len(list(search_paths.models_in(path, depth=0)))
        return ModelError(
            f"{path} is a folder with {count or 'no'} GGUF models.", "Name one .gguf file."
        )
    if len(path.parts) > 1 or name.lower().endswith(".gguf"):
        return missing_file(path)
    names = [entry.name for entry in catalogue.load_catalogue()]
    close = difflib.get_close_matches(name.lower(), names, n=1)
    return ModelError(
        f'There is no model named "{name}".',
        (f"Did you mean {close[0]}? " if close else "")
        + "Give a .gguf path, a Hugging Face name (owner/repo) or a name from `kvchat models`.",
    )
