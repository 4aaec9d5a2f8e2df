"""The checkpoint after attachments: another question about them reads only the question."""

import pytest

from kvchat.backend.checkpoints import ledger
from kvchat.backend.checkpoints.store import CheckpointStore
from kvchat.backend.prompt.history import HistoryMessage
from kvchat.backend.prompt.rendering import PromptRenderer
from kvchat.sessions.chat.records import Attachment
from kvchat.sessions.conversation.editing import new_message
from tests.support.chats import FEW, Session, evaluated, tiny, words

FILES = [Attachment("a.txt", words(150, 1)), Attachment("b.txt", words(150, 2))]


def ask(chat, question, files=FILES):
    """A first message, as an edit or in a new chat. Returns the reply."""
    chat.post(question, files, after=None)
    reply = chat.reply(logprobs=True)
    chat.save()
    return reply


def assert_reads_only(question, reply, chat):
    """No more than the same question costs in a chat without attachments."""
    renderer, empty = (
        PromptRenderer(chat.workspace.backend.last_engine(chat.target())),
        chat.history(None),
    )
    alone = renderer.tokens(empty.then(HistoryMessage.of("user", question)))
    framed = len(alone) - len(renderer.boundary(empty))
    assert evaluated(reply) <= framed + FEW, reply.run.counts


@pytest.mark.parametrize("family", ["dense", "hybrid"])
def test_other_questions_after_reading_ahead_a_restart_and_a_deletion(home, family):
    with Session(home, settings := tiny(family)) as session:
        question = f"{words(10, 3)}\n{words(10, 4)}\n{words(3, 5)}"
        session.chat.read_ahead(question, FILES)
        assert session.workspace.cache_stats().checkpoints == 0
        assert_reads_only(question, ask(session.chat, question), session.chat)
        session.restart()
        first, session.chat = session.chat, session.workspace.new_chat(settings)
        reply = ask(session.chat, question := words(20, 4))
        assert_reads_only(question, reply, first)
        assert reply.run.counts.cache_source == "disk"
        assert reply.run.logprobs[0] == pytest.approx(session.cold_logprobs(reply)[0], abs=0.02)
        assert_reads_only(question := words(20, 5), ask(first, question), first)
        session.workspace.delete_chat(first.chat.id)
        session.restart(engine=False)
        assert_reads_only(question := words(20, 6), ask(session.chat, question), session.chat)
        session.workspace.delete_chat(session.chat.chat.id)
    assert CheckpointStore(home, session.workspace.config.cache).stats().checkpoints == 0


def test_warming_makes_it_and_eviction_takes_it_late(home):
    with Session(home, settings := tiny()) as session:
        session.chat.add([new_message(None, "user", words(20, 3), attachments=tuple(FILES))])
        session.write(("assistant", words(20)), ("user", words(20)), ("assistant", words(20)))
        session.chat.warm()
        store = CheckpointStore(home, session.workspace.config.cache)
        with store.index.transaction(write=False) as db:
            (pinned,) = [each for each in ledger.held(db) if each.pinned]
        assert pinned.gap > 300
        other = session.workspace.new_chat(settings)
        assert_reads_only(question := words(20, 4), ask(other, question), other)


def test_an_exact_chat_is_read_as_it_always_was(home):
    with Session(home, tiny(exact=True)) as session:
        ask(session.chat, words(20, 3))
        kinds = session.workspace.backend._cache.store.index.rows("SELECT kind FROM marks")
        assert kinds and ("ATTACHMENTS",) not in kinds
