"""Checkpoints that stay on a server whose folder is out of reach, under a few reused names."""

import sqlite3
from collections.abc import Callable

from kvchat.backend.cache_policy import PILE_GROUP
from kvchat.backend.checkpoints import ledger
from kvchat.backend.checkpoints.boundary_index import put_boundary
from kvchat.backend.checkpoints.eviction import next_victims
from kvchat.backend.checkpoints.records import BoundaryId, CacheError, CacheNamespace
from kvchat.backend.checkpoints.store import CheckpointStore
from kvchat.backend.tokens import Tokens, token_digest

_REPLACED = "the checkpoint was evicted: only a few are kept on a remote server"


def add_remote(
    store: CheckpointStore,
    prefix: str,
    namespace: CacheNamespace,
    boundary_id: BoundaryId,
    tokens: Tokens,
    write: Callable[[str], int],
) -> None:
    """Have `write` save under one of the names that start with `prefix`, and note it."""
    names = [f"{prefix}-{number}.bin" for number in range(store.settings.remote_files)]
    # The name is given up first: after a failed write nobody knows what it holds.
    with store.writing(), store.index.transaction() as db:
        put_boundary(db, namespace, boundary_id, tokens)
        _drop_same(db, namespace, tokens)
        while len(held := ledger.held(db, prefix)) >= len(names):
            if boundary_id.group == PILE_GROUP:
                raise CacheError("only a few checkpoints are kept on a remote server")
            ledger.drop(db, next_victims(held)[0].id, _REPLACED)
        taken = {row[0] for row in db.execute("SELECT remote_name FROM checkpoints")}
    name = next(name for name in names if name not in taken)
    # The cache is not locked over the network. The server's slot is, so nobody else takes the name.
    size = write(name)
    with store.writing(), store.index.transaction() as db:
        _drop_same(db, namespace, tokens)
        columns = {"size": size, "remote_name": name, "ready": True}
        added = ledger.insert(db, namespace.key, tokens, [], **columns)
        ledger.thin_before(db, added, boundary_id, store.settings.min_step)


def _drop_same(db: sqlite3.Connection, namespace: CacheNamespace, tokens: Tokens) -> None:
    same = "SELECT id FROM checkpoints WHERE key = ? AND digest = ?"
    for (older,) in db.execute(same, (namespace.key, token_digest(tokens))).fetchall():
        ledger.drop(db, older, None)


def forget_remote(store: CheckpointStore, checkpoint: int, unsaved_for: str) -> None:
    with store.index.transaction() as db:
        ledger.drop(db, checkpoint, unsaved_for)
