"""Which checkpoint to give up next."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Held:
    id: int
    # Tokens from the checkpoint before it: what would be read again without it.
    gap: int
    # Bytes that no other checkpoint shares.
    own_bytes: int
    used_at: float
    latest: bool = False
    pinned: bool = False
    # A longer dense state can be cut back to it, so losing it costs no reading.
    covered: bool = False


def next_victim(held: Sequence[Held]) -> Held:
    """Thin before forgetting. A drop widens the next gap, so what is left stays evenly spread."""
    return min(held, key=_worth)


def _worth(held: Held) -> tuple[int, float, float]:
    if held.latest:
        return 3, held.used_at, held.id
    tier = 2 if held.pinned else 0 if held.covered else 1
    return tier, held.gap / max(held.own_bytes, 1), held.used_at
