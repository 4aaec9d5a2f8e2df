"""Fetches the one address that the user attaches. Nothing that the page links to is fetched."""

import tempfile
import time
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import IO

import httpx

from kvchat.backend.network_variables import making_client
from kvchat.backend.units import format_bytes
from kvchat.sessions.attachments.files import read_parts
from kvchat.sessions.attachments.secrets import without_echoes
from kvchat.sessions.attachments.sources import Address, source_name
from kvchat.sessions.chat.records import Attachment
from kvchat.sessions.errors import InputError

MAX_DOWNLOAD_BYTES = 50_000_000
MAX_SECONDS = 60

_SILENT_SECONDS = 20
_SUFFIXES = {
    "text/html": ".html",
    "application/xhtml+xml": ".html",
    "application/epub+zip": ".epub",
    "application/vnd.openxmlformats-officedocument.wordprocessingml.document": ".docx",
    "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet": ".xlsx",
    "application/vnd.openxmlformats-officedocument.presentationml.presentation": ".pptx",
    "application/vnd.oasis.opendocument.text": ".odt",
    "application/vnd.oasis.opendocument.spreadsheet": ".ods",
    "application/vnd.oasis.opendocument.presentation": ".odp",
    "application/x-ipynb+json": ".ipynb",
    "text/plain": ".txt",
}
_NEXT_STEP = "Check the address, or save the page and attach the file."


def read_address(url: str) -> tuple[Attachment, ...]:
    """Raises InputError if it cannot be fetched, or holds nothing to attach."""
    name = source_name(Address(url))
    with tempfile.TemporaryDirectory(prefix="kvchat-") as folder:
        try:
            with _client(url) as client, client.stream("GET", url) as response:
                if not response.is_success:
                    status = f"{response.status_code} {response.reason_phrase}".strip()
                    raise InputError(f"{name} answered {status}.", _NEXT_STEP)
                with (path := Path(folder, f"page{_suffix(response)}")).open("wb") as file:
                    _download(response, file, name)
        except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError) as error:
            cause = str(error).rstrip(".") or type(error).__name__
            raise InputError(f"Cannot fetch {name}: {cause}.", _NEXT_STEP) from error
        parts = read_parts(path, name, charset=response.charset_encoding)
    return tuple(replace(part, text=without_echoes(part.text, url)) for part in parts)


def _client(url: str) -> httpx.Client:
    is_local = httpx.URL(url).host in ("localhost", "127.0.0.1", "::1")
    with making_client():
        return httpx.Client(
            follow_redirects=True,
            timeout=_SILENT_SECONDS,
            headers={"User-Agent": "kvchat"},
            # With a transport of its own, a client uses no proxy from the environment.
            transport=httpx.HTTPTransport() if is_local else None,
        )


def _suffix(response: httpx.Response) -> str:
    kind = response.headers.get("Content-Type", "").partition(";")[0].strip().lower()
    named = PurePosixPath(response.url.path).suffix.lower()
    # Code hosts serve a raw notebook as plain text.
    if named == ".ipynb" and kind == "text/plain":
        return named
    return _SUFFIXES.get(kind) or (named if named in _SUFFIXES.values() else "")


def _download(response: httpx.Response, file: IO[bytes], name: str) -> None:
    deadline = time.monotonic() + MAX_SECONDS
    for piece in response.iter_bytes():
        if file.tell() + len(piece) > MAX_DOWNLOAD_BYTES:
            limit = format_bytes(MAX_DOWNLOAD_BYTES)
            raise InputError(f"{name} is over the limit of {limit}.", "Attach a smaller one.")
        if time.monotonic() > deadline:
            raise InputError(f"{name} takes over {MAX_SECONDS} s to fetch.", _NEXT_STEP)
        file.write(piece)
