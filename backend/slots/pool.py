"""An engine's slots, shared between processes: one user each, within the context."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from kvchat.backend.engine.handle import Engine
from kvchat.backend.locks import describe_holder, is_held, note_holder, try_lock
from kvchat.backend.slots.contents import (
    SlotContents,
    leave_forget_note,
    read_record,
    remove_owners,
)
from kvchat.backend.slots.slot import Slot, record_path
from kvchat.backend.waiting import Wait


def admit(
    engine: Engine, owner: str, need: int, save_unsaved: Callable[[Slot], object]
) -> Slot | None:
    """A slot with room for `need` tokens, if there is one now. The caller heads the queue.

    A full context fails every running request at once, so idle slots are emptied to make room.
    """
    pool = engine.pool
    assert pool is not None
    with ExitStack() as locks:
        free = [slot for number in range(engine.slots) if (slot := _try_slot(engine, pool, number))]
        for slot in free:
            locks.callback(slot.unlock)
        busy = set(range(engine.slots)) - {slot.number for slot in free}
        room = (engine.about.context_size or need) - need
        room -= sum(read_record(record_path(pool, each), engine.instance).cells for each in busy)
        if not free or (busy and room < 0):
            return None
        chosen, *idle = sorted(free, key=lambda slot: _preference(slot, owner))
        while sum(slot.cells for slot in idle) > max(room, 0):
            victim = min((slot for slot in idle if slot.cells), key=lambda slot: slot.used_at)
            victim.reserve(victim.cells)
            save_unsaved(victim)
            victim.erase()
            victim.reserve(0)
        chosen.reserve(max(need, chosen.cells))
        note_holder(_lock_path(pool, chosen.number))
        locks.pop_all()
    for slot in idle:
        slot.unlock()
    return chosen


@contextmanager
def drained(pool: Path, slots: int) -> Iterator[None]:
    """Wait for every reply in progress to end, and keep the slots idle during the block.

    Stopping kvchat's engine removes its lock files, which also ends this wait.
    """
    wait = wait_for_slots(pool, slots)
    with ExitStack() as locks:
        for number in range(slots):
            while (lock := try_lock(_lock_path(pool, number))) is None:
                wait.pause()
            locks.callback(lock.release)
            note_holder(_lock_path(pool, number))
        try:
            yield
        finally:
            for number in range(slots):
                record_path(pool, number).unlink(missing_ok=True)


@contextmanager
def idle_slots(engine: Engine) -> Iterator[list[Slot]]:
    """Take the slots that nobody uses now, without queueing."""
    with ExitStack() as locks:
        slots = []
        for number in range(engine.slots):
            if engine.pool and (slot := _try_slot(engine, engine.pool, number)):
                locks.callback(slot.release)
                slot.reserve(slot.cells)
                slots.append(slot)
        yield slots


def is_idle(engine: Engine) -> bool:
    """Whether nobody uses any slot now. A hint: it keeps no lock."""
    pool = engine.pool
    return not (pool and any(is_held(_lock_path(pool, each)) for each in range(engine.slots)))


def resident_contents(pools: Path, instance: str) -> list[SlotContents]:
    """What the idle slots of this start of the engine hold. A hint: it takes no lock."""
    paths = record_path(pools / instance, 0).parent.glob("*")
    return [contents for path in paths if (contents := read_record(path, instance).contents)]


def forget_owners(run: Path, owners: Collection[str]) -> None:
    """Take these owners' tokens out of all slots' records, without waiting for a reply to end."""
    for folder in run.glob("**/records"):
        for number in {path.name.partition(".")[0] for path in folder.glob("*")}:
            if number.isdecimal():
                _forget_in_slot(folder.parent, int(number), owners)


def _forget_in_slot(pool: Path, number: int, owners: Collection[str]) -> None:
    path, lock_path = record_path(pool, number), _lock_path(pool, number)
    if (lock := try_lock(lock_path)) is None:
        leave_forget_note(path, owners)
    wait = Wait(lambda: f"a slot, which {describe_holder(lock_path)} is using", preemptible=False)
    while lock is None:
        # A slot in use has an empty record. One that is only being looked at is soon free.
        contents = read_record(path, None).contents
        if not (contents and contents.may_hold_text_of(owners)):
            return
        wait.pause()
        lock = try_lock(lock_path)
    try:
        remove_owners(path, owners)
        # A process that was killed while it wrote the record left its draft.
        for draft in path.parent.glob(f"{number}.*"):
            draft.unlink(missing_ok=True)
    finally:
        lock.release()


def wait_for_slots(pool: Path, slots: int) -> Wait:
    def describe() -> str:
        locks = (_lock_path(pool, number) for number in range(slots))
        users = sorted({describe_holder(lock) for lock in locks if is_held(lock)})
        return f"the engine, in use by {' and '.join(users)}" if users else "the engine"

    return Wait(describe)


def _preference(slot: Slot, owner: str) -> tuple[bool, bool, float]:
    """The owner's own slot, then an empty one, then the one that has been idle longest."""
    is_own = slot.belongs_to(owner) or slot.hidden_contents(owner) is not None
    return not is_own, slot.contents is not None, slot.used_at


def _try_slot(engine: Engine, pool: Path, number: int) -> Slot | None:
    lock = try_lock(_lock_path(pool, number))
    return Slot(engine, number, lock.release) if lock else None


def _lock_path(pool: Path, number: int) -> Path:
    return pool / f"slot-{number}.lock"
