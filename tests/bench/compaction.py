"""Compaction and cheap branches on a hybrid model, by the engine's own counter."""

from functools import partial
from itertools import pairwise

from kvchat.sessions.chat.events import MessageFinished
from kvchat.sessions.chat.records import Attachment
from tests.bench.counting import counting_home, tokens_read_in
from tests.bench.report import Row, at_most
from tests.support.chats import FEW, Session, tiny, words
from tests.support.puppet import summarising_model

CONTEXT = 8192
ALTERNATIVES = 4


def run():
    with counting_home() as home:
        yield compaction_after_a_pause(home)
        with Session(home, tiny()) as session:
            session.talk(10, length=200)
            yield message_after_a_side_question(session)
            yield further_alternatives(session)


def read_for(home, work):
    """The tokens that the engine reads during `work`, and its result."""
    before = tokens_read_in(home)
    result = work()
    return tokens_read_in(home) - before, result


def compaction_after_a_pause(home):
    """The model is one that ends its summaries. `prepare` is what the app does in a pause."""
    with Session(home, tiny(model=str(summarising_model()), ctx_size=CONTEXT)) as session:
        chat = session.chat
        chat.on_overflow = lambda overflow: "compact"
        chat.send("done", [Attachment("notes.txt", words(1500))])
        while chat.context_path()[0].role != "summary":
            chat.prepare()
            last = chat.leaf
            text = f"{words(300, len(chat.tree))} done"
            read, reply = read_for(home, partial(chat.send, text))
        summarised = chat.tree[chat.tree.prepared_summary(last.id).parent_id]
    # Each prompt ends where its reply begins, and all replies are equally long.
    turns = last.run.counts.prompt_tokens - summarised.run.counts.prompt_tokens
    wanted = turns + reply.run.counts.new_tokens
    what = "Tokens read at a compaction after a pause, against the turns since and the message"
    detail = f"{read:,} against {wanted:,}; the new history has {reply.run.counts.prompt_tokens:,}"
    return Row(what, read / wanted, f"at most {FEW} more", read <= wanted + FEW, detail)


def message_after_a_side_question(session):
    """With no pause after the side question, so that nothing is put back in the background."""
    chat = session.chat
    chat.ask_aside(words(30))
    read, reply = read_for(session.home, lambda: chat.send(words(30, 1)))
    counts = reply.run.counts
    detail = f"{read} read, of which {counts.new_tokens} are new, of {counts.prompt_tokens:,}"
    what = "Tokens reprocessed by the message after a `/btw`"
    return at_most(what, read - counts.new_tokens, FEW, detail)


def further_alternatives(session):
    session.chat.prepare()
    readings = [tokens_read_in(session.home)]

    def note(event):
        if isinstance(event, MessageFinished):
            readings.append(tokens_read_in(session.home))

    replies = session.chat.alternatives(ALTERNATIVES, listener=note)
    first, *further = (after - before for before, after in pairwise(readings))
    detail = f"{first} for the first, then {further}, of {replies[0].run.counts.prompt_tokens:,}"
    what = "Most tokens read for a further reply of `/alternatives`"
    return at_most(what, max(further), FEW, detail)
