"""The few large files that hold all chunks. Writers hold the cache's lock."""

import os
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from kvchat.backend.checkpoints.chunks import digest
from kvchat.backend.home import private_opener

_READ_BYTES = 2**20


class Stored(NamedTuple):
    """A row of the index's `chunks` table."""

    id: int
    digest: bytes
    length: int
    pack: int
    start: int


def adjacent(chunks: Iterable[Stored]) -> Iterator[list[Stored]]:
    """Groups of chunks that lie end to end, each worth one read."""
    group: list[Stored] = []
    for chunk in chunks:
        if group and (
            (chunk.pack, chunk.start) != (group[-1].pack, group[-1].start + group[-1].length)
            or chunk.start - group[0].start >= _READ_BYTES
        ):
            yield group
            group = []
        group.append(chunk)
    if group:
        yield group


class Packs:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def path(self, pack: int) -> Path:
        return self._folder / f"{pack}.pack"

    def read(self, chunks: Iterable[Stored]) -> Iterator[tuple[Stored, memoryview]]:
        """Each chunk's bytes, valid until the next. They come short if a pack is missing or cut."""
        buffer = memoryview(b"")
        for group in adjacent(chunks):
            start, size = group[0].start, sum(chunk.length for chunk in group)
            try:
                with self.path(group[0].pack).open("rb") as file:
                    # A damaged index can name any length.
                    size = max(min(size, os.fstat(file.fileno()).st_size), 0)
                    buffer = buffer if len(buffer) >= size else memoryview(bytearray(size))
                    file.seek(start)
                    data = buffer[: file.readinto(buffer[:size])]
            except OSError:
                data = buffer[:0]
            for chunk in group:
                yield chunk, data[chunk.start - start : chunk.start - start + chunk.length]

    def read_checked(self, chunks: Iterable[Stored]) -> Iterator[tuple[Stored, memoryview | None]]:
        """The same, with None for a chunk that no longer matches its digest."""
        for chunk, data in self.read(chunks):
            yield chunk, data if digest(data) == chunk.digest else None

    def newest(self, db: sqlite3.Connection) -> tuple[int, int]:
        """The id and size of the pack that takes new chunks."""
        row = db.execute("SELECT id, size FROM packs ORDER BY id DESC LIMIT 1").fetchone()
        return row or (1, 0)

    def append(
        self,
        newest: tuple[int, int],
        chunks: Iterable[tuple[int, bytes | bytearray | memoryview]],
        limit: int,
    ) -> list[tuple[int, int, int]]:
        """Write (id, bytes) pairs at the end of the packs. Returns (pack, start, id) of each."""
        (pack, size), places, writer = newest, [], None
        with ExitStack() as open_pack:
            for chunk, data in chunks:
                if size and size + len(data) > limit:
                    pack, size, writer = pack + 1, 0, None
                if writer is None:
                    open_pack.close()
                    writer = open(self.path(pack), "ab", opener=private_opener)  # noqa: SIM115
                    open_pack.enter_context(writer).truncate(size)
                writer.write(data)
                places.append((pack, size, chunk))
                size += len(data)
        return places

    def commit(self, db: sqlite3.Connection, places: Sequence[tuple[int, int, int]]) -> None:
        db.executemany("UPDATE chunks SET pack = ?, start = ? WHERE id = ?", places)
        for pack in {place[0] for place in places}:
            size = self.path(pack).stat().st_size
            db.execute("INSERT OR REPLACE INTO packs VALUES (?, ?)", (pack, size))

    def zero_unused(self, db: sqlite3.Connection) -> None:
        """Overwrite every byte that belongs to no chunk."""
        used = "SELECT start, length FROM chunks WHERE pack = ? ORDER BY start"
        for pack, size in db.execute("SELECT id, size FROM packs WHERE size > 0").fetchall():
            with self.path(pack).open("r+b") as file:
                done = 0
                for start, length in [*db.execute(used, (pack,)), (size, 0)]:
                    for offset in range(done, min(start, size), _READ_BYTES):
                        file.seek(offset)
                        file.write(bytes(min(_READ_BYTES, start - offset)))
                    done = start + length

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
