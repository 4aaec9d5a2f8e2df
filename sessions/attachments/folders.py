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
from kvchat.sessions.attachments.sources import Folder

# The parts of a glob that are still to be matched. With none left, all below is wanted.
Pattern = tuple[str, ...]

IGNORED, SECRET, LINK = "ignored", "likely secret", "link"
_VERSION_CONTROL = {".git", ".hg", ".svn", ".jj"}
_GENERATED = {"node_modules", "__pycache__", ".venv", ".ds_store"}
# Office marks an open document with such a file, and macOS keeps metadata in one.
_COMPANION_PREFIXES = ("~$", ".~lock.", "._")
_NAMES_SHOWN = 3


class Entry(NamedTuple):
    path: Path
    # Its name from the root, with forward slashes. A folder's ends in one.
    relative: str
    # Why the model may not see it.
    left_out: str | None = None
    # For an attachment: the folder, by its resolved path, or the glob that it was found in.
    found_in: Folder | None = None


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
            if reason := self._own_reason(step, _is_folder(step), os.path.islink(step)):  # noqa: PTH114
                return reason
        return None

    def entries(self, folder: Path) -> Iterator[Entry]:
        """What is directly in a folder that is not left out, sorted by name."""
        prefix = self._relative(folder)
        return (self._entry(folder, prefix, item) for item in _listed(folder))

    def walk(self, start: Path, pattern: Pattern = ()) -> Iterator[Entry]:
        """The files at or below `start` that match, and what is left out of them, sorted by path.

        A folder that is left out is not entered.
        """
        if (reason := self.reason(start)) or not _is_folder(start):
            return iter([Entry(start, self._relative(start), reason)])
        return self._walk(start, self._relative(start), {pattern})

    def _walk(self, folder: Path, prefix: str, patterns: set[Pattern]) -> Iterator[Entry]:
        try:
            items = _listed(folder)
        except OSError:
            yield Entry(folder, prefix, "unreadable")
            return
        for item in items:
            is_folder = item.is_dir(follow_symlinks=False)
            left = {rest for pattern in patterns for rest in _after(pattern, item.name)}
            if not (() in left or (is_folder and left)):
                continue
            entry = self._entry(folder, prefix, item)
            if is_folder and not entry.left_out:
                yield from self._walk(entry.path, entry.relative, left)
            else:
                yield entry

    def _entry(self, folder: Path, prefix: str, item: os.DirEntry[str]) -> Entry:
        path, is_folder = folder / item.name, item.is_dir(follow_symlinks=False)
        reason = self._own_reason(path, is_folder, item.is_symlink())
        return Entry(path, prefix + item.name + "/" * is_folder, reason)

    def _relative(self, path: Path) -> str:
        if path == self.root:
            return ""
        return path.relative_to(self.root).as_posix() + "/" * _is_folder(path)

    def _own_reason(self, path: Path, is_folder: bool, is_link: bool) -> str | None:
        # On macOS and Windows, `.GIT` opens `.git`.
        name = path.name.lower()
        # A folder called `credentials` or `secrets` is more often a package of code.
        if is_secret_name(name) and (name[0] == "." or not is_folder):
            return SECRET
        if (
            name in _VERSION_CONTROL
            or name in _GENERATED
            or name.startswith(_COMPANION_PREFIXES)
            or self._ignore_files.ignores(path, is_folder)
        ):
            return IGNORED
        if not is_link:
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


def _listed(folder: Path) -> list[os.DirEntry[str]]:
    """Sorted by name. `.git` and its like are skipped without a word."""
    with os.scandir(folder) as listing:
        items = [item for item in listing if item.name not in _VERSION_CONTROL]
    return sorted(items, key=lambda item: item.name)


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
