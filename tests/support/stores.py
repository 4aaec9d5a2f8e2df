"""Fixtures and helpers for tests of the store and of what fills it."""

import json
import subprocess
import sys
import textwrap

import pytest

from kvchat.sessions.exchange.importers.importer import import_paths
from kvchat.sessions.store.chats import Store

_PRELUDE = """
import os, sys, time
from kvchat.backend.home import Home
from kvchat.sessions.chat.records import *
from kvchat.sessions.store.chats import Store
home = Home.locate()
"""


@pytest.fixture
def store(home):
    with Store(home) as opened:
        yield opened


def draft_text(store, chat_id):
    return "\n".join(each.text for each in store.drafts(chat_id))


def add_draft(store, chat_id, text):
    from kvchat.sessions.chat.drafts import StoredDraft

    store.save_drafts(chat_id, [StoredDraft(text)])


@pytest.fixture
def bring(store, tmp_path):
    """Imports bytes, one JSON value, or several as lines. Returns the result and its chats."""

    def bring(*values, name="export.json"):
        path = tmp_path / name
        path.write_bytes(values[0] if isinstance(values[0], bytes) else lines(*values))
        result = import_paths(store, [path])
        return result, [store.load(chat_id) for chat_id in result.chat_ids]

    return bring


def lines(*values):
    return "\n".join(json.dumps(value) for value in values).encode()


def spawn(code, *arguments):
    """Another process on the same home, with `home` and the store's names at hand."""
    command = [sys.executable, "-c", _PRELUDE + textwrap.dedent(code), *map(str, arguments)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def files_holding(folder, word):
    """Read by another process: closing a database file here would drop this process's locks."""
    code = (
        "import pathlib, sys\n"
        "for path in pathlib.Path(sys.argv[1]).rglob('*'):\n"
        "    if path.is_file() and sys.argv[2].encode() in path.read_bytes(): print(path.name)"
    )
    command = [sys.executable, "-c", code, str(folder), word]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
