"""From a slot file to chunks, and from verified chunks back to a slot file."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO

from kvchat.backend.cancel import Cancel
from kvchat.backend.checkpoints import structure
from kvchat.backend.checkpoints.chunks import Piece
from kvchat.backend.checkpoints.packs import Packs, Stored
from kvchat.backend.checkpoints.slotfile import UnknownLayout, parse_slot_file
from kvchat.backend.checkpoints.structure import ChunkWriter, Description, Relative
from kvchat.backend.waiting import current_cancel

_MOST_THREADS = 4
_BYTES_A_THREAD = 8 * 2**20


def split_slot_file(
    file: BinaryIO, relatives: Sequence[Relative], largest: int, exact: bool
) -> list[Piece]:
    """Raises UnknownLayout unless every byte of the file is understood."""
    layout = parse_slot_file(file)
    # The engine's own checkpoints are dropped. But it steps back to one after restoring a window,
    # which decides the last bits of a reply, so exact mode keeps those.
    size = file.seek(0, os.SEEK_END) if exact and layout.window else layout.end
    return structure.split(file, layout, size, relatives, largest)


def relative(packs: Packs, chunks: Sequence[Stored], shared: int) -> Relative | None:
    """None if the state is stored as plain bytes, or its description is damaged."""
    try:
        description = _description(packs, chunks)
    except UnknownLayout:
        return None
    if description is None:
        return None
    digests = [chunk.digest for chunk in chunks[1 + len(description.extents) :]]
    return Relative(description, digests, shared)


def assemble(
    packs: Packs, chunks: Sequence[Stored], destination: Path, shared_rows: bool = True
) -> set[int]:
    """Write a state's file. Returns the chunks that are damaged, or raises UnknownLayout.

    Without `shared_rows`, the rows of the first cache are not read, and leave a hole in the file.
    """
    description = _description(packs, chunks)
    if description:
        chunks, writers = chunks[1:], list(description.writers())
    else:
        offsets = accumulate((chunk.length for chunk in chunks), initial=0)
        writers = [partial(_write_at, offset) for offset in offsets]
    with destination.open("wb") as file:
        file.truncate(sum(chunk.length for chunk in chunks))
    work = list(zip(chunks, writers, strict=False))
    if description is None:
        return _write_all(packs, destination, work)
    # The chunks that hold no rows come first, and are all that the layout is read from.
    plain = len(description.extents)
    if lost := _write_all(packs, destination, work if shared_rows else work[:plain]):
        return lost
    with destination.open("rb") as file:
        window = parse_slot_file(file).window
    if shared_rows or window is None:
        return set()
    in_window = [each.tensors[0].offset > window.start for each in description.row_sets]
    blocks = zip(work[plain:], description.blocks, strict=True)
    return _write_all(packs, destination, [job for job, b in blocks if in_window[b.row_set]])


def _write_all(
    packs: Packs, destination: Path, work: Sequence[tuple[Stored, ChunkWriter]]
) -> set[int]:
    """Reading and hashing release Python's lock, so threads overlap them with the writing."""
    ends = list(accumulate(chunk.length for chunk, _ in work))
    threads = min(os.cpu_count() or 1, _MOST_THREADS, max(ends, default=0) // _BYTES_A_THREAD + 1)
    shares: list[list[tuple[Stored, ChunkWriter]]] = [[] for _ in range(threads)]
    for each, end in zip(work, ends, strict=True):
        shares[end // _BYTES_A_THREAD % threads].append(each)
    copy = partial(_copy, packs, destination, current_cancel())
    with ThreadPoolExecutor(threads) as pool:
        return set[int]().union(*pool.map(copy, shares))


def _description(packs: Packs, chunks: Sequence[Stored]) -> Description | None:
    for _, data in packs.read_checked(chunks[:1]):
        if data is not None and data[: len(structure.MAGIC)] == structure.MAGIC:
            return structure.decode(data, [chunk.length for chunk in chunks[1:]])
    return None


def _copy(
    packs: Packs, destination: Path, cancel: Cancel, work: Sequence[tuple[Stored, ChunkWriter]]
) -> set[int]:
    lost, chunks = set(), packs.read_checked(chunk for chunk, _ in work)
    with destination.open("r+b") as file:
        for (chunk, data), (_, write) in zip(chunks, work, strict=True):
            cancel.check_stopped()
            if data is None:
                lost.add(chunk.id)
            else:
                write(file, data)
    return lost


def _write_at(offset: int, file: BinaryIO, data: memoryview) -> None:
    file.seek(offset)
    file.write(data)
