"""The start of a served prompt stays as it was read, whatever the client does to it."""

from dataclasses import replace
from datetime import date

import pytest

from kvchat.backend.events import Notice
from kvchat.backend.serve.answerer import Answerer
from kvchat.backend.serve.dates import backdated
from kvchat.backend.serve.parsing import ClientHints, Defaults, Errand
from tests.support.chats import FEW, tiny, words
from tests.support.engines import wait_until
from tests.support.puppet import tool_template
from tests.support.serving import Served, message

TOOLS = [{"type": "function", "function": {"name": "look", "description": words(100, 9)}}]


@pytest.mark.parametrize(
    ("before", "now"),
    [
        ("Tue Dec 09 2031", "Thu Jan 01 2032"),
        ("2031-12-09T", "2032-01-01T"),
        ("Tuesday, December 9th, 2031", "Thursday, January 1st, 2032"),
        ("9 Dec 2031 (Tuesday)", "1 Jan 2032 (Thursday)"),
        ("12/9/2031", "1/1/2032"),
        ("09.12.2031", "01.01.2032"),
        ("2031-12-09, due 2032-01-01", "2032-01-01, due 2032-01-01"),
    ],
)
def test_a_date_is_put_back_in_its_own_spelling(before, now):
    assert f"On {before}." in backdated(f"On {now}.", date(2032, 1, 1), date(2031, 12, 9))


def test_a_new_date_and_a_summary_reuse_the_conversation(home, monkeypatch):
    def say(day, text, chat=None, extra="", **body):
        chat = messages if chat is None else chat
        monkeypatch.setattr(Defaults, "today", lambda self: date(2031, 5, day))
        chat[0] = message("system", f"Today is 2031-05-{day:02}. {words(200)}{extra}")
        served.backend.finish_saves()
        return served.say(chat, text, **{"tools": TOOLS} | body)

    def prompt():
        served.backend.finish_saves()
        latest = max(answerers[-1].conversations._known.values(), key=lambda each: each.used_at)
        return [latest.answered.system, *(each.text for each in latest.answered.messages)]

    def answer(self, asked, *more):
        answerers.append(self)
        return unhinted(self, replace(asked, hints=hints), *more)

    messages, heard, answerers, hints = [None], [], [], ClientHints("first")
    unhinted = Answerer.answer
    monkeypatch.setattr(Answerer, "answer", answer)
    with Served(home, tiny(template=tool_template())) as served:
        served.listener = heard.append
        say(6, words(80, 1))
        counts = say(7, words(80, 2))
        assert counts["reprocessed_tokens"] <= FEW and counts["reused_tokens"] > 380
        assert any("2031-05-06 to 2031-05-07" in e.text for e in heard if isinstance(e, Notice))

        served.restart()
        hints = ClientHints("a fork")
        assert say(7, words(20, 3))["reprocessed_tokens"] <= FEW
        hints = ClientHints()
        assert say(9, words(20, 4))["reprocessed_tokens"] <= FEW
        dated = [(number, text) for number, text in enumerate(prompt()) if "2031" in text]
        assert [number for number, _ in dated] == [0, 3, 7]
        assert all(f"2031-05-0{day}" in text for day, (_, text) in zip("679", dated, strict=True))

        served.restart()
        count = served.checkpoints()
        hints = ClientHints("a fork", errand=Errand.SUMMARY)
        counts = say(9, words(20, 5), messages[:], tools=None)
        assert counts["reprocessed_tokens"] <= FEW and counts["reused_tokens"] > 500
        assert served.checkpoints() == count
        # Of a title or another errand, only the instructions are kept.
        hints = ClientHints("new", errand=Errand.TITLE)
        served.say([message("system", words(500, 6))], "A title")
        hints = ClientHints("a fork")
        served.say([message("system", words(500, 7))], "An errand")
        hints = ClientHints("newer", errand=Errand.TITLE)
        assert served.say([message("system", words(500, 6))], "Another")["reused_tokens"] >= 500
        wait_until(lambda: len(served.finished) == 8)
        assert all(each.is_side for each in served.finished[4:])
        assert served.checkpoints() == count + 2

        # Any other change reaches the model as it was sent.
        hints = ClientHints()
        assert "system prompt" in say(10, "Go on", extra=" Be brief.")["miss_reason"]
        assert prompt()[0] == messages[0]["content"] and "2031" not in "".join(prompt()[1:])

        system = message("system", words(200, 20))
        served.say([system, message("assistant", words(30, 21))], words(20, 22))
        counts = served.say([system, message("assistant", words(30, 23))], words(20, 24))
        assert counts["reused_tokens"] >= 200
