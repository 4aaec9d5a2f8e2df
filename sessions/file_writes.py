"""Putting new text in one of the user's files, in a way that can be shown first and taken back."""

import os
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import takewhile
from pathlib import Path

from kvchat.sessions.decoding import decode_exactly, encode_like
from kvchat.sessions.errors import InputError

_MAX_BYTES = 5_000_000
# A line, and its end if it has one.
_LINE = re.compile(r"(?=.)([^\r\n]*)(\r\n?|\n|)", re.DOTALL)


class FileChanged(InputError):
    """The file no longer holds what a write expects, so it was left alone."""


@dataclass(frozen=True)
class FileWrite:
    path: Path
    # None if there was no file.
    before: bytes | None
    after: bytes
    # Both texts have LF for their line ends, for showing the difference.
    old_text: str
    new_text: str
    # None for UTF-8.
    encoding: str | None = None
    # The folders that have to be made, the deepest first.
    new_folders: tuple[Path, ...] = ()

    def apply(self) -> None:
        """Raises FileChanged if the file was changed after this was planned, or InputError."""
        _swap(self.path, self.before, self.after)

    def undo(self) -> None:
        """Raises FileChanged if the file was changed after `apply`, or InputError."""
        _swap(self.path, self.after, self.before)
        for folder in self.new_folders:
            with suppress(OSError):
                folder.rmdir()

    def save_earlier_version(self) -> Path:
        """Write what the file held before to a new file beside it, and return that."""
        copy = self.path.with_name(f"{self.path.name}.orig")
        while copy.exists():
            copy = copy.with_name(f"{copy.name}.orig")
        # The copy must be no more open to others than the file is.
        copy.touch(self.path.stat().st_mode & 0o777 if self.path.exists() else 0o600)
        _swap(copy, b"", self.before or b"")
        return copy


def plan_write(path: Path, text: str) -> FileWrite:
    """What writing `text` would do. An existing file keeps its encoding and line ends."""
    try:
        path = path.resolve()
        before = _read(path)
        # The mode is checked too, since the superuser has access to a file marked as read-only.
        is_writable = before is None or (os.access(path, os.W_OK) and path.stat().st_mode & 0o222)
    except (OSError, RuntimeError, ValueError) as error:
        raise _cannot_write(path, error) from error
    if not is_writable:
        raise InputError(f"{path} is read-only.", "Make it writable, or name another file.")
    if not before:
        missing = tuple(takewhile(lambda folder: not folder.exists(), path.parents))
        return FileWrite(path, before, text.encode(errors="replace"), "", text, None, missing)
    old, encoding, _ = decode_exactly(before, str(path))
    after = encode_like(before, _with_line_ends_of(old, text), str(path))
    return FileWrite(path, before, after, re.sub(r"\r\n?", "\n", old), text, encoding)


def _with_line_ends_of(old: str, new: str) -> str:
    """Lines that stay keep their own ends, and the others get the end that is usual in `old`."""
    old_lines = _LINE.findall(old)
    new_lines = [line for line, _ in _LINE.findall(new)]
    counts = Counter(end for _, end in old_lines if end)
    usual = max(counts, key=counts.__getitem__, default="\n")
    ends = [usual] * len(new_lines)
    matcher = SequenceMatcher(None, [line for line, _ in old_lines], new_lines)
    for old_start, new_start, size in matcher.get_matching_blocks():
        for offset in range(size):
            ends[new_start + offset] = old_lines[old_start + offset][1] or usual
    if old_lines and new_lines and old_lines[-1] == (new_lines[-1], ""):
        ends[-1] = ""
    return "".join(line + end for line, end in zip(new_lines, ends, strict=True))


def _read(path: Path) -> bytes | None:
    if not path.exists():
        return None
    if not path.is_file():
        kind = "a folder" if path.is_dir() else "not an ordinary file"
        raise InputError(f"{path} is {kind}.", "Name a file.")
    if path.stat().st_size > _MAX_BYTES:
        raise InputError(f"{path} is over the limit of 5 MB.", "Name another file.")
    return path.read_bytes()


def _swap(path: Path, expected: bytes | None, wanted: bytes | None) -> None:
    """Make the file hold `wanted`, provided that it holds `expected`. None stands for no file."""
    try:
        if (found := _read(path)) == wanted:
            return
        if found != expected:
            raise FileChanged(f"{path} has changed meanwhile.", "It was left as it is.")
        if wanted is None:
            path.unlink()
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            _overwrite(path, wanted, is_new=expected is None)
        except FileExistsError:
            raise
        except OSError:
            # The disk may have filled halfway. The old bytes fit where they were.
            with suppress(OSError):
                if expected is None:
                    path.unlink()
                else:
                    _overwrite(path, expected, is_new=False)
            raise
    except OSError as error:
        raise _cannot_write(path, error) from error


def _overwrite(path: Path, content: bytes, is_new: bool) -> None:
    """In place, which keeps the file's mode, owner and links, and respects a read-only file."""
    with path.open("xb" if is_new else "r+b") as file:
        file.write(content)
        file.truncate()


def _cannot_write(path: Path, error: Exception) -> InputError:
    reason = error.strerror if isinstance(error, OSError) else error
    return InputError(f"Cannot write {path}: {reason}.", "Correct that, or name another file.")
