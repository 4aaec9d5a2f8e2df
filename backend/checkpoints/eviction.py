"""Which checkpoint to give up next."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class EvictionCandidate:
    id: int
    parent: int | None
    # Tokens from the checkpoint before it: what would be read again without it.
    gap: int
    # Bytes that no other checkpoint shares. Later ones use its rows, so in the middle of a chat
    # this is its recurrent state or window.
    own_bytes: int
    used_at: float
    latest: bool = False
    pinned: bool = False
    # Each chat that keeps it has a longer dense state to cut back, so losing it costs no reading.
    covered: bool = False
    # Kept only for retrying or continuing a reply, or as an earlier step of a tool turn.
    extra: bool = False
    # Kept only as progress through a long text.
    progress: bool = False
    # Kept only for `ask --each`.
    pile: bool = False


def next_victims(
    held: Sequence[EvictionCandidate], wanted_bytes: float = 0
) -> list[EvictionCandidate]:
    """Thin before forgetting. A drop widens the next gap, so what is left stays evenly spread.

    That also changes its neighbours' worth, so they wait for the next round.
    """
    first, *others = sorted(held, key=_worth)
    victims, freed, ids, parents = [first], first.own_bytes, {first.id}, {first.parent}
    for each in others[: len(others) // 4]:
        if freed >= wanted_bytes or first.latest or _worth(each)[0] != _worth(first)[0]:
            break
        if each.parent not in ids and each.id not in parents:
            victims.append(each)
            freed += each.own_bytes
            ids.add(each.id)
            parents.add(each.parent)
    return victims


def _worth(held: EvictionCandidate) -> tuple[int, float, float]:
    if held.pile:
        return -1, held.used_at, held.id
    if held.latest:
        return 5, held.used_at, held.id
    if held.pinned:
        tier = 4
    else:
        tier = 0 if held.progress else 1 if held.extra else 2 if held.covered else 3
    return tier, held.gap / max(held.own_bytes, 1), held.used_at
