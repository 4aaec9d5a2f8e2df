"""Which of a message's attachments a typed name stands for, and so which an edit keeps.

Only names are compared, since the files may have changed or gone since the message was sent.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from kvchat.sessions.attachments.sources import Address, shown_name, source_name
from kvchat.sessions.chat.records import Attachment, Message
from kvchat.tui.chat.mentions import mentioned_names
from kvchat.tui.wording import is_file_name


def kept_by_edit(original: Message, text: str, detached: frozenset[int]) -> tuple[Attachment, ...]:
    """An edit loses what /detach took off, and what came from an @ that has left its `text`."""
    names = [each.name for each in original.attachments]
    before = mentioned_names(original.text)
    remaining = before & mentioned_names(text)
    taken_off = set(detached)
    if removed := before - remaining:
        taken_off |= positions_named(removed, names) - positions_named(remaining, names)
    return tuple(each for at, each in enumerate(original.attachments) if at not in taken_off)


def detached_mentions(original: Message | None, detached: frozenset[int]) -> set[str]:
    """The names after @ in an edited message whose attachments /detach has all taken off."""
    if not (original and detached):
        return set()
    names = [each.name for each in original.attachments]
    return {
        name
        for name in mentioned_names(original.text)
        if (named := positions_named([name], names)) and named <= detached
    }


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
    is_from_a_file = is_file_name(name)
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
