"""What a slot holds, and the file beside its lock that tells other processes."""

import json
import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from kvchat.backend.checkpoints.records import BoundaryId, BoundaryKind
from kvchat.backend.errors import KvchatError
from kvchat.backend.home import write_private
from kvchat.backend.tokens import Tokens, as_tokens


@dataclass(frozen=True)
class SlotUser:
    """The chat that a slot works for, and which checkpoints its states belong with."""

    owner: str
    namespace_key: str
    scope: str | None = None
    group: str = ""


@dataclass(frozen=True)
class SlotContents:
    user: SlotUser
    tokens: Tokens
    # Whether it came from a checkpoint, with nothing read since.
    restored: bool = False
    # Whether the engine has read it from a file, with nothing since. Exact mode needs that.
    loaded: bool = False
    # Whether rows of later tokens are still in the slot. The next request cuts them off.
    has_surplus_rows: bool = False
    # Set if generated tokens may follow `tokens`: the position at which their request began.
    reply_from: int | None = None
    reply_length: int = 0
    # Set while these tokens are still to be saved: whoever takes the slot does that first.
    unsaved: BoundaryId | None = None
    # Whether the later tokens may be another chat's, whose state the user has only begun from.
    is_borrowed: bool = False

    def may_hold_text_of(self, owners: Collection[str]) -> bool:
        return self.is_borrowed or self.user.owner in owners


@dataclass(frozen=True)
class SlotRecord:
    # The start of the engine that this is about.
    instance: str = ""
    # Tokens of the shared context that the slot may fill, or does.
    cells: int = 0
    used_at: float = 0.0
    # When its state was last saved, or it began on another.
    saved_at: float = 0.0
    # On someone else's server: the last task that kvchat saw it run.
    task: int | None = None
    contents: SlotContents | None = None


def read_record(path: Path, instance: str | None) -> SlotRecord:
    """An empty record if there is none that can be trusted. An `instance` of None takes any."""
    try:
        facts, _, tokens = path.read_bytes().partition(b"\n")
        values = json.loads(facts)
        if contents := values["contents"]:
            contents["user"], contents["tokens"] = SlotUser(**contents["user"]), as_tokens(tokens)
            if unsaved := contents["unsaved"]:
                contents["unsaved"] = BoundaryId(
                    **unsaved | {"kind": BoundaryKind[unsaved["kind"]]}
                )
            values["contents"] = SlotContents(**contents)
        record = SlotRecord(**values)
    except (OSError, ValueError, LookupError, TypeError):
        return SlotRecord()
    return record if instance in (None, record.instance) else SlotRecord()


def write_record(path: Path, record: SlotRecord) -> None:
    values, tokens = asdict(replace(record, contents=None)), b""
    if contents := record.contents:
        due, tokens = contents.unsaved, contents.tokens.tobytes()
        unsaved = due and asdict(due) | {"kind": due.kind.name}
        values["contents"] = asdict(contents) | {"tokens": None, "unsaved": unsaved}
    try:
        write_private(path, json.dumps(values).encode() + b"\n" + tokens)
    except (OSError, KvchatError):
        # On a full disk no record is better than a stale one.
        path.unlink(missing_ok=True)


def leave_forget_note(record: Path, owners: Collection[str]) -> None:
    """Ask whoever holds a slot to leave these owners' tokens out of its record."""
    note = record.parent.with_name(f"forget-{record.name}-{os.urandom(4).hex()}.json")
    write_private(note, json.dumps(list(owners)).encode())


def take_forget_notes(record: Path) -> set[str]:
    """The owners that were deleted while the slot was held. The caller holds its lock."""
    owners: set[str] = set()
    for note in record.parent.parent.glob(f"forget-{record.name}-*.json"):
        with suppress(OSError, ValueError, TypeError):
            owners.update(json.loads(note.read_bytes()))
            note.unlink()
    return owners


def remove_owners(path: Path, owners: Collection[str]) -> None:
    """Take these owners' tokens out of a record. The caller holds the slot's lock.

    The room that they take in the engine stays counted.
    """
    record = read_record(path, None)
    if record.contents and record.contents.may_hold_text_of(owners):
        write_record(path, replace(record, contents=None))
    elif not record.instance:
        # It cannot be read, so nobody can tell whose tokens it holds.
        path.unlink(missing_ok=True)
