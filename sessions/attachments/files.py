"""Reads one file that goes with a message: text, code, a document or an image."""

import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from kvchat.backend.units import format_bytes
from kvchat.sessions.attachments.documents import (
    HTML,
    kind_by_name,
    kind_of,
    read_document,
    suffix_of_archive,
)
from kvchat.sessions.attachments.images import (
    MAX_IMAGE_BYTES,
    image_tiles,
    is_image,
)
from kvchat.sessions.attachments.sources import Lines
from kvchat.sessions.chat.records import Attachment
from kvchat.sessions.decoding import SAMPLE_BYTES, decode_text, is_binary
from kvchat.sessions.errors import InputError

# Millions of tokens: well past any context.
MAX_ATTACHMENT_BYTES = 10_000_000
# Pictures and fonts make up most of a document. Its text is held to the limit above.
MAX_DOCUMENT_BYTES = 200_000_000
# Of a file that only some lines are wanted from.
MAX_RANGED_BYTES = 100_000_000


class Unattachable(InputError):
    """A file that a folder leaves out. `reason` says why in a word or two."""

    def __init__(self, reason: str, problem: str, next_step: str) -> None:
        super().__init__(problem, next_step)
        self.reason = reason


def read_parts(
    path: Path, name: str | None = None, charset: str | None = None, images: bool = True
) -> tuple[Attachment, ...]:
    """One attachment with the file's text or image, or for a tall image one for each tile.

    `charset` is what a server said of a web page. Without `images`, an image counts as binary.
    Raises InputError for a file that is missing, binary, empty or too big.
    """
    name = name or path.name
    with _explained(path):
        path = path.expanduser()
        if images and _is_image_file(path):
            _check_size(path, name, MAX_IMAGE_BYTES)
            return image_tiles(name, path.read_bytes())
        file = read_text(path, name, charset)
    if not file.text.strip():
        raise Unattachable("empty", f"{name} is empty.", "Attach a file that has some text.")
    return (file,)


def parts_of_bytes(raw: bytes, name: str) -> tuple[Attachment, ...]:
    """As `read_parts`. With no suffix to go by, a web page or a notebook stays as its source."""
    if is_image(raw):
        return image_tiles(name, raw)
    if (suffix := suffix_of_archive(raw)) or kind_of("", raw[:SAMPLE_BYTES]):
        with tempfile.TemporaryDirectory(prefix="kvchat-") as folder:
            (path := Path(folder, f"document.{suffix}" if suffix else "document")).write_bytes(raw)
            return read_parts(path, name)
    if len(raw) > MAX_ATTACHMENT_BYTES:
        limit = format_bytes(MAX_ATTACHMENT_BYTES)
        raise InputError(
            f"{name} is over the limit of {limit}.", "Send only the part that matters."
        )
    return (_decoded(raw, name),)


def read_lines(path: Path, name: str, wanted: Lines) -> Attachment:
    """Some lines of a file as an editor numbers them, so of HTML its source."""
    with _explained(path):
        if (kind := kind_by_name(path.name)) is None or kind.has_source:
            _check_size(path, path.name, MAX_RANGED_BYTES)
            file = _decoded(path.read_bytes(), path.name)
        else:
            file = read_text(path, path.name)
    lines = file.text.removesuffix("\n").split("\n")
    last = len(lines) if wanted.last is None else wanted.last
    if not 1 <= wanted.first <= min(last, len(lines)):
        hint = f"Give FIRST-LAST between 1 and {len(lines):,}."
        raise InputError(f"{path.name} has no lines {wanted.first}-{last}.", hint)
    if len(part := "\n".join(lines[wanted.first - 1 : last])) > MAX_ATTACHMENT_BYTES:
        limit = format_bytes(MAX_ATTACHMENT_BYTES)
        raise InputError(f"{name} is over the limit of {limit}.", "Attach fewer lines.")
    return replace(file, name=name, text=part)


def _is_image_file(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return is_image(file.read(SAMPLE_BYTES))


def read_text(path: Path, name: str, charset: str | None = None) -> Attachment:
    """The text of a file or a document, even if it is empty. Raises InputError or OSError."""
    if not stat.S_ISREG(mode := path.stat().st_mode):
        what = "a folder" if stat.S_ISDIR(mode) else "a device or a pipe"
        raise InputError(f"{path} is {what}.", "Attach a file, or pipe text into `kvchat ask`.")
    with path.open("rb") as file:
        head = file.read(SAMPLE_BYTES)
        if kind := kind_of(path.name, head):
            _check_size(path, name, MAX_ATTACHMENT_BYTES if kind is HTML else MAX_DOCUMENT_BYTES)
            document = read_document(path, name, kind, MAX_ATTACHMENT_BYTES, charset)
            return Attachment(name, document.text, document.encoding, left_out=document.left_out)
        _check_size(path, name, MAX_ATTACHMENT_BYTES)
        # A folder may hold many large binaries, and their start is enough to tell.
        if len(head) < SAMPLE_BYTES or not is_binary(head):
            with suppress(InputError):
                return _decoded(head + file.read(), name)
    raise Unattachable(
        "binary",
        f"{name} is binary, or text in an encoding that kvchat does not read.",
        "Save it as UTF-8 text, or as PDF, .docx, .xlsx, .pptx, HTML, PNG or JPEG.",
    )


def _decoded(raw: bytes, name: str) -> Attachment:
    text, encoding, line_ends = decode_text(raw, name)
    return Attachment(name, text, encoding, line_ends=line_ends)


def _check_size(path: Path, name: str, limit: int) -> None:
    if (size := path.stat().st_size) > limit:
        problem = f"{name} is {format_bytes(size)}, and the limit is {format_bytes(limit)}."
        raise Unattachable("too large", problem, "Attach only the part that matters.")


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror}.", "Check the path and its permissions."
        ) from error
    except (ValueError, RuntimeError) as error:
        raise InputError(f"Cannot read {path}: {error}.", "Check the path.") from error
