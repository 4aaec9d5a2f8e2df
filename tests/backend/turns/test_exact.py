"""Exact mode: the same bits whether the cache is live, restored or gone."""

import random

import pytest

from kvchat.backend.errors import Cancelled
from kvchat.backend.events import Reading
from tests.support.chats import (
    FAMILIES_AND_GENERATIONS,
    Session,
    assert_instant,
    evaluated,
    stop_after,
    tiny,
    words,
)
from tests.support.models import FAMILIES


def rebuilt(session, reply):
    """The reply again, from an empty cache and a new engine's slot."""
    session.restart()
    session.workspace.clear_cache()
    again = session.chat.retry(reply.id, logprobs=True)
    assert again.run.counts.reused_tokens == 0
    return again


@pytest.mark.parametrize(("family", "generation"), FAMILIES_AND_GENERATIONS)
def test_live_restored_and_rebuilt_replies_are_identical(home, family, generation):
    with Session(home, tiny(family, generation, exact=True, system=words(20))) as session:
        live = session.talk(4, length=90)[-1]
        assert_instant(live)
        session.restart()
        restored = session.chat.retry(logprobs=True)
        # An exact chat reads a retried message again, and nothing before it.
        assert restored.run.counts.cache_source == "disk" and evaluated(restored) == evaluated(live)
        for other in (restored, rebuilt(session, live)):
            assert (other.text, other.run.logprobs) == (live.text, live.run.logprobs)


@pytest.mark.parametrize("family", FAMILIES)
def test_random_use_never_changes_a_reply(home, monkeypatch, family):
    chance, replies = random.Random(family), []
    actions = ["send"] * 5 + ["branch", "retry", "cancel", "abort", "restart"] * 2
    # So small that saving one checkpoint evicts others.
    monkeypatch.setenv("KVCHAT_CACHE_BUDGET", "2MB")
    with Session(home, tiny(family, exact=True, seed=None)) as session:
        replies.append(session.say())
        for step, action in enumerate(chance.sample(actions, len(actions))):
            chat = session.chat
            text = words(chance.choice([3, 40, 150]), step)
            if action == "send":
                chat.post(text)
                replies.append(chat.reply(logprobs=True))
            elif action == "branch":
                replies.append(session.say(text, after=chance.choice(replies).id))
            elif action == "retry":
                replies.append(chat.retry(chance.choice(replies).id, logprobs=True))
            elif action == "cancel":
                replies.append(session.say(text, listener=stop_after(chat, 3)))
            elif action == "abort":
                with pytest.raises(Cancelled):
                    chat.send(text, listener=lambda e, c=chat: isinstance(e, Reading) and c.stop())
            else:
                session.restart()
            if chance.random() < 0.5:
                session.chat.prepare()
        assert {reply.run.counts.cache_source for reply in replies} >= {"disk", "none"}
        for reply in replies:
            session.chat.configure(seed=reply.run.seed)
            cold = session.cold_logprobs(reply)
            assert cold[: len(reply.run.logprobs)] == reply.run.logprobs
            assert session.chat.tree.children(reply.parent_id)[-1].text.startswith(reply.text)
