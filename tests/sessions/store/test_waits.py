"""A wait for the database says what it is for, and ends on request."""

import sqlite3
from contextlib import closing, contextmanager

import pytest

from kvchat.backend.cancel import Cancel
from kvchat.backend.errors import Cancelled
from kvchat.backend.waiting import cancellable
from kvchat.sessions.errors import StoreError
from kvchat.sessions.store import chats, database
from kvchat.sessions.store.chats import Store
from kvchat.sessions.store.files import maintenance
from tests.support.records import chain
from tests.support.stores import add_draft, draft_text


@contextmanager
def holding(home, *statements):
    with closing(sqlite3.connect(home.database, isolation_level=None)) as other:
        for statement in statements:
            other.execute(statement).fetchall()
        yield other


@contextmanager
def stopped_once_it_says(words):
    cancel, said = Cancel(), []
    with pytest.raises(Cancelled), cancellable(lambda e: (said.append(e), cancel.stop()), cancel):
        yield
    assert said[0].text.startswith("waiting for") and words in said[0].text


def test_a_write_waits_for_another_writer(home, store):
    with holding(home, "BEGIN IMMEDIATE") as other:
        with stopped_once_it_says("chat database"):
            add_draft(store, None, "dropped")
        with cancellable(lambda event: other.rollback(), Cancel()):
            store.add_chat(chain("kept"))
    assert (draft_text(store, None), store.chat_ids()) == ("", {"chat"})


def test_opening_waits_for_a_program_that_locks_out_readers(home):
    Store(home).close()
    exclusive = holding(home, "PRAGMA locking_mode = EXCLUSIVE", "BEGIN EXCLUSIVE")
    with exclusive, stopped_once_it_says("chat database"):
        Store(home)


def test_a_scrub_waits_for_maintenance_and_for_readers(home, store, monkeypatch):
    monkeypatch.setattr(chats, "SCRUB_AT_ONCE_BYTES", 0)
    store.add_chat(chain("a"))
    store.delete_chat("chat")
    with maintenance(home.database), stopped_once_it_says("backing up"):
        store.scrub()
    with holding(home, "BEGIN", "SELECT * FROM chats"), stopped_once_it_says("chat database"):
        store.scrub()


def test_a_wait_that_never_ends_becomes_an_error(home, monkeypatch):
    monkeypatch.setattr(database, "BUSY_SECONDS", 0.1)
    with (
        Store(home) as store,
        holding(home, "BEGIN IMMEDIATE"),
        pytest.raises(StoreError, match="locked"),
    ):
        add_draft(store, None, "x")
