"""Text from bytes, however the file was saved."""

import codecs
import re

from kvchat.sessions.errors import InputError

SAMPLE_BYTES = 8192
# An error handler that reads whatever is not UTF-8 as Windows-1252, for text read in pieces.
_WINDOWS_FALLBACK = "kvchat.windows-1252"

# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Tabs, line and page breaks, bells, backspaces and escapes all turn up in logs.
_CONTROLS = re.compile("[\x00-\x06\x0e-\x19\x1c-\x1f]")
_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff", b"GIF87a", b"GIF89a", b"PK\x03\x04", b"\x1f\x8b")


def sniff_encoding(head: bytes) -> str:
    """The codec for a file that starts with `head`: by its mark, its zero bytes, or else UTF-8."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    head = head[:SAMPLE_BYTES]
    if head[1:4] == b"\0\0\0" and head[0] and not any(head[3::4]):
        return "utf-32-le"
    if head[:3] == b"\0\0\0" and any(head) and not any(head[::4]):
        return "utf-32-be"
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) >= max(2, len(head) / 20) and min(even, odd) * 4 < max(even, odd):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def make_decoder(encoding: str) -> codecs.IncrementalDecoder:
    """A decoder that never fails."""
    codecs.register_error(_WINDOWS_FALLBACK, _as_windows)
    errors = _WINDOWS_FALLBACK if encoding.startswith("utf-8") else "replace"
    return codecs.getincrementaldecoder(encoding)(errors)


def _as_windows(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


def is_binary(head: bytes) -> bool:
    """Whether the start of a file is something other than text."""
    if head.startswith(_SIGNATURES):
        return True
    encoding = sniff_encoding(head)
    sample = make_decoder(encoding).decode(head[:SAMPLE_BYTES])
    odd = len(_CONTROLS.findall(sample))
    if not encoding.startswith("utf-8"):
        odd += sample.count("\ufffd")
    # A stray NUL in a log is let through; in bytes that are not UTF-8 either, it is not.
    broken = encoding == "utf-8" and "\ufffd" in head[:SAMPLE_BYTES].decode(errors="replace")[:-1]
    return odd > len(sample) // 100 + 1 or odd == len(sample) > 0 or (broken and "\0" in sample)


def decode_text(raw: bytes, name: str) -> str:
    """UTF-8, UTF-16, UTF-32 or Windows-1252, without its mark and with plain line ends."""
    if is_binary(raw[:SAMPLE_BYTES]) or _turns_binary(raw):
        raise InputError(
            f"{name} is binary, not text.", "Convert it to text, or give a text, code or PDF file."
        )
    text = make_decoder(sniff_encoding(raw)).decode(raw, final=True)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _turns_binary(raw: bytes) -> bool:
    """An installer or archive can open with pages of text."""
    return sniff_encoding(raw).startswith("utf-8") and raw.count(0) > len(raw) // 500 + 1
