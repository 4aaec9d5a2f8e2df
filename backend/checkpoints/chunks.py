"""Cutting a state where its content says, so that what two states share is cut alike."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3

from kvchat.backend.tokens import Tokens, token_digest

_DIGEST_BYTES = 16
_ROWS_A_CHUNK = 24


class Piece(NamedTuple):
    """A chunk, and where it lies in some file."""

    digest: bytes
    start: int
    length: int


def chunk_size(row_bytes: int | None) -> int:
    """Each turn spoils a chunk at both ends of every layer, so narrow layers need small ones."""
    wanted = _ROWS_A_CHUNK * (row_bytes or 1024)
    return min(max(1 << wanted.bit_length() - 1, 4096), 65536)


def cut(path: Path, size: int, pause: Callable[[], None] = lambda: None) -> list[Piece]:
    from pyfastcdc import FastCDC

    pieces = []
    with path.open("rb", buffering=0) as file:
        for chunk in FastCDC(size).cut_stream(file):
            pieces.append(Piece(digest(chunk.data), chunk.offset, chunk.length))
            pause()
    return pieces


def digest(data: bytes | memoryview) -> bytes:
    return blake3(data).digest(_DIGEST_BYTES)


def checksum(key: str, tokens: Tokens, digests: Iterable[bytes]) -> bytes:
    """Ties a state's bytes to its fingerprint and tokens, so a wrong index cannot mislead."""
    return digest(b"".join([key.encode(), token_digest(tokens).encode(), *digests]))


def to_runs(ids: Iterable[int]) -> list[tuple[int, int]]:
    """Consecutive ids as (first, last). New chunks are numbered in order, so runs are long."""
    runs: list[tuple[int, int]] = []
    for each in ids:
        if runs and runs[-1][1] + 1 == each:
            runs[-1] = (runs[-1][0], each)
        else:
            runs.append((each, each))
    return runs


def from_runs(runs: Iterable[tuple[int, int]]) -> list[int]:
    return [each for first, last in runs for each in range(first, last + 1)]
