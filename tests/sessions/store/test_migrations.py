import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from kvchat.backend.home import private_folder
from kvchat.sessions import image_attachment
from kvchat.sessions.chat.drafts import DraftFile, StoredDraft
from kvchat.sessions.chat.records import UNDATED, Attachment, Chat, ChatRecord, Message
from kvchat.sessions.chat.tools import ChatTools, Tool
from kvchat.sessions.errors import StoreError
from kvchat.sessions.store.chats import Store
from kvchat.sessions.store.database import Database
from kvchat.sessions.store.migrations import MIGRATIONS
from tests.support.records import full_record
from tests.support.stores import draft_text, spawn

VERSION_1 = Path(__file__).parent.parent / "fixtures" / "chats-version-1.db"
CURRENT = len(MIGRATIONS)
# The version 4 fixture is the version 1 fixture with this message added.
PIXEL = bytes.fromhex(
    "89504e470d0a1a0a0000000d4948445200000001000000010802000000907753de0000"
    "000c49444154789c63606868000001840101568f20230000000049454e44ae426082"
)
PICTURED = Message("seen", "q2", "user", "", attachments=(image_attachment("dot.png", PIXEL),))


def ask(path, sql):
    with closing(sqlite3.connect(path)) as connection:
        return [row[0] for row in connection.execute(sql)]


def add_colours(connection):
    connection.exec_driver_sql("CREATE TABLE colours (name TEXT)")
    connection.exec_driver_sql("UPDATE chats SET title = 'migrated'")


@pytest.fixture
def existing(home):
    with Store(home) as store:
        store.add_chat(full_record())
    return home.database


def assert_unmigrated(path):
    assert ask(path, "PRAGMA user_version") == [CURRENT]
    assert ask(path, "SELECT name FROM sqlite_master WHERE name = 'colours'") == []
    assert ask(path, "SELECT title FROM chats") == ["Tides"]


def test_a_version_1_database_opens_whole(home):
    private_folder(home.data)
    shutil.copyfile(VERSION_1, home.database)
    record = full_record()
    with Store(home) as store:
        assert store.load(record.chat.id) == record
        assert draft_text(store, record.chat.id) == "And low water?"
        assert [hit.message_id for hit in store.search("本語")] == ["q2"]
        store.add_messages(record.chat.id, [Message("new", "q2", "assistant", "Later.")])
        store.delete_chat(record.chat.id)
    # Rows leave the index only if they are split into words as they were when they entered it.
    assert ask(home.database, "SELECT rowid FROM search_index('日 OR half OR tide')") == []


def test_a_version_1_database_can_take_an_import_and_undo_it(home):
    private_folder(home.data)
    shutil.copyfile(VERSION_1, home.database)
    with Store(home) as store:
        assert ([chat.source for chat in store.list_chats()], store.list_imports()) == (
            ["kvchat"],
            [],
        )
        store.merge_chats(imported_records(), "i1")
        store.undo_import("i1")
        assert [store.load(chat_id) for chat_id in store.chat_ids()] == [full_record()]


def imported_records():
    """The version 2 fixture is the version 1 fixture with these imported, as `i1`."""
    record = full_record()
    reply = Message("later", "q2", "assistant", "At noon.")
    undated = Chat("undated", "From Jan", 5.0, UNDATED, "q", source="jan")
    return [
        ChatRecord(record.chat, (*record.messages, reply)),
        ChatRecord(undated, (Message("q", None, "user", "Hello"),)),
    ]


def test_a_version_2_database_opens_whole_and_its_import_can_be_undone(home):
    private_folder(home.data)
    shutil.copyfile(VERSION_1.with_name("chats-version-2.db"), home.database)
    with Store(home) as store:
        extended, created = imported_records()
        assert store.load("undated") == created
        assert store.load(extended.chat.id).messages == extended.messages
        undone = store.undo_import("i1")
        assert (undone.deleted, undone.reverted) == (["undated"], [extended.chat.id])
        assert store.load(extended.chat.id) == full_record()


def test_a_version_1_database_can_take_an_image(home):
    private_folder(home.data)
    shutil.copyfile(VERSION_1, home.database)
    chat_id = full_record().chat.id
    with Store(home) as store:
        store.add_messages(chat_id, [PICTURED])
        assert store.load(chat_id).messages[-1].images[0].data == PIXEL


def test_a_version_4_database_opens_whole_with_its_image(home):
    private_folder(home.data)
    shutil.copyfile(VERSION_1.with_name("chats-version-4.db"), home.database)
    record = full_record()
    with Store(home) as store:
        stored = store.load(record.chat.id).messages
        assert stored == (*record.messages, PICTURED)
        assert stored[-1].images[0].data == PIXEL


# The version 5 fixture is the version 4 fixture with this draft added.
WHOLE_DRAFT = StoredDraft(
    text="Is this log right? a\nb",
    folds=((19, 22),),
    files=(
        DraftFile("/notes/tides.txt:1-9"),
        DraftFile("$ date", (Attachment("$ date", "Monday"),)),
        DraftFile("clipboard", PICTURED.attachments * 2),
    ),
    editing_id="q1",
    detached=(0,),
)


def test_a_version_5_database_opens_whole_with_its_drafts(home):
    private_folder(home.data)
    shutil.copyfile(VERSION_1.with_name("chats-version-5.db"), home.database)
    record = full_record()
    with Store(home) as store:
        assert store.load(record.chat.id).messages == (*record.messages, PICTURED)
        assert store.drafts(record.chat.id) == [StoredDraft("And low water?"), WHOLE_DRAFT]


FROZEN_TOOLS = ChatTools((Tool("sea", "tide", "tide", "High water.", "{}"),), 900, ("sea\ntide\n",))


def test_a_version_3_database_opens_with_its_tools(home):
    private_folder(home.data)
    shutil.copyfile(VERSION_1.with_name("chats-version-3.db"), home.database)
    record = full_record()
    with Store(home) as store:
        chat = replace(record.chat, tools=FROZEN_TOOLS)
        assert store.load(chat.id) == replace(record, chat=chat)


def test_a_new_database_uses_the_log_and_needs_no_backup(home, store):
    assert ask(home.database, "PRAGMA journal_mode") == ["wal"]
    assert not (home.data / "backups").exists()


def test_a_migration_runs_once_after_a_backup(existing):
    for _ in range(2):
        Database(existing, [*MIGRATIONS, add_colours]).close()
    assert ask(existing, "PRAGMA user_version") == [CURRENT + 1]
    assert ask(existing, "SELECT title FROM chats") == ["migrated"]
    (backup,) = existing.parent.glob(f"backups/*-version-{CURRENT}.db")
    assert_unmigrated(backup)


def test_a_migration_that_fails_leaves_nothing_behind(existing):
    def broken(connection):
        add_colours(connection)
        connection.exec_driver_sql("NOT SQL")

    with pytest.raises(StoreError):
        Database(existing, [*MIGRATIONS, broken])
    assert_unmigrated(existing)


def test_a_migration_that_is_killed_runs_again(existing):
    code = """
        from kvchat.sessions.store.database import MIGRATIONS, Database

        def stalls(connection):
            connection.exec_driver_sql("CREATE TABLE colours AS SELECT zeroblob(8000000)")
            connection.exec_driver_sql("UPDATE chats SET title = 'half'")
            print("midway", flush=True)
            input()

        Database(home.database, [*MIGRATIONS, stalls])
    """
    with spawn(code) as process:
        assert process.stdout.readline() == "midway\n"
        process.kill()
    assert_unmigrated(existing)
    Database(existing, [*MIGRATIONS, add_colours]).close()
    assert ask(existing, "PRAGMA integrity_check") == ["ok"]
    assert ask(existing, "SELECT title FROM chats") == ["migrated"]


def test_a_newer_database_is_refused_untouched(home, existing):
    ask(existing, "PRAGMA user_version = 99")
    before = {path: path.read_bytes() for path in home.data.rglob("*") if path.is_file()}
    with pytest.raises(StoreError, match=r"newer kvchat.*Upgrade"):
        Store(home)
    assert {path: path.read_bytes() for path in home.data.rglob("*") if path.is_file()} == before
