"""One engine for many chats and terminals."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from threading import Event

import pytest

from kvchat.backend.checkpoints.store import CheckpointStore
from kvchat.backend.engine.state import running_engine
from kvchat.backend.events import Background, Delta, SaveState, Waiting
from kvchat.backend.slots.checkpoints import SlotCheckpoints
from tests.support.chats import Session, assert_instant, exchanges, tiny, words
from tests.support.engines import GENERATIONS
from tests.support.models import tiny_model

WAITING = Waiting.on("the engine, in use by other work in this process")


def sessions(stack, home, count, settings):
    return [stack.enter_context(Session(home, settings)) for _ in range(count)]


def held_open(session, pool):
    """Start a reply that stays in progress until the returned event is set."""
    streaming, go_on = Event(), Event()

    def listener(event):
        if isinstance(event, Delta):
            streaming.set()
            go_on.wait(60)

    reply = pool.submit(session.say, listener=listener)
    assert streaming.wait(60)
    return reply, go_on


@pytest.mark.parametrize("generation", GENERATIONS)
def test_resident_chats_switch_without_a_restore(home, monkeypatch, generation):
    monkeypatch.setenv("KVCHAT_ENGINE_SLOTS", "3")
    with ExitStack() as stack:
        chats = sessions(stack, home, 3, tiny("hybrid", generation))
        for number, chat in enumerate(chats):
            chat.say(words(60, number))
        for chat in chats * 2:
            assert_instant(chat.say(), "memory")


def test_more_chats_than_slots_take_turns_through_checkpoints(home):
    with ExitStack() as stack:
        chats = sessions(stack, home, 3, tiny())
        for number, chat in enumerate(chats):
            chat.say(words(60, number))
        for chat in chats * 2:
            assert_instant(chat.say(), "disk")


def test_two_slots_generate_at_once(home, monkeypatch):
    monkeypatch.setenv("KVCHAT_ENGINE_SLOTS", "2")
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        first, second = sessions(stack, home, 2, tiny())
        slow, go_on = held_open(first, pool)
        assert second.say().status == "done" and not slow.done()
        go_on.set()
        assert slow.result().status == "done"


@pytest.mark.parametrize("generation", GENERATIONS)
@pytest.mark.parametrize("family", ["dense", "hybrid"])
def test_four_long_chats_in_a_pool_too_small_for_them(home, monkeypatch, family, generation):
    monkeypatch.setenv("KVCHAT_ENGINE_SLOTS", "4")
    monkeypatch.setenv("KVCHAT_ENGINE_SPECULATION", "ngram")

    def talk(numbered):
        number, chat = numbered
        return [chat.say(words(length, number)) for length in (600, 20)]

    with ExitStack() as stack, ThreadPoolExecutor(4) as pool:
        chats = sessions(stack, home, 4, tiny(family, generation, ctx_size=2048, max_tokens=150))
        for first, second in pool.map(talk, enumerate(chats)):
            assert first.run.completion_tokens == second.run.completion_tokens == 150
            assert_instant(second)


def test_a_reply_longer_than_its_share_of_the_pool_is_not_cut_off(home, monkeypatch):
    monkeypatch.setenv("KVCHAT_ENGINE_SLOTS", "4")
    with Session(home, tiny(ctx_size=2048, max_tokens=700)) as session:
        reply = session.say()
        assert reply.run.completion_tokens == len(reply.text.split()) == 700
        assert_instant(session.say())


@pytest.mark.parametrize("generation", GENERATIONS)
@pytest.mark.parametrize("speculation", ["ngram", "draft"])
def test_speculation_reports_its_drafts_and_survives_a_restart(
    home, monkeypatch, speculation, generation
):
    monkeypatch.setenv("KVCHAT_ENGINE_SPECULATION", speculation)
    monkeypatch.setenv("KVCHAT_ENGINE_DRAFT_MODEL", str(tiny_model("dense")))
    with Session(home, tiny("dense", generation, max_tokens=400, temperature=0)) as session:
        run = session.chat.send(words(30)).run
        assert 0 < run.accepted_tokens <= run.drafted_tokens
        session.restart()
        assert_instant(session.chat.send(words(30, 1)), "disk")


def test_asking_for_another_model_waits_for_the_reply_in_progress(home):
    with (
        Session(home, tiny(max_tokens=100)) as first,
        Session(home, tiny("dense")) as second,
        ThreadPoolExecutor() as pool,
    ):
        slow, go_on = held_open(first, pool)
        other = second.say(listener=lambda event: event == WAITING and go_on.set())
        assert go_on.is_set()
        assert slow.result().run.completion_tokens == 100
        assert other.run.model == "dense" and "dense" in running_engine(home).model
        assert_instant(first.say(), "disk")


def test_sending_pre_empts_warming_and_keeps_its_progress(home):
    with Session(home, tiny()) as session, ThreadPoolExecutor() as pool:
        session.write(*exchanges(8, 150))
        halfway, sending, reached = Event(), Event(), []

        def listener(event):
            if isinstance(event, Background) and event.position > event.total // 2:
                reached.append(event.position)
                halfway.set()
                sending.wait(60)

        warming = pool.submit(session.chat.prepare, listener)
        assert halfway.wait(60)
        reply = pool.submit(session.chat.send, "the dog")
        while not session.chat.busy:
            sending.wait(0.01)
        sending.set()
        counts = reply.result().run.counts
        warming.result()
        assert counts.reused_tokens == reached[0] > 1000 and counts.reprocessed_tokens > 1000


def test_warming_gives_way_to_another_terminal(home):
    with Session(home, tiny()) as warmer, Session(home, tiny()) as user:
        warmer.write(*exchanges(8, 150))
        waits, order = Event(), []
        with ThreadPoolExecutor() as pool:

            def listener(event):
                if isinstance(event, Background) and not order:
                    order.append("warming")
                    pool.submit(user.say, listener=watch)
                    waits.wait(60)

            def watch(event):
                waits.set() if event == WAITING else None
                order.append("reply") if isinstance(event, Delta) else None

            tally = warmer.chat.warm(listener)
            order.append("warm")
        assert order[-1] == "warm" and "reply" in order
        assert tally.problem is None and tally.evaluated < 1.2 * tally.tokens


def test_background_work_can_be_turned_off(home, monkeypatch):
    monkeypatch.setenv("KVCHAT_CACHE_BACKGROUND", "off")
    with Session(home, tiny()) as session:
        session.write(*exchanges(3))
        session.chat.prepare()
        session.chat.read_ahead(words(500))
        assert session.say().run.counts.reused_tokens == 0
        session.restart()
        assert_instant(session.say(), "disk")


@pytest.mark.parametrize("leaving", ["another chat", "another model", "quitting"])
def test_a_slow_dense_save_waits_for_a_pause_but_is_not_lost(home, monkeypatch, leaving):
    monkeypatch.setattr(SlotCheckpoints, "write_seconds", lambda self, tokens: 60)
    with Session(home, tiny("dense")) as session:
        session.chat.send(words(30))
        states = []

        def listener(event):
            if isinstance(event, SaveState):
                states.append(event.state)
                session.chat.stop()

        session.chat.prepare(listener)
        assert states == ["unsaved"] and session.workspace.cache_stats().checkpoints == 0
        if leaving != "quitting":
            family = "dense" if leaving == "another chat" else "hybrid"
            session.workspace.new_chat(tiny(family)).send(words(30, 1))
        session.restart()
        assert_instant(session.chat.send("the dog"), "disk")


def test_a_send_in_another_chat_does_not_wait_for_packing(home, monkeypatch):
    packing, replied, add_file = Event(), Event(), CheckpointStore.add_file

    def held_up(*arguments):
        packing.set()
        replied.wait(60)
        add_file(*arguments)

    monkeypatch.setattr(CheckpointStore, "add_file", held_up)
    with Session(home, tiny()) as session, ThreadPoolExecutor() as pool:
        session.chat.send(words(30))
        saving = pool.submit(session.chat.save)
        assert packing.wait(60)
        session.workspace.new_chat(tiny()).send(words(30, 1))
        assert not saving.done()
        replied.set()
