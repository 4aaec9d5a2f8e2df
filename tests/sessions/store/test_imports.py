"""Undoing an import."""

import io

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kvchat.sessions.chat.records import Message, new_id
from kvchat.sessions.errors import NotFound, StillReplying
from kvchat.sessions.exchange.importers.importer import import_paths
from kvchat.sessions.settings.chat_settings import ChatSettings
from kvchat.sessions.store.chats import Store
from tests.support.exports import chatgpt_chain, turns
from tests.support.stores import add_draft, files_holding, lines


def test_it_is_undone_in_a_later_process_and_leaves_no_text(home, store, bring):
    _, (before,) = bring(turns("older"))
    result, _ = bring(turns("zebracrossing", "A"), turns("Q", "A"))
    store.close()
    with Store(home) as later:
        latest = later.find_import()
        assert (latest.id, latest.chats, latest.sources) == (
            result.import_id,
            2,
            ("openai-messages",),
        )
        assert later.undo_import(latest.id).deleted == result.chat_ids
        assert later.chat_ids() == {before.chat.id}
        assert files_holding(home.data, "zebracrossing") == []
        with pytest.raises(NotFound, match="--history"):
            later.undo_import(latest.id)


def test_undoing_a_repeated_import_removes_nothing(store, bring):
    bring(turns("Q"))
    again, (chat,) = bring(turns("Q"))
    assert store.find_import().id == again.import_id
    store.undo_import(again.import_id)
    assert store.load(chat.chat.id) == chat


def test_an_extended_chat_goes_back_to_what_it_was(store, bring):
    _, (before,) = bring(chatgpt_chain("Q", "A") | {"update_time": 1e9})
    result, _ = bring(
        chatgpt_chain("Q", "A", "Q2"), chatgpt_chain("Q", "A", "Q2", "A2") | {"update_time": 1.1e9}
    )
    assert store.undo_import(result.import_id).reverted == [before.chat.id]
    assert store.load(before.chat.id) == before


@pytest.mark.parametrize(
    "change",
    [
        lambda store, chat, leaf: store.add_messages(chat, [Message("mine", leaf, "user", "x")]),
        lambda store, chat, leaf: store.add_messages(chat, [Message("mine", None, "user", "x")]),
        lambda store, chat, leaf: add_draft(store, chat, "unsent"),
        lambda store, chat, leaf: store.set_label(chat, leaf, "good"),
        lambda store, chat, leaf: store.update_chat(chat, title="Mine"),
        lambda store, chat, leaf: store.update_chat(chat, pinned=True),
        lambda store, chat, leaf: store.update_chat(chat, settings=ChatSettings(system="S")),
    ],
)
def test_a_chat_that_the_user_has_changed_is_kept_whole(store, bring, change):
    result, (chat, other) = bring(turns("Q", "A"), turns("X"))
    change(store, chat.chat.id, chat.chat.active_message_id)
    changed = store.load(chat.chat.id)
    undone = store.undo_import(result.import_id)
    assert (undone.kept, undone.deleted) == ([chat.chat.id], [other.chat.id])
    assert store.load(chat.chat.id) == changed


def test_a_deleted_chat_that_was_imported_again_and_put_back_stays(store, bring):
    _, (chat,) = bring(turns("Q"))
    record = store.delete_chat(chat.chat.id)
    result, _ = bring(turns("Q"))
    store.restore_chat(record)
    assert store.undo_import(result.import_id).deleted == []


def test_nothing_is_removed_while_a_reply_is_under_way(store, bring):
    result, (_, chat) = bring(turns("X"), turns("Q"))
    with store.answering(chat.chat.id, chat.chat.active_message_id):
        with pytest.raises(StillReplying):
            store.undo_import(result.import_id)
        with pytest.raises(StillReplying):
            store.delete_chats(result.chat_ids)
    assert (store.chat_ids(), store.find_import().chats) == (set(result.chat_ids), 2)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=30)
@given(
    st.lists(st.tuples(st.sampled_from(["import", "write", "undo"]), st.integers(0, 5)), max_size=8)
)
def test_an_undo_removes_only_what_its_own_import_added(store, steps):
    name, chat_id, added = new_id(), None, {}

    def stored():
        return [m.id for m in store.load(chat_id).messages] if chat_id in store.chat_ids() else []

    for action, number in [("import", 1), *steps]:
        before = stored()
        if action == "import":
            export = chatgpt_chain(*"abcdef"[: number + 1], chat_id=name)
            result = import_paths(store, [io.BytesIO(lines(export))])
            (chat_id,) = result.chat_ids
            added[result.import_id] = set(stored()) - set(before)
        elif action == "write" and before:
            store.add_messages(
                chat_id, [Message(new_id(), before[number % len(before)], "user", "x")]
            )
        elif action == "undo" and added:
            undone = store.undo_import(list(added)[number % len(added)])
            own = added.pop(undone.id)
            assert set(before) - set(stored()) == (set() if undone.kept else own)
            assert not stored() or store.chat(chat_id).active_message_id in stored()
