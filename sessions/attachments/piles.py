"""The files of a folder or glob, to be read one at a time. Their total size has no limit."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from kvchat.sessions.attachments.files import Unattachable, read_parts
from kvchat.sessions.attachments.folders import Entry, reason_in_text
from kvchat.sessions.attachments.images import IMAGE_SUFFIXES
from kvchat.sessions.attachments.material import (
    Material,
    expanded_entries,
    folder_entries,
    read_source,
    takes_images,
)
from kvchat.sessions.attachments.sources import (
    Address,
    File,
    Folder,
    require_source,
    source_name,
)
from kvchat.sessions.errors import NoMatch

# A binary or empty file is skipped. A file that cannot be read for another reason is a failure.
_SKIPPED_REASONS = ("binary", "empty")


class PileFile(NamedTuple):
    # Its path from the working folder.
    source: str
    # An entry of a folder or glob. A file or an address was named alone, so no rule leaves it out.
    found: Entry | File | Address
    may_be_image: bool = False

    @property
    def left_out(self) -> str | None:
        """Why the folder's rule leaves the file out, before it is read."""
        return self.found.left_out if isinstance(self.found, Entry) else None

    def read(self) -> Material | str:
        """The file, or why its content leaves it out. Raises InputError if it cannot be read."""
        if not isinstance(entry := self.found, Entry):
            return read_source(entry)
        try:
            parts = read_parts(entry.path, entry.relative, images=self.may_be_image)
        except Unattachable as error:
            if error.reason not in _SKIPPED_REASONS:
                raise
            return error.reason
        return reason_in_text(parts[0].text) or Material(entry.relative, parts)


def list_pile(typed: Sequence[str]) -> list[PileFile]:
    """In path order. `typed` is one source, or the paths that a shell made of a glob."""
    if len(typed) > 1:
        entries = sorted(set(expanded_entries(typed)), key=lambda entry: entry.path.parts)
        images = {Path(path).resolve() for path in typed if path.lower().endswith(IMAGE_SUFFIXES)}
        return [PileFile(_from_here(each.path), each, each.path in images) for each in entries]
    source = require_source(typed[0])
    if isinstance(source, Folder):
        if not (files := list(_files_of(source))):
            raise NoMatch(f"{source_name(source)} has no files.", "Check the path.")
        return files
    is_whole_file = isinstance(source, File) and not source.lines
    return [PileFile(_from_here(Path(typed[0])) if is_whole_file else source_name(source), source)]


def _files_of(folder: Folder) -> Iterator[PileFile]:
    root = folder.path.resolve()
    for entry in folder_entries(folder):
        as_typed = folder.path / entry.path.relative_to(root)
        yield PileFile(_from_here(as_typed), entry, takes_images(folder))


def _from_here(path: Path) -> str:
    try:
        return Path(os.path.relpath(path.expanduser())).as_posix()
    except ValueError:
        # On Windows no relative path leads to another drive.
        return path.as_posix()
