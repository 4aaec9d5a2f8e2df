import os

import pytest

from kvchat.sessions.store.chats import Store
from tests.support.cli import start
from tests.support.in_process import run, run_json
from tests.support.records import chain, full_record
from tests.support.stores import files_holding

ESCAPES = "\x1b]0;title\x07 \x9b2J [bold]qzxjvkw"


@pytest.fixture
def chats(home):
    with Store(home) as store:
        store.add_chat(full_record())
        store.add_chat(chain(ESCAPES, "reply", chat_id="escapes", title=f"{ESCAPES}\nmore"))


def test_an_empty_home_lists_nothing():
    assert run_json("list") == []
    assert "kvchat import" in run("list").stderr


def test_list(chats):
    pinned = {"id": "0123456789ab", "title": "Tides", "updated_at": 1.6e9, "message_count": 9}
    assert run_json("list")[0] == pinned | {"pinned": True, "source": "kvchat"}
    first, _ = run("list").stdout.splitlines()
    assert first.startswith("0123456789ab") and first.endswith("9 messages * Tides")


def test_show_gives_the_active_path_or_every_branch(chats):
    path, tree = run("show", "01").stdout, run("show", "01", "--all").stdout
    assert "At **06:12**." in path and "branch 1 of 2" in path and "A second root." not in path
    for part in ("a3 · branches from q1 · interrupted", "y1 · branches from root", "q2 · active"):
        assert part in tree


def test_show_as_json_gives_every_branch_as_stored(chats):
    shown = run_json("show", "01")
    assert (shown["id"], shown["title"], shown["active_message_id"]) == (
        "0123456789ab",
        "Tides",
        "q2",
    )
    fields = ("id", "parent_id", "role", "text", "status", "reasoning", "label", "created_at")
    assert [[message[name] for name in fields] for message in shown["messages"]] == [
        [getattr(message, name) for name in fields] for message in full_record().messages
    ]
    assert shown["messages"][3]["run"]["counts"]["reused_tokens"] == 20


def test_search(chats):
    (hit,) = run_json("search", "high", "wat")
    assert (hit["chat_id"], hit["message_id"], hit["role"]) == ("0123456789ab", "q1", "user")
    assert "When is high water?" in run("search", "-high").stdout
    assert run_json("search", 'NEAR("*') == []


@pytest.mark.parametrize("command", [["list"], ["show", "esc"], ["search", "qzx"]])
def test_a_pipe_gets_a_chats_own_characters(chats, command):
    """`tests/faults/test_text.py` shows that a terminal does not."""
    assert ESCAPES in run(*command).stdout


def test_text_in_a_notice_cannot_act_on_a_terminal(chats):
    printed = run("delete", "esc").stderr
    assert "␛]0;title␇" in printed and not set(printed) & set("\x1b\x07\x9b")


def test_delete_asks_a_script_nothing_and_leaves_no_text(home, chats):
    assert len(files_holding(home.data, "qzxjvkw")) == 2
    run("delete", "esc")
    assert files_holding(home.data.parent, "qzxjvkw") == []
    assert "kvchat list" in run("show", "esc", status=1).stderr


@pytest.mark.skipif(os.name == "nt", reason="needs a pseudo-terminal")
@pytest.mark.parametrize(("answer", "left"), [(b"n\n", 2), (b"y\n", 1)])
def test_delete_asks_a_person_first(chats, answer, left):
    keyboard, terminal = os.openpty()
    os.write(keyboard, answer)
    start("delete", "01", stdin=terminal, stderr=terminal).communicate()
    assert b"Delete" in os.read(keyboard, 1000)
    for end in (keyboard, terminal):
        os.close(end)
    assert len(run_json("list")) == left


def test_a_damaged_database_points_to_recover_which_works(home, chats):
    assert "is sound" in run("recover").stderr
    home.database.write_bytes(b"junk" * 2000)
    assert "kvchat recover" in run("list", status=1).stderr
    assert "Restored the backup" in run("recover").stderr
    assert len(run_json("list")) == 2
    assert files_holding(home.data, "junkjunk")[0].startswith("damaged-")


def test_list_filters_and_delete_takes_many(chats):
    run("import", input='[[{"role": "user", "content": "a"}], [{"role": "user", "content": "b"}]]')
    last = run("list").stdout.splitlines()[-1]
    assert "undated" in last and last.endswith("[openai-messages]")
    limited = run("list", "--limit", 1)
    assert limited.stdout.count("\n") == 1 and "--limit" in limited.stderr
    assert "kvchat, openai-messages" in run("list", "--source", "jan").stderr
    assert "needs a value" in run("list", "--source", "", status=2).stderr
    ids = run("list", "--source", "openai", "--ids").stdout.split()
    run("delete", *ids, "missing", status=1)
    assert len(run_json("list")) == 4
    assert "Deleted 2 chats." in run("delete", *ids, ids[0][:8]).stderr
    assert len(run_json("list")) == 2
