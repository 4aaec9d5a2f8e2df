"""Which of a message's attachments a typed name stands for.

Only names are compared, since the files may have changed or gone since the message was sent.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from kvchat.sessions.attachments.sources import Address, shown_name, source_name


def positions_named(names: Iterable[str], attached: Sequence[str]) -> set[int]:
    """Each name is a file, a line range, a folder, a glob or an address, as typed after @."""
    positions: set[int] = set()
    for name in names:
        for spelling in _spellings(name):
            if found := {at for at, each in enumerate(attached) if _is_within(each, spelling)}:
                positions |= found
                break
    return positions


def _spellings(name: str) -> Iterator[str]:
    """What the attachments of `name` may have been called, the most exact first."""
    yield name
    if "://" in name:
        yield source_name(Address(name))
        return
    path = Path(os.path.normpath(os.path.expanduser(name)))  # noqa: PTH111
    yield path.as_posix()
    if path.is_absolute() or os.pardir in path.parts:
        # Of a path outside the working folder, only the last parts are in an attachment's name.
        yield from ("/".join(path.parts[start:]) for start in range(1, len(path.parts)))
        yield shown_name(path)


def _is_within(name: str, pattern: str) -> bool:
    if name == pattern:
        return True
    is_from_a_file = not (name.startswith("$ ") or "://" in name)
    if pattern == ".":
        from kvchat.sessions.attachments.images import IMAGE_SUFFIXES

        # A folder gives no images, so these came from somewhere else.
        return is_from_a_file and not name.lower().endswith(IMAGE_SUFFIXES)
    return is_from_a_file and (
        name.startswith(f"{pattern}/")
        or _matches(PurePosixPath(name).parts, PurePosixPath(pattern).parts)
    )


def _matches(parts: Sequence[str], glob: Sequence[str]) -> bool:
    if not parts or not glob:
        return not parts and not glob
    if glob[0] == "**":
        return len(glob) == 1 or _matches(parts, glob[1:]) or _matches(parts[1:], glob)
    return fnmatchcase(parts[0], glob[0]) and _matches(parts[1:], glob[1:])
