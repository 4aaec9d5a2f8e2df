"""Text from bytes, however the file was saved. chardet finds the encoding."""

import codecs
from contextlib import suppress
from typing import NamedTuple

from kvchat.sessions.errors import InputError

SAMPLE_BYTES = 8192
# Each codec that chardet may choose, and its name for users. UTF-8 goes without saying.
_ENCODINGS: dict[str, str | None] = {
    **dict.fromkeys(["ascii", "utf-8", "utf-8-sig"]),
    **dict.fromkeys(["utf-16", "utf-16-le", "utf-16-be"], "UTF-16"),
    **dict.fromkeys(["utf-32", "utf-32-le", "utf-32-be"], "UTF-32"),
    **{f"cp{number}": f"Windows-{number}" for number in range(1250, 1257)},
    "koi8-r": "KOI8-R",
    "gb18030": "GB18030",
    "big5hkscs": "Big5",
    "cp932": "Shift JIS",
    "euc_jis_2004": "EUC-JP",
    "cp949": "EUC-KR",
}


class Decoded(NamedTuple):
    text: str
    # None for UTF-8.
    encoding: str | None
    # The line ends that the bytes had, such as "CRLF". None if all were LF.
    line_ends: str | None = None


def decode_exactly(raw: bytes, name: str) -> Decoded:
    """The text with its own line ends. Raises InputError if the bytes are no text."""
    if codec := _codec(raw):
        return Decoded(raw.decode(codec, "replace"), _ENCODINGS[codec])
    # chardet names no encoding for a binary file, but neither for a log full of colour escapes.
    if b"\0" not in raw:
        with suppress(UnicodeDecodeError):
            return Decoded(raw.decode(), None)
    raise InputError(
        f"{name} is binary, or text in an encoding that kvchat does not read.",
        "Save it as UTF-8 text, or give a text, code or PDF file.",
    )


def decode_text(raw: bytes, name: str) -> Decoded:
    """As `decode_exactly`, with every line end turned into LF."""
    text, encoding, _ = decode_exactly(raw, name)
    pairs = text.count("\r\n")
    counts = {"CRLF": pairs, "CR": text.count("\r") - pairs, "LF": text.count("\n") - pairs}
    line_ends = " and ".join(kind for kind, count in counts.items() if count)
    plain = text.replace("\r\n", "\n").replace("\r", "\n")
    return Decoded(plain, encoding, line_ends if "\r" in text else None)


def encode_like(raw: bytes, text: str, name: str) -> bytes:
    """`text` in the encoding of `raw`, with a byte-order mark if that has one.

    Raises InputError if the encoding lacks one of the characters.
    """
    codec = _codec(raw) or "utf-8"
    # Python's "utf-16" and "utf-32" would write this machine's byte order.
    if codec in ("utf-16", "utf-32"):
        codec += "-le" if raw.startswith(codecs.BOM_UTF16_LE) else "-be"
        text = "\ufeff" + text
    try:
        return text.encode("utf-8" if codec == "ascii" else codec)
    except UnicodeEncodeError as error:
        raise InputError(
            f"{name} is in {_ENCODINGS[codec] or 'UTF-8'}, which has no {text[error.start]!r}.",
            "Save the file as UTF-8 first, or name another.",
        ) from error


def is_binary(head: bytes) -> bool:
    """Whether the start of a file is enough to tell that `decode_text` would refuse it."""
    return b"\0" in head and _codec(head) is None


class StreamDecoder:
    """Decodes a file piece by piece, in the encoding of its `start`."""

    def __init__(self, start: bytes) -> None:
        codec = _codec(start) or "utf-8"
        # What to tell the user that the file was read as. None for UTF-8.
        self.encoding = _ENCODINGS[codec]
        # Whether any bytes did not fit the encoding, and became U+FFFD.
        self.damaged = False
        self._decoder = codecs.getincrementaldecoder("utf-8" if codec == "ascii" else codec)()

    def decode(self, raw: bytes, final: bool = False) -> str:
        try:
            return self._decoder.decode(raw, final)
        except UnicodeDecodeError:
            self.damaged = True
            self._decoder.errors = "replace"
            return self._decoder.decode(raw, final)


def _codec(raw: bytes) -> str | None:
    # It is imported here, since that takes 40 ms.
    import chardet

    return chardet.detect(
        raw, include_encodings=_ENCODINGS, compat_names=False, max_bytes=len(raw) + 1
    )["encoding"]
