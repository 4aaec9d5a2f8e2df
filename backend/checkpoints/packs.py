"""The few large files that hold all chunks. Writers hold the cache's lock."""

import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from kvchat.backend.home import private_opener

BLOCK_BYTES = 2**20


class Stored(NamedTuple):
    """A row of `chunks`, or a chunk about to become one."""

    id: int
    digest: bytes
    length: int
    pack: int
    start: int


def adjacent(chunks: Iterable[Stored], most: int = BLOCK_BYTES) -> Iterator[list[Stored]]:
    """Groups of chunks that lie end to end, each worth one read."""
    group: list[Stored] = []
    for chunk in chunks:
        if group and (
            (chunk.pack, chunk.start) != (group[-1].pack, group[-1].start + group[-1].length)
            or chunk.start - group[0].start >= most
        ):
            yield group
            group = []
        group.append(chunk)
    if group:
        yield group


def read_group(file: BinaryIO, group: Sequence[Stored]) -> bytes:
    file.seek(group[0].start)
    return file.read(group[-1].start + group[-1].length - group[0].start)


class Packs:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def path(self, pack: int) -> Path:
        return self._folder / f"{pack}.pack"

    def read(self, chunks: Iterable[Stored]) -> Iterator[tuple[list[Stored], bytes]]:
        """Each group with its bytes, which come short if a pack is missing or cut."""
        for group in adjacent(chunks):
            try:
                with self.path(group[0].pack).open("rb", buffering=0) as file:
                    data = read_group(file, group)
            except OSError:
                data = b""
            yield group, data

    def newest(self, db: sqlite3.Connection) -> tuple[int, int]:
        """The id and size of the pack that takes new chunks."""
        row = db.execute("SELECT id, size FROM packs ORDER BY id DESC LIMIT 1").fetchone()
        return row or (1, 0)

    def append(
        self, newest: tuple[int, int], source: Path, chunks: Sequence[Stored], limit: int
    ) -> list[tuple[int, int, int]]:
        """Copy chunks from `source` to the end of the packs. Returns (pack, start, id) of each."""
        pack, size = newest
        places = []
        with source.open("rb", buffering=0) as reader:
            for group in adjacent(chunks, min(BLOCK_BYTES, limit // 4)):
                data = read_group(reader, group)
                if (size and size + len(data) > limit) or self.path(pack) == source:
                    pack, size = pack + 1, 0
                with open(self.path(pack), "ab", opener=private_opener) as writer:
                    writer.truncate(size)
                    writer.write(data)
                places += [(pack, size + each.start - group[0].start, each.id) for each in group]
                size += len(data)
        return places

    def commit(self, db: sqlite3.Connection, places: Sequence[tuple[int, int, int]]) -> None:
        db.executemany("UPDATE chunks SET pack = ?, start = ? WHERE id = ?", places)
        for pack in {place[0] for place in places}:
            size = self.path(pack).stat().st_size
            db.execute("INSERT OR REPLACE INTO packs VALUES (?, ?)", (pack, size))

    def mend(self, db: sqlite3.Connection) -> set[int]:
        """Undo a write that was cut off. Returns the chunks that missing bytes have lost."""
        sizes = dict(db.execute("SELECT id, size FROM packs"))
        for path in set(self._folder.glob("*.pack")) - {self.path(pack) for pack in sizes}:
            path.unlink()
        lost: set[int] = set()
        for pack, size in sizes.items():
            actual = 0
            with suppress(FileNotFoundError):
                actual = self.path(pack).stat().st_size
            if actual > size:
                os.truncate(self.path(pack), size)
            elif actual < size:
                beyond = "SELECT id FROM chunks WHERE pack = ? AND start + length > ?"
                lost.update(row[0] for row in db.execute(beyond, (pack, actual)))
                db.execute("UPDATE packs SET size = ? WHERE id = ?", (actual, pack))
        return lost
