"""Where an attached file came from, where it is now, and whether it has been written since."""

import os
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from kvchat.sessions.attachments.sources import File, Folder, Lines
from kvchat.sessions.chat.records import Attachment, Origin

# Two writes within one tick of a disk's clock can leave the same times. A tick is at most 16 ms
# on disks that store fractions of a second, and 2 s on those that do not, such as FAT.
_FINE_TICK_NS = 20_000_000
_COARSE_TICK_NS = 2_000_000_000
# Ends a stamp that was taken within the tick of the last write, so that no later stamp equals it.
_UNSETTLED = ":unsettled"


def stamp_of(status: os.stat_result) -> str:
    """Unlike the modification time, the change time cannot be set back by a program."""
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_ino}"


def stamp_before_reading(path: str | Path) -> str | None:
    """A stamp that any later write will change. It may wait for a fine tick to end."""
    try:
        status = os.stat(path)  # noqa: PTH116
    except (OSError, ValueError):
        return None
    now = time.time_ns()
    for written in (status.st_mtime_ns, status.st_ctime_ns):
        if written % 1_000_000_000 == 0 and abs(now - written) < _COARSE_TICK_NS:
            return stamp_of(status) + _UNSETTLED
    if (age := min(abs(now - status.st_mtime_ns), abs(now - status.st_ctime_ns))) < _FINE_TICK_NS:
        time.sleep((_FINE_TICK_NS - age) / 1e9)
    return stamp_of(status)


def origin_of(path: Path, folder: Folder | None = None, lines: Lines | None = None) -> Origin:
    """Call it before reading the file. The paths must be absolute, with their folders resolved."""
    top, base = str(folder.path if folder else path.parent), str(Path.cwd())
    if not is_within(top, base):
        base = top
    return Origin(
        base,
        str(path).removeprefix(base).lstrip(os.sep),
        folder=top.removeprefix(base).lstrip(os.sep) if folder else None,
        pattern="/".join(folder.pattern) if folder else "",
        lines=str(lines) if lines else None,
        stamp=stamp_before_reading(path),
    )


def with_origin(parts: Iterable[Attachment], origin: Origin) -> tuple[Attachment, ...]:
    """One file's attachments: a single one, or the tiles of a tall image."""
    return tuple(
        replace(each, origin=replace(origin, tile=tile) if tile else origin)
        for tile, each in enumerate(parts)
    )


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)


def source_of(origin: Origin) -> File | Folder:
    """What the user named, which for a file of a folder is that folder or glob."""
    if origin.folder is not None:
        pattern = tuple(origin.pattern.split("/")) if origin.pattern else ()
        return Folder(Path(origin.base, origin.folder), pattern)
    if origin.lines is None:
        return File(Path(origin.location))
    first, dash, last = origin.lines.partition("-")
    last = last if dash else first
    return File(Path(origin.location), Lines(int(first), int(last) if last else None))


def after_moves(origins: Iterable[Origin]) -> list[Origin]:
    """The origins, with those of a folder that has moved to the working folder pointing there."""
    origins = list(origins)
    by_base: dict[str, list[Origin]] = defaultdict(list)
    for origin in origins:
        by_base[origin.base].append(origin)
    try:
        here = str(Path.cwd())
    except OSError:
        return origins
    moved = {base for base, some in by_base.items() if base != here and _has_moved(some, here)}
    return [
        replace(each, base=here, first_location=each.key[0]) if each.base in moved else each
        for each in origins
    ]


def _has_moved(origins: list[Origin], here: str) -> bool:
    """Another project may have files of the same names, but not of the same size and time."""
    base = origins[0].base
    # A link that was left at the old place does not count as the folder.
    if os.path.realpath(base) == base and any(os.path.lexists(each.location) for each in origins):
        return False
    return any(_has_size_and_time(Path(here, each.path), each.stamp) for each in origins)


def _has_size_and_time(path: Path, stamp: str | None) -> bool:
    try:
        status = path.stat()
    except OSError:
        return False
    return (stamp or "").startswith(f"{status.st_size}:{status.st_mtime_ns}:")
