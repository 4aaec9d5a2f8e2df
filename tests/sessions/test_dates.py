"""A chat's prompt opens with its first day, and a later day is told with the next message."""

from datetime import date, timedelta

import pytest

from kvchat.backend.prompt.rendering import PromptRenderer
from kvchat.sessions.conversation import editing
from kvchat.sessions.errors import InputError
from kvchat.sessions.exchange.importers.native import from_document, to_document
from kvchat.sessions.settings.chat_settings import ChatSettings
from kvchat.sessions.workspace import Workspace
from tests.support.chats import Session, assert_instant, tiny
from tests.support.models import REWRITING

# As Mistral's does, it prints the date only in a system prompt of its own.
DATED = (
    "{% if messages[0].role != 'system' %}Today is {{ strftime_now('%Y-%m-%d') }}.\n{% endif %}"
    + REWRITING
)


@pytest.fixture
def wait_days(monkeypatch):
    """Moves the calendar on from the real day, and returns the new date."""

    def wait(days):
        later = date.today() + timedelta(days)
        monkeypatch.setattr(editing, "date", type("Calendar", (), {"today": lambda: later}))
        return later.isoformat()

    return wait


def prompt(chat):
    engine = chat.workspace.backend.last_engine(chat.target())
    history = chat.history(chat.leaf.parent_id)
    return PromptRenderer(engine).text_and_token_ends(history)[0].decode()


def test_a_later_day_is_told_once_and_no_earlier_token_changes(home, wait_days):
    with Session(home, tiny(template=DATED, exact=True)) as session:
        session.say("One")
        tomorrow = wait_days(1)
        session.restart(engine=False)
        assert_instant(session.say("Two"))
        assert_instant(session.say("Three"))
        told = prompt(session.chat)
        assert told.startswith(f"Today is {date.today()}.")
        weekday = f"{date.fromisoformat(tomorrow):%A}"
        assert f"Two\n\n[The date has changed. Today is {weekday}, {tomorrow}.]<|im_end|>" in told
        assert told.count("date has changed") == 1
        assert session.chat.path()[2].text == "Two"

        wait_days(9)
        session.restart(engine=False)
        assert [each.identical for each in session.chat.replay()] == [True] * 3
        assert prompt(session.chat) == told

        session.chat.configure(system="Be brief.")
        session.say("Four")
        assert "date" not in prompt(session.chat)


def test_only_a_chat_whose_date_is_not_fixed_follows_the_calendar(home, wait_days, monkeypatch):
    today = date.today().isoformat()
    with Workspace(home) as workspace:
        following, fixed_later, stored = (workspace.new_chat() for _ in range(3))
        fixed = workspace.new_chat(ChatSettings(date=today))
        assert following.post("Hello").day is None
        fixed_later.configure(date=today)
        # All that earlier versions stored.
        stored.configure(follow_date=None)
        tomorrow = wait_days(1)
        chats = (following, fixed_later, stored, fixed)
        assert [chat.post("Hello").day for chat in chats] == [tomorrow, None, None, None]
        record = workspace.store.load(following.chat.id)
        assert record.messages[-1].day == tomorrow
        assert from_document(to_document(record)).messages == record.messages
        damaged = to_document(record)
        damaged["messages"][-1]["day"] = "soon"
        with pytest.raises(InputError, match="'soon' of message"):
            from_document(damaged)
        # The model has been told of tomorrow, so it must now hear of the fixed date.
        following.configure(date=today)
        assert following.post("Hello").day == today
        following.configure(date=None)
        assert following.post("Hello").day == tomorrow
    monkeypatch.setenv("KVCHAT_DATE", today)
    with Workspace(home) as workspace:
        assert workspace.new_chat().post("Hello").day is None
