"""Reads a document's text in a child process: a small file can take any memory or time to parse."""

import io
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from kvchat.backend.units import format_bytes
from kvchat.sessions.errors import InputError

MAX_MEMORY_BYTES = 500_000_000
# Of processor time, so that a busy machine refuses no more than an idle one.
MAX_PAGE_SECONDS = 5.0
# A chapter, and any document but a PDF or an EPUB, is read in one piece.
MAX_PIECE_SECONDS = 20.0
MAX_SECONDS = 60
# Of the markup in the formats that are zip archives.
MAX_UNPACKED_BYTES = 50_000_000
MAX_PACKED_TAGS = 1_000_000
MAX_PAGE_TAGS = 200_000

_CHILD = "kvchat.sessions.attachments.readers"
_MARKUP = ("ml", "htm", "rels", "opf")
_POLL_SECONDS = 0.02
# JSON spells one character in up to this many bytes.
_ESCAPE_BYTES = 6
_NEXT_STEP = "Attach only the pages that matter, or their text."


class Kind(NamedTuple):
    # As the child process takes it.
    format: str
    # As messages call it.
    name: str
    is_archive: bool = True

    @property
    def has_source(self) -> bool:
        """Whether the file is itself text, which an editor can show."""
        return not self.is_archive and self is not PDF


class Document(NamedTuple):
    text: str
    # None for UTF-8.
    encoding: str | None
    # What the text lacks, such as "2 pictures, 1 hidden sheet".
    left_out: str | None


PDF = Kind("pdf", "PDF", is_archive=False)
HTML = Kind("html", "web page", is_archive=False)
_KINDS = {
    "pdf": PDF,
    **dict.fromkeys(["html", "htm", "xhtml"], HTML),
    **dict.fromkeys(["docx", "docm", "dotx"], Kind("docx", "Word file")),
    **dict.fromkeys(["xlsx", "xlsm", "xltx"], Kind("xlsx", "spreadsheet")),
    **dict.fromkeys(["pptx", "pptm", "ppsx"], Kind("pptx", "presentation")),
    "odt": Kind("odt", "OpenDocument text"),
    "ods": Kind("ods", "spreadsheet"),
    "odp": Kind("odp", "presentation"),
    "epub": Kind("epub", "EPUB"),
    "rtf": Kind("rtf", "RTF file", is_archive=False),
    "ipynb": Kind("ipynb", "notebook", is_archive=False),
}
_MEDIA_TYPES = {
    "odt": b"opendocument.text",
    "ods": b"opendocument.spreadsheet",
    "odp": b"opendocument.presentation",
    "epub": b"application/epub+zip",
}
_MAIN_PARTS = {
    "word/document.xml": "docx",
    "xl/workbook.xml": "xlsx",
    "ppt/presentation.xml": "pptx",
}


def kind_by_name(name: str) -> Kind | None:
    return _KINDS.get(name.rpartition(".")[2].lower()) if "." in name else None


def kind_of(name: str, head: bytes) -> Kind | None:
    """None for a file that is no document. `head` is the file's start."""
    opening = head.lstrip(b"\xef\xbb\xbf \t\r\n\0")
    # These two say what they are. A `.doc` is often RTF, and a `.pdf` may be an error page.
    marked = {b"%PDF-": PDF, rb"{\rtf": _KINDS["rtf"]}
    named = kind_by_name(name)
    return marked.get(opening[:5]) or (named if head and named not in marked.values() else None)


def suffix_of_archive(raw: bytes) -> str | None:
    """For a document that is a zip archive and has no name: the suffix that it would have."""
    import zipfile

    if not (raw.startswith(b"PK") and zipfile.is_zipfile(io.BytesIO(raw))):
        return None
    # The standards for OpenDocument and EPUB put the media type, unpacked, at the very start.
    for suffix, media_type in _MEDIA_TYPES.items():
        if media_type in raw[:100]:
            return suffix
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(io.BytesIO(raw)) as archive:
        return next((_MAIN_PARTS[name] for name in archive.namelist() if name in _MAIN_PARTS), None)
    return None


def read_document(
    path: Path, name: str, kind: Kind, most_characters: int, charset: str | None = None
) -> Document:
    """Raises InputError for one that cannot be read within the limits."""
    if kind is HTML or kind.is_archive:
        _check_markup(path, name, kind)
    # -P keeps the working folder off the child's import path.
    command = [sys.executable, "-P", "-m", _CHILD, kind.format, str(path.absolute())]
    # The child's own limits are looser, so that the one that names its cause comes first.
    command += [charset or "utf-8", str(2 * MAX_MEMORY_BYTES), str(2 * MAX_SECONDS)]
    page_seconds = MAX_PAGE_SECONDS if kind is PDF else MAX_PIECE_SECONDS
    with tempfile.TemporaryFile() as output:
        quiet = subprocess.DEVNULL
        with subprocess.Popen(command, stdin=quiet, stdout=output, stderr=quiet) as child:
            try:
                excess = _watch(child, output, most_characters * _ESCAPE_BYTES, page_seconds)
            finally:
                child.kill()
        if excess:
            raise InputError(f"{name} {excess}.", _NEXT_STEP)
        if child.returncode:
            problem = f"{name} crashed the {kind.name} reader or used up its memory."
            raise InputError(problem, _NEXT_STEP)
        output.seek(0)
        lines = [json.loads(line) for line in output]
    if len(text := _joined(lines, name, kind)) > most_characters:
        limit = format_bytes(most_characters)
        raise InputError(f"{name} has too much text, and the limit is {limit}.", _NEXT_STEP)
    encoding = lines[0].get("encoding", "")
    is_utf8 = encoding.lower() in ("", "utf-8", "ascii")
    left_out = _describe_missing_content(lines)
    # The model is told too. Pages, books and notebooks mark their pictures where they stand.
    if left_out and kind.format not in ("html", "epub", "ipynb"):
        text += f"\n\n[Left out of this text: {left_out}.]"
    return Document(text, None if is_utf8 else encoding, left_out or None)


def _describe_missing_content(lines: list[dict[str, Any]]) -> str:
    totals: Counter[str] = Counter()
    for line in lines:
        totals += Counter(line["left_out"])
    return ", ".join(
        f"{count:,} {noun.replace('(s)', 's' * (count != 1))}" for noun, count in totals.items()
    )


def _check_markup(path: Path, name: str, kind: Kind) -> None:
    """Refuse at once what the child would reach its limits on."""
    if kind is HTML:
        tags, most = path.read_bytes().count(b"<"), MAX_PAGE_TAGS
    else:
        tags, most = _count_packed_tags(path, name, kind), MAX_PACKED_TAGS
    if tags > most:
        raise InputError(f"{name} has more than the limit of {most:,} tags.", _NEXT_STEP)


def _count_packed_tags(path: Path, name: str, kind: Kind) -> int:
    import zipfile
    import zlib

    try:
        with zipfile.ZipFile(path) as archive:
            markup = [
                each for each in archive.infolist() if each.filename.lower().endswith(_MARKUP)
            ]
            # No more than the size that a part states is ever unpacked.
            if sum(each.file_size for each in markup) > MAX_UNPACKED_BYTES:
                limit = format_bytes(MAX_UNPACKED_BYTES)
                raise InputError(f"{name} unpacks to more than the limit of {limit}.", _NEXT_STEP)
            return sum(archive.open(each).read(each.file_size).count(b"<") for each in markup)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        problem = f"{name} is a damaged {kind.name}, or needs a password."
        raise InputError(problem, "Save an unlocked copy of it.") from error


def _watch(
    child: "subprocess.Popen[bytes]", output: IO[bytes], most_output: int, page_seconds: float
) -> str | None:
    """Wait for the child to end, or say which limit it has passed."""
    import psutil

    deadline = time.monotonic() + MAX_SECONDS
    written, page_started = 0, 0.0
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(child.pid)
        while child.poll() is None:
            # On Windows, a virtual environment's python.exe only launches the real one.
            family = [process, *(process.children() if sys.platform == "win32" else [])]
            seconds = sum(sum(each.cpu_times()[:2]) for each in family)
            if (size := os.fstat(output.fileno()).st_size) > written:
                written, page_started = size, seconds
            if sum(each.memory_info().rss for each in family) > MAX_MEMORY_BYTES:
                return f"takes over {format_bytes(MAX_MEMORY_BYTES)} of memory to read"
            if seconds - page_started > page_seconds:
                return f"has a page that takes over {page_seconds:g} s to read"
            if time.monotonic() > deadline:
                return f"takes over {MAX_SECONDS} s to read"
            if written > most_output:
                return "has too much text"
            time.sleep(_POLL_SECONDS)
    child.wait()
    return None


def _joined(lines: list[dict[str, Any]], name: str, kind: Kind) -> str:
    if lines and (error := lines[-1].get("error")):
        if error.startswith("ModuleNotFoundError") and "anydoc" in error:
            problem = f"{name} needs firecrawl-anydoc, which has no build for Windows on ARM."
            raise InputError(problem, "Save it as PDF, or run kvchat on a Python for x64.")
        if error.startswith("ResourceLimitError"):
            raise InputError(f"{name} is too large or too deeply nested to read.", _NEXT_STEP)
        if "password" in error.lower() or error.startswith("EncryptedError"):
            raise InputError(f"{name} needs a password.", "Attach an unlocked copy.")
        if error.endswith(": DRM"):
            raise InputError(f"{name} is locked with DRM.", "Attach an unlocked copy.")
        if error.startswith("RecursionError"):
            raise InputError(f"{name} is nested too deeply to read.", _NEXT_STEP)
        source = " For its source, attach FILE:1-" if kind.has_source else ""
        raise InputError(f"{name} is a damaged {kind.name}.", f"Save or download it again.{source}")
    text = "\n\n".join(filter(None, (_trimmed(line["text"]) for line in lines)))
    if not text and kind is HTML:
        hint = "Scripts are not run. For a file's source, attach FILE:1-"
        raise InputError(f"{name} has no text.", hint)
    if not text and kind is not PDF:
        left_out = _describe_missing_content(lines)
        problem = f"{name} has no text{f', only {left_out}' if left_out else ''}."
        raise InputError(problem, "Attach a file that has some text.")
    if not text:
        raise InputError(f"{name} has no text, only pictures.", "Run it through OCR first.")
    return text.replace("\r\n", "\n")


def _trimmed(text: str) -> str:
    """The spaces that open a first line stay, since they can place it in a column."""
    return text.rstrip().lstrip("\r\n")
