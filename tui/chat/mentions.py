"""Files named in a message as @path, and completion of paths."""

import os
import re
from itertools import islice
from pathlib import Path

from kvchat.tui.printable import one_line
from kvchat.tui.widgets.menu import Suggestion

_MENTION = re.compile(r'(?<![^\s(\]])@(?:"([^"\n]+)"|(\S+))')
_OPEN_MENTION = re.compile(r'(?<![^\s(\]])@(?:"([^"\n]*)|([^\s"]*))\Z')
_PUNCTUATION = ".,;:!?)'\""
_MOST_LISTED = 200


def mention(path: str) -> str:
    return f'@"{path}"' if " " in path else f"@{path}"


def expand_path(typed: str) -> Path:
    """A path as people type or drop it: with ~, in quotes, or with escaped spaces."""
    if len(typed) > 1 and typed[0] == typed[-1] and typed[0] in "\"'":
        typed = typed[1:-1]
    if os.sep == "/" and not os.path.lexists(typed):
        typed = typed.replace("\\ ", " ")
    # Path.expanduser raises for a user who does not exist.
    return Path(os.path.expanduser(typed)).absolute()  # noqa: PTH111


def mentioned_files(text: str) -> list[Path]:
    """Only names of real files count: `@property` and `@someone` are just text."""
    found = []
    for quoted, bare in _MENTION.findall(text):
        names = [quoted] if quoted else [bare, bare.rstrip(_PUNCTUATION)]
        # Unlike Path.is_file, this never raises, whatever the name.
        found += [path for path in map(expand_path, names) if os.path.isfile(path)][:1]  # noqa: PTH113
    return list(dict.fromkeys(found))


def suggest_mentions(before: str) -> list[Suggestion]:
    if not (typed := _OPEN_MENTION.search(before[-1000:])):
        return []
    suggestions = []
    for path, name in _matches(typed[1] or typed[2] or ""):
        text = mention(path).removesuffix('"') if path.endswith("/") else f"{mention(path)} "
        suggestions.append(Suggestion(text, len(typed[0]), name))
    return suggestions


def suggest_paths(typed: str) -> list[Suggestion]:
    return [
        Suggestion(path, len(typed), name, final=not path.endswith("/"))
        for path, name in _matches(typed)
    ]


def _matches(typed: str) -> list[tuple[str, str]]:
    """Each path that starts as typed, with its last part. Folders end in a slash."""
    folder, slash, start = typed.replace(os.sep, "/").rpartition("/")
    try:
        with os.scandir(expand_path(folder + slash)) as entries:
            wanted = (entry for entry in entries if _is_offered(entry.name, start))
            names = [entry.name + "/" * entry.is_dir() for entry in islice(wanted, _MOST_LISTED)]
    except (OSError, ValueError):
        return []
    return [(folder + slash + name, name) for name in sorted(names, key=str.lower)]


def _is_offered(name: str, start: str) -> bool:
    hidden = name.startswith(".") and not start
    return name.lower().startswith(start.lower()) and not hidden and one_line(name) == name
