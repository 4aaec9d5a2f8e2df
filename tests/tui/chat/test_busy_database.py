"""The interface goes on while another process sits in a transaction."""

import sqlite3
from contextlib import closing, contextmanager

from tests.support.stores import draft_text

WAITING = "waiting for another process that is using the chat database"


@contextmanager
def held(home):
    with closing(sqlite3.connect(home.database, isolation_level=None, timeout=30)) as other:
        other.execute("BEGIN IMMEDIATE")
        yield


async def test_messages_commands_and_drafts_wait_their_turn(start, home):
    async with start() as app:
        await app.say("one")
        chat_id, store = app.chat.conversation.chat.id, app.workspace.store
        with held(home):
            for text in ("/rename Later", "two", "three"):
                await app.enter(text)
            app.editor.type("unsent")
            await app.see(WAITING, "queued two", "queued three", "› unsent")
            assert app.path == ["one", "Reply 1."]
        await app.see("Reply 3.", " Later ")
        await app.until(lambda: draft_text(store, chat_id) == "unsent")
        assert app.path[2::2] == ["two", "three"] and WAITING not in app.text


async def test_escape_takes_a_waiting_message_back(start, home):
    async with start() as app:
        with held(home):
            await app.enter("one")
            await app.see("queued one")
            await app.press("escape")
            await app.see("› one")
        await app.until(lambda: draft_text(app.workspace.store, None) == "one")
        assert app.path == []


async def test_a_waiting_command_goes_to_the_chat_that_it_was_typed_in(start, home, server):
    gate = server.say_slowly("Half", " done.")
    async with start() as app:
        await app.enter("one")
        await app.see("Half")
        first = app.chat.conversation
        with held(home):
            # The reply's thread now waits too, holding the chat's lock.
            gate.set()
            await app.see(WAITING)
            for text in ("/system Be brief.", "/new"):
                await app.enter(text)
        await app.until(lambda: app.chat.conversation is not first and not first.busy)
        assert (first.settings.system, first.leaf.text) == ("Be brief.", "Half done.")
        assert not app.chat.conversation.settings.system


async def test_a_label_typed_in_the_tree_is_kept(start, home):
    async with start() as app:
        await app.say("one")
        await app.press("ctrl+t", "ctrl+l", "o", "k")
        with held(home):
            await app.press("enter")
            await app.see("Waiting for another process")
        await app.see("[ok]")
