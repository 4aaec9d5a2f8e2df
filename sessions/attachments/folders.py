"""The one rule for which files of a folder the model may see.

Attached folders, globs and the `files` tools all use it. `FolderRule` judges a path, and
`reason_in_text` the text that was then read from it.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

from kvchat.sessions.attachments.ignore_files import IgnoreFiles
from kvchat.sessions.attachments.secrets import holds_secret, is_secret_name

# The parts of a glob that are still to be matched. With none left, all below is wanted.
Pattern = tuple[str, ...]

IGNORED, SECRET, LINK = "ignored", "likely secret", "link"
_VERSION_CONTROL = {".git", ".hg", ".svn", ".jj"}
_GENERATED = {"node_modules", "__pycache__", ".venv", ".ds_store"}
_NAMES_SHOWN = 3


class Entry(NamedTuple):
    path: Path
    # Its name from the root, with forward slashes. A folder's ends in one.
    relative: str
    # Why the model may not see it.
    left_out: str | None = None


class LeftOut(NamedTuple):
    name: str
    reason: str


class FolderRule:
    """Judges the paths under one folder, which the user chose and so is never left out itself."""

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self._ignore_files = IgnoreFiles(self.root)

    def reason(self, path: Path) -> str | None:
        """Why a path under the root is left out, be it for a folder on the way to it."""
        step = self.root
        for name in path.relative_to(self.root).parts:
            step /= name
            if reason := self._own_reason(step):
                return reason
        return None

    def entries(self, folder: Path) -> Iterator[Entry]:
        """What is directly in a folder that is not left out, sorted by name."""
        for name in sorted(os.listdir(folder)):  # noqa: PTH208
            if name not in _VERSION_CONTROL:
                yield self._entry(folder / name, self._own_reason(folder / name))

    def walk(self, start: Path, pattern: Pattern = ()) -> Iterator[Entry]:
        """The files at or below `start` that match, and what is left out of them, sorted by path.

        A folder that is left out is not entered.
        """
        if (reason := self.reason(start)) or not _is_folder(start):
            return iter([self._entry(start, reason)])
        return self._walk(start, {pattern})

    def _walk(self, folder: Path, patterns: set[Pattern]) -> Iterator[Entry]:
        try:
            names = sorted(os.listdir(folder))  # noqa: PTH208
        except OSError:
            yield self._entry(folder, "unreadable")
            return
        for name in names:
            left = {rest for pattern in patterns for rest in _after(pattern, name)}
            if not left or name in _VERSION_CONTROL:
                continue
            is_folder = _is_folder(path := folder / name)
            if not (is_folder or () in left):
                continue
            reason = self._own_reason(path)
            if is_folder and not reason:
                yield from self._walk(path, left)
            else:
                yield self._entry(path, reason)

    def _entry(self, path: Path, reason: str | None) -> Entry:
        relative = "/".join(path.parts[len(self.root.parts) :])
        return Entry(path, relative + "/" * bool(relative and _is_folder(path)), reason)

    def _own_reason(self, path: Path) -> str | None:
        # On macOS and Windows, `.GIT` opens `.git`.
        name, is_folder = path.name.lower(), _is_folder(path)
        # A folder called `credentials` or `secrets` is more often a package of code.
        if is_secret_name(name) and (name[0] == "." or not is_folder):
            return SECRET
        if name in _VERSION_CONTROL | _GENERATED or self._ignore_files.ignores(path, is_folder):
            return IGNORED
        if not os.path.islink(path):  # noqa: PTH114
            return None
        # A link is followed only to a file within the root that the model may see anyway.
        target = Path(os.path.realpath(path))
        if not (target.is_relative_to(self.root) and os.path.isfile(target)):  # noqa: PTH113
            return LINK
        return self.reason(target)


def walk(root: Path, pattern: Pattern = ()) -> Iterator[Entry]:
    rule = FolderRule(root)
    return rule.walk(rule.root, pattern)


def reason_in_text(text: str) -> str | None:
    """Why a file that `FolderRule` lets through is left out all the same."""
    return SECRET if holds_secret(text) else None


def describe_left_out(left_out: Iterable[LeftOut]) -> str:
    """Such as `1 likely secret (.env), 2 ignored (build/, a.log)`. Secrets come first."""
    names: dict[str, list[str]] = defaultdict(list)
    for each in sorted(left_out, key=lambda each: each.reason != SECRET):
        names[each.reason].append(each.name)
    parts = []
    for reason, some in names.items():
        more = ", …" if len(some) > _NAMES_SHOWN else ""
        parts.append(f"{len(some):,} {reason} ({', '.join(some[:_NAMES_SHOWN])}{more})")
    return ", ".join(parts)


def _is_folder(path: Path) -> bool:
    """A link to a folder is none. Unlike Path's methods, these never raise."""
    return os.path.isdir(path) and not os.path.islink(path)  # noqa: PTH112, PTH114


def _after(pattern: Pattern, name: str) -> list[Pattern]:
    """What can be left of a pattern once it has matched one more name."""
    if pattern in ((), ("**",)):
        return [()]
    if pattern[0] == "**":
        return [pattern, *_after(pattern[1:], name)]
    return [pattern[1:]] if name == pattern[0] or fnmatch(name, pattern[0]) else []
