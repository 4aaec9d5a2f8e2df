"""Ctrl+C, a closed terminal and a closed pipe."""

import os
import signal

import pytest

from kvchat.backend.engine.state import RunFolder, read_state
from kvchat.sessions.store.chats import Store
from tests.support.chats import Session, assert_instant, tiny, words
from tests.support.cli import FOREGROUND, start, tiny_flags
from tests.support.engines import wait_until
from tests.support.faulty import (
    PATIENCE_SECONDS,
    Watched,
    assert_sound,
    latest_chat,
    needs_posix,
    response,
    says,
    staged_files,
)
from tests.support.records import chain

pytestmark = needs_posix

PRESS_DURING_IMPORT = """
import signal, sys

class Finder:
    def find_spec(self, name, *ignored):
        if name == {module!r}:
            sys.meta_path.remove(self)
            signal.raise_signal(signal.SIGINT)

sys.meta_path.insert(0, Finder())
"""
PRESS_DURING_EXIT = """
import atexit, signal

atexit.register(lambda: signal.raise_signal(signal.SIGINT))
"""
# A shell shows both as 130.
INTERRUPTED = (130, -signal.SIGINT)


def ask_with_hook(code, folder, server):
    (folder / "sitecustomize.py").write_text(code)
    environment = os.environ | {"PYTHONPATH": str(folder)}
    with Watched("ask", "hello", "--url", server.url, env=environment, **FOREGROUND) as ask:
        return ask.finish()


def interrupt(ask, moment):
    assert ask.reach(moment), ask.stderr()
    ask.process.send_signal(signal.SIGINT)
    return ask.finish()


@pytest.mark.parametrize("module", ["click", "sqlalchemy", "httpx"])
def test_ctrl_c_while_modules_load(server, tmp_path, module):
    assert ask_with_hook(PRESS_DURING_IMPORT.format(module=module), tmp_path, server) in INTERRUPTED


def test_ctrl_c_while_python_exits(server, tmp_path):
    assert ask_with_hook(PRESS_DURING_EXIT, tmp_path, server) in (0, *INTERRUPTED)


def test_ctrl_c_at_each_stage_of_a_turn(home):
    run_folder = RunFolder(home.run)
    with Watched("ask", "hello", *tiny_flags(max_tokens=5000), **FOREGROUND) as loading:
        assert interrupt(loading, lambda: read_state(run_folder)) in INTERRUPTED
    chat = ("--chat", latest_chat(home).chat.id, *tiny_flags(max_tokens=5000))

    with Watched("ask", "--retry", *chat, **FOREGROUND) as streaming:
        assert interrupt(streaming, streaming.stdout) in INTERRUPTED
    reply = latest_chat(home).messages[-1]
    assert reply.status == "interrupted" and reply.text.startswith(streaming.stdout().rstrip())

    with Watched("ask", words(2500), *chat, **FOREGROUND) as sending:
        assert interrupt(sending, lambda: len(latest_chat(home).messages) > 2) in INTERRUPTED

    with Watched("ask", "last", "--at", reply.id, *chat, "--max-tokens", 4, **FOREGROUND) as saving:
        saving.reach(lambda: saving.stdout().endswith("\n"))
        saving.process.send_signal(signal.SIGINT)
        # It may have been about to end anyway.
        assert saving.finish() in (0, *INTERRUPTED)
    assert latest_chat(home).messages[-1].status == "done"
    assert_sound(home)
    wait_until(lambda: not staged_files(home))


@pytest.mark.parametrize("number", ["SIGINT", "SIGHUP", "SIGTERM"])
def test_a_signal_keeps_all_of_the_reply_that_was_shown(home, server, number):
    server.answer, server.stalls = response(says("So far")), True
    with Watched("ask", "hello", "--url", server.url, **FOREGROUND) as ask:
        assert ask.reach(ask.stdout)
        ask.process.send_signal(signal.Signals[number])
        assert ask.finish() != 0
    question, reply = latest_chat(home).messages
    assert (question.text, reply.text, reply.status) == ("hello", "So far", "interrupted")


def test_a_closed_pipe_stops_the_reply_and_keeps_it(home):
    with Session(home, tiny()) as session:
        session.say()
        with start("ask", "more", "--chat", session.chat.chat.id, "--max-tokens", 7000) as ask:
            head = ask.stdout.read(20)
            ask.stdout.close()
            assert ask.stderr.read() == ""
        reply = latest_chat(home).messages[-1]
        assert reply.status == "interrupted" and reply.text.startswith(head)
        session.restart(max_tokens=12)
        assert_instant(session.say(), "disk")


@pytest.mark.parametrize("command", [["show", "chat"], ["export", "--all"]], ids=" ".join)
def test_a_closed_pipe_ends_a_listing_in_silence(home, command):
    with Store(home) as store:
        store.add_chat(chain(*[words(500)] * 100))
    with start(*command) as process:
        process.stdout.read(1)
        process.stdout.close()
        assert process.stderr.read() == ""


def test_a_closed_error_stream_does_not_cost_the_reply(home, server):
    closed = {"preexec_fn": lambda: [os.close(0), os.close(2)]}
    with start("ask", "hello", "--url", server.url, **closed) as ask:
        assert ask.communicate(timeout=PATIENCE_SECONDS)[0] == "Fine.\n"
    assert ask.returncode == 0 and latest_chat(home).messages[-1].text == "Fine."
