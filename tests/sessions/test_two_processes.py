"""Two workspaces on one chat. They share only the home's files, as two terminals do."""

import sqlite3
from contextlib import closing

import pytest

from kvchat.backend.errors import Cancelled
from kvchat.backend.events import Delta, EngineReady, Status
from kvchat.sessions.chat.drafts import StoredDraft
from kvchat.sessions.chat.records import Message
from kvchat.sessions.errors import NotFound, StillReplying
from kvchat.sessions.settings.chat_settings import ChatSettings
from kvchat.sessions.workspace import Workspace
from tests.support.records import chain
from tests.support.scripted import ScriptedServer
from tests.support.stores import add_draft, draft_text, spawn


@pytest.fixture
def server():
    with ScriptedServer() as running:
        yield running


@pytest.fixture
def pair(home, server):
    """The chat m0 → m1 → m2 → m3, open here and there."""
    with Workspace(home) as first, Workspace(home) as second:
        first.store.add_chat(chain("one", "1", "two", "2", settings=ChatSettings(url=server.url)))
        yield first.open_chat("chat"), second.open_chat("chat")


def stored(conversation):
    return conversation.workspace.store.load("chat")


def texts(messages):
    return [message.text for message in messages]


def once(kind, action):
    """A listener that acts at the first event of a kind. `.done` holds the result."""

    def listener(event):
        if isinstance(event, kind) and not listener.done:
            listener.done.append(action())

    listener.done = []
    return listener


CHANGES = {
    "send": lambda chat: chat.send("three"),
    "edit": lambda chat: chat.edit_reply("m1", "one!"),
    "select": lambda chat: chat.select("m1"),
    "rename": lambda chat: chat.rename("Another title"),
    "pin": lambda chat: chat.set_pinned(True),
    "label": lambda chat: chat.set_label("m1", "good"),
    "configure": lambda chat: chat.configure(top_k=7),
    "delete": lambda chat: chat.delete_branch("m2"),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_is_noticed_once_and_only_by_the_other_process(pair, change):
    here, there = pair
    assert not here.refresh_if_changed()
    change(there)
    assert not there.refresh_if_changed()
    assert here.refresh_if_changed() and not here.refresh_if_changed()
    assert (here.chat, tuple(here.tree)) == (stored(here).chat, stored(here).messages)


def test_other_chats_and_drafts_are_no_change_but_a_deletion_is_an_error(pair):
    here, there = pair
    there.workspace.new_chat().post("elsewhere")
    add_draft(there.workspace.store, "chat", "typing")
    assert not here.refresh_if_changed()
    there.workspace.delete_chat("chat")
    for _ in range(2):
        with pytest.raises(NotFound):
            here.refresh_if_changed()


def test_a_stale_process_changes_only_what_it_names(pair, server):
    here, there = pair
    there.workspace.open_chat("chat", ChatSettings(system="S")).send("three")
    there.rename("Theirs")
    there.set_label("m1", "theirs")
    here.configure(temperature=0.3)
    here.set_pinned(True)
    here.set_label("m3", "mine")
    here.restore_branch(here.delete_branch("m3"))
    chat = stored(here).chat
    assert chat.settings == ChatSettings(url=server.url, system="S", temperature=0.3)
    assert (chat.title, chat.pinned, chat.active_message_id) == ("Theirs", True, there.leaf.id)
    assert [each.label for each in stored(here).messages[:4]] == [None, "theirs", None, "mine"]


def test_flags_are_stored_after_a_reply_and_touch_nothing_else(pair, server):
    here, there = pair
    here.workspace.open_chat("chat", ChatSettings(seed=5))
    there.configure(top_k=7)
    here.configure(min_p=0.5)
    assert stored(here).chat.settings.seed is None
    there.configure(top_p=0.9)
    assert here.refresh_if_changed() and (here.settings.seed, here.settings.top_p) == (5, 0.9)
    there.configure(top_k=8)
    here.send("three")
    expected = ChatSettings(url=server.url, seed=5, top_k=8, min_p=0.5, top_p=0.9)
    assert stored(here).chat.settings == expected


def test_a_change_of_model_beats_a_flag_that_named_a_server(pair):
    here, _ = pair
    here.workspace.open_chat("chat", ChatSettings(url="http://127.0.0.1:9", model="served"))
    here.configure(model="local.gguf")
    assert here.chat.settings == stored(here).chat.settings == ChatSettings(model="local.gguf")


def test_undo_brings_back_messages_that_this_process_never_saw(pair):
    here, there = pair
    there.send("three")
    before = stored(here)
    deleted = here.delete_branch("m3")
    assert texts(deleted) == ["2", "three", "Reply 1."] and here.leaf.id == "m2"
    here.restore_branch(deleted)
    assert stored(here).messages == before.messages and here.leaf == there.leaf


def test_deleting_and_undoing_leave_the_other_process_its_leaf(pair):
    here, there = pair
    theirs = there.post("another", after="m1")
    deleted = here.delete_branch("m2")
    assert stored(here).chat.active_message_id == theirs.id
    here.restore_branch(deleted)
    here.select("m3")
    deleted = here.delete_branch("m3")
    there.select("m1")
    here.restore_branch(deleted)
    assert stored(here).chat.active_message_id == "m1"


def test_undoing_a_chat_brings_back_unseen_messages_and_the_draft(pair):
    here, there = pair
    there.send("three")
    add_draft(there.workspace.store, "chat", "unsent")
    before = stored(here)
    here.workspace.restore_chat(here.workspace.delete_chat("chat"))
    assert stored(here) == before and draft_text(here.workspace.store, "chat") == "unsent"


def test_a_branch_goes_back_below_a_parent_that_was_stored_again(pair):
    here, there = pair
    deleted = here.delete_branch("m2")
    there.workspace.restore_chat(there.workspace.delete_chat("chat"))
    here.restore_branch(deleted)
    assert texts(stored(here).messages) == ["one", "1", "two", "2"]


@pytest.mark.parametrize("moment", [EngineReady, Delta], ids=["reading", "streaming"])
def test_what_is_being_answered_cannot_be_deleted(pair, moment):
    here, there = pair

    def try_deleting():
        with pytest.raises(StillReplying, match="Another kvchat"):
            here.delete_branch("m2")
        with pytest.raises(StillReplying, match="Another kvchat"):
            here.workspace.delete_chat("chat")
        with pytest.raises(StillReplying, match="Stop the reply"):
            there.delete_branch("m2")
        here.delete_branch(here.post("aside", after="m1").id)

    listener = once(moment, try_deleting)
    there.send("three", listener=listener)
    assert listener.done and texts(stored(here).messages)[-2:] == ["three", "Reply 1."]
    assert len(here.delete_branch("m2")) == 4


@pytest.mark.parametrize("work", ["compact", "replay"])
def test_a_chat_cannot_be_deleted_under_a_summary_or_a_replay(pair, work):
    here, there = pair

    def try_deleting():
        with pytest.raises(StillReplying):
            here.workspace.delete_chat("chat")

    getattr(there, work)(listener := once(EngineReady, try_deleting))
    assert listener.done and len(here.workspace.delete_chat("chat").messages) > 4


def test_a_reply_that_waits_for_the_database_says_so_and_can_be_stopped(pair, home):
    here, _ = pair
    with closing(sqlite3.connect(home.database)) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(Cancelled):
            here.retry(listener=once(Status, here.stop))
    assert len(stored(here).messages) == 4


def test_a_stopped_reply_waits_for_the_database_to_keep_its_text(pair, home, server):
    here, _ = pair
    server.say_slowly("half", "way")
    with closing(sqlite3.connect(home.database)) as other:

        def listener(event):
            if isinstance(event, Delta):
                other.execute("BEGIN IMMEDIATE")
                here.stop()
            elif isinstance(event, Status) and "database" in event.text:
                other.rollback()

        here.send("three", listener=listener)
    reply = stored(here).messages[-1]
    assert (reply.text, reply.status) == ("half", "interrupted")


def test_a_killed_writer_is_noticed_and_holds_nothing_back(pair):
    here, _ = pair
    code = """
        store = Store(home)
        with store.answering("chat", "m2"):
            store.add_messages("chat", [Message("r", "m2", "assistant", "ha", status="streaming")])
            print("ready", flush=True)
            input()
    """
    with spawn(code) as writer:
        writer.stdout.readline()
        assert here.refresh_if_changed() and here.leaf.status == "streaming"
        writer.kill()
    assert here.refresh_if_changed() and here.leaf.status == "interrupted"
    assert len(here.delete_branch("m2")) == 3


def test_another_process_s_reply_is_followed_as_it_grows(pair):
    here, there = pair
    there.add([Message("r", "m2", "assistant", "", status="streaming")])
    for text in ("par", "partridge"):
        there.workspace.store.update_stream("chat", "r", text, "")
        assert here.refresh_if_changed() and here.leaf.text == text


@pytest.mark.parametrize("moment", [EngineReady, Delta], ids=["reading", "streaming"])
def test_refreshing_during_a_reply_keeps_its_text_and_its_place(pair, moment):
    here, there = pair

    def interfere():
        there.post("aside", after="m1")
        return here.refresh_if_changed()

    listener = once(moment, interfere)
    reply = here.send("three", listener=listener)
    assert listener.done == [True] and not here.refresh_if_changed()
    assert here.leaf == reply and reply.text == "Reply 1." and "aside" in texts(here.tree)


def test_a_message_just_posted_is_the_one_answered(pair):
    here, there = pair
    mine = here.post("mine")
    there.post("theirs")
    assert here.refresh_if_changed() and here.reply().parent_id == mine.id


def test_a_label_changed_elsewhere_survives_the_end_of_the_reply(pair):
    here, there = pair

    def relabel():
        here.set_label(here.leaf.id, "old")
        there.refresh()
        there.set_label(here.leaf.id, "new")

    here.send("three", listener=once(Delta, relabel))
    assert stored(here).messages[-1].label == "new"


@pytest.mark.parametrize("key", ["chat", None])
def test_each_terminal_replaces_only_its_own_draft(pair, key):
    here, there = (each.workspace.store for each in pair)
    mine, longer = StoredDraft("mine"), StoredDraft("mine, longer")
    here.save_drafts(key, [mine])
    there.save_drafts(key, [StoredDraft("theirs\n\ntoo")])
    here.save_drafts(key, [longer], replacing=[mine])
    assert draft_text(here, key) == "mine, longer\ntheirs\n\ntoo"
    # The other terminal had read the first version, and must not replace the second.
    there.save_drafts(key, [StoredDraft("mine, changed there")], replacing=[mine])
    assert len(here.drafts(key)) == 3
    here.save_drafts(key, [], replacing=[longer])
    assert draft_text(here, key) == "theirs\n\ntoo\nmine, changed there"


def test_the_draft_of_a_chat_deleted_elsewhere_goes_to_the_new_chat(pair):
    here, there = (each.workspace.store for each in pair)
    there.delete_chat("chat")
    add_draft(there, "chat", "deleted with it")
    add_draft(here, "chat", "still typing")
    assert draft_text(here, None) == "still typing"
