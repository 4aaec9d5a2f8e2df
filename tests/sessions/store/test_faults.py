import os
import random
import sqlite3
import time
from contextlib import closing
from dataclasses import replace

import pytest

from kvchat.backend.home import Home
from kvchat.sessions.chat.records import Attachment, Message, Run
from kvchat.sessions.errors import StoreError
from kvchat.sessions.settings.chat_settings import ChatSettings
from kvchat.sessions.store import database
from kvchat.sessions.store.backups import INTERVAL_SECONDS, Backups
from kvchat.sessions.store.chats import Store
from kvchat.sessions.store.recovery import recover
from tests.support.records import chain
from tests.support.stores import add_draft, files_holding, spawn

SECRET = "qzxjvkwsecret"


def add(home, *texts, chat_id):
    with Store(home) as store:
        store.add_chat(chain(*texts, chat_id=chat_id))


def backups(home):
    return Backups(home.database).newest_first()


def age_backups(home):
    for path in backups(home):
        os.utime(path, (time.time() - INTERVAL_SECONDS - 1,) * 2)


def ruin_page(home, word):
    raw = bytearray(home.database.read_bytes())
    start = raw.index(word) // 4096 * 4096
    raw[start : start + 4096] = b"\xff" * 4096
    home.database.write_bytes(raw)


def test_a_backup_is_taken_daily_and_two_are_kept(home):
    add(home, "a", chat_id="one")
    first = backups(home)
    add(home, "a", chat_id="two")
    assert len(first) == 1 and backups(home) == first
    for chat_id in ("three", "four"):
        age_backups(home)
        add(home, "a", chat_id=chat_id)
    assert len(backups(home)) == 2 and first[0] not in backups(home)


def date_ahead(path, name):
    os.utime(path, (time.time() + 365 * 24 * 3600,) * 2)
    return path.rename(path.with_name(name))


@pytest.mark.parametrize("name", ["20990101-000000-copy1-daily.db", "20990101-000000.000-daily.db"])
def test_a_backup_dated_in_the_future_neither_wins_nor_keeps_one_due(home, name):
    add(home, "a", chat_id="one")
    date_ahead(backups(home)[0], name)
    add(home, "a", chat_id="two")
    taken = backups(home)
    add(home, "a", chat_id="three")
    assert backups(home) == taken and taken[1].name == name
    home.database.write_bytes(b"junk" * 1000)
    assert recover(home).chats == 2


def test_backups_without_numbers_are_ordered_by_what_they_hold(home):
    add(home, "a", chat_id="one")
    date_ahead(backups(home)[0], "20990101-000000.000-daily.db")
    add(home, "a", chat_id="two")
    backups(home)[0].rename(backups(home)[0].with_name("20200101-000000.000-daily.db"))
    home.database.write_bytes(b"junk" * 1000)
    assert recover(home).chats == 2


def test_a_chat_dated_in_the_future_is_not_the_latest_for_ever(store):
    store.add_chat(chain("a", chat_id="ahead", updated_at=time.time() + 365 * 24 * 3600))
    assert store.latest() == "ahead"
    store.add_chat(chain("a", chat_id="today"))
    assert store.latest() == "today"


def test_only_reading_takes_no_backup(home):
    add(home, "a", chat_id="one")
    age_backups(home)
    with Store(home) as store:
        store.load("one")
    assert len(backups(home)) == 1


@pytest.mark.parametrize(
    "damage",
    [lambda raw: b"not a database" * 500, lambda raw: raw[:5000], lambda raw: b""],
    ids=["overwritten", "cut off", "emptied"],
)
def test_a_damaged_database_is_left_alone_until_it_is_recovered(home, damage):
    add(home, "kept", chat_id="one")
    home.database.write_bytes(damaged := damage(home.database.read_bytes()))
    with pytest.raises(StoreError, match=r"damaged.*kvchat recover"), Store(home) as store:
        store.list_chats()
    assert home.database.read_bytes() == damaged
    done = recover(home)
    assert done.damaged.read_bytes() == damaged
    assert (done.chats, done.backup_time is not None) == (1, True)
    with Store(home) as store:
        assert store.search("kept")[0].chat_id == "one"


def test_recovery_rescues_what_the_backup_lacks(home):
    add(home, "backed up", chat_id="one")
    add(home, "x " * 1500, "y " * 1000, "RUINED " * 400, "z " * 1500, chat_id="two")
    add(home, "w " * 1500, "newer", chat_id="three")
    ruin_page(home, b"RUINED")
    assert recover(home).salvaged == 2
    with Store(home) as store:
        assert store.chat_ids() == {"one", "three"}
    assert recover(home) is None


def test_recovery_passes_over_a_damaged_backup(home):
    add(home, "a", chat_id="one")
    age_backups(home)
    add(home, "b", chat_id="two")
    for path in (home.database, backups(home)[0]):
        path.write_bytes(b"junk" * 1000)
    assert recover(home).chats == 1


def test_recovery_with_no_backup_starts_afresh(home):
    home.data.mkdir(parents=True)
    with closing(sqlite3.connect(home.database)) as foreign:
        foreign.execute("CREATE TABLE theirs (x)")
    with pytest.raises(StoreError, match="not kvchat's"):
        Store(home)
    done = recover(home)
    assert (done.backup_time, done.chats, done.damaged.exists()) == (None, 0, True)
    Store(home).close()


def test_damage_never_displaces_a_good_backup(home):
    add(home, "x " * 1500, "y " * 1000, "RUINED " * 400, "z " * 1500, chat_id="one")
    age_backups(home)
    good = backups(home)
    ruin_page(home, b"RUINED")
    with Store(home) as store:
        add_draft(store, None, "a write, so that a backup is due")
    assert sorted(good[0].parent.iterdir()) == good


def test_a_full_disk_is_named_and_loses_nothing(home, monkeypatch):
    add(home, "a", chat_id="one")
    connect = database.connect

    def with_no_room(*arguments, **options):
        connection = connect(*arguments)
        connection.execute("PRAGMA max_page_count = 1")
        return connection

    monkeypatch.setattr(database, "connect", with_no_room)
    with Store(home) as store:
        with pytest.raises(StoreError, match=r"is full.*Free some space"):
            store.add_messages("one", [Message("big", "m0", "assistant", "x" * 100_000)])
        assert store.load("one").chat.active_message_id == "m0"


def test_a_read_only_home_is_named(home, monkeypatch):
    add(home, "a", chat_id="one")
    # File modes do not hold back root, whom tests often run as.
    read_only = f"{home.database.as_uri()}?mode=ro"
    monkeypatch.setattr(
        database,
        "connect",
        lambda *_, **__: sqlite3.connect(read_only, uri=True, isolation_level=None),
    )
    with Store(home) as store, pytest.raises(StoreError, match=r"Cannot write.*KVCHAT_HOME"):
        add_draft(store, None, "x")


def test_a_home_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StoreError, match="KVCHAT_HOME"):
        Store(Home.under(tmp_path / "file" / "home"))


def test_a_home_may_have_any_name(tmp_path):
    home = Home.under(tmp_path / "mes données 100% #1")
    add(home, "a", chat_id="one")
    assert home.database.exists() and len(backups(home)) == 1


def plant_secret(store):
    """In every column, and among other rows so that pages split and move."""
    record = chain(SECRET, chat_id="secret", title=SECRET, settings=ChatSettings(system=SECRET))
    store.add_chat(record)
    store.add_chat(chain("kept", chat_id="kept"))
    add_draft(store, "secret", SECRET)
    sizes = random.Random(1)
    for number in range(30):
        text = f"{SECRET} " * sizes.randint(1, 500)
        reply = Message(f"r{number}", "m0", "assistant", "", status="streaming")
        store.add_messages("secret", [reply])
        store.update_stream("secret", reply.id, text, text)
        store.add_messages("kept", [Message(f"k{number}", "m0", "user", "kept " * number * 9)])
        files, run = (Attachment(SECRET, text),), Run(settings={"system": SECRET})
        store.finish_message("secret", replace(reply, text=text, attachments=files, run=run))


@pytest.fixture
def planted(home):
    with Store(home) as store:
        plant_secret(store)
    Backups(home.database).take("version-1")
    assert len(files_holding(home.data, SECRET)) == 3


def test_deleted_text_leaves_every_file_while_others_have_it_open(home, planted):
    with Store(home) as store, Store(home) as other:
        add_draft(other, "secret", SECRET * 2)
        store.delete_chat("secret")
        assert files_holding(home.data, SECRET[2:]) == []
        assert len(other.load("kept").messages) == 31
    assert files_holding(backups(home)[0].parent, "kept kept")


def test_a_deleted_branch_leaves_every_file(home, store):
    store.add_chat(chain("kept", SECRET, "below"))
    store.delete_branch("chat", "m1")
    assert files_holding(home.data, SECRET[2:]) == []


def test_a_large_store_is_scrubbed_at_the_next_close_even_after_a_kill(home, planted):
    code = """
        from kvchat.sessions.store import chats
        chats.SCRUB_AT_ONCE_BYTES = 0
        Store(home).delete_chat("secret")
        os._exit(0)
    """
    spawn(code).communicate()
    assert files_holding(home.data, SECRET)
    Store(home).close()
    assert files_holding(home.data, SECRET[2:]) == []
