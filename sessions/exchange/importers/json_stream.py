"""Reads a JSON or JSONL file one record at a time, and carries on past damage.

Streaming parsers give up at the first fault, and refuse the lone surrogates that chat exports
hold. So this one finds where each record starts and hands it to the standard decoder.
"""

import json
import re
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import IO, Any

from kvchat.backend.units import format_bytes
from kvchat.sessions.decoding import StreamDecoder
from kvchat.sessions.errors import InputError

MAX_RECORD_CHARACTERS = 256_000_000

_CHUNK = 1 << 20
# Past this size an object may be a wrapper around many chats, and is read member by member.
_LARGE_OBJECT = 4 * _CHUNK
# A syntax error this near the end of the buffer may only be a token that spans two chunks.
_TOKEN_MARGIN = 16
_MAX_DAMAGED_RECORDS = 10_000
_MAX_TRAILING_COMMAS = 32
# Concatenated files leave BOMs between records, and some editors leave padding at the end.
_SEPARATORS = re.compile(r"[\s,\ufeff\x00\x1a\x1e]*")
_LINE_START = re.compile(r"(?<=[\r\n])[ \t\ufeff]?[{\[]")
_LINE_END = re.compile(r"[\r\n]")
_TRAILING_COMMA = re.compile(r",\s*[}\]]")
_FIRST_KEY = re.compile(r'\{\s{0,80}"[^"]{0,80}"')
_COLON = re.compile(r"[\s:]*")
_decode = json.JSONDecoder(strict=False).raw_decode


@dataclass(frozen=True, slots=True)
class Record:
    value: Any
    # Counts the file's top-level arrays from 1. 0 is outside any.
    array: int


@dataclass(frozen=True, slots=True)
class DamagedRecord:
    line: int
    cut_off: bool
    array: int = 0


class _InvalidJson(Exception):
    def __init__(self, cut_off: bool) -> None:
        self.cut_off = cut_off


class _LargeObject(Exception):
    pass


class JsonStream:
    """Yields each top-level value, or for a top-level array each of its elements."""

    def __init__(self, file: IO[bytes], head: bytes, is_chat: Callable[[Any], bool]) -> None:
        self._file = file
        self._is_chat = is_chat
        # The encoding is told from a whole chunk, since an export may open with pages of ASCII.
        start = head + file.read(_CHUNK) if head else b""
        self.decoder = StreamDecoder(start)
        self._text = self.decoder.decode(start)
        self._at = 0
        self._ended = False
        self._line, self._counted_to = 1, 0
        self._arrays = 0
        self._damaged_records = 0

    def __iter__(self) -> Iterator[Record | DamagedRecord]:
        while first := self._peek():
            try:
                if first == "[":
                    yield from self._elements()
                else:
                    yield from self._top_value(first)
            except _InvalidJson as damage:
                yield self._damaged_record(damage)
                self._seek(_LINE_START)

    def _top_value(self, first: str) -> Iterator[Record | DamagedRecord]:
        if first != "{":
            # Comments, code fences and a damaged array's closing bracket hold no data to report.
            if not self._text.startswith(("//", "#", "```", "]"), self._at):
                yield self._damaged_record(_InvalidJson(cut_off=False))
            self._seek(_LINE_END)
            return
        try:
            yield Record(self._value(_LARGE_OBJECT), 0)
        except _LargeObject:
            yield from self._members()

    def _elements(self) -> Iterator[Record | DamagedRecord]:
        self._arrays += 1
        self._at += 1
        while (first := self._peek()) != "]":
            if not first:
                yield self._damaged_record(_InvalidJson(cut_off=True), self._arrays)
                return
            try:
                yield Record(self._value(), self._arrays)
            except _InvalidJson as damage:
                if not (opening := _FIRST_KEY.match(self._text, self._at)):
                    raise
                yield self._damaged_record(damage, self._arrays)
                if not (yield from self._resume(opening[0])):
                    return
        self._at += 1

    def _resume(self, opening: str) -> Generator[Record, None, bool]:
        """Go on at the next chat that opens like the damaged one. Returns whether there is one."""
        pattern = re.compile(re.escape(opening) + r"|(?<=[\r\n])[{\[]")
        while self._seek(pattern):
            # A record that starts a line needs no array around it.
            if self._text[self._at - 1] in "\r\n":
                break
            try:
                if self._is_chat(value := self._value()):
                    yield Record(value, self._arrays)
                    return True
                self._at -= 1
            except _InvalidJson:
                self._count_damage()
        return False

    def _members(self) -> Iterator[Record | DamagedRecord]:
        """Read a large object. If a member is a list of chats, yield those and drop the rest."""
        record: dict[str, Any] = {}
        wrapper = False
        self._at += 1
        while self._peek() != "}":
            name = str(self._value())
            if self._peek(_COLON) != "[":
                record[name] = self._value()
                continue
            record[name] = []
            for item in self._elements():
                if isinstance(item, DamagedRecord) and not wrapper:
                    raise _InvalidJson(item.cut_off)
                if isinstance(item, Record) and not (wrapper or self._is_chat(item.value)):
                    record[name].append(item.value)
                else:
                    wrapper = True
                    yield item
        self._at += 1
        if not wrapper:
            yield Record(record, 0)

    def _value(self, most: int | None = None) -> Any:
        """Decode the value that starts here. On failure the position does not move."""
        commas_dropped = 0
        while True:
            try:
                value, end = _decode(self._text, self._at)
                # A number may go on in the next chunk.
                if end < len(self._text) - _TOKEN_MARGIN or self._ended:
                    self._at = end
                    return value
            except json.JSONDecodeError as error:
                if commas_dropped < _MAX_TRAILING_COMMAS and self._drop_trailing_comma(error.pos):
                    commas_dropped += 1
                    continue
                near_end = error.pos >= len(self._text) - _TOKEN_MARGIN
                in_string = "Unterminated" in error.msg
                if self._ended or not (near_end or in_string):
                    closed = near_end and self._text[error.pos :].rstrip().endswith(("}", "]"))
                    raise _InvalidJson(cut_off=in_string or (near_end and not closed)) from None
            except (ValueError, RecursionError):
                raise _InvalidJson(cut_off=False) from None
            held = len(self._text) - self._at
            if most is not None and held > most:
                raise _LargeObject
            if held > MAX_RECORD_CHARACTERS:
                limit = format_bytes(MAX_RECORD_CHARACTERS)
                raise InputError(f"It holds a record of over {limit}.", "Split that chat.")
            # Doubling keeps the repeated attempts linear.
            self._read(max(_CHUNK, min(held, MAX_RECORD_CHARACTERS + 1 - held)))

    def _drop_trailing_comma(self, fault: int) -> bool:
        """Hand-edited files have them. By Python version, `fault` is at the comma or past it."""
        comma = self._text.rfind(",", self._at, fault + 1)
        closer = _TRAILING_COMMA.match(self._text, comma) if comma >= 0 else None
        if closer is None or closer.end() <= fault:
            return False
        self._text = f"{self._text[:comma]} {self._text[comma + 1 :]}"
        return True

    def _peek(self, gap: re.Pattern[str] = _SEPARATORS) -> str:
        """Skip separators and return the next character. Empty at the end of the file."""
        while True:
            match = gap.match(self._text, self._at)
            self._at = match.end() if match else self._at
            if self._at < len(self._text) or self._ended:
                return self._text[self._at : self._at + 1]
            self._read(_CHUNK)

    def _seek(self, pattern: re.Pattern[str]) -> bool:
        """Move on to the next match after this position, or else to the end."""
        while not (match := pattern.search(self._text, self._at + 1)):
            if self._ended:
                self._at = len(self._text)
                return False
            self._at = max(self._at, len(self._text) - 200)
            self._read(_CHUNK)
        self._at = match.start()
        return True

    def _read(self, size: int) -> None:
        self._count_lines()
        raw = self._file.read(size)
        self._ended = not raw
        self._text = self._text[self._at :] + self.decoder.decode(raw, final=self._ended)
        self._at = self._counted_to = 0

    def _count_lines(self) -> None:
        self._line += self._text.count("\n", self._counted_to, self._at)
        self._counted_to = self._at

    def _damaged_record(self, damage: _InvalidJson, array: int = 0) -> DamagedRecord:
        self._count_damage()
        self._count_lines()
        return DamagedRecord(self._line, damage.cut_off, array)

    def _count_damage(self) -> None:
        self._damaged_records += 1
        if self._damaged_records > _MAX_DAMAGED_RECORDS:
            raise InputError(
                f"It is damaged in over {_MAX_DAMAGED_RECORDS:,} places.", "Export it again."
            )
