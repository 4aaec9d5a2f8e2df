"""Erasing what only deleted chats and branches used. The caller holds the cache's lock.

What is to go is first written to a file, which stays until the bytes are gone. So an erasure that
a full disk or a kill cuts short is finished by whichever process next can.
"""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

from kvchat.backend.checkpoints import ledger
from kvchat.backend.checkpoints.budget import Budget, live_bytes
from kvchat.backend.checkpoints.index import Index
from kvchat.backend.checkpoints.packs import Packs
from kvchat.backend.checkpoints.records import CacheError
from kvchat.backend.errors import KvchatError
from kvchat.backend.home import private_folder, private_opener

# For each owner, the tags of the messages whose boundaries go. None stands for all of them.
Deletions: TypeAlias = Mapping[str, Collection[str] | None]

_UNKEPT = """SELECT id, remote_name FROM checkpoints c
WHERE NOT EXISTS (SELECT 1 FROM marks m WHERE m.key = c.key AND m.digest = c.digest)"""


def note_pending(path: Path, deletions: Deletions) -> None:
    """On a disk too full for this, the owners are found again later, as belonging to no chat."""
    pairs = [[owner, tag] for owner, tags in deletions.items() for tag in _or_all(tags)]
    with suppress(OSError, KvchatError):
        private_folder(path.parent)
        with open(path, "a", opener=private_opener) as file:
            file.write(f"\n{json.dumps(pairs)}")


def erase(
    index: Index, packs: Packs, budget: Budget, pending: Path, deletions: Deletions, thorough: bool
) -> None:
    """Erase `deletions`, and all that `pending` lists. Raises CacheError or OSError.

    `thorough` also erases what eviction has dropped but left in the packs.
    """
    pairs = {(owner, tag) for owner, tags in deletions.items() for tag in _or_all(tags)}
    pairs |= _read_pending(pending)
    with index.transaction() as db:
        # A damaged owner's name raises no error by itself, and would keep its states for good.
        index.verify_table(db, "marks")
        before = live_bytes(db)
        for table in ("marks", "pins"):
            db.executemany(f"DELETE FROM {table} WHERE owner = ? AND tag = coalesce(?, tag)", pairs)
        unkept = db.execute(_UNKEPT).fetchall()
    # One at a time, since a transaction's journal needs as much free disk as it erases.
    remote_names = []
    for checkpoint, remote_name in unkept:
        with index.transaction() as db:
            if db.execute(f"{_UNKEPT} AND id = ?", (checkpoint,)).fetchone():
                ledger.drop(db, checkpoint, None)
                remote_names += [remote_name] if remote_name else []
    with index.transaction(write=False) as db:
        shrunk = {pack for pack, _ in before.items() - live_bytes(db).items()}
    try:
        budget.rewrite(only=None if thorough else shrunk)
    except (OSError, CacheError):
        # Rewriting needs room for a copy of a pack. Overwriting in place needs none.
        with index.transaction() as db:
            ledger.drop_users_of(db, packs.mend(db))
        with index.transaction(write=False) as db:
            packs.zero_unused(db)
    pending.unlink(missing_ok=True)
    if remote_names:
        raise CacheError(
            "llama.cpp cannot delete files on a remote server",
            f"Delete these from the server's --slot-save-path: {', '.join(sorted(remote_names))}.",
        )


def _or_all(tags: Collection[str] | None) -> Collection[str | None]:
    return [None] if tags is None else tags


def _read_pending(path: Path) -> set[tuple[str, str | None]]:
    pairs: set[tuple[str, str | None]] = set()
    with suppress(FileNotFoundError):
        for line in path.read_bytes().splitlines():
            # A full disk can cut a line short.
            with suppress(ValueError, TypeError):
                pairs.update((owner, tag) for owner, tag in json.loads(line))
    return pairs
