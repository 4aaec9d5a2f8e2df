"""A chat that outgrows its first context: in a pause, with one message, and within a reply."""

from unittest import mock

from kvchat.backend.engine import fit
from kvchat.backend.engine.state import running_engine
from kvchat.backend.events import Delta
from kvchat.sessions import ChatSettings
from tests.bench.harness import fresh_home, question
from tests.bench.report import at_most
from tests.support.chats import FEW, Session, words
from tests.support.engines import evaluated_tokens
from tests.support.models import tiny_model

# A count of tokens does not depend on the size, and 32,768 takes a CPU minutes to read.
SMALL_FIRST_CONTEXT = 4096
# The reply begins this far from the end of the context, and is twice as long.
_ROOM_FOR_REPLY = 350


def run():
    settings = ChatSettings(model=str(tiny_model("hybrid")), max_tokens=12, temperature=0)
    with (
        mock.patch.object(fit, "LARGEST_DEFAULT_CONTEXT", SMALL_FIRST_CONTEXT),
        fresh_home() as home,
        Session(home, settings) as session,
    ):
        for way, again, first, grown in outgrow(session):
            what = f"Tokens reprocessed when a chat outgrows its first context {way}, against {FEW}"
            assert grown > first, f"the context did not grow {way}"
            yield at_most(what, again / FEW, 1, f"{again}; hybrid, from {first:,} to {grown:,}")


def outgrow(session):
    """For each way: its name, the tokens read again, and the context before and after."""
    session.chat.start_engine()
    first = _context(session)
    start = session.say(words(first * 7 // 10))
    left = first - start.run.counts.prompt_tokens - start.run.completion_tokens

    def begin_again():
        session.chat.select(start.id)
        session.restart()
        session.chat.prepare()
        assert _context(session) == first

    session.say(words(left // 2))
    grown = _context(session)
    yield "in a pause", session.say(question(0)).run.counts.reprocessed_tokens, first, grown

    begin_again()
    reply = session.say(words(left + 100, 1))
    yield "with one message", reply.run.counts.reprocessed_tokens, first, _context(session)

    begin_again()
    session.chat.configure(max_tokens=2 * _ROOM_FOR_REPLY)
    # A reply reports only the counts of its start, so the new engine is asked what it has read.
    session.restart()
    session.chat.start_engine()
    at_start, later = _evaluated(session), []

    def listener(event):
        if isinstance(event, Delta) and not later and _context(session) > first:
            later.append(_evaluated(session))

    reply = session.chat.send(words(left - _ROOM_FOR_REPLY, 2), listener=listener)
    assert reply.run.completion_tokens == 2 * _ROOM_FOR_REPLY and later, "the reply was cut off"
    yield "within a reply", later[0] - at_start, first, _context(session)


def _context(session):
    return running_engine(session.home).facts.context_size


def _evaluated(session):
    engine = running_engine(session.home)
    return evaluated_tokens(engine.url, engine.key)
