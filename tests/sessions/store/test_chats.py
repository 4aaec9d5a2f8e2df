import os
import stat
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, given, settings

from kvchat.sessions.chat.records import Message, Run
from kvchat.sessions.errors import NotFound, StoreError
from kvchat.sessions.settings.chat_settings import ChatSettings
from kvchat.sessions.store.chats import Store
from tests.support.records import AWKWARD, chain, full_record, records
from tests.support.stores import add_draft, draft_text, spawn

STREAMING = Message("r", "m0", "assistant", "", status="streaming")


def test_every_field_survives_a_restart(home):
    with Store(home) as store:
        store.add_chat(full_record())
    with Store(home) as store:
        assert store.load("0123456789ab") == full_record()


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25)
@given(records())
def test_any_text_is_stored_as_typed(store, record):
    store.add_chat(record)
    assert store.load(record.chat.id) == record


def test_a_chat_is_added_whole_or_not_at_all(store):
    record = chain(*["words"] * 600)
    orphan = Message("x", "missing", "user", "lost")
    with pytest.raises(StoreError):
        store.add_chat(replace(record, messages=(*record.messages, orphan)))
    assert store.chat_ids() == set()
    assert store.search("words") == []


def test_chats_are_listed_pinned_first_then_newest(store):
    store.add_chat(chain("a", chat_id="old", updated_at=1, pinned=True))
    store.add_chat(chain("a", "b", chat_id="middle", updated_at=2))
    store.add_chat(chain(chat_id="new", updated_at=3))
    listed = [(chat.id, chat.message_count) for chat in store.list_chats()]
    assert listed == [("old", 1), ("new", 0), ("middle", 2)]
    assert store.latest() == "new"


def test_a_prefix_must_name_one_chat(store):
    for chat_id in ("ab", "abc", "b1"):
        store.add_chat(chain(chat_id=chat_id))
    assert (store.find("ab"), store.find("b")) == ("ab", "b1")
    with pytest.raises(NotFound, match="2 chats"):
        store.find("a")
    for prefix in ("", "%", "_", "\udc80"):
        with pytest.raises(NotFound, match="kvchat list"):
            store.find(prefix)


def test_updates_change_only_what_is_given(store):
    store.add_chat(record := chain("a", "b", title="kept", updated_at=5))
    changes = {"pinned": True, "settings": ChatSettings(seed=3), "active_message_id": None}
    store.update_chat("chat", **changes)
    assert store.chat("chat") == replace(record.chat, **changes)
    with pytest.raises(NotFound):
        store.update_chat("chat", active_message_id="gone")


def test_adding_messages_moves_the_leaf_unless_told_not_to(store):
    store.add_chat(chain("a", updated_at=5))
    store.add_messages("chat", [Message("x", "m0", "assistant", "b")])
    store.add_messages("chat", [Message("y", "m0", "assistant", "c")], activate=False)
    assert store.chat("chat").active_message_id == "x"
    assert store.chat("chat").updated_at > 5
    with pytest.raises(NotFound, match="another terminal"):
        store.add_messages("chat", [Message("z", "gone", "user", "d")])
    with pytest.raises(NotFound):
        store.add_messages("gone", [Message("z", None, "user", "d")])


def test_a_reply_streams_then_finishes_with_its_label(store):
    store.add_chat(chain("a"))
    store.add_messages("chat", [STREAMING])
    store.update_stream("chat", "r", "par", "hm")
    store.set_label("chat", "r", "early")
    assert store.load("chat").messages[1] == replace(
        STREAMING, text="par", reasoning="hm", label="early"
    )
    done = replace(STREAMING, text="partridge", status="done", run=Run(seed=1))
    store.finish_message("chat", done)
    store.update_stream("chat", "r", "too late", "")
    assert store.load("chat").messages[1] == replace(done, label="early")
    assert [hit.message_id for hit in store.search("partridge")] == ["r"]


def test_a_reply_deleted_while_it_streams_stays_deleted(store):
    store.add_chat(chain("a"))
    store.add_messages("chat", [STREAMING])
    store.delete_branch("chat", "r")
    with pytest.raises(NotFound, match="deleted in another terminal"):
        store.finish_message("chat", replace(STREAMING, text="b", status="done"))
    assert len(store.load("chat").messages) == 1


def test_a_reply_is_live_while_its_writer_is_and_interrupted_after(store):
    store.add_chat(chain("a"))
    code = """
        store = Store(home)
        store.add_messages("chat", [Message("r", "m0", "assistant", "", status="streaming")])
        store.update_stream("chat", "r", "half an answer", "")
        print("ready", flush=True)
        input()
    """
    with spawn(code) as writer:
        assert writer.stdout.readline() == "ready\n"
        assert store.load("chat").messages[1].status == "streaming"
        writer.kill()
    reply = store.load("chat").messages[1]
    assert (reply.status, reply.text) == ("interrupted", "half an answer")
    assert len(store.search("answer")) == 1


def test_an_owner_is_not_its_pid(home, store):
    store.add_chat(chain("a"))
    with Store(home) as earlier:
        earlier.add_messages("chat", [STREAMING])
        assert store.load("chat").messages[1].status == "streaming"
    assert store.load("chat").messages[1].status == "interrupted"


def test_a_branch_that_is_put_back_keeps_its_place(store):
    store.add_chat(record := full_record())
    branch = [each for each in record.messages if each.id in ("a1", "t1", "a2", "s1", "q2")]
    store.delete_branch(record.chat.id, "a1")
    assert [each.id for each in store.load(record.chat.id).messages] == ["q1", "a3", "y1", "a4"]
    store.add_messages(record.chat.id, branch)
    assert store.load(record.chat.id).messages == record.messages
    assert len(store.search("discussed")) == 1


def test_merging_adds_only_what_is_new_and_respects_later_work(store):
    assert store.merge_chat(chain("a", "b", updated_at=1)) == 2
    assert store.merge_chat(chain("a", "b", updated_at=2)) == 0
    assert store.merge_chat(chain("a", "b", "c", updated_at=3)) == 1
    assert store.chat("chat").active_message_id == "m2"
    store.add_messages("chat", [Message("mine", "m1", "user", "d")])
    assert store.merge_chat(chain("a", "b", "c", "e", updated_at=4)) == 1
    assert store.chat("chat").active_message_id == "mine"


def test_one_batch_may_hold_a_chat_twice(store):
    batch = [chain("a"), chain("b", chat_id="other"), chain("a", "b", "c"), chain("a")]
    assert store.merge_chats(batch) == [1, 1, 2, 0]


def test_drafts_are_kept_for_each_chat_and_go_with_it(store):
    store.add_chat(chain("a"))
    add_draft(store, None, "new")
    add_draft(store, "chat", AWKWARD)
    assert (draft_text(store, None), draft_text(store, "chat")) == ("new", AWKWARD)
    store.delete_chat("chat")
    add_draft(store, "chat", "late")
    assert (draft_text(store, None), draft_text(store, "chat")) == ("new", "")


def test_recent_inputs_are_the_users_newest_first(store):
    store.add_chat(chain("one", "reply", "two", "reply", "one"))
    assert store.recent_inputs() == ["one", "two"]
    assert store.recent_inputs(1) == ["one"]


@pytest.mark.slow
def test_a_chain_100_000_deep_can_be_cut_and_deleted(home):
    store = Store(home, tidy=False)
    store.add_chat(chain(*[""] * 100_000))
    store.delete_branch("chat", "m1500")
    assert store.list_chats()[0].message_count == 1500
    store.delete_chat("chat")
    assert store.chat_ids() == set()
    store.close()


def test_threads_share_a_store(store):
    store.add_chat(chain("a"))

    def add(number):
        store.add_messages("chat", [Message(f"t{number}", "m0", "assistant", "b")])
        return len(store.load("chat").messages)

    with ThreadPoolExecutor(8) as pool:
        assert max(pool.map(add, range(40))) == 41


@pytest.mark.slow
def test_eight_processes_open_a_fresh_home_at_once(home):
    code = """
        print("ready", flush=True)
        input()
        with Store(home) as store:
            store.add_chat(ChatRecord(chat := Chat(), ()))
            for number in range(5):
                store.add_messages(chat.id, [Message(new_id(), None, "user", "hello")])
    """
    processes = [spawn(code) for _ in range(8)]
    assert [process.stdout.readline() for process in processes] == ["ready\n"] * 8
    for process in processes:
        print(file=process.stdin, flush=True)
    for process in processes:
        process.communicate()
    assert [process.returncode for process in processes] == [0] * 8
    with Store(home) as store:
        assert [chat.message_count for chat in store.list_chats()] == [5] * 8


@pytest.mark.skipif(os.name == "nt", reason="Windows has no file modes")
def test_every_file_is_private(home):
    with Store(home) as first:
        first.add_chat(chain("a"))
    with Store(home) as store:
        store.add_messages("chat", [STREAMING])
        paths = [home.data, *home.data.rglob("*")]
        assert {"chats.db-wal", "backups", "writers"} <= {path.name for path in paths}
        for path in paths:
            assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600), path
