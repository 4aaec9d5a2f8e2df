"""Turns what the user names into attachments: a file, lines, a folder, a glob or an address."""

import os
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, islice
from pathlib import Path

from kvchat.backend.units import format_bytes
from kvchat.sessions.arguments import checked_path
from kvchat.sessions.attachments.documents import kind_by_name
from kvchat.sessions.attachments.files import (
    MAX_ATTACHMENT_BYTES,
    Unattachable,
    read_lines,
    read_parts,
)
from kvchat.sessions.attachments.folders import (
    Entry,
    FolderRule,
    LeftOut,
    describe_left_out,
    reason_in_text,
    walk,
)
from kvchat.sessions.attachments.images import IMAGE_SUFFIXES
from kvchat.sessions.attachments.origins import origin_of, with_origin
from kvchat.sessions.attachments.sources import (
    Address,
    File,
    Folder,
    Source,
    require_source,
    shown_name,
    source_name,
)
from kvchat.sessions.chat.records import Attachment
from kvchat.sessions.errors import InputError, NoMatch

# For one folder or glob. Each document takes a process of its own to read.
MAX_FILES = 5_000
MAX_DOCUMENTS = 200
MAX_ENTRIES = 50_000
MAX_IMAGES = 32

_DOCUMENTS_NAMED = 3
_NARROWER = "Attach a folder within it, or a glob such as src/**/*.py."


@dataclass(frozen=True, eq=False)
class Material:
    """What one source gave."""

    name: str
    attachments: tuple[Attachment, ...]
    left_out: tuple[LeftOut, ...] = ()
    # The absolute path of each attachment, if they are files.
    paths: tuple[str, ...] = ()

    @property
    def facts(self) -> list[str]:
        """What to tell beside its cost: how many files a folder gave, and unusual encodings."""
        names = {each.name for each in self.attachments}
        is_whole = names == {self.name}
        facts = [] if is_whole else [f"{len(names):,} file{'s' * (len(names) != 1)}"]
        if is_whole and (image := self.attachments[0].image):
            size, tiles = f"{image.width} × {image.height}", len(self.attachments)
            facts.append(f"{tiles} tiles of {size}" if tiles > 1 else f"{size} image")
        # An image's text says if it has further frames.
        notes = (each.text.partition("\n")[0] for each in self.attachments if each.image)
        facts += dict.fromkeys(note[:-1].lower() for note in notes if note.startswith("Only"))
        if recoded := [each.encoding for each in self.attachments if each.encoding]:
            some = "" if is_whole else f"{len(recoded):,} "
            facts.append(f"{some}read as {' or '.join(dict.fromkeys(recoded))}")
        return facts

    @property
    def left_out_summary(self) -> str:
        """The files that are left out, and what is missing from the documents. May be empty."""
        lacks = {each.name: each.left_out for each in self.attachments if each.left_out}
        parts = [
            what if name == self.name else f"{what} of {name}"
            for name, what in islice(lacks.items(), _DOCUMENTS_NAMED)
        ]
        if (more := len(lacks) - _DOCUMENTS_NAMED) > 0:
            parts.append(f"parts of {more:,} more file{'s' * (more != 1)}")
        return "; ".join(filter(None, [describe_left_out(self.left_out), *parts]))


def read_material(source: str | os.PathLike[str]) -> Material:
    """Raises InputError if it names nothing that can be attached, or passes a limit."""
    typed = source if isinstance(source, str) else str(checked_path("An attachment", source))
    return read_source(require_source(typed))


def read_expanded(paths: Sequence[str]) -> Material:
    """Reads the paths that a shell made of a glob, and leaves out what the glob itself would."""
    name = " ".join(paths) if len(paths) <= 3 else f"{paths[0]} and {len(paths) - 1:,} more"
    images = {shown_name(Path(path)) for path in paths if path.lower().endswith(IMAGE_SUFFIXES)}
    return _read_entries(name, _within_limits(name, expanded_entries(paths)), images)


def read_source(source: Source) -> Material:
    if isinstance(source, Address):
        from kvchat.sessions.attachments.web import read_address

        parts = read_address(source.url)
        return Material(parts[0].name, parts)
    return _read_file(source) if isinstance(source, File) else _read_folder(source)


def attachments_of(materials: Iterable[Material]) -> tuple[Attachment, ...]:
    """All their attachments, each once. Files that would share a name get more of their paths."""
    # The tiles of a tall image are one file's attachments.
    found: dict[object, list[Attachment]] = {}
    for material in materials:
        keyed = zip(material.paths or material.attachments, material.attachments, strict=True)
        for key, pairs in groupby(keyed, lambda pair: pair[0]):
            found.setdefault(key, [each for _, each in pairs])
    namesakes: dict[str, list[str]] = defaultdict(list)
    for path, parts in found.items():
        if isinstance(path, str):
            namesakes[parts[0].name].append(path)
    for paths in (paths for paths in namesakes.values() if len(paths) > 1):
        # Unlike commonpath, this also takes paths on different drives.
        shared = os.path.commonprefix(paths).rfind(os.sep) + 1  # noqa: RUF071
        for path in paths:
            name = path[shared:].replace(os.sep, "/")
            found[path] = [replace(each, name=name) for each in found[path]]
    return tuple(each for parts in found.values() for each in parts)


def gather(items: Iterable[Attachment | str | os.PathLike[str]]) -> tuple[Attachment, ...]:
    """The attachments of a script's list, in which a path or a string is read as a source."""
    return attachments_of(
        Material(each.name, (each,)) if isinstance(each, Attachment) else read_material(each)
        for each in items
    )


def _read_file(file: File) -> Material:
    name, path = source_name(file), os.path.realpath(file.path)
    origin = origin_of(Path(path), lines=file.lines)
    if os.path.normpath(named := str(file.path.absolute())) != path:
        origin = replace(origin, link=named)
    if file.lines:
        part = read_lines(file.path, name, file.lines)
        return Material(name, with_origin([part], origin), paths=(f"{path}:{file.lines}",))
    parts = with_origin(read_parts(file.path, name), origin)
    return Material(name, parts, paths=(path,) * len(parts))


def _read_folder(folder: Folder) -> Material:
    name, entries = source_name(folder), list_folder(folder)
    images = set()
    if takes_images(folder):
        images = {entry.relative for entry in entries if not entry.left_out}
    if len(images) > MAX_IMAGES:
        raise InputError(f"{name} has more than the limit of {MAX_IMAGES} images.", "Narrow it.")
    if not entries:
        verb = "matches" if folder.pattern else "has"
        raise NoMatch(f"{name} {verb} no files.", "Check the path.")
    return _read_entries(name, entries, images)


def _read_entries(name: str, entries: Sequence[Entry], images: Container[str]) -> Material:
    """`images` names the entries that may be images. Any other image counts as binary."""
    attachments: list[Attachment] = []
    paths, left_out, size = [], [], 0
    for entry in entries:
        read = entry.left_out or _read_entry(entry, entry.relative in images)
        if isinstance(read, str):
            left_out.append(LeftOut(entry.relative, read))
            continue
        attachments += read
        paths += [str(entry.path)] * len(read)
        if (size := size + len(read[0].text)) > MAX_ATTACHMENT_BYTES:
            limit = format_bytes(MAX_ATTACHMENT_BYTES)
            raise InputError(f"{name} has more text than the limit of {limit}.", _NARROWER)
    material = Material(name, tuple(attachments), tuple(left_out), tuple(paths))
    if not attachments:
        problem = f"All of {name} is left out: {material.left_out_summary or 'there are no files'}."
        raise InputError(problem, "Name a file by itself to attach it all the same.")
    return material


def takes_images(folder: Folder) -> bool:
    """A repository's icons are seldom meant, so only a glob such as *.png takes images."""
    return bool(folder.pattern) and folder.pattern[-1].lower().endswith(IMAGE_SUFFIXES)


def list_folder(folder: Folder) -> list[Entry]:
    """As `folder_entries`, but raises InputError if there are too many to attach."""
    return _within_limits(source_name(folder), folder_entries(folder))


def folder_entries(folder: Folder) -> Iterator[Entry]:
    """The entries of a folder or glob, each under the name that the model is told."""
    prefix = f"{shown_name(folder.path)}/".removeprefix("./")
    found_in = folder._replace(path=folder.path.resolve())
    for entry in walk(folder.path, folder.pattern):
        yield entry._replace(relative=prefix + entry.relative, found_in=found_in)


def expanded_entries(paths: Sequence[str]) -> Iterator[Entry]:
    """The glob is taken to have started from the deepest folder that holds all the paths."""
    # One glob gives paths with one anchor: all relative, or all from the same drive.
    for _, group in groupby(map(Path, paths), lambda path: path.anchor):
        absolute = {path: Path(os.path.abspath(path)) for path in group}  # noqa: PTH100
        top = Path(os.path.commonpath([each.parent for each in absolute.values()]))
        rule = FolderRule(top)
        for typed, path in absolute.items():
            below_top = path.relative_to(top)
            found_in = Folder(rule.root, below_top.parts)
            for entry in rule.walk(rule.root / below_top):
                name = shown_name(typed) + entry.relative.removeprefix(below_top.as_posix())
                yield entry._replace(relative=name.removeprefix("./"), found_in=found_in)


def _within_limits(name: str, found: Iterable[Entry]) -> list[Entry]:
    """Lists before anything is read, so that a refusal is quick."""
    entries, files, documents = [], 0, 0
    for entry in found:
        entries.append(entry)
        if not entry.left_out:
            files += 1
            documents += kind_by_name(entry.relative) is not None
        if files > MAX_FILES or len(entries) > MAX_ENTRIES:
            raise InputError(f"{name} has more than the limit of {MAX_FILES:,} files.", _NARROWER)
        if documents > MAX_DOCUMENTS:
            problem = f"{name} has more than the limit of {MAX_DOCUMENTS} documents."
            raise InputError(problem, _NARROWER)
    return entries


def _read_entry(entry: Entry, images: bool) -> tuple[Attachment, ...] | str:
    """The file's attachments, or why it is left out."""
    origin = origin_of(entry.path, entry.found_in)
    try:
        parts = read_parts(entry.path, entry.relative, images=images)
    except InputError as error:
        return error.reason if isinstance(error, Unattachable) else "unreadable"
    return reason_in_text(parts[0].text) or with_origin(parts, origin)
