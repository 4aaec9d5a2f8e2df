"""SIGKILL at seeded random moments while the database of a release is copied and migrated."""

import random
import shutil
import signal
import sqlite3
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest

from kvchat.backend.home import private_folder
from kvchat.sessions.store.backups import Backups, check
from kvchat.sessions.store.chats import Store
from kvchat.sessions.store.migrations import MIGRATIONS
from tests.support.faulty import KILLS, Watched, assert_sound, needs_posix

pytestmark = needs_posix

FIXTURES = Path(__file__).parent.parent / "sessions" / "fixtures"
# The last migration rewrites each run. With this many, it lasts several times the spread.
RUNS, SPREAD_SECONDS = 3000, 0.03
_ADD_REPLIES = f"""
WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {RUNS})
INSERT INTO messages (chat_id, id, parent_id, role, status, text, reasoning)
    SELECT chat_id, 'more' || n, id, 'assistant', 'done', '', '' FROM numbers, messages
    WHERE id = 'q2';
INSERT INTO runs (message_key, cache_source, conditions)
    SELECT key, 'none', '{{}}' FROM messages WHERE id LIKE 'more%';
"""


def version_of(path):
    with closing(sqlite3.connect(path)) as connection:
        return connection.execute("PRAGMA user_version").fetchone()[0]


def is_being_written(path):
    with closing(sqlite3.connect(path, timeout=0)) as connection:
        try:
            connection.execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError:
            return True
    return False


def put_old_database(home, version):
    shutil.rmtree(home.data, ignore_errors=True)
    private_folder(home.data)
    shutil.copyfile(FIXTURES / f"chats-version-{version}.db", home.database)
    with closing(sqlite3.connect(home.database)) as connection:
        connection.executescript(_ADD_REPLIES)


def all_chats(home):
    with Store(home) as store:
        return [store.load(chat_id) for chat_id in sorted(store.chat_ids())]


@pytest.mark.parametrize("version", [1, 4])
def test_the_next_start_finishes_the_upgrade_and_has_a_backup(home, version):
    chance, outcomes, backups = random.Random(version), Counter(), Backups(home.database)
    put_old_database(home, version)
    undisturbed = all_chats(home)
    for number in range(KILLS // 4):
        put_old_database(home, version)
        with Watched("list") as listing:
            # The backup is made first. Once it is there, only the migrations write.
            listing.reach(backups.folder.exists if number % 3 == 2 else backups.newest_first)
            time.sleep(chance.uniform(0, SPREAD_SECONDS))
            listing.process.send_signal(signal.SIGSTOP)
            was_writing = backups.newest_first() and is_being_written(home.database)
        assert_sound(home)
        left_at = version_of(home.database)
        if left_at == len(MIGRATIONS):
            outcomes["after the upgrade"] += 1
        else:
            outcomes["in a migration" if was_writing else "outside a migration"] += 1
        assert all_chats(home) == undisturbed
        assert version_of(home.database) == len(MIGRATIONS)
        assert {check(copy) for copy in backups.newest_first()} == {"ok"}
        assert version in map(version_of, backups.newest_first())
    print("kills:", dict(outcomes))
    assert outcomes["in a migration"]
