"""Whose checkpoints take the cache's space."""

import sqlite3
from collections import Counter, defaultdict

from kvchat.backend.checkpoints import ledger
from kvchat.backend.checkpoints.stats import OwnerUsage


def usage_by_owner(db: sqlite3.Connection) -> list[OwnerUsage]:
    """The largest first. Owners who share a chunk each count an equal part of it."""
    checkpoints: dict[tuple[str, str], list[int]] = defaultdict(list)
    kept = (
        "SELECT DISTINCT owner, owner_group, id FROM marks JOIN checkpoints USING (key, digest) "
        "WHERE ready AND remote_name IS NULL"
    )
    for owner, group, checkpoint in db.execute(kept).fetchall():
        checkpoints[owner, group].append(checkpoint)
    chunks = {
        owner: {chunk for checkpoint in ids for chunk in ledger.chunk_ids(db, checkpoint)}
        for owner, ids in checkpoints.items()
    }
    sharers = Counter(chunk for ids in chunks.values() for chunk in ids)
    lengths = dict(db.execute("SELECT id, length FROM chunks").fetchall())
    usage = []
    for (owner, group), ids in chunks.items():
        size = sum(lengths.get(chunk, 0) // sharers[chunk] for chunk in ids)
        usage.append(OwnerUsage(owner, group, size, len(checkpoints[owner, group])))
    return sorted(usage, key=lambda each: -each.bytes)
