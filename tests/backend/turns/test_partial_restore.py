"""Going back over rows that the slot holds restores only a recurrent state or a window."""

import pytest

from kvchat.backend.checkpoints.packs import Packs
from kvchat.backend.checkpoints.store import CheckpointStore
from kvchat.backend.http.api import Api
from kvchat.backend.slots import partial_restore
from kvchat.backend.slots.slot import Slot
from tests.support.chats import Session, assert_instant, tiny, words


@pytest.fixture
def restores(home, monkeypatch):
    """The bytes of each file that the engine restores."""
    sizes, restore = [], Api.restore

    def measured(api, slot, name):
        sizes.append((home.run / "staging" / name).stat().st_size)
        return restore(api, slot, name)

    monkeypatch.setattr(Api, "restore", measured)
    return sizes


def assert_right(session, *replies):
    for reply in replies:
        assert_instant(reply)
        assert reply.run.logprobs[0] == pytest.approx(session.cold_logprobs(reply)[0], abs=0.02)


@pytest.mark.parametrize("generation", ["new", "middle", "old"])
@pytest.mark.parametrize("family", ["hybrid", "sliding"])
def test_a_branch_restores_no_rows_that_the_slot_holds(
    home, monkeypatch, restores, family, generation
):
    # The old engine saves several windows' worth of rows, which outweigh a short chat's.
    monkeypatch.setattr(partial_restore, "_LEAST_ROW_SHARE", 0.1)
    unpacked, read = [], Packs.read_checked

    def counting(packs, chunks):
        unpacked.extend(chunks := list(chunks))
        return read(packs, chunks)

    with Session(home, tiny(family, generation)) as session:
        first = session.say(words(300))
        session.say()
        probed = session.say(after=first.id)
        whole, *partial = restores
        assert len(partial) >= 2 and partial[0] < whole - 300 * 256
        session.restart(engine=False)
        restores.clear()
        with monkeypatch.context() as patch:
            patch.setattr(Packs, "read_checked", counting)
            session.chat.select(first.id)
            session.chat.prepare()
        assert restores == partial[-1:]
        # The packs also give the state's description and its list of cells.
        assert sum(chunk.length for chunk in unpacked) < restores[0] + 12_000
        branch = session.say()
        session.restart()
        assert_right(session, session.say(), probed, branch)


def test_a_fork_of_the_chat_in_the_slot_unpacks_no_whole_state(home, monkeypatch):
    fetches, fetch = [], CheckpointStore.fetch

    def noting(store, checkpoint, destination, shared_rows=True):
        fetches.append(shared_rows)
        return fetch(store, checkpoint, destination, shared_rows)

    with Session(home, tiny()) as session:
        first, _ = session.talk(2, length=150)
        session.say(after=first.id)
        monkeypatch.setattr(CheckpointStore, "fetch", noting)
        assert_instant(session.chat.fork(first.id).send("the dog"))
        assert fetches == [False]


def test_rows_that_the_slot_lacks_are_restored(home, restores):
    with Session(home, tiny()) as session, Session(home, tiny()) as other:
        first, second, _ = session.talk(3, length=150)
        session.say(after=first.id)
        api = session.workspace.backend.last_engine(session.chat.target()).api
        replies = []
        for lose_rows, after in (
            (lambda: None, second),
            (lambda: other.say(words(400)), first),
            (lambda: api.erase(0), first),
        ):
            lose_rows()
            restores.clear()
            replies.append(session.say(after=after.id))
            assert len(restores) == 1 and restores[0] > 150 * 512
        assert_right(session, *replies)


def test_an_engine_that_fails_the_probe_restores_whole_states(home, monkeypatch, restores):
    read_file = Slot._read_file

    def losing_rows(slot, name, contents):
        slot.engine.api.erase(slot.number)
        read_file(slot, name, contents)

    monkeypatch.setattr(Slot, "_read_file", losing_rows)
    with Session(home, tiny()) as session:
        first, _ = session.talk(2, length=150)
        probed = session.say(after=first.id)
        session.restart(engine=False)
        restores.clear()
        later = session.say(after=first.id)
        assert len(restores) == 1 and restores[0] > 150 * 512
        assert_right(session, probed, later)


def test_an_exact_chat_restores_whole_states(home, restores):
    with Session(home, tiny(exact=True)) as session:
        first, _ = session.talk(2, length=150)
        restores.clear()
        session.say(after=first.id)
        assert min(restores) > 150 * 512
