"""Adding and dropping checkpoints in the index, inside the caller's transaction."""

import sqlite3
import time
from array import array
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from itertools import chain

from kvchat.backend.cache_policy import PILE_GROUP
from kvchat.backend.checkpoints.chunks import from_runs, to_runs
from kvchat.backend.checkpoints.eviction import EvictionCandidate
from kvchat.backend.checkpoints.packs import Stored
from kvchat.backend.checkpoints.records import DAMAGED, THINNED, BoundaryId, BoundaryKind
from kvchat.backend.tokens import Tokens, as_tokens, prefix_digests, starts_with, token_digest

MOST_CHUNKS = 2**22
# Tokens between the states that are kept of a turn's earlier steps.
STEP_SPACING = 4096
# How many tokens `agrees_at` compares.
_PEEK_TOKENS = 16
# Later chats start from the states after attachments and at divergences, as do this chat's forks.
_PINNED = """(m.kind IN ('ATTACHMENTS', 'DIVERGENCE') OR m.kind = 'MESSAGE'
    AND EXISTS (SELECT 1 FROM pins p WHERE p.owner = m.owner AND p.tag = m.tag))"""
# Another chat's longer state does not count, since that chat may be deleted.
_OWNER_KEEPS_A_CHILD = """EXISTS (
    SELECT 1 FROM checkpoints child CROSS JOIN marks theirs USING (key, digest)
    WHERE child.parent = c.id AND theirs.owner = m.owner)"""
_HELD = f"""
SELECT c.id, c.parent, c.length - coalesce(before.length, 0), c.used_at,
       coalesce(max(m.latest), 0), coalesce(max({_PINNED}), 0),
       min(s.can_cut_back AND c.parent IS NOT NULL AND {_OWNER_KEEPS_A_CHILD}),
       coalesce(min(m.kind != 'MESSAGE'), 0), coalesce(min(m.kind = 'PROGRESS'), 0),
       coalesce(min(m.owner_group = '{PILE_GROUP}'), 0)
FROM checkpoints c
LEFT JOIN checkpoints before ON before.id = c.parent
LEFT JOIN spaces s ON s.key = c.key
LEFT JOIN marks m ON m.key = c.key AND m.digest = c.digest
WHERE coalesce(c.remote_name, '') GLOB ? GROUP BY c.id
"""


def longest_prefix(
    db: sqlite3.Connection, key: str, tokens: Tokens, avoid: Collection[int] = ()
) -> int | None:
    """The longest checkpoint that is, whole, a prefix of `tokens`."""
    rows = db.execute(
        "SELECT id, length, digest FROM checkpoints WHERE key = ? AND length <= ? AND ready "
        "ORDER BY length DESC",
        (key, len(tokens)),
    )
    # In a chat that simply goes on, the longest is the one, and the others need no digests.
    for some in (partial(rows.fetchmany, 1), rows.fetchall):
        candidates = [row for row in some() if row[0] not in avoid]
        digests = prefix_digests(tokens, (length for _, length, _ in candidates))
        for checkpoint, length, digest in candidates:
            if digests[length] == digest:
                rows.close()
                return int(checkpoint)
    return None


def tokens_of(db: sqlite3.Connection, checkpoint: int) -> Tokens:
    row = db.execute("SELECT tokens FROM contents WHERE id = ?", (checkpoint,)).fetchone()
    return as_tokens(row[0] if row else b"")


def agrees_at(db: sqlite3.Connection, checkpoint: int, tokens: Tokens, position: int) -> bool:
    """Whether a state has the same token at `position`, and the same few before it.

    Both must be longer than `position`. This reads a page or two, however long the state is.
    """
    start = max(position + 1 - _PEEK_TOKENS, 0)
    with db.blobopen("contents", "tokens", checkpoint, readonly=True) as theirs:
        theirs.seek(start * tokens.itemsize)
        wanted = tokens[start : position + 1].tobytes()
        return theirs.read(len(wanted)) == wanted


def chunk_ids(db: sqlite3.Connection, checkpoint: int) -> list[int]:
    row = db.execute("SELECT runs FROM contents WHERE id = ?", (checkpoint,)).fetchone()
    ends = array("q", row[0] if row else b"")
    runs = list(zip(ends[::2], ends[1::2], strict=True))
    # A damaged run could stand for billions of ids. The checksum then fails on none.
    return from_runs(runs) if sum(abs(last - first) for first, last in runs) < MOST_CHUNKS else []


def chunks_by_id(db: sqlite3.Connection, ids: Iterable[int]) -> dict[int, Stored]:
    query = "SELECT id, digest, length, pack, start FROM chunks WHERE id BETWEEN ? AND ?"
    rows = (row for run in to_runs(sorted(set(ids))) for row in db.execute(query, run))
    return {row[0]: Stored(*row) for row in rows}


def chunks_of(db: sqlite3.Connection, checkpoint: int) -> list[Stored]:
    """In the order of the state. Any that the index has lost are left out."""
    ids = chunk_ids(db, checkpoint)
    by_id = chunks_by_id(db, ids)
    return [by_id[each] for each in ids if each in by_id]


def insert(
    db: sqlite3.Connection, key: str, tokens: Tokens, ids: Sequence[int], **columns: object
) -> int:
    """Enter a checkpoint whose chunks have rows, between its nearest prefix and its extensions."""
    parent = longest_prefix(db, key, tokens)
    columns |= {"key": key, "digest": token_digest(tokens), "length": len(tokens)}
    columns |= {"parent": parent, "used_at": time.time()}
    names, values = ", ".join(columns), ", ".join(f":{name}" for name in columns)
    added = db.execute(f"INSERT INTO checkpoints ({names}) VALUES ({values})", columns).lastrowid
    assert added is not None
    runs = array("q", chain.from_iterable(to_runs(ids)))
    db.execute("INSERT INTO contents VALUES (?, ?, ?)", (added, tokens.tobytes(), runs.tobytes()))
    _count_uses(db, added, ids, +1)
    later = "SELECT id FROM checkpoints WHERE key = ? AND parent IS ? AND length > ?"
    for (child,) in db.execute(later, (key, parent, len(tokens))).fetchall():
        may_extend = agrees_at(db, child, tokens, len(tokens) - 1)
        if may_extend and starts_with(tokens_of(db, child), tokens):
            db.execute("UPDATE checkpoints SET parent = ? WHERE id = ?", (added, child))
    return added


def drop(db: sqlite3.Connection, checkpoint: int, unsaved_for: str | None) -> None:
    query = "SELECT key, digest, parent FROM checkpoints WHERE id = ?"
    if (row := db.execute(query, (checkpoint,)).fetchone()) is None:
        return
    key, digest, parent = row
    runs = _count_uses(db, checkpoint, chunk_ids(db, checkpoint), -1)
    db.executemany("DELETE FROM chunks WHERE id BETWEEN ? AND ? AND uses <= 0", runs)
    db.execute("UPDATE checkpoints SET parent = ? WHERE parent = ?", (parent, checkpoint))
    # Nobody asks why such a state is missing, and a long text would pile up their marks.
    unnamed = "DELETE FROM marks WHERE key = ? AND digest = ? AND position > 0"
    db.execute(unnamed, (key, digest))
    explain = "UPDATE marks SET fate = ? WHERE key = ? AND digest = ?"
    db.execute(explain, (unsaved_for, key, digest))
    db.execute("DELETE FROM checkpoints WHERE id = ?", (checkpoint,))
    db.execute("DELETE FROM contents WHERE id = ?", (checkpoint,))


def drop_users_of(db: sqlite3.Connection, lost: set[int]) -> None:
    for (checkpoint,) in db.execute("SELECT id FROM checkpoints").fetchall() if lost else ():
        if not lost.isdisjoint(chunk_ids(db, checkpoint)):
            drop(db, checkpoint, DAMAGED)


def thin_before(
    db: sqlite3.Connection, checkpoint: int, boundary_id: BoundaryId, min_step: int
) -> None:
    """Drop the checkpoint before a new one, if it was kept only for being the furthest.

    Progress states are left to eviction, so they neither go here nor make another state go.
    """
    if boundary_id.kind is BoundaryKind.PROGRESS:
        return
    previous = _ancestor_beyond_progress(db, checkpoint)
    if previous is None or (before := _ancestor_beyond_progress(db, previous)) is None:
        return
    gap, was_step, is_wanted = db.execute(
        f"""SELECT c.length - (SELECT length FROM checkpoints WHERE id = ?), min(m.kind = 'STEP'),
                   max(m.latest OR m.owner != ? OR {_PINNED})
            FROM checkpoints c LEFT JOIN marks m USING (key, digest) WHERE c.id = ?""",
        (before, boundary_id.owner, previous),
    ).fetchone()
    least_gap = min_step
    if boundary_id.kind is BoundaryKind.STEP:
        # A step takes the place of an earlier step, but never of a message's state.
        least_gap = max(STEP_SPACING, min_step) if was_step else 0
    if gap < least_gap and not is_wanted:
        drop(db, previous, THINNED)


def _ancestor_beyond_progress(db: sqlite3.Connection, checkpoint: int) -> int | None:
    """The nearest prefix of a checkpoint that is more than a progress state."""
    query = """SELECT c.id, min(m.kind = 'PROGRESS') FROM checkpoints child
        JOIN checkpoints c ON c.id = child.parent AND c.length < child.length
        LEFT JOIN marks m ON m.key = c.key AND m.digest = c.digest WHERE child.id = ?"""
    ancestor: int | None = checkpoint
    is_progress = True
    while is_progress:
        ancestor, is_progress = db.execute(query, (ancestor,)).fetchone()
    return ancestor


def held(db: sqlite3.Connection, remote_prefix: str | None = None) -> list[EvictionCandidate]:
    """The checkpoints in the packs, or those on one server, as eviction sees them."""
    own = dict(db.execute("SELECT holders, sum(length) FROM chunks WHERE uses = 1 GROUP BY 1"))
    rows = db.execute(_HELD, (f"{remote_prefix}*" if remote_prefix else "",))
    return [
        EvictionCandidate(id, parent, gap, own.get(id, 0), used_at, *map(bool, flags))
        for id, parent, gap, used_at, *flags in rows
    ]


def pile_bytes(db: sqlite3.Connection) -> int:
    """The size of the checkpoints that only `ask --each` keeps. A shared chunk counts once."""
    only_piles = """SELECT c.id FROM checkpoints c JOIN marks m USING (key, digest)
        GROUP BY c.id HAVING min(m.owner_group = ?)"""
    states = [state for (state,) in db.execute(only_piles, (PILE_GROUP,))]
    ids = {chunk for state in states for chunk in chunk_ids(db, state)}
    size = "SELECT total(length) FROM chunks WHERE id BETWEEN ? AND ?"
    return int(sum(db.execute(size, run).fetchone()[0] for run in to_runs(sorted(ids))))


def _count_uses(
    db: sqlite3.Connection, checkpoint: int, ids: Iterable[int], change: int
) -> list[tuple[int, int]]:
    runs = to_runs(sorted(set(ids)))
    db.executemany(
        "UPDATE chunks SET uses = uses + ?, holders = holders + ? WHERE id BETWEEN ? AND ?",
        ((change, change * checkpoint, *run) for run in runs),
    )
    return runs
