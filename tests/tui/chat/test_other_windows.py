"""An open chat while a second workspace, as another terminal has, changes it."""

import re

import pytest

from kvchat.sessions.settings.chat_settings import ChatSettings
from kvchat.sessions.workspace import Workspace
from kvchat.tui.chat_screen import screen
from tests.support.records import chain
from tests.support.stores import draft_text


@pytest.fixture
def other(home, server, monkeypatch):
    """The other terminal's view of a stored chat of 40 messages."""
    monkeypatch.setattr(screen, "WATCH_SECONDS", 0.1)
    monkeypatch.setattr(screen, "_WATCH_REST_FACTOR", 0)
    with Workspace(home) as workspace:
        workspace.store.add_chat(chain(*(f"message {n}." for n in range(40)), chat_id="shared"))
        yield workspace.open_chat("shared", ChatSettings(url=server.url))


async def test_changes_show_and_leave_the_readers_place_and_draft(start, server, other):
    async with start("shared") as app:
        await app.see("message 39.")
        app.editor.type("half a thought")
        await app.press("pageup")
        place = re.findall(r"message \d+", app.text)
        reply = other.send("From elsewhere")
        other.set_label(reply.id, "theirs")
        other.configure(system="Be brief.")
        other.rename("Renamed there")
        await app.see("Renamed there")
        assert re.findall(r"message \d+", app.text) == place
        assert app.editor.text == "half a thought"
        await app.press("ctrl+l")
        await app.see("From elsewhere", "Reply 1.", "[theirs]")
        await app.say("")
        assert server.last_prompt[0] == ("system", "Be brief.")
        assert [text for _, text in server.last_prompt[-2:]] == ["Reply 1.", "half a thought"]


async def test_the_tree_follows_and_its_undo_brings_back_what_was_added(start, other):
    async with start("shared") as app:
        await app.enter("/tree")
        await app.see("40 messages")
        reply = other.send("From elsewhere")
        await app.see("42 messages")
        other.set_label(reply.id, "theirs")
        await app.see("theirs")
        await app.press("ctrl+x")
        await app.see("Deleted 3 messages")
        await app.press("ctrl+z", "end")
        await app.see("42 messages", "theirs")
        assert app.path[-2:] == ["From elsewhere", "Reply 1."]
        other.delete_branch(reply.parent_id)
        await app.see("40 messages")
        assert app.app.screen.selected.text == "message 39."


async def test_a_chat_deleted_elsewhere_stays_on_screen_and_keeps_its_draft(start, other):
    store = other.workspace.store
    async with start("shared") as app:
        app.editor.type("half a thought")
        await app.until(lambda: draft_text(store, "shared"))
        other.workspace.delete_chat("shared")
        await app.see("deleted in another window", "message 39.")
        await app.press("enter")
        assert app.editor.text == draft_text(store, None) == "half a thought"
        await app.press("shift+tab", "f")
        await app.see("(fork)")
        assert len(store.load(store.latest()).messages) == 40
        await app.press("ctrl+n")
        assert app.editor.text == "half a thought"


async def test_a_chat_restored_elsewhere_goes_on(start, other):
    async with start("shared") as app:
        record = other.workspace.delete_chat("shared")
        await app.see("deleted in another window")
        other.workspace.restore_chat(record)
        await app.until(lambda: "deleted" not in app.text)
        await app.say("Still here")
        assert app.path[-2:] == ["Still here", "Reply 1."]


async def test_a_new_chats_draft_outlives_a_visit_to_another_chat(start, other):
    async with start() as app:
        app.editor.type("not sent yet")
        await app.press("ctrl+r")
        await app.see("1 chat")
        await app.press("enter")
        await app.until(lambda: app.path)
        await app.press("ctrl+n")
        assert app.editor.text == "not sent yet"
