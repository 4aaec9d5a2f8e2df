"""Finding checkpoints by their tokens, whichever chat made them."""

import sqlite3
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from kvchat.backend.checkpoints import ledger
from kvchat.backend.checkpoints.packs import Stored
from kvchat.backend.checkpoints.records import CacheNamespace, Checkpoint, Match
from kvchat.backend.images import encoded_by, has_images
from kvchat.backend.tokens import Tokens, common_length


class Keepers(NamedTuple):
    """Whose states may be cut back, or compared with a prompt. An empty field means anyone's.

    A state that is, whole, a prefix of the prompt is always usable, whoever keeps it.
    """

    group: str = ""
    owner: str = ""

    def include(self, group: str, owner: str) -> bool:
        return self.group in ("", group) and self.owner in ("", owner)


ANYONE = Keepers()


class _State(NamedTuple):
    id: int
    parent: int | None
    length: int


class _Found(NamedTuple):
    id: int | None
    # How many leading tokens the state shares with the prompt.
    shared: int


def find(
    db: sqlite3.Connection,
    namespace: CacheNamespace,
    tokens: Tokens,
    keepers: Keepers,
    longest: int | None = None,
    avoid: Collection[int] = (),
) -> Match:
    """The checkpoint that gives most of `tokens`, and how far any state agrees with them.

    The checkpoint is none of `avoid`, and is not cut back from more than `longest` tokens.
    """

    def is_usable(state: int, theirs: Tokens) -> bool:
        # The engine would reuse another projector's images unasked, or refuse them if it has none.
        return state not in avoid and (
            not has_images(theirs) or encoded_by(namespace.projector_token, theirs)
        )

    best = _whole_prefix(db, namespace.key, tokens, avoid)
    states = _states_longer_than(db, namespace.key, best.shared, keepers)
    closest = _closest(db, states, tokens, best)
    if closest != best and namespace.can_cut_back and not namespace.is_exact:
        fitting = [state for state in states if longest is None or state.length <= longest]
        best = _closest(db, fitting, tokens, best, is_usable, most=closest.shared)
    if best.id is None:
        return Match(None, closest.shared)
    describe = "SELECT length, size, remote_name FROM checkpoints WHERE id = ?"
    length, size, remote_name = db.execute(describe, (best.id,)).fetchone()
    return Match(Checkpoint(best.id, length, best.shared, size, remote_name), closest.shared)


def related_states(
    db: sqlite3.Connection, namespace: CacheNamespace, owner: str, tokens: Tokens
) -> list[tuple[list[Stored], int]]:
    """The chunks of a state's nearest relatives, and how many tokens each shares with it.

    States share bytes only where they share tokens, so no others need be looked at. The owner's
    closest state counts even if another chat's is closer, whose rows may differ in their last bits.
    """
    relatives = [_whole_prefix(db, namespace.key, tokens)]
    for keepers in (Keepers(owner=owner), ANYONE):
        states = _states_longer_than(db, namespace.key, relatives[-1].shared, keepers)
        relatives.append(_closest(db, states, tokens, relatives[-1]))
    distinct = dict(relatives).items()
    return [(ledger.chunks_of(db, state), shared) for state, shared in distinct if state]


def _whole_prefix(
    db: sqlite3.Connection, key: str, tokens: Tokens, avoid: Collection[int] = ()
) -> _Found:
    if (state := ledger.longest_prefix(db, key, tokens, avoid)) is None:
        return _Found(None, 0)
    (length,) = db.execute("SELECT length FROM checkpoints WHERE id = ?", (state,)).fetchone()
    return _Found(state, length)


def _states_longer_than(
    db: sqlite3.Connection, key: str, length: int, keepers: Keepers
) -> list[_State]:
    """The shortest first."""
    rows = db.execute(
        """SELECT id, parent, length FROM checkpoints c
        WHERE key = :key AND ready AND length > :length AND (:group || :owner = '' OR EXISTS (
            SELECT 1 FROM marks m WHERE m.key = c.key AND m.digest = c.digest
            AND :group IN ('', m.owner_group) AND :owner IN ('', m.owner)))
        ORDER BY length""",
        {"key": key, "length": length, **keepers._asdict()},
    )
    return [_State(*row) for row in rows]


def _closest(
    db: sqlite3.Connection,
    states: Sequence[_State],
    tokens: Tokens,
    best: _Found,
    is_usable: Callable[[int, Tokens], bool] = lambda state, theirs: True,
    most: int | None = None,
) -> _Found:
    """The first of `states` that shares the most tokens, or `best` if none shares more than it.

    Few states are read whole. A state begins with all of its parent's tokens, so once one has left
    the prompt, its descendants are skipped. Most others fail a look at the one deciding position.
    """
    diverged: set[int] = set()
    for state in states:
        if best.shared == (most or len(tokens)):
            break
        if state.length <= best.shared:
            continue
        if state.parent in diverged or not ledger.agrees_at(db, state.id, tokens, best.shared):
            diverged.add(state.id)
            continue
        theirs = ledger.tokens_of(db, state.id)
        shared = common_length(theirs, tokens)
        if shared > best.shared and is_usable(state.id, theirs):
            best = _Found(state.id, shared)
        if shared < state.length and shared <= best.shared:
            diverged.add(state.id)
    return best
