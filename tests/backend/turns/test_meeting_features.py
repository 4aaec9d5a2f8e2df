"""Cases in which two features meet, each of which works by itself."""

import base64
from dataclasses import replace
from datetime import date

import pytest

from kvchat.backend.cache_policy import CachePolicy
from kvchat.backend.cancel import Cancel
from kvchat.backend.engine.state import RunFolder, running_engine
from kvchat.backend.events import ignore
from kvchat.backend.prompt.history import History, HistoryMessage, PromptOptions
from kvchat.backend.prompt.parts import Picture
from kvchat.backend.replies.request import Outcome, Request, Sampling
from kvchat.backend.slots.connector import QueueHead
from kvchat.backend.slots.pool import resident_contents
from kvchat.backend.slots.queue import Rejoin
from kvchat.backend.turns.runner import TurnRunner
from kvchat.sessions import image_attachment
from tests.support.chats import FEW, Session, exchanges, tiny, words
from tests.support.engines import evaluated_tokens
from tests.support.serving import Served, message
from tests.support.vision import picture, tiny_projector

# Only one token follows the last message.
TERSE = "{% for message in messages %}{{ message.content }}<|im_end|>{% endfor %}"
# Fewer than an image has.
FRAMING = 48


def evaluated_so_far(home):
    engine = running_engine(home)
    return evaluated_tokens(engine.url, engine.key)


def slot_tokens_on_disk(home):
    contents = resident_contents(RunFolder(home.run).slots, running_engine(home).instance)
    return sum(len(each.tokens) for each in contents)


@pytest.mark.parametrize("template", [TERSE, None], ids=["terse", "rewriting"])
def test_a_prompt_that_ends_in_an_image_is_read_once(home, template):
    address = f"data:image/png;base64,{base64.b64encode(picture()).decode()}"
    image = {"type": "image_url", "image_url": {"url": address}}
    question = message("user", [{"type": "text", "text": words(300)}, image])
    with Served(home, tiny(template=template, mmproj=str(tiny_projector("hybrid")))) as served:
        length = served.say(messages := [question])["prompt_tokens"]
        assert served.checkpoints()
        assert evaluated_so_far(home) < length + FRAMING
        assert served.say(messages, "And?")["reprocessed_tokens"] <= FEW


def test_a_reply_to_an_image_is_continued_from_the_slot(home):
    image = Picture.of(image_attachment("a.png", picture()).image)
    history = History((HistoryMessage.of("user", words(300), image),), PromptOptions(date.today()))
    with Session(home, tiny(template=TERSE, mmproj=str(tiny_projector("hybrid")))) as session:
        runner, target = session.workspace.backend.runner("owner"), session.chat.target()
        request = Request(history, CachePolicy("owner"), Sampling(1, 12), ignore, Cancel())
        runner.reply(target, request)
        reply = HistoryMessage.of("assistant", "".join(request.outcome.text))
        rest = replace(request, history=history.then(reply), outcome=Outcome(), evaluated=[])
        runner.reply(target, rest)
        assert rest.outcome.counts.reused_tokens >= 300


def test_a_deleted_chat_leaves_the_record_of_a_slot_that_another_chat_took_over(home):
    with Session(home, tiny("dense")) as short, Session(home, tiny("dense")) as long:
        short.write(*exchanges(2))
        short.chat.prepare()
        length = slot_tokens_on_disk(home)
        long.write(*exchanges(4))
        long.chat.prepare()
        # The slot holds all of the short chat already, so nothing is read or cut off.
        short.chat.prepare()
        assert slot_tokens_on_disk(home) > length
        long.workspace.delete_chat(long.chat.chat.id)
    assert slot_tokens_on_disk(home) <= length


def test_a_chat_that_stores_nothing_keeps_its_slot_between_a_replys_shares(home, monkeypatch):
    monkeypatch.setenv("KVCHAT_ENGINE_SLOTS", "2")
    with Session(home, settings := tiny(ctx_size=1024, max_tokens=300)) as session:
        session.chat.start_engine()
        before = evaluated_so_far(home)
        run = session.workspace.temporary_chat(settings).send(words(300)).run
        assert run.completion_tokens == 300
        # A hybrid model reads the first share back, as it does in any chat.
        assert evaluated_so_far(home) - before <= run.counts.prompt_tokens + run.completion_tokens
        assert slot_tokens_on_disk(home) == 0


def test_a_reply_that_queues_again_between_its_shares_is_saved_once(home, monkeypatch):
    monkeypatch.setenv("KVCHAT_ENGINE_SLOTS", "2")
    take_slot, start_saving = QueueHead.take_slot, TurnRunner._start_saving
    losses, saved = [None, Rejoin], []

    def lose_the_place_once(head, *arguments):
        if losses and (error := losses.pop(0)):
            raise error
        return take_slot(head, *arguments)

    def note_save(runner, save):
        saved.append(save.job.history.messages[-1].text)
        start_saving(runner, save)

    monkeypatch.setattr(QueueHead, "take_slot", lose_the_place_once)
    monkeypatch.setattr(TurnRunner, "_start_saving", note_save)
    with Session(home, tiny(ctx_size=1024, max_tokens=300)) as session:
        reply = session.chat.send("Hello")
        assert not losses and saved == [reply.text]
