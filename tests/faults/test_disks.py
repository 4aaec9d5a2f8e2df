"""Disks that are full, read-only or cleaned behind kvchat's back."""

import re
import shutil

import pytest

from kvchat.backend.engine.state import stop_engine
from kvchat.sessions.store.chats import Store
from tests.support import cli
from tests.support.chats import Session, assert_instant, tiny, words
from tests.support.cli import tiny_flags
from tests.support.engines import wait_until
from tests.support.faulty import (
    ENDING,
    Watched,
    assert_sound,
    engine_processes,
    files_limited_to,
    latest_chat,
    needs_posix,
    response,
    says,
    small_disk,
    staged_files,
)
from tests.support.in_process import run, run_json
from tests.support.records import chain

pytestmark = needs_posix


@pytest.fixture
def root(home):
    return home.data.parent


def add_chat(home, *texts):
    with Store(home) as store:
        store.add_chat(chain(*texts or ("kept question", "kept answer")))


def test_a_full_cache_costs_only_the_checkpoint(home, monkeypatch):
    # The default budget would shrink with the free space, and nothing would be written.
    monkeypatch.setenv("KVCHAT_CACHE_BUDGET", "1GB")
    with small_disk(home, home.cache) as disk, Session(home, tiny()) as session:
        session.say()
        disk.fill(leaving=100_000)
        full = run("ask", words(1000), "--chat", session.chat.chat.id)
        assert full.stdout.strip() and re.search("not saved.*(full|space)", full.stderr)
        disk.make_room()
        session.restart()
        assert session.say().run.counts.cache_source == "disk"
        assert_sound(home)
        assert staged_files(home) == []


def test_a_cache_with_no_room_from_the_start_does_not_stop_a_reply(home):
    with small_disk(home, home.cache) as disk:
        disk.fill()
        result = run("ask", "hello", *tiny_flags())
        assert result.stdout.strip() and "not saved" in result.stderr


def test_a_state_that_cannot_be_staged_costs_only_the_checkpoint(home):
    result = cli.run("ask", words(1000), *tiny_flags("dense"), **files_limited_to(600_000))
    assert "not saved" in result.stderr and "full" in result.stderr
    assert latest_chat(home).messages[-1].text == result.stdout.rstrip("\n")
    assert staged_files(home) == []


def test_a_message_that_does_not_fit_on_the_disk_is_refused_whole(home, server):
    add_chat(home)
    command = ("ask", "--chat", "chat", "--url", server.url)
    refused = cli.run(*command, input=words(100_000), status=1, **files_limited_to(300_000))
    assert "space" in refused.stderr
    assert len(latest_chat(home).messages) == 2
    assert_sound(home)


def test_a_disk_that_fills_in_mid_reply_keeps_the_chat(home, server):
    server.answer = response(says("Before. ") + says(words(100_000)) + ENDING)
    with small_disk(home, home.data) as disk:
        add_chat(home)
        disk.fill(leaving=300_000)
        result = run("ask", "more", "--chat", "chat", "--url", server.url, status=1)
        assert "is full" in result.stderr
        disk.make_room()
        *_, question, reply = latest_chat(home).messages
        assert (question.text, reply.status) == ("more", "interrupted")
        assert_sound(home)


@pytest.mark.parametrize("trouble", ["fill", "make_read_only"])
def test_chats_can_be_read_and_rescued_from_a_home_that_takes_no_writes(home, root, trouble):
    with small_disk(home, root) as disk:
        add_chat(home)
        getattr(disk, trouble)()
        refused = run("ask", "hello", *tiny_flags(), status=1).stderr
        assert ("space" if trouble == "fill" else "KVCHAT_HOME") in refused
        assert "kept answer" in run("export", "--all").stdout


def test_clearing_the_cache_frees_a_full_disk(home, root):
    with small_disk(home, root) as disk:
        with Session(home, tiny()) as session:
            session.say(words(1000))
        disk.fill()
        run("cache", "clear")
        run("ask", "more", "--chat", session.chat.chat.id)


def test_an_engine_that_cannot_write_its_files_says_why_and_is_not_left_running(home):
    with small_disk(home, home.run) as disk:
        disk.fill()
        refused = run("ask", "hello", *tiny_flags(), status=1).stderr
        assert "space" in refused and "--retry" in refused
        wait_until(lambda: not engine_processes(home))


def test_an_export_that_does_not_fit_leaves_the_older_file(home, tmp_path):
    add_chat(home, words(50_000))
    with small_disk(home, tmp_path / "stick") as disk:
        (out := disk.path / "backup.json").write_text("older")
        disk.fill(leaving=20_000)
        assert "space" in run("export", "--all", "-o", out, status=1).stderr
        assert {path.name for path in disk.path.iterdir()} == {"backup.json", "ballast"}
        assert out.read_text() == "older"


def test_the_cache_may_be_deleted_in_mid_reply(home):
    with Session(home, tiny()) as session:
        session.talk(2)
        with Watched("ask", "more", "--chat", session.chat.chat.id, "--max-tokens", 300) as ask:
            assert ask.reach(ask.stdout)
            shutil.rmtree(home.cache)
            assert ask.finish() == 0
        session.restart(max_tokens=12)
        assert_instant(session.say(), "disk")
        # And under a process that has it open.
        shutil.rmtree(home.cache)
        stop_engine(home)
        reply = session.say()
        assert (reply.status, reply.run.counts.reused_tokens) == ("done", 0)
    assert run_json("cache")["checkpoints"] > 0
