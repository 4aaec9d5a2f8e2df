"""A reply that is not a whole answer says so wherever it is shown."""

import json

import pytest

from tests.support.faulty import latest_chat
from tests.support.in_process import run, run_json
from tests.support.replaying import ReplayingServer, chunk, stream_of
from tests.support.scripted import ScriptedServer, calls


def ending(delta, reason):
    return ReplayingServer(stream_of(chunk(delta), chunk({}, finish_reason=reason)))


@pytest.mark.parametrize(
    ("delta", "reason", "text", "words"),
    [
        ({"content": "Half a"}, "length", "Half a", "cut off"),
        ({"content": "Half a"}, "MAX_TOKENS", "Half a", "cut off"),
        ({"reasoning_content": "Let me"}, "length", "", "while still thinking"),
        ({"content": "<think>Let me"}, "length", "", "while still thinking"),
        ({"content": "Half a"}, "content_filter", "Half a", "content filter"),
        ({}, "content_filter", "", "content filter"),
        ({"refusal": "I will not."}, "stop", "I will not.", "refused"),
        ({"reasoning": "Done."}, "stop", "", "no answer"),
        ({}, "stop", "", "empty"),
    ],
)
def test_an_early_end_is_named_everywhere(home, tmp_path, delta, reason, text, words):
    with ending(delta, reason) as server:
        asked = run("ask", "hi", "--url", server.url, "--json", status=3)
    result = json.loads(asked.stdout)
    assert result["text"] == text and words in result["warning"] and words in asked.stderr
    assert latest_chat(home).messages[-1].warning == result["warning"]
    assert words in run("show", result["chat_id"]).stdout
    for name in ("chat.md", "chat.html"):
        run("export", result["chat_id"], "-o", tmp_path / name)
        assert result["warning"][-12:] in (tmp_path / name).read_text("utf-8")


@pytest.mark.parametrize(
    ("delta", "reason", "generated", "status"),
    [
        ({"content": "Half a"}, "length", 20, 0),
        ({"content": "Half a"}, "length", None, 0),
        # The context, or a limit of the server's own, ended it first.
        ({"content": "Half a"}, "length", 7, 3),
        ({"reasoning_content": "Let me"}, "length", 20, 3),
        ({"content": "\n"}, "length", 20, 3),
        ({"content": "Half a"}, "content_filter", 20, 3),
    ],
)
def test_only_an_answer_that_reaches_the_users_limit_is_a_success(delta, reason, generated, status):
    usage = {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": generated}}
    with ReplayingServer(stream_of(chunk(delta, finish_reason=reason), usage)) as server:
        asked = run("ask", "hi", "--url", server.url, "--max-tokens", 20, status=status)
    assert asked.stdout.strip() == delta.get("content", "").strip() and asked.stderr


def test_a_limit_in_a_servers_profile_is_the_users_too(home):
    with ending({"content": "Half a"}, "length") as server:
        home.config_file.parent.mkdir(parents=True, exist_ok=True)
        home.config_file.write_text(f'[servers.s]\nurl = "{server.url}"\nbody.max_tokens = 2\n')
        assert run("ask", "hi", "--server", "s").stdout == "Half a\n"


def test_a_refused_call_and_the_step_limit_are_no_whole_answer(monkeypatch):
    with ScriptedServer() as server:
        flags = ("--url", server.url, "--tools", "files")
        server.say(*calls(("list_files", {})))
        refused = run_json("ask", "Go", *flags, status=3)
        assert refused["text"] == "Reply 2." and "list_files" in refused["warning"]

        monkeypatch.setenv("KVCHAT_TOOLS_MAX_STEPS", "1")
        server.say(*calls(("list_files", {})))
        stopped = run_json("ask", "Go", *flags, "--allow", "files", status=3)
        assert "limit of 1 step" in stopped["warning"]
        assert run_json("ask", "-c", "--continue")["warning"] is None


def test_a_pipe_gets_the_replys_own_characters():
    text = "mark a\r\nb\x0c\x1b[31mc\x1b[0m\u2028d\u2029\x85\x00\x7f\u202e\re \x0c"
    with ending({"content": text}, "stop") as server:
        assert run("ask", "why\x1b[1m", "--url", server.url).stdout == text + "\n"
        assert run("show", "last").stdout.endswith(f"why\x1b[1m\n\nai  m1\n{text}\n")
        assert "why\x1b[1m" in run("list").stdout
        assert "\x1b[31mc" in run("search", "mark").stdout
        server.answer = stream_of(chunk({"content": "other"}, finish_reason="stop"))
        assert "-mark a\r\n-b\x0c\x1b[31mc\x1b[0m\u2028d" in run("replay", "last").stdout


def test_json_that_follows_a_schema_is_still_json_in_a_pipe(tmp_path):
    (schema := tmp_path / "schema.json").write_text('{"type": "array"}')
    with ending({"content": '[\r\n"a\u2028b\x85"]'}, "stop") as server:
        asked = run("ask", "hi", "--url", server.url, "--schema", schema)
    assert json.loads(asked.stdout) == ["a\u2028b\x85"]


def test_a_whole_answer_has_no_warning(home):
    with ending({"content": "Yes."}, "stop") as server:
        asked = run("ask", "hi", "--url", server.url, "--json")
    assert json.loads(asked.stdout)["warning"] is None and not asked.stderr


def test_an_error_keeps_the_text_and_fails(home):
    with ending({"content": "Half a"}, "error") as server:
        asked = run("ask", "hi", "--url", server.url, status=1)
    assert asked.stdout == "Half a\n" and "with an error" in asked.stderr
    assert "error" in latest_chat(home).messages[-1].warning


def test_a_character_split_over_two_events_is_printed_whole(home):
    halves = (f"data: {json.dumps(chunk({'content': half}))}" for half in "\ud83d\ude42")
    with ReplayingServer(stream_of(*halves)) as server:
        assert run("ask", "hi", "--url", server.url).stdout == "🙂\n"
