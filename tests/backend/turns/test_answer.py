"""Ending the reasoning early, on the real engine with a model that would think for ever."""

import json

from kvchat.backend.engine import fit
from kvchat.backend.events import Delta, Notice
from kvchat.sessions.settings.chat_settings import ChatSettings
from tests.support.chats import Session, assert_instant, tiny, words
from tests.support.hosted import HostedServer, reply
from tests.support.in_process import run
from tests.support.puppet import ANSWER, pondering_model


def answering_after(chat, pieces, events):
    def listener(event):
        events.append(event)
        if isinstance(event, Delta) and sum(isinstance(e, Delta) for e in events) == pieces:
            chat.end_reasoning()

    return listener


def notices(events):
    return [event.text for event in events if isinstance(event, Notice)]


def test_the_answer_comes_on_request_or_after_the_budget_and_nothing_is_read_again(home):
    model = str(pondering_model())
    with Session(home, tiny(model=model, max_tokens=4000, temperature=0)) as session:
        chat, events = session.chat, []
        answer = session.say("Why?", listener=answering_after(chat, 5, events))
        assert (answer.text, answer.run.finish_reason) == (ANSWER, "stop")
        assert answer.reasoning.count("Hmm") >= 5 and not notices(events)
        chat.configure(thinking_budget=0)
        assert_instant(session.say("And?"))
        assert (chat.leaf.reasoning, chat.leaf.text) == ("", ANSWER)

        flags = ("-m", model, "--ctx-size", 8192, "--thinking-budget", 20, "--json")
        result = json.loads(run("ask", *flags, "So?").stdout)
        assert (result["text"], result["reasoning"].count("Hmm")) == (ANSWER, 20)
        assert session.workspace.open_chat(result["chat_id"]).replay()[0].identical


def test_the_budget_holds_while_the_context_grows_under_the_reasoning(home, monkeypatch):
    monkeypatch.setattr(fit, "LARGEST_DEFAULT_CONTEXT", 1024)
    model = str(pondering_model())
    settings = tiny(model=model, ctx_size=None, max_tokens=900, thinking_budget=500, temperature=0)
    with Session(home, settings) as session:
        events = []
        answer = session.say(words(650), listener=events.append)
    assert (answer.text, answer.reasoning.count("Hmm"), notices(events)) == (ANSWER, 500, [])


def test_a_server_that_cannot_end_the_reasoning_says_so(home):
    thoughts, events = [{"reasoning_content": "Hmm. "}] * 3, []
    with (
        HostedServer(lambda body: reply(*thoughts, {"content": "So."})) as server,
        Session(home, ChatSettings(url=server.url, thinking_budget=1)) as session,
    ):
        answer = session.chat.send("Why?", listener=answering_after(session.chat, 1, events))
    assert answer.text == "So."
    early, budget = notices(events)
    assert "cannot end a model's reasoning early" in early and "does nothing" in budget
    assert not any("budget" in name for name in server.bodies[0])
