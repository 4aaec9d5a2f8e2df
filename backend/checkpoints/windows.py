"""Changing a slot file in place, just before the engine restores it."""

import os
import struct
from pathlib import Path
from typing import BinaryIO

from kvchat.backend.checkpoints.slotfile import (
    APPENDIX_MAGIC,
    FIRST_VERSION_WITH_APPENDIX,
    AttentionCache,
    SlotLayout,
    UnknownLayout,
    parse_slot_file,
)

_BLOB_MAGIC = 0xAF143CD8
_COPY_BYTES = 4 * 2**20


def make_window_reusable(path: Path, window_size: int | None) -> None:
    """Make the engine go on from a sliding window without reading any of it again.

    A saved window holds exactly the positions that the next token attends to. Since July 2026 the
    engine wants one more, or else a checkpoint of its own, and otherwise starts from nothing.

    A file with no window, or of an unknown layout, stays as it is. `window_size` is the model's,
    if that is known.
    """
    with path.open("r+b") as file:
        try:
            layout = parse_slot_file(file)
        except UnknownLayout:
            return
        if window := layout.window:
            if layout.header.version >= FIRST_VERSION_WITH_APPENDIX:
                _append_checkpoint(file, layout, window)
            elif min(window.positions) > 0 and _is_trimmed(layout, window, window_size):
                _add_masked_row(file, layout, window)


def drop_shared_rows(path: Path, window_size: int | None) -> None:
    """Empty the cache that has a row for every token, so that the engine keeps the slot's own.

    What is left is the recurrent state, or the window made reusable. Raises UnknownLayout.
    """
    with path.open("rb") as file:
        layout = parse_slot_file(file)
    if not layout.caches or layout.caches[0].end == layout.end:
        raise UnknownLayout
    make_window_reusable(path, window_size)
    full = layout.caches[0]
    with path.open("r+b") as file:
        size = file.seek(0, os.SEEK_END) - full.end
        file.seek(full.start)
        (streams,) = struct.unpack("<I", file.read(4))
        # Each stream's count of cells becomes zero.
        file.write(bytes(4 * streams))
        _move(file, full.end, size, target := file.tell())
        file.truncate(target + size)


def _is_trimmed(layout: SlotLayout, window: AttentionCache, window_size: int | None) -> bool:
    """Older engines save their whole cache. They need no more rows, and have no room for any."""
    return layout.header.version == 3 or len(window.positions) == window_size


def _append_checkpoint(file: BinaryIO, layout: SlotLayout, window: AttentionCache) -> None:
    """Replace the appendix by one checkpoint, at the very end, that holds the same window."""
    length, size = len(layout.header.tokens), layout.end - window.start
    file.truncate(layout.end)
    file.seek(layout.end)
    file.write(APPENDIX_MAGIC + struct.pack("<IIqii", 1, 1, length, 0, length))
    file.write(struct.pack("<QIi", 8 + size, _BLOB_MAGIC, 0))
    _move(file, window.start, size, target := file.tell())
    file.seek(target + size)
    file.write(struct.pack("<QQ", 0, 0))


def _add_masked_row(file: BinaryIO, layout: SlotLayout, window: AttentionCache) -> None:
    """Add a cell of zeros just before the window. It is masked, so no token ever attends to it."""
    count, lowest = len(window.positions), min(window.positions)
    cells_end = window.cells_offset + count * window.cell_bytes
    shift = window.cell_bytes + sum(tensor.row_bytes for tensor in window.tensors)
    end = layout.end
    # From the back, so that nothing is overwritten before it has moved.
    for tensor in reversed(window.tensors):
        rows_end = tensor.offset + count * tensor.row_bytes
        _move(file, rows_end, end - rows_end, rows_end + shift)
        shift -= tensor.row_bytes
        element = tensor.element_bytes or tensor.row_bytes
        file.seek(tensor.offset)
        columns = [file.read(count * element) for _ in range(tensor.row_bytes // element)]
        file.seek(tensor.offset + shift)
        file.writelines(column + bytes(element) for column in columns)
        end = tensor.offset
    _move(file, cells_end, end - cells_end, cells_end + shift)
    file.seek(window.cells_offset + window.positions.index(lowest) * window.cell_bytes + 4)
    cell = struct.pack("<i", lowest - 1) + file.read(window.cell_bytes - 4)
    file.seek(cells_end)
    file.write(cell)
    file.seek(window.cells_offset - 4)
    file.write(struct.pack("<I", count + 1))


def _move(file: BinaryIO, start: int, size: int, target: int) -> None:
    """Copy bytes to another place in the file. The two may overlap."""
    offsets = range(0, size, _COPY_BYTES)
    for offset in reversed(offsets) if target > start else offsets:
        file.seek(start + offset)
        data = file.read(min(_COPY_BYTES, size - offset))
        file.seek(target + offset)
        file.write(data)
