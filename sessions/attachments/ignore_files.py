"""What git would ignore. The rules hold outside a repository too, and without git installed."""

import os
import re
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from kvchat.sessions.decoding import decode_text
from kvchat.sessions.errors import InputError

if TYPE_CHECKING:
    from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern

_GIT_SECONDS = 10


class _IgnoreFile(NamedTuple):
    # Where its patterns start from.
    folder: Path
    patterns: "Sequence[GitIgnoreSpecPattern]"


class IgnoreFiles:
    """The .gitignore files, `info/exclude` and global excludes that apply under `root`."""

    def __init__(self, root: Path) -> None:
        self._root = root
        folders = [root, *root.parents]
        outermost = Path.cwd() if Path.cwd() in folders else root
        self._top = next(filter(_is_repository, folders), outermost)
        self._by_folder: dict[Path, list[_IgnoreFile]] = {}

    def ignores(self, path: Path, is_folder: bool) -> bool:
        """The last pattern that matches decides. The caller checks the folders above the path."""
        for folder, patterns in reversed(self._files_for(path.parent)):
            relative = _relative(path, folder) + "/" * is_folder
            for pattern in reversed(patterns):
                if _matches_itself(pattern, relative):
                    return bool(pattern.include)
        return False

    def _files_for(self, folder: Path) -> list[_IgnoreFile]:
        """Those that apply to the entries of a folder, the weakest first."""
        if folder not in self._by_folder:
            paths = _exclude_files(folder) if folder == self._top or _is_repository(folder) else []
            excludes = [self._read(path, folder) for path in paths]
            above = [] if folder == self._top else self._files_for(folder.parent)
            files = [*excludes, *above, self._read(folder / ".gitignore", folder)]
            self._by_folder[folder] = [file for file in files if file.patterns]
        return self._by_folder[folder]

    def _read(self, path: Path, folder: Path) -> _IgnoreFile:
        patterns = _read_patterns(path)
        if folder in self._root.parents:
            # A folder that the user names is wanted, even if a pattern such as `*` ignores it.
            root = _relative(self._root, folder) + "/"
            patterns = [each for each in patterns if not (each.include and each.match_file(root))]
        return _IgnoreFile(folder, patterns)


def _matches_itself(pattern: "GitIgnoreSpecPattern", relative: str) -> bool:
    """pathspec also matches all that is below a matching folder, and marks that folder's slash."""
    found = pattern.regex.finditer(relative) if pattern.regex else ()
    return any(not each.lastgroup or each.end() == len(relative) for each in found)


def _relative(path: Path, folder: Path) -> str:
    return "/".join(path.parts[len(folder.parts) :])


def _is_repository(folder: Path) -> bool:
    return os.path.lexists(folder / ".git")


def _exclude_files(top: Path) -> list[Path]:
    """The user's global excludes, and then the repository's own."""
    settings = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")  # noqa: PTH111
    chosen = _ask_git(top, "config", "--path", "--get", "core.excludesFile")
    own = ".git/info/exclude"
    if os.path.isfile(top / ".git"):  # noqa: PTH113
        # A worktree or a submodule keeps that file elsewhere.
        own = _ask_git(top, "rev-parse", "--git-path", "info/exclude") or own
    return [top / (chosen or Path(settings, "git/ignore")), top / own]


def _ask_git(folder: Path, *arguments: str) -> str:
    """Empty if git has no answer, or is not installed."""
    command = ["git", "-C", str(folder), *arguments]
    try:
        answer = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_GIT_SECONDS
        )
    except OSError:
        return ""
    except subprocess.TimeoutExpired as error:
        problem = f"git does not answer, so what is ignored in {folder} is not known."
        raise InputError(problem, "Try again, or attach files by name.") from error
    return os.fsdecode(answer.stdout).rstrip("\r\n")


def _read_patterns(path: Path) -> "list[GitIgnoreSpecPattern]":
    if not os.path.isfile(path):  # noqa: PTH113
        return []
    from pathspec.patterns.gitignore.spec import GitIgnoreSpecPattern

    try:
        lines = decode_text(path.read_bytes(), path.name).text.split("\n")
    except (OSError, InputError) as error:
        problem = f"Cannot read {path}, so what it ignores is not known."
        raise InputError(problem, "Mend that file, or attach files by name.") from error
    patterns = []
    for line in lines:
        # For git, `a/**` is what is inside `a`. pathspec would also match `a` itself.
        spelled_out = re.sub(r"/\*\*(/?)$", r"/**/*\1", line)
        # Git skips a line that is no pattern, too.
        with suppress(ValueError, re.error):
            patterns.append(GitIgnoreSpecPattern(spelled_out))
    return [each for each in patterns if each.include is not None]
