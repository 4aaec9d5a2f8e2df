"""What the cache remembers beside the states: who keeps each, and facts about engines."""

import json
import sqlite3
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from kvchat.backend.checkpoints.index import Index
from kvchat.backend.checkpoints.lookup import Keepers
from kvchat.backend.checkpoints.records import (
    BoundaryId,
    BoundaryKind,
    BoundaryRecord,
    CacheError,
    CacheNamespace,
    Checkpoint,
    EngineSpeed,
)
from kvchat.backend.tokens import Tokens, as_tokens, digest_of, token_digest

_MARKS = """
SELECT m.tag, m.length, m.digest, c.id IS NOT NULL, m.fate FROM marks m
LEFT JOIN checkpoints c ON c.key = m.key AND c.digest = m.digest AND c.ready
WHERE m.owner = ? AND m.key = ? AND m.context = ? AND m.kind = ?
"""


def _primary_key(namespace: CacheNamespace, boundary_id: BoundaryId) -> tuple[object, ...]:
    chat = (boundary_id.owner, namespace.key, boundary_id.prompt_digest)
    return (*chat, boundary_id.kind.name, boundary_id.message_tag, boundary_id.position)


def put_boundary(
    db: sqlite3.Connection, namespace: CacheNamespace, boundary_id: BoundaryId, tokens: Tokens
) -> None:
    db.execute(
        "INSERT OR IGNORE INTO spaces VALUES (?, ?, ?)",
        (namespace.key, json.dumps(namespace.fingerprint), namespace.can_cut_back),
    )
    if boundary_id.latest:
        db.execute("UPDATE marks SET latest = 0 WHERE owner = ? AND latest", (boundary_id.owner,))
    db.execute(
        "INSERT INTO marks (owner, key, context, kind, tag, position, owner_group, length, digest, "
        "latest) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE "
        "SET length = excluded.length, digest = excluded.digest, "
        "latest = latest OR excluded.latest",
        (
            *_primary_key(namespace, boundary_id),
            *(boundary_id.group, len(tokens), token_digest(tokens), boundary_id.latest),
        ),
    )


class BoundaryIndex:
    """Owns which chat keeps which boundary, and engines' measured speeds. Writes may be lost."""

    def __init__(self, index: Index) -> None:
        self._index = index

    def put(self, namespace: CacheNamespace, boundary_id: BoundaryId, tokens: Tokens) -> None:
        """Note a boundary. That also makes its owner one of those who keep its checkpoint."""
        with suppress(CacheError), self._index.transaction() as db:
            put_boundary(db, namespace, boundary_id, tokens)

    def get(self, namespace: CacheNamespace, boundary_id: BoundaryId) -> BoundaryRecord | None:
        query = f"{_MARKS} AND m.tag = ? AND m.position = ?"
        rows = self._index.rows(query, *_primary_key(namespace, boundary_id))
        return BoundaryRecord(*rows[0][1:]) if rows else None

    def checkpoint_at(
        self, namespace: CacheNamespace, boundary_id: BoundaryId
    ) -> Checkpoint | None:
        rows = self._index.rows(
            "SELECT c.id, c.length, c.length, c.size "
            "FROM marks JOIN checkpoints c USING (key, digest) "
            "WHERE owner = ? AND key = ? AND context = ? AND kind = ? AND tag = ? "
            "AND position = ? AND ready",
            *_primary_key(namespace, boundary_id),
        )
        return Checkpoint(*rows[0]) if rows else None

    def of_owner(
        self,
        namespace: CacheNamespace,
        owner: str,
        prompt_digest: str,
        kind: BoundaryKind = BoundaryKind.MESSAGE,
    ) -> dict[str, BoundaryRecord]:
        """The owner's boundaries of one kind, by their message's tag."""
        rows = self._index.rows(_MARKS, owner, namespace.key, prompt_digest, kind.name)
        return {tag: BoundaryRecord(*rest) for tag, *rest in rows}

    def count_saved(self, namespace: CacheNamespace, owner: str, prompt_digest: str) -> int:
        """How many of the owner's boundaries, of any kind, have their checkpoint."""
        rows = self._index.rows(
            "SELECT count(*) FROM marks JOIN checkpoints USING (key, digest) "
            "WHERE owner = ? AND key = ? AND context = ? AND ready",
            *(owner, namespace.key, prompt_digest),
        )
        return int(rows[0][0]) if rows else 0

    def explain(self, namespace: CacheNamespace, tokens: Tokens, unsaved_for: str) -> None:
        """Note why the boundary at the end of `tokens` has no checkpoint."""
        update = "UPDATE marks SET fate = ? WHERE key = ? AND digest = ?"
        self._index.note(update, unsaved_for, namespace.key, token_digest(tokens))

    def pin(self, owner: str, tags: Collection[str]) -> None:
        known = self._index.rows("SELECT tag FROM pins WHERE owner = ?", owner)
        if {row[0] for row in known} == set(tags):
            return
        with suppress(CacheError), self._index.transaction() as db:
            db.execute("DELETE FROM pins WHERE owner = ?", (owner,))
            db.executemany("INSERT INTO pins VALUES (?, ?)", ((owner, tag) for tag in set(tags)))

    def share(self, owner: str, new_owner: str, tags: Collection[str]) -> None:
        """Give a second owner the same boundaries."""
        with suppress(CacheError), self._index.transaction() as db:
            db.executemany(
                "INSERT OR IGNORE INTO marks SELECT ?, key, context, tag, kind, position, "
                "owner_group, length, digest, 0, fate FROM marks WHERE owner = ? AND tag = ?",
                ((new_owner, owner, tag) for tag in tags),
            )

    def latest_namespace(self, owner: str) -> tuple[str, CacheNamespace] | None:
        """The key of the owner's latest boundary, and what it stands for, without the scope."""
        rows = self._index.rows(
            "SELECT key, fingerprint, can_cut_back FROM marks JOIN spaces USING (key) "
            "WHERE owner = ? AND latest",
            owner,
        )
        with suppress(ValueError, IndexError):
            return rows[0][0], CacheNamespace(json.loads(rows[0][1]), can_cut_back=bool(rows[0][2]))
        return None

    def tags(self, owner: str) -> set[str]:
        """The tags of the messages at which the owner has a boundary of any kind."""
        return {row[0] for row in self._index.rows("SELECT tag FROM marks WHERE owner = ?", owner)}

    def owners(self, group: str = "") -> set[str]:
        query = "SELECT DISTINCT owner FROM marks WHERE owner_group = ?"
        return {row[0] for row in self._index.rows(query, group)}

    def owners_by_tag(self, group: str, tag_starts: Collection[str]) -> dict[str, str]:
        """Who in the group keeps each boundary whose tag, up to its dot, is among `tag_starts`."""
        query = """SELECT tag, owner FROM marks WHERE owner_group = ?
            AND substr(tag, 1, instr(tag, '.') - 1) IN (SELECT value FROM json_each(?))"""
        return dict(self._index.rows(query, group, json.dumps(list(tag_starts))))

    def retire(self, group: str, keep: int) -> None:
        """For a group whose owners nobody deletes: let eviction spare only the `keep` latest.

        An owner is forgotten once eviction has taken all its checkpoints.
        """
        kept = "FROM marks JOIN checkpoints c USING (key, digest) WHERE owner_group = ?"
        older = f"SELECT owner {kept} AND latest ORDER BY c.used_at DESC LIMIT -1 OFFSET ?"
        demote = f"UPDATE marks SET latest = 0 WHERE latest AND owner IN ({older})"
        self._index.note(demote, group, keep)
        forget = f"DELETE FROM marks WHERE owner_group = ? AND owner NOT IN (SELECT owner {kept})"
        self._index.note(forget, group, group)

    def newest_states(self, namespace: CacheNamespace, keepers: Keepers, most: int) -> list[Tokens]:
        """The tokens of the checkpoints that these keep, the newest first."""
        rows = self._index.rows(
            "SELECT tokens FROM contents WHERE id IN (SELECT id FROM marks JOIN checkpoints "
            "USING (key, digest) WHERE ? IN ('', owner_group) AND ? IN ('', owner) AND key = ?) "
            "ORDER BY id DESC LIMIT ?",
            *(keepers.group, keepers.owner, namespace.key, most),
        )
        return [as_tokens(row[0]) for row in rows]

    def speed(self, namespace: CacheNamespace) -> EngineSpeed:
        return EngineSpeed(**self.recall(f"pace {digest_of(namespace.fingerprint)}") or {})

    def set_speed(self, namespace: CacheNamespace, speed: EngineSpeed) -> None:
        self.remember(f"pace {digest_of(namespace.fingerprint)}", asdict(speed))

    def add_savings(self, tokens: int, seconds: float) -> None:
        self._index.note(
            "INSERT INTO notes VALUES ('tokens saved', ?), ('seconds saved', ?) "
            "ON CONFLICT DO UPDATE SET value = value + excluded.value",
            tokens,
            seconds,
        )

    def recall(self, name: str) -> Any:
        rows = self._index.rows("SELECT value FROM notes WHERE name = ?", name)
        with suppress(ValueError, IndexError):
            return json.loads(str(rows[0][0]))
        return None

    def remember(self, name: str, value: object) -> None:
        self._index.note("INSERT OR REPLACE INTO notes VALUES (?, ?)", name, json.dumps(value))

    def recall_recent(self, table: str, key: str) -> Any:
        """A value that `remember_recent` has kept, or None."""
        stamped = self.recall(f"{table}/{key}")
        return stamped[1] if stamped else None

    def remember_recent(self, table: str, key: str, value: object, keep: int) -> None:
        """Of the values in `table`, only the `keep` that were last written are kept."""
        older = """SELECT name FROM notes WHERE name GLOB ?
            ORDER BY json_extract(value, '$[0]') DESC LIMIT -1 OFFSET ?"""
        row = (f"{table}/{key}", json.dumps([time.time(), value]))
        with suppress(CacheError), self._index.transaction() as db:
            db.execute("INSERT OR REPLACE INTO notes VALUES (?, ?)", row)
            db.execute(f"DELETE FROM notes WHERE name IN ({older})", (f"{table}/*", keep))
