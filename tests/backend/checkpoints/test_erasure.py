"""Deleting a chat erases its states, or says that it could not and finishes later."""

import errno
import random
import shutil
import time
from types import SimpleNamespace

import pytest

from kvchat.backend.checkpoints.chunks import Piece, digest
from kvchat.backend.checkpoints.packs import Packs
from kvchat.backend.checkpoints.records import BoundaryId, CacheNamespace
from kvchat.backend.checkpoints.remote import add_remote
from kvchat.backend.checkpoints.store import CheckpointStore
from kvchat.backend.errors import KvchatError
from kvchat.backend.locks import try_lock
from kvchat.backend.settings import CacheSettings
from kvchat.backend.slots.contents import SlotContents, SlotRecord, SlotUser, write_record
from kvchat.backend.slots.slot import Slot, record_path
from kvchat.backend.tokens import as_tokens
from kvchat.sessions.conversation.editing import new_message
from kvchat.sessions.store.chats import Store
from kvchat.sessions.workspace import Workspace
from tests.support.cli import run
from tests.support.faulty import KILLS, Watched, assert_sound, needs_posix, small_disk

NAMESPACE = CacheNamespace({"weights": "a"})


def tokens_of(chat_id):
    return as_tokens(random.Random(chat_id).choices(range(50_000), k=20))


def state_of(chat_id, size=64):
    return random.Random(f"state of {chat_id}").randbytes(size)


def add_chats(home, count, size=10_000):
    """Stored chats, each with one state of `size` bytes. Returns their ids."""
    store, ids = CheckpointStore(home, CacheSettings(budget=10**8)), []
    with Workspace(home) as workspace:
        for _ in range(count):
            chat = workspace.new_chat()
            chat.add([new_message(None, "user", "hello")])
            ids.append(chat.chat.id)
    for chat_id in ids:
        data = state_of(chat_id, size)
        piece = Piece(digest(data), size, lambda data=data: data)
        store.add(NAMESPACE, BoundaryId(chat_id, "", "", latest=True), tokens_of(chat_id), [piece])
    return ids


def chats_on_disk(folder, ids):
    files = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    return [each for each in ids if state_of(each) in files or tokens_of(each).tobytes() in files]


def delete(home, *ids):
    with Workspace(home) as workspace:
        workspace.delete_chats(ids)


def test_a_chat_is_erased_where_there_is_no_room_to_rewrite_its_pack(home):
    with small_disk(home, home.cache) as disk:
        ids = add_chats(home, 3, size=2_000_000)
        disk.fill(leaving=1_000_000)
        delete(home, ids[1])
        assert chats_on_disk(home.checkpoints, ids) == [ids[0], ids[2]]
        packs = b"".join(path.read_bytes() for path in home.checkpoints.glob("*.pack"))
        assert all(state_of(each, 2_000_000) in packs for each in ids[::2])


def test_an_erasure_that_fails_gives_status_1_and_is_finished_later(home):
    with small_disk(home, home.cache) as disk:
        ids = add_chats(home, 2)
        disk.fill()
        said = run("delete", "--yes", ids[0], status=1).stderr
        assert "could not be erased" in said and "Deleted" not in said
        disk.make_room()
        Workspace(home).close()
        assert chats_on_disk(home.checkpoints, ids) == ids[1:]


def test_a_failed_erasure_is_an_error_of_the_workspace_that_deleted(home, monkeypatch):
    def failing(*arguments):
        raise OSError(errno.EIO, "Input/output error")

    ids = add_chats(home, 2)
    with monkeypatch.context() as patch:
        patch.setattr(Packs, "mend", failing)
        with pytest.raises(KvchatError, match=r"could not be erased.*Input/output error"):
            delete(home, ids[0])
        Workspace(home).close()
    Workspace(home).close()
    assert chats_on_disk(home.checkpoints, ids) == ids[1:]


def test_files_that_stay_on_a_remote_server_are_named(home):
    (chat_id,), store = add_chats(home, 1), CheckpointStore(home, CacheSettings())
    add_remote(store, "far", NAMESPACE, BoundaryId(chat_id, "", "m"), tokens_of(""), lambda name: 9)
    with pytest.raises(KvchatError, match=r"could not be erased.*far-0\.bin"):
        delete(home, chat_id)
    assert chats_on_disk(home.checkpoints, [chat_id]) == []


@pytest.mark.parametrize("damage", ["overwritten", "missing", "one letter"])
def test_a_chat_is_erased_although_the_index_is_damaged(home, damage):
    ids, index = add_chats(home, 2), home.checkpoints / "index.db"
    if damage == "missing":
        index.unlink()
    elif damage == "overwritten":
        index.write_bytes(b"x" * 9000)
    else:
        owner = ids[0].encode()
        index.write_bytes(index.read_bytes().replace(owner, owner[:-1] + b"!", 1))
    with Workspace(home) as other:
        # While another process runs, states that belong to no chat are left alone.
        assert other.backend
        delete(home, ids[0])
        assert chats_on_disk(home.checkpoints, ids[:1]) == []


def test_deleting_many_chats_copies_each_kept_byte_at_most_once(home, monkeypatch):
    ids, copied, append = add_chats(home, 30, size=500_000), [], Packs.append

    def counting(packs, newest, chunks, limit):
        places = append(packs, newest, chunks, limit)
        copied.extend(chunk for *_, chunk in places)
        return places

    monkeypatch.setattr(Packs, "append", counting)
    delete(home, *ids[::2])
    assert len(copied) == len(set(copied)) > 0
    assert chats_on_disk(home.checkpoints, ids) == ids[1::2]


@needs_posix
def test_a_deletion_that_is_killed_is_finished_later_and_spares_the_other_chats(home):
    chance, kills_in_erasure, spread_seconds = random.Random(0), 0, 0.02
    wanted = KILLS // 4
    # A kill that misses the erasure is checked too. It does not count, and the next comes sooner.
    for number in range(5 * wanted):
        shutil.rmtree(home.data.parent, ignore_errors=True)
        ids = add_chats(home, 12, size=1_000_000)
        doomed, kept = ids[::2], ids[1::2]
        with Store(home) as store, Watched("delete", "--yes", *doomed) as deleting:
            if number % 3 == 2:
                deleting.reach(lambda gone=doomed[0]: gone not in store.chat_ids())
            else:
                deleting.reach(home.pending_erasure.exists)
            time.sleep(chance.uniform(0, spread_seconds))
        is_hit = home.pending_erasure.exists()
        kills_in_erasure += is_hit
        spread_seconds *= 1.2 if is_hit else 0.4
        assert_sound(home)
        with Workspace(home) as workspace:
            assert workspace.store.chat_ids() == set(kept)
            assert workspace.cache_stats().checkpoints >= len(kept)
        assert chats_on_disk(home.checkpoints, ids) == kept
        if kills_in_erasure == wanted:
            break
    print(f"{kills_in_erasure} of {number + 1} kills came in the middle of an erasure")
    assert kills_in_erasure


def test_a_slot_that_is_held_during_a_deletion_does_not_write_the_tokens_back(home):
    (chat_id,), pool = add_chats(home, 1), home.run / "pool" / "slots" / "one"
    contents = SlotContents(SlotUser(chat_id, NAMESPACE.key), tokens_of(chat_id))
    write_record(record_path(pool, 0), SlotRecord("one", 20, contents=contents))
    engine = SimpleNamespace(pool=pool, instance="one", is_own=True)
    slot = Slot(engine, 0, try_lock(pool / "slot-0.lock").release)
    slot.reserve(20)
    delete(home, chat_id)
    slot.release()
    assert chats_on_disk(home.run, [chat_id]) == []
    assert Slot(engine, 0, lambda: None).cells == 20
