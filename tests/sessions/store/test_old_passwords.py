"""The Python API of 0.1.0 stored addresses with their passwords."""

import json
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from kvchat.backend.home import private_folder
from kvchat.sessions.store.chats import Store
from tests.support.records import full_record
from tests.support.stores import draft_text

FIXTURES = Path(__file__).parent.parent / "fixtures"


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_an_upgrade_leaves_no_password_of_an_address_in_any_file(home, version):
    private_folder(home.data / "backups")
    shutil.copyfile(FIXTURES / f"chats-version-{version}.db", home.database)
    settings = {"url": "http://me:hunter2@host:1/v1?key=hunter2", "model": "http://me:hunter2@b/c"}
    error = "The server at http://me:hunter2@host:1 broke the connection."
    with closing(sqlite3.connect(home.database)) as connection, connection:
        connection.execute("UPDATE chats SET settings = ?", [json.dumps(settings | {"seed": 3})])
        connection.execute("UPDATE runs SET error = ?", [error])
    older = shutil.copyfile(home.database, home.data / "backups" / "20260101-000000.000-daily.db")
    os.utime(older, (5, 5))
    (home.data / "backups" / "damaged-daily.db").write_text("not a database")
    with Store(home, tidy=False) as store:
        record = store.load(full_record().chat.id)
        files = [path for path in home.data.rglob("*") if path.is_file()]
        assert [path.name for path in files if b"hunter2" in path.read_bytes()] == []
        assert draft_text(store, record.chat.id) == "And low water?"
    assert record.chat.settings.chosen() == {"url": "http://host:1/v1", "seed": 3}
    errors = {each.run.error for each in record.messages if each.run}
    assert errors == {"The server at http://host:1 broke the connection."}
    (backup,) = home.data.glob(f"backups/*-version-{version}.db")
    for path in (backup, older):
        with closing(sqlite3.connect(path)) as connection:
            assert connection.execute("PRAGMA user_version").fetchone() == (version,)
            assert ("Tides",) in connection.execute("SELECT title FROM chats").fetchall()
    assert older.stat().st_mtime == 5
