"""Copying files from the hub: resumable, checked, and under their own name only once whole."""

import hashlib
import os
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import BinaryIO

from kvchat.backend.errors import ModelError
from kvchat.backend.events import Downloading, Report
from kvchat.backend.home import private_folder, private_opener
from kvchat.backend.models import hub
from kvchat.backend.models.hub import HubUnreachable, RemoteFile
from kvchat.backend.models.library import draft_of, remove, unfinished

# The pauses between attempts that bring nothing. One that brings something starts them afresh.
RETRY_SECONDS = (0.5, 2.0, 5.0)
_REPORT_SECONDS = 0.1
_BLOCK_BYTES = 2**22

Progress = Callable[[int], None]


def bytes_missing(files: Sequence[RemoteFile], folder: Path) -> int:
    return sum(max(file.size - _bytes_here(file, folder), 0) for file in files)


def fetch_files(files: Sequence[RemoteFile], folder: Path, label: str, report: Report) -> None:
    """Bring `files` into `folder`. Whatever `report` raises ends it, and what has come is kept."""
    text, total = f"downloading {label}", sum(file.size for file in files)
    finished, reported_at = 0, 0.0

    def progress(position: int) -> None:
        nonlocal reported_at
        if time.monotonic() - reported_at >= _REPORT_SECONDS:
            report(Downloading(text, finished + position, total))
            reported_at = time.monotonic()

    report(Downloading(text))
    for file in files:
        if not _is_current(file, folder / file.name):
            _fetch(file, folder / file.name, progress)
        finished += file.size
    report(Downloading(text, total, total))


def _bytes_here(file: RemoteFile, folder: Path) -> int:
    path = folder / file.name
    return next((each.stat().st_size for each in (path, _draft(file, path)) if each.is_file()), 0)


def _is_current(file: RemoteFile, path: Path) -> bool:
    """Whether a part from an earlier attempt still belongs with the ones to come."""
    if not path.is_file() or path.stat().st_size != file.size:
        return False
    with path.open("rb") as content:
        return file.sha256 in (None, hashlib.file_digest(content, "sha256").hexdigest())


def _draft(file: RemoteFile, path: Path) -> Path:
    # Files on the hub change under the same name, and the start of the old one is then no use.
    return draft_of(path, hashlib.sha256(file.etag.encode()).hexdigest()[:12])


def _fetch(file: RemoteFile, path: Path, progress: Progress) -> None:
    private_folder(path.parent)
    draft = _draft(file, path)
    for stale in set(unfinished(path)) - {draft}:
        remove(stale)
    with open(draft, "a+b", opener=private_opener) as output:
        sound = _Transfer(file, output, progress).complete()
    if not sound:
        draft.unlink()
        raise ModelError(
            f"{file.name} arrived damaged: it does not match the hub's checksum.", "Try again."
        )
    draft.replace(path)


class _Transfer:
    def __init__(self, file: RemoteFile, output: BinaryIO, progress: Progress) -> None:
        self._file, self._output, self._progress = file, output, progress
        self._hash, self._position = hashlib.sha256(), 0

    def complete(self) -> bool:
        """Append what the output lacks, and tell whether it is then the right file."""
        self._output.seek(0)
        while block := self._output.read(_BLOCK_BYTES):
            self._count(block)
        self._receive_with_retries()
        self._output.flush()
        os.fsync(self._output.fileno())
        checksum_holds = self._file.sha256 in (None, self._hash.hexdigest())
        return checksum_holds and self._position == self._file.size

    def _receive_with_retries(self) -> None:
        pauses, furthest = list(RETRY_SECONDS), self._position
        while self._position < self._file.size:
            try:
                self._receive()
            except HubUnreachable as error:
                if self._position > furthest:
                    pauses, furthest = list(RETRY_SECONDS), self._position
                if not pauses:
                    kept = f"The download will go on from where it stopped. {error.next_step}"
                    raise HubUnreachable(error.problem, kept) from error
                time.sleep(pauses.pop(0))
                self._progress(self._position)

    def _receive(self) -> None:
        with closing(hub.read_file(self._file, self._position)) as pieces:
            for offset, piece in pieces:
                if offset < self._position:
                    self._output.truncate(0)
                    self._hash, self._position = hashlib.sha256(), 0
                self._output.write(piece)
                self._count(piece)
                if self._position > self._file.size:
                    return
        if self._position < self._file.size:
            raise HubUnreachable(f"The download of {self._file.name} ended early.", "Try again.")

    def _count(self, piece: bytes) -> None:
        self._hash.update(piece)
        self._position += len(piece)
        self._progress(self._position)
