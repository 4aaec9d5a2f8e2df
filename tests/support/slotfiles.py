"""Made-up slot files of any layout. A row's bytes depend only on the tokens up to it."""

import random
import struct
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Form:
    version: int = 4
    layers: int = 2
    row: int = 16
    extras: int = 0
    transposed: bool = False
    has_values: bool = True
    window: int = 0
    recurrent: int = 0
    streams: int = 1
    # The cells are rotated by this many, as in a wrapped window or a shared context.
    rotation: int = 0


def slot_file(tokens, form, salt=0, appendix=0, draft=0):
    """`salt` changes every row, as other batches would."""
    tokens = list(tokens)
    values = [-1, 1, len(tokens), *tokens, 0] if form.version >= 3 else tokens
    parts = [struct.pack(f"<III{len(values)}i", 0x67677371, form.version, len(values), *values)]
    for number, count in enumerate([len(tokens) * bool(form.layers), form.window]):
        if count:
            parts += _cache(tokens, min(count, len(tokens)), form, salt + 1000 * number)
    if form.recurrent:
        state = random.Random(str(tokens)).randbytes(form.recurrent)
        parts += [struct.pack("<IiIIIiQ", 1, len(tokens) - 1, 0, 0, 4, 0, len(state)), state]
    if appendix:
        parts += [b"SCKP", struct.pack("<IIqiiQ", 1, 1, 1, 0, 0, appendix), bytes(appendix + 16)]
    if draft:
        parts += [b"SDFT", struct.pack("<IQ", 1, draft), bytes(draft + 8)]
    return b"".join(parts)


def _cache(tokens, count, form, salt):
    positions = np.roll(np.arange(len(tokens) - count, len(tokens)), form.rotation)
    cells = np.zeros((count, 3 + form.extras), "<i4")
    cells[:, 0], cells[:, 1] = positions, 1
    yield struct.pack(f"<I{4 * (form.streams - 1)}xI", form.streams, count)
    yield cells.tobytes()
    yield struct.pack("<II", form.transposed, form.layers) + bytes(8 * (form.version == 4))
    prefixes = np.cumsum(np.array(tokens, "u8") * np.arange(1, len(tokens) + 1, dtype="u8"))
    for tensor in range(form.layers * (1 + form.has_values)):
        mixed = (prefixes[positions, None] + np.uint64(salt + 7 * tensor + 1)) * _odd(form.row // 2)
        rows = (mixed >> np.uint64(40)).astype("<u2")
        if form.transposed and tensor >= form.layers:
            yield struct.pack("<III", 1, 2, form.row // 2) + rows.T.tobytes()
        else:
            yield struct.pack("<IQ", 1, form.row) + rows.tobytes()


def _odd(count):
    return np.random.default_rng(0).integers(2**62, size=count, dtype="u8") * 2 + 1
