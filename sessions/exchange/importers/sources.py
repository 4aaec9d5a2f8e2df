"""Opens what the user names (files, folders, zips, pipes) as a series of plain files."""

import os
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO

from kvchat.backend.units import format_bytes
from kvchat.sessions.decoding import SAMPLE_BYTES
from kvchat.sessions.errors import InputError
from kvchat.sessions.exchange.bundle_file import MANIFEST
from kvchat.sessions.exchange.importers.codex_history import (
    OpenRollout,
    rollouts_among,
    rollouts_near,
)
from kvchat.sessions.exchange.importers.uploads import Uploads, uploads_beside, uploads_in

# What may be unpacked from one zip, with any zips inside it. Pictures and sound do not count.
MAX_UNPACKED_BYTES = 4_000_000_000
# Chats compress to about a fifth. Past 100 MB, a zip that expands this many times is refused.
MAX_EXPANSION = 500
MAX_ZIP_DEPTH = 3
_SMALL_BYTES = 100_000_000
_MAX_BESIDE_BYTES = 10_000_000

_ZIP_MARKS = (b"PK\x03\x04", b"PK\x05\x06")
_MEDIA = re.compile(r"\.(png|jpe?g|gif|webp|heic|wav|mp[34]|m4a|webm|mov|pdf|gguf)$", re.IGNORECASE)
_CONVERSATIONS = re.compile(r"conversations(-\d+)?\.json|conversations.*\.zip", re.IGNORECASE)
# Jan keeps a thread's title and settings in a file of their own, which is read with its messages.
JAN_THREAD = "thread.json"
_CHATGPT_MARKS = ("export_manifest.json", "chat.html")
# What reading a file, or a member of a damaged zip, can raise.
READ_ERRORS = (OSError, EOFError, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True)
class SourceName:
    # For messages: the path, with any zips on the way.
    label: str
    # The file's own name, which some formats use. Empty for a pipe.
    name: str
    # The user named this file itself, not the folder or zip around it.
    named: bool


@dataclass(frozen=True)
class Source:
    source_name: SourceName
    # The first bytes, already read.
    head: bytes
    # Positioned after `head`.
    file: IO[bytes]
    # None for a pipe or a member of a zip.
    path: Path | None
    # Reads the file of this name in the same folder. None if there is none.
    read_beside: Callable[[str], bytes | None]
    uploads: Uploads
    open_rollout: OpenRollout


@dataclass(frozen=True)
class Unreadable:
    source_name: SourceName
    error: InputError


def read_failure(error: BaseException) -> InputError:
    if isinstance(error, OSError) and error.strerror:
        return InputError(f"It cannot be read: {error.strerror}.", "Check its permissions.")
    return InputError("The zip is damaged or cut off.", "Download it again.")


class Sources:
    """Iterates over every file, and counts the bytes `done` of `total` for a progress bar."""

    def __init__(self, given: Sequence[Path | IO[bytes]]) -> None:
        self._inputs = [entry for each in given for entry in _expand(each)]
        sizes = [size for _, _, size in self._inputs]
        self.total = sum(sizes) if all(isinstance(each, Path) for each in given) else 0
        self._rollouts = rollouts_near(
            [path for _, path, _ in self._inputs if isinstance(path, Path)]
        )
        self._finished = 0
        self._open: IO[bytes] | None = None
        self._unpack_budget = 0

    @property
    def done(self) -> int:
        return self._finished + (self._open.tell() if self._open and self._open.seekable() else 0)

    def __iter__(self) -> Iterator[Source | Unreadable]:
        for source_name, origin, size in self._inputs:
            try:
                path = origin if isinstance(origin, Path) else None
                with _opened(origin) as self._open:
                    head = self._open.read(SAMPLE_BYTES)
                    source = Source(
                        source_name,
                        head,
                        self._open,
                        path,
                        partial(_read_beside, path),
                        uploads_beside(path),
                        self._rollouts,
                    )
                    yield from self._files(source, 0)
            except READ_ERRORS as error:
                yield Unreadable(source_name, read_failure(error))
            except InputError as error:
                yield Unreadable(source_name, error)
            self._open = None
            self._finished += size

    def _files(self, source: Source, depth: int) -> Iterator[Source | Unreadable]:
        if not source.head.startswith(_ZIP_MARKS):
            yield source
            return
        if depth == MAX_ZIP_DEPTH:
            raise InputError(f"It nests zips over {MAX_ZIP_DEPTH} deep.", "Unpack it first.")
        with _seekable(source.head, source.file, in_place=depth == 0) as packed:
            if depth == 0:
                expanded = max(_SMALL_BYTES, packed.seek(0, os.SEEK_END) * MAX_EXPANSION)
                self._unpack_budget = min(MAX_UNPACKED_BYTES, expanded)
            try:
                archive = zipfile.ZipFile(packed)
            except (ValueError, NotImplementedError) as error:
                raise read_failure(error) from error
            with archive:
                yield from self._members(source.source_name, archive, depth)

    def _members(
        self, source_name: SourceName, archive: zipfile.ZipFile, depth: int
    ) -> Iterator[Source | Unreadable]:
        names = archive.namelist()
        wanted = {MANIFEST} & set(names) or set(_likely_chats(names))
        members = [member for member in archive.infolist() if member.filename in wanted]
        # zipfile reads no further than the size that a member declares.
        self._unpack_budget -= (size := sum(member.file_size for member in members))
        if self._unpack_budget < 0:
            raise InputError(
                f"It expands to {format_bytes(size)}. The limit is "
                f"{format_bytes(MAX_UNPACKED_BYTES)}, or {MAX_EXPANSION} times a zip's own size.",
                "If you trust it, unpack it and import the folder.",
            )

        def open_member(name: str) -> IO[bytes]:
            return _member(archive, archive.getinfo(name))

        uploads = uploads_in(archive, open_member)
        rollouts = rollouts_among(lambda: wanted, open_member)
        for member in sorted(members, key=lambda member: member.filename):
            path = member.filename
            inner = SourceName(f"{source_name.label}/{path}", PurePosixPath(path).name, named=False)
            try:
                with _member(archive, member) as file:
                    beside = partial(_read_member_beside, archive, path)
                    source = Source(
                        inner, file.read(SAMPLE_BYTES), file, None, beside, uploads, rollouts
                    )
                    yield from self._files(source, depth + 1)
            except READ_ERRORS as error:
                yield Unreadable(inner, read_failure(error))
            except InputError as error:
                if self._unpack_budget < 0:
                    raise
                yield Unreadable(inner, error)


def _member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> IO[bytes]:
    unsupported = InputError("It is encrypted or packed in an unusual way.", "Unpack it first.")
    # zipfile cannot bound the memory that the other methods take.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise unsupported
    try:
        return archive.open(member)
    except (RuntimeError, ValueError, OverflowError) as error:
        raise unsupported from error


def _read_beside(path: Path | None, name: str) -> bytes | None:
    if path is None or not (beside := path.with_name(name)).is_file():
        return None
    with beside.open("rb") as file:
        return file.read(_MAX_BESIDE_BYTES)


def _read_member_beside(archive: zipfile.ZipFile, path: str, name: str) -> bytes | None:
    try:
        member = archive.getinfo(str(PurePosixPath(path).with_name(name)))
    except (KeyError, ValueError):
        return None
    with _member(archive, member) as file:
        return file.read(_MAX_BESIDE_BYTES)


def _likely_chats(paths: list[str]) -> list[str]:
    """Leaves out media, Jan's thread files, and the uploads beside a ChatGPT export's chats."""
    parts = {path: path.rpartition("/") for path in paths}
    marked = {folder for folder, _, name in parts.values() if name in _CHATGPT_MARKS}
    chats = {path for path, (_, _, name) in parts.items() if _CONVERSATIONS.fullmatch(name)}
    exports = tuple(f"{folder}/".lstrip("/") for folder in marked & {parts[p][0] for p in chats})
    threads = {
        f"{folder}{slash}{JAN_THREAD}"
        for folder, slash, name in parts.values()
        if name == "messages.jsonl"
    }
    return [
        path
        for path in paths
        if path in chats
        or not (
            path.endswith("/") or path in threads or _MEDIA.search(path) or path.startswith(exports)
        )
    ]


def _expand(given: Path | IO[bytes]) -> Iterator[tuple[SourceName, Path | IO[bytes], int]]:
    if not isinstance(given, Path):
        yield SourceName("standard input", "", named=True), given, 0
        return
    try:
        given = given.expanduser()
        size = given.stat().st_size
    except (OSError, ValueError, RuntimeError) as error:
        reason = getattr(error, "strerror", error)
        raise InputError(f"Cannot read {given}: {reason}.", "Check the path.") from error
    source_name = SourceName(str(given), given.name, named=True)
    if not given.is_dir():
        yield source_name, given, size
        return
    found = (Path(folder, name) for folder, _, names in os.walk(given) for name in names)
    # `isfile` also passes over pipes and devices, which could block for ever.
    names = sorted(path.relative_to(given).as_posix() for path in found if os.path.isfile(path))  # noqa: PTH113
    for path in (given / name for name in _likely_chats(names)):
        yield (
            replace(source_name, label=str(path), name=path.name, named=False),
            path,
            path.stat().st_size,
        )


@contextmanager
def _opened(origin: Path | IO[bytes]) -> Iterator[IO[bytes]]:
    if isinstance(origin, Path):
        with origin.open("rb") as file:
            yield file
    else:
        yield origin


@contextmanager
def _seekable(head: bytes, file: IO[bytes], in_place: bool) -> Iterator[IO[bytes]]:
    """A zip's index is at its end, so one from a pipe or another zip is copied first."""
    if in_place and file.seekable():
        yield file
        return
    with tempfile.TemporaryFile() as copy:
        copy.write(head)
        shutil.copyfileobj(file, copy)
        yield copy
