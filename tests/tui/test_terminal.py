"""The whole program in a real terminal."""

import json
import shlex
import sqlite3
import subprocess
import sys
from contextlib import closing

import psutil
import pytest

from kvchat.sessions.store.chats import Store
from tests.support.models import tiny_model
from tests.support.scripted import ScriptedServer
from tests.support.stores import draft_text
from tests.support.terminal import KVCHAT, Terminal, needs_tmux, wait_until

HEAVY = {"sqlalchemy", "httpx", "markdown_it", "pygments.lexers", "numpy", "xllamacpp", "tomlkit"}


@pytest.fixture
def server():
    with ScriptedServer() as server:
        yield server


def stored(home):
    with Store(home) as store:
        record = store.load(store.latest())
        return record, draft_text(store, record.chat.id)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_the_first_frame_needs_no_heavy_module():
    script = "import sys, kvchat.tui.cli.main, kvchat.tui.cli.start_app, kvchat.tui.app\n"
    script += "print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "textual.app" in loaded and not HEAVY & set(loaded)


def test_the_preview_of_a_chat_does_not_wait_for_sqlalchemy():
    script = "import sys, kvchat.sessions.store.preview; sys.exit('sqlalchemy' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@needs_tmux
def test_bursts_pastes_and_the_external_editor(home, server, tmp_path):
    script = "import sys; open(sys.argv[-1], 'a').write(' from outside ' + sys.argv[1])"
    editor = shlex.join([sys.executable, "-c", script]) + " $(date)"
    with Terminal([*KVCHAT, "--url", server.url], environment={"VISUAL": editor}) as terminal:
        terminal.wait_for("scripted")
        terminal.press("onx", "BSpace", "e", "C-j", "wo", "Left", "Left", "t\u200c\u3000", "Enter")
        terminal.press("after")
        terminal.wait_for("Reply 1.", "› after")
        assert server.last_prompt == [("user", "one\nt\u200c\u3000wo")]

        log = " \x1b[31mred\x1b[0m\n\x1b]0;owned\x07 a line that runs well past any escape\nend"
        terminal.paste(log)
        terminal.wait_for("[paste 1: 3 lines]")
        assert len(server.requests) == 1
        terminal.press("Enter")
        terminal.wait_for("Reply 2.", "␛[31mred")
        assert server.last_prompt[-1] == ("user", "after" + log) and terminal.title() != "owned"

        terminal.press("BTab", "c", "i", "typed", "C-g")
        terminal.wait_for("› typed from outside $(date)")
        assert terminal.clipboard() == "Reply 2."

        terminal.press("C-q")
        assert terminal.wait_for_exit() == 0
        record, draft = stored(home)
        assert f"kvchat -r {record.chat.id}" in terminal.screen(history=True)
        assert draft == "typed from outside $(date)"


@needs_tmux
@pytest.mark.parametrize("ending", ["closed", "terminated"])
def test_the_draft_and_the_reply_so_far_outlive_the_terminal(home, server, ending):
    server.say_slowly("Half a reply", " that never ends.")
    with Terminal([*KVCHAT, "--url", server.url]) as terminal:
        process = terminal.process
        terminal.wait_for("›")
        terminal.press("Hello", "Enter")
        terminal.wait_for("Half a reply")
        terminal.press("queued", "Enter")
        terminal.wait_for("queued")
        terminal.press("unsent")
        terminal.wait_for("› unsent")
        if ending == "closed":
            terminal.close()
        else:
            process.terminate()
        wait_until(lambda: has_ended(process))
    record, draft = stored(home)
    assert [(m.text, m.status) for m in record.messages] == [
        ("Hello", "done"),
        ("Half a reply", "interrupted"),
    ]
    assert draft == "queued\nunsent"


@needs_tmux
@pytest.mark.parametrize(
    ("arguments", "config", "message"),
    [(["-r", "nope"], "", "nope"), ([], '[keys]\n"chat.tre" = "f2"', "Did you mean chat.tree?")],
)
def test_a_bad_start_is_explained(home, arguments, config, message):
    home.config.mkdir(parents=True)
    home.config_file.write_text(config)
    with Terminal([*KVCHAT, *arguments], size=(200, 24)) as terminal:
        assert terminal.wait_for_exit() == 1
        assert message in terminal.screen(history=True)
        assert "Traceback" not in terminal.screen(history=True)


@needs_tmux
def test_chat_kill_resume_and_branch_on_the_real_engine(home):
    flags = ["--model", tiny_model("hybrid"), "--max-tokens", "6"]
    with Terminal([*KVCHAT, *flags], size=(120, 40)) as terminal:
        terminal.wait_for("›")
        for turn, question in enumerate(["The first question", "The second question"], 1):
            terminal.press(question, "Enter")
            wait_until(lambda turn=turn: terminal.screen().count("first token") == turn)
            terminal.wait_for("● saved")
        terminal.process.kill()
    status = json.loads(subprocess.check_output([*KVCHAT, "engine", "status", "--json"]))
    psutil.Process(status["pid"]).kill()

    with Terminal([*KVCHAT, "-c"], size=(120, 40)) as terminal:
        terminal.wait_for("The second question")
        terminal.press("/tree", "Enter")
        terminal.wait_for("type to search")
        terminal.press("Up", "Enter")
        terminal.wait_for("› The second question")
        terminal.press(", changed", "Enter")
        terminal.wait_for("‹ 2/2 ›", "reused from disk", "● saved")
        terminal.press("/quit", "Enter")
        assert terminal.wait_for_exit() == 0

    messages = stored(home)[0].messages
    old, new = (m for m in messages if m.text.startswith("The second question"))
    assert old.parent_id == new.parent_id and new.text.endswith(", changed")
    assert messages[-1].parent_id == new.id and messages[-1].run.counts.reprocessed_tokens <= 8


@needs_tmux
def test_input_methods_other_layouts_and_a_paste_without_brackets(home, server):
    with Terminal([*KVCHAT, "--url", server.url]) as terminal:
        terminal.wait_for("scripted")
        for control_c in ("\x1b[1089;5u", "\x1b[1089::99;5u"):
            terminal.type("unwanted")
            terminal.wait_for("› unwanted")
            terminal.type(control_c)
            wait_until(lambda: "unwanted" not in terminal.screen())
        terminal.type("\x1b[32;;20170:22825:22825:27668:22909u👩\u200d🔬\u3000да")
        terminal.wait_for("今天天气好")
        terminal.type("one\rtwo\rthree")
        terminal.wait_for("three")
        assert not server.requests
        terminal.press("!", "Enter")
        terminal.wait_for("Reply 1.")
        assert server.last_prompt == [("user", "今天天气好👩\u200d🔬\u3000даone\ntwo\nthree!")]


@needs_tmux
def test_a_command_that_is_pasted_without_marks_waits_for_enter(home, server, tmp_path):
    with Terminal([*KVCHAT, "--url", server.url], cwd=tmp_path) as terminal:
        terminal.wait_for("scripted")
        terminal.press("Hello", "Enter")
        terminal.wait_for("Reply 1.")
        for line in ("!touch x\n", "!touch y\r\n", "/export json z\n", "/delete\n"):
            terminal.paste(line, marked=False)
            # Had Enter been obeyed, this would start a line of its own.
            terminal.wait_for(line.strip())
            terminal.type("?")
            terminal.wait_for(f"› {line.strip()}?")
            terminal.press("C-c")
            wait_until(lambda: "?" not in terminal.screen())
        assert not {"x", "y", "z"} & {path.stem for path in tmp_path.iterdir()}
        terminal.paste("!touch meant\n", marked=False)
        terminal.wait_for("› !touch meant")
        terminal.press("Enter")
        wait_until((tmp_path / "meant").exists)


@needs_tmux
def test_a_command_that_waits_for_the_database_is_printed_on_quitting(home, server):
    with Terminal([*KVCHAT, "--url", server.url], size=(120, 24)) as terminal:
        terminal.wait_for("scripted")
        terminal.press("Hello", "Enter")
        terminal.wait_for("Reply 1.", "tok/s")
        with closing(sqlite3.connect(home.database, isolation_level=None, timeout=30)) as other:
            other.execute("BEGIN IMMEDIATE")
            terminal.paste("/system Be brief.")
            terminal.wait_for("› /system Be brief.")
            terminal.press("Enter")
            terminal.wait_for("waiting for another process")
            terminal.press("C-q")
            terminal.wait_for("was not run, because the database was in use: /system Be brief.")
        assert terminal.wait_for_exit() == 0
