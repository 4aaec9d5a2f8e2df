"""Finds the earlier lines of a Codex session that was rewound or forked.

Such a file holds only its new lines. Its header's `history_base` names the file that has the rest,
by the id at the end of that file's name, and says how many of that file's lines still count.
"""

from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path, PurePosixPath
from typing import IO, TypeAlias

from kvchat.sessions.decoding import SAMPLE_BYTES
from kvchat.sessions.exchange.importers.json_stream import JsonStream, Record
from kvchat.sessions.exchange.importers.json_values import Json, as_int, as_object, first_text

# Opens the rollout file with this id. None if there is none.
OpenRollout: TypeAlias = Callable[[str], IO[bytes] | None]

_FOLDERS = ("sessions", "archived_sessions")
_UUID_LENGTH = 36


def rollouts_among(
    names: Callable[[], Iterable[str]], opener: Callable[[str], IO[bytes]]
) -> OpenRollout:
    @cache
    def index() -> dict[str, str]:
        paths = {PurePosixPath(name): name for name in names() if name.endswith(".jsonl")}
        return {path.stem[-_UUID_LENGTH:]: name for path, name in paths.items()}

    return lambda rollout_id: opener(index()[rollout_id]) if rollout_id in index() else None


def rollouts_near(paths: Iterable[Path]) -> OpenRollout:
    """Looks beside these files, and in the other days of a Codex folder that they lie in."""

    def names() -> Iterable[str]:
        folders = {path.absolute().parent for path in paths}
        homes = {
            up.parent for each in folders for up in (each, *each.parents[:3]) if up.name in _FOLDERS
        }
        found = [
            file
            for home in homes
            for name in _FOLDERS
            for file in (home / name).rglob("rollout-*.jsonl")
        ]
        found += [file for folder in folders for file in folder.glob("*.jsonl")]
        return (file.as_posix() for file in found if file.is_file())

    return rollouts_among(names, lambda name: Path(name).open("rb"))


def inherited_lines(header: Json, open_rollout: OpenRollout) -> tuple[list[Json], bool]:
    """The lines that come before this header's own, and whether all of them were found."""
    lines: list[Json] = []
    seen: set[str] = set()
    ends: list[int] = []
    is_whole = True
    while base := as_object(header, "history_base"):
        rollout_id, end = (
            first_text(base.get("thread_id")),
            as_int(base.get("end_ordinal_exclusive")),
        )
        if rollout_id in seen or end is None or not (file := open_rollout(rollout_id)):
            return lines, False
        seen.add(rollout_id)
        ends.append(end)
        with file:
            stream = JsonStream(file, file.read(SAMPLE_BYTES), lambda _: False)
            records = [as_object(each.value) for each in stream if isinstance(each, Record)]
        if not records:
            return lines, False
        header = as_object(records[0], "payload")
        # Ordinals count on from file to file. Where lines have none, their places count.
        first = as_int(as_object(header, "history_base").get("end_ordinal_exclusive")) or 0
        numbered = [
            (as_int(line.get("ordinal")) or place, line)
            for place, line in enumerate(records, first)
        ]
        lines[:0] = [
            line
            for ordinal, line in numbered
            if ordinal < min(ends) and line.get("type") != "session_meta"
        ]
        is_whole = is_whole and numbered[-1][0] + 1 >= min(ends)
    return lines, is_whole
