"""Deleting a model that kvchat downloaded."""

from kvchat.backend.errors import ModelError
from kvchat.backend.events import Report
from kvchat.backend.home import Home
from kvchat.backend.models.library import Download, list_downloads, unused_companions
from kvchat.backend.models.naming import HubName, choose_file
from kvchat.backend.models.resolve import hub_name, local_model


def remove_model(home: Home, name: str, report: Report) -> int:
    """Delete the download that `name` means, finished or not. Returns the bytes freed."""
    download = _find_download(home, name)
    with download.turn(report):
        freed = download.bytes_on_disk()
        download.delete()
        for companion in unused_companions(download):
            freed += companion.bytes_on_disk()
            companion.delete()
    return freed


def _find_download(home: Home, name: str) -> Download:
    wanted, path = hub_name(name), local_model(home, name)
    matches = [
        download
        for download in list_downloads(home)
        if (path and download.path.resolve() == path.resolve()) or _is_meant(wanted, download)
    ]
    if len(matches) == 1:
        return matches[0]
    if matches:
        names = ", ".join(str(download.name) for download in matches)
        raise ModelError(f"{name} matches {len(matches)} downloads.", f"Name one of: {names}.")
    if path:
        raise ModelError(
            f"kvchat did not download {name}, so it leaves it alone.",
            f"Remove it with the program that fetched it. It is at {path}.",
        )
    raise ModelError(f'kvchat has downloaded no model named "{name}".', "See `kvchat models`.")


def _is_meant(name: HubName | None, download: Download) -> bool:
    if name is None or name.repository.lower() != download.repository.lower():
        return False
    return name.file == download.stands_for or choose_file(name, [download.file]) is not None
