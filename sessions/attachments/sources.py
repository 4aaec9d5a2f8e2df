"""What a typed path, glob, line range or address names. Nothing is read here."""

import os
import re
from pathlib import Path, PurePosixPath
from typing import NamedTuple, TypeAlias

from kvchat.sessions.attachments.secrets import public_address
from kvchat.sessions.errors import InputError

_RANGE = re.compile(r"(.+):(\d{1,12})(?:(-)(\d{0,12}))?", re.DOTALL)
_WILDCARD = re.compile(r"[*?]|\[.+\]")
_ADDRESS = re.compile(r"https?://", re.IGNORECASE)


class Lines(NamedTuple):
    """Counted from 1, both ends included. Without `last`, to the end of the file."""

    first: int
    last: int | None

    def __str__(self) -> str:
        return str(self.first) if self.first == self.last else f"{self.first}-{self.last or ''}"


class File(NamedTuple):
    path: Path
    lines: Lines | None = None


class Folder(NamedTuple):
    path: Path
    # For a glob, its parts from the first wildcard on.
    pattern: tuple[str, ...] = ()


class Address(NamedTuple):
    url: str


Source: TypeAlias = File | Folder | Address


def find_source(typed: str) -> Source | None:
    """None if there is no such file or folder. A name that exists is never a glob or a range."""
    if _ADDRESS.match(typed):
        return Address(typed)
    # Unlike Path's methods, these never raise, whatever the name.
    path = Path(os.path.expanduser(typed))  # noqa: PTH111
    if typed and os.path.lexists(path):
        return Folder(path) if os.path.isdir(path) else File(path)  # noqa: PTH112
    if (ranged := _RANGE.fullmatch(str(path))) and os.path.isfile(ranged[1]):  # noqa: PTH113
        last = ranged[4] if ranged[3] else ranged[2]
        return File(Path(ranged[1]), Lines(int(ranged[2]), int(last) if last else None))
    if _WILDCARD.search(typed):
        root = next((each for each in path.parents if os.path.isdir(each)), path)  # noqa: PTH112
        pattern = path.parts[len(root.parts) :]
        return Folder(root, pattern) if pattern and _WILDCARD.search(pattern[0]) else None
    return None


def require_source(typed: str) -> Source:
    if (source := find_source(typed)) is None:
        raise InputError(
            f"Cannot read {typed}: No such file or folder.",
            "Give a file, a folder, a glob, FILE:10-40 or an http address.",
        )
    return source


def source_name(source: Source) -> str:
    """An address loses whatever could be a credential, since the name is stored and sent."""
    if isinstance(source, Address):
        return public_address(source.url)
    name = shown_name(source.path)
    if isinstance(source, File):
        return f"{name}:{source.lines}" if source.lines else name
    return PurePosixPath(name, *source.pattern).as_posix() + "/" * (not source.pattern)


def shown_name(path: Path) -> str:
    """What the model is told: the path from the working folder, or else only its last part."""
    if path.is_absolute():
        is_within = path.is_relative_to(here := Path.cwd())
        path = path.relative_to(here) if is_within else Path(path.name)
    return Path(os.path.normpath(path)).as_posix()
