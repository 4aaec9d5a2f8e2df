"""The counts that kvchat claims, against the server's own counter and against cold runs."""

import random

import pytest

from kvchat.backend.engine.state import running_engine
from kvchat.backend.errors import Cancelled
from kvchat.backend.events import Background, Reading
from kvchat.backend.slots import partial_restore
from kvchat.backend.slots.slot import Slot
from kvchat.backend.turns import runner
from tests.support.chats import Session, evaluated, exchanges, on_server, stop_after, tiny, words
from tests.support.engines import GENERATIONS, KEY, UserServer, evaluated_tokens
from tests.support.models import FAMILIES, tiny_model


@pytest.fixture(autouse=True)
def saving_starts_only_when_awaited(monkeypatch):
    """So that the counter moves only during the calls that are measured."""
    monkeypatch.setattr(runner, "BACK_TO_BACK_SECONDS", 600)


def counter(session):
    session.chat.start_engine()
    state = running_engine(session.home)
    return lambda: evaluated_tokens(state.url, state.key)


@pytest.mark.parametrize("generation", GENERATIONS)
def test_sends_with_no_save_between_them_count_all_that_was_read(home, generation):
    with Session(home, tiny("hybrid", generation)) as session:
        total = counter(session)
        for number, length in enumerate([10, 10, 10, 10, 300, 10]):
            before = total()
            reply = session.chat.send(words(length, number))
            # Each restore begins with a request of two tokens.
            assert total() - before - evaluated(reply) in (0, 2)
            if number:
                assert reply.run.counts.miss_reason == "the last reply had not been read back yet"


def test_warming_that_was_stopped_is_not_charged_to_the_next_message(home):
    with Session(home, tiny()) as session:
        session.write(*exchanges(4, 150))
        reached = []

        def listener(event):
            if isinstance(event, Background) and event.position > 400:
                reached.append(event.position)
                session.chat.stop()

        session.chat.prepare(listener)
        assert session.chat.send("the dog").run.counts.reused_tokens == reached[-1]


def test_an_attempt_that_is_given_up_for_a_checkpoint_is_counted(home, tmp_path, monkeypatch):
    monkeypatch.setenv("KVCHAT_API_KEY", KEY)
    flags = ("--batch-size", 64, "--cache-ram", 0)
    with (
        UserServer("new", tiny_model("hybrid"), tmp_path / "slots", *flags) as server,
        Session(home, on_server(server, seed=1), server) as session,
    ):
        session.talk(2, length=2000)
        reserve = Slot.reserve

        def taken_unnoticed(slot, cells):
            reserve(slot, cells)
            server.post("/completion", prompt=words(20, 9), n_predict=1, id_slot=0)

        with monkeypatch.context() as patch:
            patch.setattr(Slot, "reserve", taken_unnoticed)
            reply = session.chat.send("the dog")
        counts = reply.run.counts
        assert counts.cache_source == "disk" and 64 <= counts.reprocessed_tokens <= 3 * 64
        assert counts.miss_reason == "the engine no longer held the chat"


@pytest.mark.parametrize(
    ("family", "generation"), [*((each, "new") for each in FAMILIES), ("hybrid", "old")]
)
def test_a_random_walk_agrees_with_cold_runs_and_with_the_counter(
    home, monkeypatch, family, generation
):
    """The tiny models have F32 weights, on which other batches barely move a log-probability."""
    chance, replies = random.Random(f"{family} {generation}"), []
    actions = ["send"] * 4 + ["branch"] * 2 + ["retry", "stop", "abort", "paste", "restart"]
    actions += ["go back"] * 3
    partial_restores, restore_partly = [], Slot.restore_partly
    monkeypatch.setattr(partial_restore, "_LEAST_ROW_SHARE", 0.1)
    monkeypatch.setattr(
        Slot, "restore_partly", lambda *given: partial_restores.append(restore_partly(*given))
    )
    with Session(home, tiny(family, generation, max_tokens=6)) as session:
        replies.append(session.say())
        total = counter(session)
        for step in range(24):
            chat, action = session.chat, chance.choice(actions)
            text = words(chance.choice([3, 40, 150]), step)
            if action == "restart":
                session.restart()
                total = counter(session)
            elif action == "abort":
                with pytest.raises(Cancelled):
                    chat.send(text, listener=lambda e, c=chat: isinstance(e, Reading) and c.stop())
                chat.select(replies[-1].id)
                chat.prepare()
            elif action == "stop":
                replies.append(session.say(text, listener=stop_after(chat, 2)))
            else:
                if action == "paste":
                    chat.read_ahead(text)
                if action == "branch":
                    chat.select(chance.choice(replies).id)
                    chat.save()
                if action == "go back":
                    earlier = [each for each in chat.path()[:-1] if each.role == "assistant"]
                    chat.select(chance.choice(earlier or replies).id)
                    chat.save()
                before = total()
                if action == "retry":
                    replies.append(chat.retry(logprobs=True))
                else:
                    chat.post(text)
                    replies.append(chat.reply(logprobs=True))
                # Clearing a slot reads two tokens, and so does the probe of partial restores.
                assert total() - before - evaluated(replies[-1]) in (0, 2, 4), (step, action)
                if chance.random() < 0.6:
                    chat.prepare()
        assert {reply.run.counts.cache_source for reply in replies} >= {"disk", "memory"}
        assert (len(partial_restores) > 2) == (family in ("hybrid", "sliding"))
        for reply in replies:
            cold = session.cold_logprobs(reply)
            assert reply.run.logprobs[0] == pytest.approx(cold[0], abs=0.02)
