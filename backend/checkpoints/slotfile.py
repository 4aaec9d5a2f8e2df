"""The layout of llama.cpp's slot files, versions 2 to 4: where the tokens and each row lie.

Numbers are little-endian, and u32 unless marked.

    file       magic, version, n, n × i32 (the tokens), parts, perhaps an appendix and a draft
    attention  streams; for each stream its cell count; for the one that has cells:
               each cell's position, 1, extras and sequence; v_transposed, layers, two more words
               in version 4; then each layer's K, and each layer's V unless the model has none
    tensor     type, u64 row size, a row for each cell
               or if transposed: type, element size, width, and `width` columns
    recurrent  1, position, 0, 0, layers, then tensors of one row
    appendix   "SCKP", 1, count; each entry has i64 tokens, two positions and three sized blobs
    draft      "SDFT", 1, two sized blobs: the drafter's state, from llama.cpp 1.0.0 on

In newer files the n numbers wrap the tokens, and end in a record of each image.

Nothing in a file names its parts, so each reading is tried, and exactly one must fit.
"""

import re
import struct
from array import array
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

from kvchat.backend.images import stands_for
from kvchat.backend.tokens import Tokens, as_tokens

APPENDIX_MAGIC = b"SCKP"
_DRAFT_MAGIC = b"SDFT"
FIRST_VERSION_WITH_APPENDIX = 4
_MAGIC = 0x67677371
_VERSIONS = (2, 3, 4)
# Models with several rope axes keep x and y in each cell, and newer engines also the token.
_CELL_EXTRAS = (0, 2, 3)
_MOST_PARTS, _MOST_STREAMS, _MOST_LAYERS, _MOST_TYPES = 4, 256, 1024, 64


class UnknownLayout(ValueError):
    """The file is not a state, or not one whose every byte is understood."""


@dataclass(frozen=True)
class SlotHeader:
    version: int
    # With -1 at each position of an image.
    tokens: Tokens
    # The hash of each image's file.
    images: tuple[str, ...] = ()


class Tensor(NamedTuple):
    """One layer's K or V. It has `row_bytes` for each cell."""

    offset: int
    row_bytes: int
    # Set if it lies column by column, as V does without flash attention.
    element_bytes: int = 0


@dataclass(frozen=True)
class AttentionCache:
    start: int
    cells_offset: int
    cell_bytes: int
    # Each cell's token position. A window wraps, and a shared context fills freed cells first.
    positions: Tokens
    tensors: tuple[Tensor, ...]
    end: int


@dataclass(frozen=True)
class SlotLayout:
    header: SlotHeader
    caches: tuple[AttentionCache, ...]
    # Where the state ends. After it come the engine's own checkpoints and the drafter's state.
    end: int

    @property
    def window(self) -> AttentionCache | None:
        """A sliding-window model has a second cache, which holds only the latest positions."""
        return self.caches[1] if len(self.caches) > 1 else None


def read_slot_header(path: Path) -> SlotHeader:
    """The only record of which tokens a slot held. Raises UnknownLayout."""
    with path.open("rb") as file:
        return _Parser(file).header()


def holds(path: Path, tokens: Tokens) -> bool:
    try:
        header = read_slot_header(path)
        return stands_for(tokens, header.tokens, header.images)
    except (OSError, UnknownLayout):
        return False


def parse_slot_file(file: BinaryIO) -> SlotLayout:
    """Reads no rows, and proves nothing about them. Raises UnknownLayout."""
    parser = _Parser(file)
    header = parser.header()
    _expect(header.version in _VERSIONS)
    readings = list(parser.parts(header, file.tell(), _MOST_PARTS))
    _expect(len(readings) == 1)
    return SlotLayout(header, *readings[0])


class _Parser:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._size = file.seek(0, 2)
        file.seek(0)

    def header(self) -> SlotHeader:
        magic, version, count = self._numbers("<III")
        _expect(magic == _MAGIC)
        values = as_tokens(self._take(4 * count))
        # Newer engines wrap the tokens: -1, a layout version, their count, and then the tokens.
        if len(values) >= 3 and values[0] == -1:
            records = values[3 + values[2] :].tobytes()
            hashes = tuple(each.decode() for each in re.findall(b"[0-9a-f]{64}", records))
            return SlotHeader(version, values[3 : 3 + values[2]], hashes)
        return SlotHeader(version, values)

    def parts(
        self, header: SlotHeader, start: int, most: int
    ) -> Iterator[tuple[tuple[AttentionCache, ...], int]]:
        """Each way to read the file from `start` to its last byte: the caches, and their end."""
        with suppress(UnknownLayout):
            self._file.seek(start)
            self._recurrent(header)
            if self._is_end(end := self._file.tell()):
                yield (), end
        for extras in _CELL_EXTRAS if most else ():
            for has_values in (True, False):
                try:
                    self._file.seek(start)
                    cache = self._attention(header, extras, has_values)
                except UnknownLayout:
                    continue
                if self._is_end(end := self._file.tell()):
                    yield (cache,), end
                for later, last in self.parts(header, end, most - 1):
                    yield (cache, *later), last

    def _attention(self, header: SlotHeader, extras: int, has_values: bool) -> AttentionCache:
        start, (streams,), length = self._file.tell(), self._numbers("<I"), len(header.tokens)
        _expect(streams <= _MOST_STREAMS)
        count = 0
        while streams and not count:
            (count,), streams = self._numbers("<I"), streams - 1
        _expect(0 < count <= length)
        cells_offset, words = self._file.tell(), 3 + extras
        self._skip(4 * words * count)
        transposed, layers = self._numbers("<IIxxxxxxxx" if header.version >= 4 else "<II")
        _expect(transposed <= has_values and has_values <= layers <= _MOST_LAYERS)
        tensors = [self._tensor(count) for _ in range(layers)]
        read_values = self._transposed_tensor if transposed else self._tensor
        tensors += [read_values(count) for _ in range(layers * has_values)]
        _expect(not any(self._take(4 * streams)))
        end = self._file.tell()
        # The cells come last, since they are long and most wrong readings have failed by now.
        self._file.seek(cells_offset)
        cells = array("i", self._take(4 * words * count))
        positions = cells[::words]
        _expect(cells[1::words].count(1) == count)
        if extras and header.images:
            _expect(count == length)
            positions = _token_order(positions, cells[2::words], cells[3::words])
        _expect(sorted(positions) == list(range(length - count, length)))
        self._file.seek(end)
        return AttentionCache(start, cells_offset, 4 * words, positions, tuple(tensors), end)

    def _recurrent(self, header: SlotHeader) -> None:
        count, position, sequences, transposed, layers = self._numbers("<IiIII")
        _expect((count, sequences, transposed) == (1, 0, 0))
        last = len(header.tokens) - 1
        _expect(position == last or (bool(header.images) and 0 <= position < last))
        # The count is of all layers, but only the recurrent ones follow.
        for _ in range(2 * min(layers, _MOST_LAYERS)):
            if self._next_magic() in (b"", APPENDIX_MAGIC, _DRAFT_MAGIC):
                return
            self._tensor(1)

    def _tensor(self, count: int) -> Tensor:
        kind, row_bytes = self._numbers("<IQ")
        _expect(kind < _MOST_TYPES and row_bytes > 0)
        return Tensor(self._skip(count * row_bytes), row_bytes)

    def _transposed_tensor(self, count: int) -> Tensor:
        kind, element_bytes, width = self._numbers("<III")
        _expect(kind < _MOST_TYPES and element_bytes in (2, 4) and width > 0)
        row_bytes = element_bytes * width
        return Tensor(self._skip(count * row_bytes), row_bytes, element_bytes)

    def _is_end(self, offset: int) -> bool:
        """Whether nothing follows, or only a whole appendix, a whole draft, or both."""
        self._file.seek(offset)
        with suppress(UnknownLayout):
            if self._next_magic() == APPENDIX_MAGIC:
                _expect(self._numbers("<4xI") == (1,))
                for _ in range(self._numbers("<I")[0]):
                    self._numbers("<qii")
                    for _ in ("state", "draft model's state", "speculation"):
                        self._skip(*self._numbers("<Q"))
            if self._next_magic() == _DRAFT_MAGIC:
                _expect(self._numbers("<4xI") == (1,))
                for _ in ("draft model's state", "speculation"):
                    self._skip(*self._numbers("<Q"))
            return self._file.tell() == self._size
        return False

    def _next_magic(self) -> bytes:
        """The next four bytes, which stay unread."""
        start = self._file.tell()
        magic = self._file.read(4)
        self._file.seek(start)
        return magic

    def _numbers(self, form: str) -> tuple[int, ...]:
        return struct.unpack(form, self._take(struct.calcsize(form)))

    def _take(self, size: int) -> bytes:
        _expect(size <= self._size - self._file.tell())
        return self._file.read(size)

    def _skip(self, size: int) -> int:
        _expect(size <= self._size - (start := self._file.tell()))
        self._file.seek(start + size)
        return start


def _token_order(positions: Tokens, xs: Tokens, ys: Tokens) -> Tokens:
    """Each cell's place among the tokens. With several rope axes, an image's share one position."""
    places = list(zip(positions, ys, xs, strict=True))
    ranks = {place: rank for rank, place in enumerate(sorted(places))}
    return as_tokens(ranks[place] for place in places)


def _expect(condition: bool) -> None:
    if not condition:
        raise UnknownLayout
