"""The start of an engine's state file: the only record of which tokens a slot held."""

import struct
from dataclasses import dataclass
from pathlib import Path

from kvchat.backend.tokens import Tokens, as_tokens

_MAGIC = 0x67677371
_OPENING = struct.Struct("<III")
_TOKEN_BYTES = 4


@dataclass(frozen=True)
class SlotHeader:
    version: int
    tokens: Tokens


def read_slot_header(path: Path) -> SlotHeader:
    """Raises ValueError if the file is not a state."""
    with path.open("rb") as file:
        opening = file.read(_OPENING.size)
        if len(opening) < _OPENING.size:
            raise ValueError("the state file is cut short")
        magic, version, count = _OPENING.unpack(opening)
        if magic != _MAGIC or count * _TOKEN_BYTES > path.stat().st_size - _OPENING.size:
            raise ValueError("the state file has no valid header")
        values = as_tokens(file.read(count * _TOKEN_BYTES))
    # Newer engines wrap the tokens: -1, a layout version, their count, and then the tokens.
    if len(values) >= 3 and values[0] == -1:
        values = values[3 : 3 + values[2]]
    return SlotHeader(version, values)


def holds(path: Path, tokens: Tokens) -> bool:
    try:
        return read_slot_header(path).tokens == tokens
    except (OSError, ValueError):
        return False
