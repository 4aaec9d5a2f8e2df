"""Finds what has changed on disk since the model saw a chat's files.

Each function takes `seen`: the attachments that the model has, whole and in their latest version.
Only those with an origin are looked at, so nothing that was imported can cause a read.
"""

import os
import stat
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from kvchat.sessions.attachments.diffs import as_diff_if_shorter
from kvchat.sessions.attachments.files import Unattachable, read_lines, read_parts
from kvchat.sessions.attachments.folders import (
    LINK,
    SECRET,
    FolderRule,
    LeftOut,
    describe_left_out,
    reason_in_text,
)
from kvchat.sessions.attachments.origins import (
    after_moves,
    is_within,
    source_of,
    stamp_before_reading,
    stamp_of,
    with_origin,
)
from kvchat.sessions.attachments.secrets import is_secret_name
from kvchat.sessions.attachments.sources import File, Folder
from kvchat.sessions.chat.records import Attachment, Origin
from kvchat.sessions.errors import InputError

# Why a file is held back when the folder that it was attached from has gone.
FOLDER_GONE = "in a missing folder"
# Why a file is held back when the model has been told of its deletion. It is a new file again.
RESTORED = "restored"
_UNREADABLE = "unreadable"
# One file's attachments: a single one, or the tiles of a tall image.
_Parts = tuple[Attachment, ...]
# The change to send, which is empty if there is none, or the reason why it is held back.
_Outcome = _Parts | str


@dataclass(frozen=True)
class FileChanges:
    """How the files on disk differ from those that the model has seen."""

    # Diffs, whole files and deletions, to send with the next message.
    attachments: tuple[Attachment, ...] = ()
    # Files that have changed, but are not sent unless the user attaches them again.
    held_back: tuple[LeftOut, ...] = ()

    @property
    def held_back_summary(self) -> str:
        return describe_left_out(self.held_back)

    def losses_in(self, source: str) -> tuple[Attachment, ...]:
        """The deleted and emptied files that a typed path stands for. Reading it finds none."""
        path = os.path.realpath(os.path.expanduser(source))  # noqa: PTH111
        return tuple(
            each
            for each in self.attachments
            if _is_loss(each)
            and (each.name == source or (each.origin and is_within(each.origin.location, path)))
        )


class _SeenFile(NamedTuple):
    parts: _Parts
    # Where it is now.
    origin: Origin

    @property
    def name(self) -> str:
        return self.parts[0].name


class ChangeFinder:
    """Remembers what it has read, so that a file is read once for each time it is written."""

    def __init__(self) -> None:
        self._compared: dict[_SeenFile, tuple[str | None, _Outcome]] = {}

    def find(self, seen: Iterable[Attachment], deleted: Iterable[Attachment] = ()) -> FileChanges:
        """From any thread. `deleted` are the files that the model was told have gone."""
        attachments: list[Attachment] = []
        held_back = []
        # Ignore files may have changed too, so the rules last for only one look.
        rule_of = cache(FolderRule)
        for old in _local_files(seen):
            outcome = self.outcome(old, rule_of)
            if isinstance(outcome, str):
                held_back.append(LeftOut(old.name, outcome))
            else:
                attachments += outcome
        for old in _local_files(deleted):
            if os.path.isfile(old.origin.location):  # noqa: PTH113
                held_back.append(LeftOut(old.name, RESTORED))
        return FileChanges(tuple(attachments), tuple(held_back))

    def outcome(self, old: _SeenFile, rule_of: Callable[[Path], FolderRule]) -> _Outcome:
        origin = old.origin
        if _is_repointed(origin):
            return LINK
        try:
            status = os.stat(origin.location)  # noqa: PTH116
        except (FileNotFoundError, NotADirectoryError):
            # A folder that was renamed or unmounted still has its files.
            return _deletion(old) if os.path.isdir(origin.base) else FOLDER_GONE  # noqa: PTH112
        except OSError:
            return _UNREADABLE
        if (stamp := stamp_of(status)) == origin.stamp:
            return ()
        if not stat.S_ISREG(status.st_mode):
            return _deletion(old)
        known = self._compared.get(old)
        if known is None or known[0] != stamp:
            if _is_forbidden_link(origin, rule_of):
                return LINK
            now = replace(origin, stamp=stamp_before_reading(origin.location))
            known = self._compared[old] = (now.stamp, _compare(old, now))
        return known[1] and (_reason_in_folder(origin, rule_of) or known[1])


def only_changes(seen: Sequence[Attachment], read: Sequence[Attachment]) -> tuple[Attachment, ...]:
    """What to send of the attachments that were just `read`, given those that the model has.

    New files stay whole. A folder in `read` also brings its deleted and emptied files.
    """
    known = {(old.origin.location, old.origin.lines): old for old in _local_files(seen)}
    by_name = {old.name: old for old in known.values()}
    # Imports and older releases stored no origin, so only the name says that a file is the same.
    unplaced = {each.name: each for each in seen if not (each.origin or each.image)}
    sent: list[Attachment] = []
    folders = set()
    for _, group in groupby(read, lambda each: (each.origin and each.origin.key, each.change)):
        new = tuple(group)
        if (origin := new[0].origin) is None or new[0].change or origin.tile:
            sent += new
            continue
        if origin.folder is not None:
            folders.add(str(Path(origin.base, origin.folder)))
        namesake = by_name.get(new[0].name)
        if namesake and _was_link_to_another_file(namesake.origin, origin):
            sent += _in_new_place(namesake, new, origin, known)
        elif old := known.pop((origin.location, origin.lines), None):
            sent += _change(old, new, origin)
        elif namesake is None:
            is_update = unplaced.get(new[0].name, new[0]).text != new[0].text
            sent += (replace(new[0], change="replacement"), *new[1:]) if is_update else new
        elif os.path.lexists(namesake.origin.location):
            name = _unused_name(new[0].name, origin, by_name)
            sent += [replace(each, name=name) for each in new]
        else:
            # The folder has moved.
            sent += _in_new_place(namesake, new, origin, known)
    finder, rule_of = ChangeFinder(), cache(FolderRule)
    for (path, _), old in known.items():
        if any(is_within(path, each) for each in folders):
            outcome = finder.outcome(old, rule_of)
            sent += () if isinstance(outcome, str) else filter(_is_loss, outcome)
    return tuple(sent)


def _in_new_place(
    old: _SeenFile, new: _Parts, now: Origin, known: dict[tuple[str, str | None], _SeenFile]
) -> _Parts:
    """Takes `old` out of `known`. Even an unchanged file is sent, so that its place is stored."""
    known.pop((old.origin.location, old.origin.lines), None)
    return _change(old, new, now) or _replacement(old, new, now)


def describe_sent(read: Sequence[Attachment], sent: Sequence[Attachment]) -> str | None:
    """What `only_changes` made of one source, to tell beside its cost. None if all is sent."""
    if len(sent) == len(read) and not any(each.change for each in sent):
        return None
    if not sent:
        return "unchanged since the model saw it"
    count = len({each.name for each in sent})
    return f"only the changes, in {count:,} file{'s' * (count != 1)}"


def current_sources(seen: Iterable[Attachment]) -> list[File | Folder]:
    """The files, folders and globs to attach to a new chat. Secrets named alone are left out."""
    rule_of = cache(FolderRule)
    sources = (
        source_of(old.origin)
        for old in _local_files(seen)
        if os.path.isfile(old.origin.location)  # noqa: PTH113
        and not _is_forbidden_link(old.origin, rule_of)
        and not _is_repointed(old.origin)
        and not _was_named_secret(old)
        # A folder's own rule leaves out the files that have become secrets.
        and (old.origin.folder is not None or _compare(old, old.origin) != SECRET)
    )
    return list(dict.fromkeys(sources))


def _local_files(seen: Iterable[Attachment]) -> list[_SeenFile]:
    files: dict[object, tuple[list[Attachment], Origin]] = {}
    for each in seen:
        if each.origin:
            files.setdefault(each.origin.key, ([], each.origin))[0].append(each)
    origins = after_moves(origin for _, origin in files.values())
    return [
        _SeenFile(tuple(parts), origin)
        for (parts, _), origin in zip(files.values(), origins, strict=True)
    ]


def _compare(old: _SeenFile, now: Origin) -> _Outcome:
    """Read the file again."""
    source, path = source_of(now), Path(now.location)
    try:
        if isinstance(source, File) and source.lines:
            new: _Parts = (read_lines(path, old.name, source.lines),)
        else:
            new = read_parts(path, old.name, images=old.parts[0].image is not None)
    except Unattachable as error:
        if error.reason != "empty":
            return error.reason
        new = (Attachment(old.name, ""),)
    except InputError:
        return _UNREADABLE
    change = _change(old, new, now)
    return change and (SECRET if _was_named_secret(old) else reason_in_text(new[0].text) or change)


def _change(old: _SeenFile, new: _Parts, now: Origin) -> _Parts:
    """Empty if the model would see no difference."""
    if _contents(old.parts) == _contents(new):
        return ()
    whole = _replacement(old, new, now)
    return (as_diff_if_shorter(old.parts[0], whole[0]), *whole[1:])


def _contents(parts: _Parts) -> list[object]:
    return [(each.text, each.line_ends, each.image and each.image.sha256) for each in parts]


def _replacement(old: _SeenFile, new: _Parts, now: Origin) -> _Parts:
    """The whole file, under the name by which the model knows it."""
    if (first_location := old.origin.key[0]) != now.location:
        now = replace(now, first_location=first_location)
    first, *tiles = with_origin((replace(each, name=old.name) for each in new), now)
    return (replace(first, change="replacement"), *tiles)


def _deletion(old: _SeenFile) -> _Parts:
    return (Attachment(old.name, "", change="deletion", origin=old.origin),)


def _is_loss(change: Attachment) -> bool:
    """Whether the file was deleted or emptied."""
    return not (change.text or change.image)


def _was_named_secret(old: _SeenFile) -> bool:
    """Whether the file got in only because the user named it, or a folder such as `.ssh`."""
    *folders, name = Path(old.origin.location).parts
    # A link may be called `.env` and lead to a file of any name.
    names = [name, Path(old.name).name, *(each for each in folders if each.startswith("."))]
    return any(map(is_secret_name, names)) or reason_in_text(old.parts[0].text) is not None


def _is_repointed(origin: Origin) -> bool:
    """Whether the link that the user named now stands for another file."""
    link = origin.link
    return link is not None and os.path.exists(link) and os.path.realpath(link) != origin.location  # noqa: PTH110


def _was_link_to_another_file(old: Origin, now: Origin) -> bool:
    """Whether the link that led to `old` leads to `now` instead."""
    return _is_repointed(old) and os.path.realpath(old.link or "") == now.location


def _is_forbidden_link(origin: Origin, rule_of: Callable[[Path], FolderRule]) -> bool:
    """Whether the path now leads through a link to something that the user did not attach."""
    if os.path.realpath(origin.location) == origin.location:
        return False
    return origin.folder is None or _reason_in_folder(origin, rule_of) is not None


def _reason_in_folder(origin: Origin, rule_of: Callable[[Path], FolderRule]) -> str | None:
    if origin.folder is None:
        return None
    try:
        rule = rule_of(folder := Path(origin.base, origin.folder))
        return rule.reason(Path(origin.location)) if rule.root == folder else LINK
    except InputError:
        # What is ignored cannot be told, so nothing is sent.
        return _UNREADABLE


def _unused_name(name: str, origin: Origin, taken: Container[str]) -> str:
    """A change names its file, so another file of the same name gets more of its path."""
    parts = Path(origin.location).parts[1:]
    lines = f":{origin.lines}" if origin.lines else ""
    starts = range(len(parts) - len(Path(name).parts), -1, -1)
    longer = ("/".join(parts[start:]) + lines for start in starts)
    return next((each for each in longer if each not in taken), name)
