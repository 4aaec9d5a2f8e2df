"""`kvchat launch`, with a script that stands in for the agent."""

import json
import os
import signal
import socket
import sys
import tomllib
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from kvchat.tui.cli.agents import AGENTS, ServerFacts
from kvchat.tui.cli.main import run
from tests.support import cli
from tests.support.chats import words
from tests.support.models import tiny_model
from tests.support.puppet import tool_template

STAND_IN = f"""#!{sys.executable} -S
import json, os, signal, sys
from urllib.request import Request, urlopen

def ask(key):
    messages = [dict(role="system", content={words(300)!r}), dict(role="user", content="Hello")]
    url = os.environ["ANTHROPIC_BASE_URL"] + "/v1/chat/completions"
    body = json.dumps(dict(messages=messages)).encode()
    try:
        return urlopen(Request(url, body, dict(Authorization="Bearer " + key))).status
    except OSError as error:
        return error.code

heeds = signal.getsignal(signal.SIGINT) != signal.SIG_IGN
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
key = os.environ["ANTHROPIC_AUTH_TOKEN"]
print(json.dumps([sys.argv[1:], dict(os.environ), heeds, ask("wrong"), ask(key)]), flush=True)
signal.sigwait([signal.SIGINT])
print(ask(key), flush=True)
signal.pause()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="It sends signals to a process group.")
def test_the_agent_gets_a_server_the_terminal_and_its_exit_status(home, tmp_path):
    (script := tmp_path / "claude").write_text(STAND_IN)
    script.chmod(0o755)
    (user := tmp_path / "user").mkdir()
    variables = {"PATH": str(tmp_path), "HOME": str(user), "ANTHROPIC_API_KEY": "made-up"}
    model = tiny_model("hybrid", template=tool_template())
    arguments = ("launch", "claude", *cli.tiny_flags(), "-m", model, "--", "--model", "a b")
    options = {"env": os.environ | variables, "start_new_session": True, **cli.FOREGROUND}
    with cli.start(*arguments, **options) as process:
        try:
            passed, environment, heeds_ctrl_c, *statuses = json.loads(process.stdout.readline())
            os.killpg(process.pid, signal.SIGINT)
            after_ctrl_c = process.stdout.readline()
        finally:
            process.terminate()
        output, errors = process.communicate()
    assert heeds_ctrl_c and statuses == [401, 200] and after_ctrl_c == "200\n"
    assert process.returncode == 128 + signal.SIGTERM and not output
    assert passed[-2:] == ["--model", "a b"] and "ANTHROPIC_API_KEY" not in environment
    assert environment["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == "8192"
    assert "127.0.0.1" in environment["NO_PROXY"]
    assert not list(user.iterdir()) and not Path(passed[1]).exists()
    last_line = errors.splitlines()[-1]
    assert "2 requests reused 3" in last_line and "saved about" in last_line
    assert "reprocessed" in Path(last_line.partition("Log: ")[2]).read_text()
    assert "reprocessed" not in errors
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", urlsplit(environment["ANTHROPIC_BASE_URL"]).port))


@pytest.mark.parametrize("name", AGENTS)
def test_each_agent_is_told_the_server_and_keeps_its_rules(name, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENCODE_CONFIG_CONTENT", '{"permission": "ask"}')
    server = ServerFacts("http://127.0.0.1:4711/v1", "secret", 'a "b"', 54321, 999, False)
    invocation = AGENTS[name].configure(server, ["run", "text"], tmp_path)
    files = [path.read_text() for path in tmp_path.iterdir()]
    told = "".join([*invocation.arguments, *invocation.variables.values(), *files])
    assert "127.0.0.1:4711" in told and "54321" in told and "secret" in told
    assert invocation.arguments[-2:] == ["run", "text"]
    assert "secret" not in "".join(invocation.arguments)
    if name == "codex":
        assert tomllib.loads("\n".join(invocation.arguments[1:-2:2]))["model"] == 'a "b"'
    if name == "opencode":
        rules = json.loads(invocation.variables["OPENCODE_CONFIG_CONTENT"])["permission"]
        assert rules == {"*": "ask", "question": "deny"}


def test_a_missing_agent_is_named_with_the_way_to_install_it(home, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert run(["launch", "codex"]) == 1
    assert "npm install -g @openai/codex" in capsys.readouterr().err


@pytest.mark.skipif(sys.platform == "win32", reason="The stand-in is a shell script.")
def test_no_agent_is_started_on_a_model_that_cannot_call_tools(tmp_path, monkeypatch, capfd):
    (script := tmp_path / "pi").write_text("#!/bin/sh\necho started\n")
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert run(["launch", "pi", *map(str, cli.tiny_flags())]) == 1
    output, errors = capfd.readouterr()
    assert not output and "cannot call tools, which pi needs" in errors
