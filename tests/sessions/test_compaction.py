"""Making room: what is carried over, what is refused, and the summary that is ready in advance."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from kvchat.backend.engine.state import RunFolder, running_engine
from kvchat.backend.errors import KvchatError
from kvchat.backend.events import Delta, Notice, Status
from kvchat.backend.slots.queue import Queue
from kvchat.sessions.chat.records import Attachment, new_id
from kvchat.sessions.conversation import shortening
from kvchat.sessions.conversation.editing import ACTIVE, new_message
from kvchat.sessions.settings.chat_settings import ChatSettings
from kvchat.sessions.workspace import Workspace
from tests.support.chats import FEW, Session, assert_instant, tiny, words
from tests.support.engines import evaluated_tokens, wait_until
from tests.support.puppet import SUMMARY, summarising_model
from tests.support.scripted import ScriptedServer

CONTEXT = 4096


@pytest.fixture
def server():
    with ScriptedServer() as running:
        yield running


@pytest.fixture
def chat(home, server):
    with Workspace(home) as workspace:
        yield workspace.new_chat(ChatSettings(url=server.url, ctx_size=CONTEXT))


def write_turn(chat, text, *attachments):
    question = new_message(chat.resolve(ACTIVE), "user", text, attachments=attachments)
    chat.add([question, new_message(question.id, "assistant", "I see.")])


def prompt_of(server):
    return "\n".join(text for _, text in server.last_prompt)


@pytest.mark.parametrize("way", ["compact", "keep_latest"])
def test_attachments_are_carried_over_in_their_latest_version_or_named(chat, server, way):
    large = Attachment("large.txt", "long " * 1600)
    write_turn(chat, "Read these", Attachment("a.txt", "first"), Attachment("b.txt", "bee"), large)
    for turn in range(3):
        write_turn(chat, words(40, turn))
    update = Attachment("a.txt", "-first\n+second", change="diff", whole_text="second")
    write_turn(chat, "And now?", update, Attachment("b.txt", "", change="deletion"))
    for _ in range(2):
        write_turn(chat, words(60))
        events = []
        getattr(chat, way)(events.append)
        chat.send("Go on")
        prompt = prompt_of(server)
        assert prompt.count("<file") == 1 and '<file name="a.txt">\nsecond\n</file>' in prompt
        assert "<diff" not in prompt and "b.txt" not in prompt and prompt.count("large.txt") == 1
        assert "large.txt" in [each for each in events if isinstance(each, Notice)][-1].text


@pytest.mark.parametrize("flaw", ["cut off", "longer"])
def test_a_bad_summary_is_refused_and_instructions_steer_the_next(chat, server, flaw):
    for turn in range(4):
        write_turn(chat, words(20, turn))
    if flaw == "longer":
        server.say(words(300))
    else:
        server.say("We spoke of")
        server.finish_reason = "length"
    with pytest.raises(KvchatError, match=flaw):
        chat.compact()
    assert len(chat.tree) == 8
    server.finish_reason = "stop"
    chat.compact(instructions="Keep every {date}.")
    assert "Keep every {date}." in server.last_prompt[-1][1] and chat.leaf.role == "summary"


def test_keeping_the_latest_turns_makes_room_that_lasts(chat):
    overflows = []
    chat.on_overflow = lambda overflow: overflows.append(turn) or "latest"
    for turn in range(30):
        chat.send(words(300, turn))
    # About 15 such turns fill the context, and keeping half of it would leave room for 7.
    assert len(overflows) == 2 and overflows[1] - overflows[0] >= 0.7 * overflows[0], overflows


def test_nothing_is_prepared_on_a_server(chat, server):
    write_turn(chat, "word " * 2000)
    write_turn(chat, "word " * 700)
    chat.prepare()
    assert not server.requests and len(chat.tree) == 4


def test_a_summary_is_ready_before_the_context_is_full(home):
    def say(length=150, **options):
        return chat.send(f"{words(length, len(chat.tree))} done", **options)

    def tokens_read():
        engine = running_engine(home)
        return evaluated_tokens(engine.url, engine.key)

    def allow_background(allowed):
        config = session.workspace.config
        session.workspace.config = replace(config, cache=replace(config.cache, background=allowed))

    def send_meanwhile(event):
        if isinstance(event, Status) and "preparing a summary" in event.text:
            chat.stop()

    with Session(home, tiny(model=str(summarising_model()), ctx_size=2048)) as session:
        chat = session.chat
        reply = say(attachments=[Attachment("notes.txt", words(200))])
        while reply.run.counts.prompt_tokens < 0.8 * 2048:
            chat.prepare()
            assert chat.tree.prepared_summary(reply.id) is None
            reply = say()
        allow_background(False)
        chat.prepare()
        allow_background(True)
        chat.prepare(send_meanwhile)
        assert chat.tree.prepared_summary(reply.id) is None

        chat.prepare()
        assert chat.leaf == reply and chat.tree.prepared_summary(reply.id).text == SUMMARY
        since = say(40)
        # This template leaves past reasoning out, so however long it is, it takes no room.
        chat.add([since := replace(since, id=new_id(), reasoning=words(1500))])
        assert_instant(since, "disk")
        chat.prepare()
        before = tokens_read()
        chat.prepare()
        assert tokens_read() == before
        assert chat.shortening_costs(2048)["compact"].tokens < 150

        session.restart()
        chat = session.chat
        chat.prepare()
        chat.on_overflow = lambda overflow: "compact"
        before = tokens_read()
        last = say(450)
        turn_since = since.run.counts.new_tokens + since.run.completion_tokens
        assert tokens_read() - before <= turn_since + last.run.counts.new_tokens + 2 * FEW
        seen = chat.context_path()
        assert [each.name for each in seen[0].attachments] == ["notes.txt"] and since in seen
        assert last.run.counts.prompt_tokens < 0.7 * 2048

        # A summary from a smaller context is replaced once the larger one is nearly full.
        while not (early := chat.tree.prepared_summary(chat.leaf.id)):
            say(300)
            chat.prepare()
        chat.configure(ctx_size=8192)
        reply = say(5000)
        chat.prepare()
        assert chat.tree.prepared_summary(reply.id).parent_id == reply.id != early.parent_id


def test_a_summary_that_is_being_written_gives_way_to_any_message(home, monkeypatch):
    """The tiny model would write all 256 tokens. At the first of them, a message is sent."""
    generate, written, sent = shortening.generate, [], []

    def held_up(backend, request, listener, cancel):
        def send_meanwhile(event):
            if isinstance(event, Delta):
                written.append(event)
                if len(written) == 1:
                    sent.append(pool.submit(sender.send, "Hello"))
                    wait_until(lambda: cancel.asked or Queue(RunFolder(home.run).pool).has_user())

        return generate(backend, request, send_meanwhile, cancel)

    monkeypatch.setattr(shortening, "generate", held_up)
    settings = tiny(ctx_size=2048)
    with Session(home, settings) as session, Workspace(home) as other, ThreadPoolExecutor() as pool:
        chat = session.chat
        chat.send(words(1400))
        chat.send(words(250, 1))
        for sender in (other.new_chat(settings), chat):  # noqa: B007
            written.clear()
            chat.prepare()
            assert_instant(sent.pop().result())
            assert len(written) <= 2
