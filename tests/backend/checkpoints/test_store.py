"""The store, with files shaped like a dense model's states."""

import random
import sqlite3
import struct
from concurrent.futures import wait
from functools import cache
from itertools import pairwise

import pytest

from kvchat.backend.checkpoints.budget import bytes_in
from kvchat.backend.checkpoints.packer import Packer
from kvchat.backend.checkpoints.packs import Packs
from kvchat.backend.checkpoints.records import BoundaryId, CacheError, CacheNamespace
from kvchat.backend.checkpoints.remote import add_remote
from kvchat.backend.checkpoints.staging import RAM_FOLDER, Staging, client_name, sweep
from kvchat.backend.checkpoints.store import CheckpointStore
from kvchat.backend.locks import Presence, is_held
from kvchat.backend.settings import CacheSettings
from kvchat.backend.tokens import as_tokens
from tests.support.faulty import needs_posix

SPACE = CacheNamespace({"weights": "a"})
LAYERS, ROW = 4, 256


@cache
def row(token, layer):
    return random.Random(token * 9 + layer).randbytes(ROW)


def state(tokens, private=0):
    """A header, each layer's rows for all tokens, and bytes that no other state shares."""
    rows = (row(token, layer) for layer in range(LAYERS) for token in tokens)
    header = struct.pack("<III", 0x67677371, 2, len(tokens)) + tokens.tobytes()
    return header + b"".join(rows) + random.Random(tokens.tobytes()).randbytes(private)


def chat(number, length):
    return as_tokens(range(number * 10**5, number * 10**5 + length))


@pytest.fixture
def open_store(home, tmp_path):
    class Store(CheckpointStore):
        def put(self, owner, tokens, private=0):
            (file := tmp_path / "in").write_bytes(state(tokens, private))
            place = BoundaryId(owner, "", str(len(tokens)), latest=True)
            self.add_file(SPACE, place, tokens, file, 4096)

        def get(self, checkpoint):
            self.fetch(checkpoint, tmp_path / "out")
            return (tmp_path / "out").read_bytes()

        def lengths(self, owner):
            return sorted(
                m.length for m in self.boundary_index.of_owner(SPACE, owner, "").values() if m.saved
            )

    return lambda **settings: Store(home, CacheSettings(**settings))


@pytest.mark.slow
def test_a_chats_states_take_little_more_than_the_last(open_store):
    store = open_store()
    for length in range(200, 4801, 200):
        store.put("a", chat(1, length))
    stats = store.stats()
    assert stats.checkpoints == 24 and stats.state_bytes > 8 * stats.bytes
    assert stats.bytes < 1.5 * len(state(chat(1, 4800)))
    assert len(list(stats.path.iterdir())) == 2
    assert store.get(store.lookup(SPACE, chat(1, 1100)).checkpoint) == state(chat(1, 1000))


def test_only_a_dense_state_is_offered_to_be_cut_back(open_store):
    store = open_store()
    store.put("a", chat(1, 400))
    assert store.lookup(SPACE, chat(1, 300)).checkpoint is None
    assert store.lookup(CacheNamespace({"weights": "b"}), chat(1, 500)).checkpoint is None
    assert (
        store.lookup(CacheNamespace(SPACE.fingerprint, "bundle"), chat(1, 500)).checkpoint is None
    )
    found = store.lookup(
        CacheNamespace(SPACE.fingerprint, can_cut_back=True), chat(1, 300)
    ).checkpoint
    assert (found.length, found.shared) == (400, 300)


@pytest.mark.slow
def test_eviction_thins_evenly_and_keeps_the_latest_and_the_pinned(open_store):
    store = open_store(budget=5_000_000)
    store.put("old", chat(2, 50), private=200_000)
    store.boundary_index.pin("a", ["70"])
    for length in range(10, 601, 10):
        store.put("a", chat(1, length), private=200_000)
    kept = store.lengths("a")
    gaps = [second - first for first, second in pairwise([0, *kept])]
    assert store.lengths("old") == [50] and {70, 600} <= set(kept)
    assert 10 <= len(kept) < 25 and max(gaps) <= 2.5 * 600 / len(kept)


@pytest.mark.slow
def test_the_budget_holds_at_every_write(open_store, monkeypatch, home):
    store, chance, peaks = open_store(budget=3_000_000), random.Random(5), []
    append = Packs.append

    def watched(*arguments):
        places = append(*arguments)
        peaks.append(bytes_in(home.checkpoints))
        return places

    monkeypatch.setattr(Packs, "append", watched)
    lengths = dict.fromkeys(range(6), 0)
    for _ in range(80):
        number = chance.randrange(6)
        lengths[number] += chance.randrange(1, 60)
        tokens = chat(number, lengths[number])
        store.put(str(number), tokens, private=50_000)
        assert store.get(store.lookup(SPACE, tokens).checkpoint) == state(tokens, 50_000)
        if chance.random() < 0.1:
            store.release({str(number): None})
    assert 2_000_000 < max(peaks) <= 3_000_000


def test_a_state_larger_than_the_budget_evicts_nothing(open_store):
    store = open_store(budget=1_000_000)
    store.put("a", chat(1, 100))
    with pytest.raises(CacheError, match="larger than the cache budget"):
        store.put("b", chat(2, 2000))
    assert store.lengths("a") == [100]
    assert open_store(budget=0).stats().checkpoints == 0


def test_releasing_an_owner_erases_only_what_it_alone_used(open_store, home):
    store = open_store()
    for owner, length in (("a", 200), ("b", 200), ("a", 900), ("b", 300)):
        store.put(owner, chat(1, length))
    store.release({"a": None})
    on_disk = b"".join(path.read_bytes() for path in home.checkpoints.iterdir())
    assert state(chat(1, 900))[-ROW:] not in on_disk and chat(1, 900)[-9:].tobytes() not in on_disk
    assert store.get(store.lookup(SPACE, chat(1, 999)).checkpoint) == state(chat(1, 300))
    store.release({"b": None})
    assert not list(home.checkpoints.glob("*.pack"))


def test_a_damaged_chunk_is_never_built_on_again(open_store, home):
    store = open_store()
    store.put("a", chat(1, 200))
    store.put("a", chat(1, 400))
    with next(home.checkpoints.glob("*.pack")).open("r+b") as pack:
        pack.seek(30_000)
        pack.write(bytes(8))
    with pytest.raises(CacheError, match="damaged"):
        store.get(store.lookup(SPACE, chat(1, 400)).checkpoint)
    assert store.lengths("a") == []
    store.put("a", chat(1, 400))
    assert store.get(store.lookup(SPACE, chat(1, 400)).checkpoint) == state(chat(1, 400))


def test_random_damage_to_the_index_never_gives_a_wrong_state(open_store):
    store, chance, served = open_store(), random.Random(1), 0
    for _ in range(60):
        store.clear()
        store.put("a", chat(1, 50))
        damaged = bytearray(store.index.path.read_bytes())
        used = [offset for offset, byte in enumerate(damaged) if byte]
        for offset in chance.sample(used, 3):
            damaged[offset] = chance.randrange(256)
        store.index.path.write_bytes(damaged)
        try:
            if found := store.lookup(SPACE, chat(1, 60)).checkpoint:
                assert store.get(found) == state(chat(1, 50))
                served += 1
            store.put("a", chat(1, 70))
        except CacheError:
            pass
    assert 0 < served < 60


def test_a_bug_in_a_query_is_an_error_and_drops_nothing(open_store):
    store = open_store()
    store.put("a", chat(1, 50))
    with pytest.raises(sqlite3.OperationalError, match="no such column"):
        store.index.rows("SELECT lenght FROM checkpoints")
    with pytest.raises(TypeError), store.writing():
        raise TypeError
    assert store.get(store.lookup(SPACE, chat(1, 50)).checkpoint) == state(chat(1, 50))


def test_an_index_of_a_later_version_is_left_alone(open_store):
    store = open_store()
    store.put("a", chat(1, 50))
    store.index.note("PRAGMA user_version = 99")
    before = store.index.path.read_bytes()
    with pytest.raises(CacheError, match="cache clear"):
        store.put("a", chat(1, 60))
    assert store.index.path.read_bytes() == before


@needs_posix
def test_one_reply_does_not_end_the_pause_that_another_asked_for(open_store, tmp_path):
    packer, tokens = Packer(open_store(), print), chat(1, 50)
    (tmp_path / "in RAM").write_bytes(state(tokens))
    (file := tmp_path / "state").symlink_to(tmp_path / "in RAM")
    with packer.paused():
        with packer.paused() as resume:
            saved = packer.submit(SPACE, BoundaryId("a", "", "50"), tokens, file, 4096)
            resume()
        assert not wait([saved], timeout=0.2).done
    assert saved.result() is None


def test_the_cache_is_not_locked_while_a_server_writes(open_store, home):
    def write(name):
        assert not is_held(home.run / "checkpoints.lock")
        return 1000

    store = open_store()
    add_remote(store, "far", SPACE, BoundaryId("a", "", "50"), chat(1, 50), write)
    assert store.lookup(SPACE, chat(1, 60)).checkpoint.remote_name == "far-0.bin"


@needs_posix
def test_staged_files_are_swept_once_their_process_is_gone(home):
    clients, folder = home.run / "clients", home.run / "staging"
    presence = Presence(clients, client_name(clients))
    file = Staging(folder, presence.name, own=True).create(1000)
    file.write_bytes(b"state")
    assert file.is_symlink() == RAM_FOLDER.is_dir()
    sweep(folder, clients)
    assert file.exists()
    presence.close()
    sweep(folder, clients)
    assert not list(folder.iterdir()) and not (RAM_FOLDER / file.name).exists()
