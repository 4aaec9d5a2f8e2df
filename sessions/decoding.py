"""Text from bytes, however the file was saved. chardet finds the encoding."""

import codecs
import re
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
# chardet takes ASCII text for binary if 1% of it is control characters. Logs with colours, manual
# pages and some tables have that many, so chardet is shown spaces in their place. Beside a zero,
# such a byte is part of a character of UTF-16 or UTF-32, and stays.
_CONTROL_IN_TEXT = re.compile(rb"[\x01\x07\x08\x0f\x1b-\x1f](?<!\x00.)(?!\x00)")


class Decoded(NamedTuple):
    text: str
    # None for UTF-8.
    encoding: str | None
    # The line ends that the bytes had, such as "CRLF". None if all were LF.
    line_ends: str | None = None


def decode_exactly(raw: bytes, name: str) -> Decoded:
    """The text with its own line ends. Raises InputError if the bytes are no text."""
    codec = _require_codec(raw, name)
    return Decoded(raw.decode(codec, "replace"), _ENCODINGS[codec])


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
    codec = _require_codec(raw, name)
    # Python's "utf-16" and "utf-32" would write this machine's byte order.
    if codec in ("utf-16", "utf-32"):
        codec += "-le" if raw.startswith(codecs.BOM_UTF16_LE) else "-be"
        text = "\ufeff" + text
    try:
        return text.encode(codec)
    except UnicodeEncodeError as error:
        raise InputError(
            f"{name} is in {_ENCODINGS[codec] or 'UTF-8'}, which has no {text[error.start]!r}.",
            "Save the file as UTF-8 first, or name another.",
        ) from error


def is_binary(head: bytes) -> bool:
    """Whether the start of a file is enough to tell that `decode_text` would refuse it."""
    return _codec(head) is None


class StreamDecoder:
    """Decodes a file piece by piece, in the encoding of its `start`."""

    def __init__(self, start: bytes) -> None:
        # A crash can leave a run of zeros in a log. The records around it are still worth reading.
        codec = _codec(start) or "utf-8"
        # What to tell the user that the file was read as. None for UTF-8.
        self.encoding = _ENCODINGS[codec]
        # Whether any bytes did not fit the encoding, and became U+FFFD.
        self.damaged = False
        self._decoder = codecs.getincrementaldecoder(codec)()

    def decode(self, raw: bytes, final: bool = False) -> str:
        try:
            return self._decoder.decode(raw, final)
        except UnicodeDecodeError:
            self.damaged = True
            self._decoder.errors = "replace"
            return self._decoder.decode(raw, final)


def _require_codec(raw: bytes, name: str) -> str:
    if (codec := _codec(raw)) is None:
        raise InputError(
            f"{name} is binary, or text in an encoding that kvchat does not read.",
            "Save it as UTF-8 text, or give a text, code or PDF file.",
        )
    return codec


def _codec(raw: bytes) -> str | None:
    """None for binary data. ASCII counts as UTF-8, since other text may follow or be added."""
    # It is imported here, since that takes 40 ms.
    import chardet

    codec = chardet.detect(
        _CONTROL_IN_TEXT.sub(b" ", raw),
        include_encodings=_ENCODINGS,
        compat_names=False,
        max_bytes=len(raw) + 1,
    )["encoding"]
    return "utf-8" if codec == "ascii" else codec
