"""What scripts ask of `kvchat ask` and the Python API: chats, settings, material and schemas."""

import io
import json
import threading
from types import SimpleNamespace

import pytest

from kvchat.sessions import Attachment, ChatSettings, KvchatError, Workspace
from kvchat.tui.cli import inputs
from tests.support.chats import words
from tests.support.cli import tiny_flags
from tests.support.documents import write_files
from tests.support.faulty import ENDING, RawServer, response, says
from tests.support.in_process import run, run_json
from tests.support.scripted import ScriptedServer, calls

SCHEMA = {
    "type": "object",
    "properties": {"pet": {"enum": ["cat", "dog"]}, "old": {"type": "boolean"}},
    "required": ["pet", "old"],
    "additionalProperties": False,
}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    (folder := tmp_path / "here").mkdir()
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def server(monkeypatch):
    with RawServer() as running:
        monkeypatch.setenv("KVCHAT_URL", running.url)
        yield running


def questions():
    return [each for each in run_json("show", "last")["messages"] if each["role"] == "user"]


def test_every_way_to_name_the_latest_chat(server):
    assert "no chat yet" in run("ask", "-c", "hi", status=1).stderr
    older, chat = (run_json("ask", text)["chat_id"] for text in ("older", "one"))
    for words_before in (
        ["ask", "-c"],
        ["-c", "ask"],
        ["ask", "--chat", "last"],
        ["-r", chat, "ask"],
    ):
        assert run_json(*words_before, "more")["chat_id"] == chat
    assert len(questions()) == 5
    assert "use -c" in run("ask", "--continue", "hi", status=2).stderr
    assert "one chat" in run("ask", "-c", "--chat", older, "hi", status=2).stderr
    assert "`last`" in run("-c", "show", status=2).stderr
    assert "name the chat" in run("-r", "--tools", "files", status=2).stderr


def test_settings_from_a_preset_assignments_a_file_and_flags(server, home, here):
    preset = "[presets.terse]\ntop_k = 1\ntop_p = 0.5\nseed = 1\n"
    write_files(home.config_file.parent, {home.config_file.name: preset})
    write_files(here, {"system.txt": "Sois très bref.\r\n".encode("utf-16")})
    flags = "--preset terse --set top-k=2 --set seed=2 --seed 3 --system-file system.txt -m raw"
    chat = run_json("ask", "hi", *flags.split())["chat_id"]
    with Workspace() as workspace:
        settings = workspace.open_chat(chat).settings
    assert (settings.top_p, settings.top_k, settings.seed) == (0.5, 2, 3)
    assert (settings.system, settings.model) == ("Sois très bref.", "raw")
    wrong = {"--preset ters": "terse?", "--set top_k": "NAME=VALUE", "--set topk=1": "top_k?"}
    for flags, hint in (wrong | {"--system a --system-file system.txt": "not both"}).items():
        assert hint in run("ask", "hi", *flags.split(), status=2).stderr


@pytest.mark.parametrize(
    ("arguments", "names", "text"),
    [
        (["--attach", "s/a.py", "s/b.py", "why"], ["s/a.py", "s/b.py"], "why"),
        (["why", "--attach", "s/a.py", "s/b.py"], ["s/a.py", "s/b.py"], "why"),
        (["--attach", "s/a.py", "tests", "pass?"], ["s/a.py"], "tests pass?"),
        (["--attach", "s/a.py", "tests", "do they pass?"], ["s/a.py", "tests/t"], "do they pass?"),
        (["--attach", "s/a.py", "--", "s/b.py"], ["s/a.py"], "s/b.py"),
        (["--attach", "s/*.py", "see @tests/t"], ["s/a.py", "s/b.py"], "see @tests/t"),
        (["!echo hi > ran"], [], "!echo hi > ran"),
    ],
)
def test_which_arguments_are_attached(server, here, arguments, names, text):
    write_files(here, dict.fromkeys(["s/a.py", "s/b.py", "tests/t"], "x"))
    run("ask", *arguments)
    (question,) = questions()
    assert ([each["name"] for each in question["attachments"]], question["text"]) == (names, text)
    assert not (here / "ran").exists()


def test_a_slow_pipe_is_named_and_no_stdin_leaves_it(server, monkeypatch):
    run("ask", "--no-stdin", "hi", input="piped")
    assert questions()[0]["text"] == "hi"
    told, notes = threading.Event(), []
    monkeypatch.setattr(inputs, "_SILENT_SECONDS", 0)
    monkeypatch.setattr(inputs, "note", lambda text: (notes.append(text), told.set()))
    slow = SimpleNamespace(read=lambda size: told.wait(30) and b"late")
    stdin = SimpleNamespace(isatty=lambda: False, fileno=io.BytesIO().fileno, buffer=slow)
    monkeypatch.setattr("sys.stdin", stdin)
    assert inputs.read_piped(optional=True) == "late" and "--no-stdin" in notes[0]


@pytest.mark.parametrize("exact", ["--no-exact", "--exact"])
def test_no_save_reads_checkpoints_and_leaves_no_trace(home, here, exact):
    write_files(here, {"p/a": words(150), "p/b": words(150, 1), "p/.env": "K=1", "n": words(99, 2)})
    flags = [*tiny_flags(), exact, "--seed", 1, "--logprobs"]
    first = run("ask", "--attach", "p", "the dog", *flags).stderr
    assert "tokens, 2 files\n  left out: 1 likely secret (p/.env)" in first
    before = run_json("show", "last"), run_json("cache")["checkpoints"]
    fresh = run_json("ask", "--no-save", "--attach", "p", "the cat", *flags)
    assert fresh["chat_id"] is None and (fresh["reused_tokens"] > 300 or exact == "--exact")
    more = run_json(
        "ask", "--no-save", "-c", "--attach", "n", "the cat", *flags, "--set", "top_k=3"
    )
    assert more["reused_tokens"] > 300 and more["text"]
    assert (run_json("show", "last"), run_json("cache")["checkpoints"]) == before
    assert len(run_json("list")) == 1
    for record in home.run.glob("**/records/*"):
        assert not record.read_bytes().partition(b"\n")[2]
    stored = run_json("ask", "-c", "--attach", "n", "the cat", *flags, "--set", "top_k=3")
    assert stored["logprobs"] == more["logprobs"] or exact == "--no-exact"


def test_the_engine_enforces_a_schema_and_a_replay_uses_it(here):
    write_files(here, {"s.json": json.dumps(SCHEMA).encode("utf-8-sig")})
    flags = ["--schema", "s.json", *tiny_flags(max_tokens=300), "--exact", "--no-think"]
    assert json.loads(run("ask", "hi", *flags).stdout).keys() == {"pet", "old"}
    assert [turn["identical"] for turn in run_json("replay", "last")] == [True]
    assert "length limit" in run("ask", "hi", *flags, "--max-tokens", 3, status=1).stderr


@pytest.mark.parametrize(
    ("schema", "problem"),
    [
        ("{", "not JSON"),
        ("[]", "not a JSON object"),
        ('{"type": "text"}', "wrong at $.type"),
        ('{"pet": "string"}', "no keyword"),
        ('{"items": {"$ref": "other.json"}}', "another document"),
    ],
)
def test_a_wrong_schema_is_refused_before_anything_is_sent(here, schema, problem):
    write_files(here, {"s.json": schema})
    assert problem in run("ask", "hi", "--schema", "s.json", status=1).stderr
    assert run_json("list") == []


def test_the_python_api_takes_sources_and_schemas(server, here):
    write_files(here, {"p/a": "1\n2", "p/b": "b"})
    with Workspace() as workspace:
        chat = workspace.new_chat(ChatSettings())
        chat.send("why", [Attachment("own", "text"), "p/a:2", here / "p"])
        assert [each.name for each in chat.path()[0].attachments] == ["own", "p/a:2", "p/a", "p/b"]
        for answer, problem in {"Sure!": "not JSON", '{"pet": 1}': "breaks the schema"}.items():
            server.answer = response(says(answer) + ENDING)
            with pytest.raises(KvchatError, match=problem):
                chat.send("which", schema=SCHEMA)
            assert chat.leaf.text == answer
        for wrong in ({"attachments": [5]}, {"attachments": "p"}, {"schema": "{}"}):
            with pytest.raises(KvchatError, match="cannot be of type"):
                chat.send("x", **wrong)


def test_continuing_a_turn_makes_room_only_once_if_that_does_not_help(monkeypatch):
    monkeypatch.setenv("KVCHAT_TOOLS_MAX_STEPS", "1")
    with ScriptedServer() as server:
        server.say(*calls(("list_files", {})))
        run("ask", "Go", "--url", server.url, "--tools", "files", "--allow", "files", status=3)
        for _ in range(9):
            server.refuse(400, "This model's maximum context length is 4096 tokens.")
        failed = run("ask", "-c", "--continue", "--overflow", "latest", status=1)
    assert failed.stderr.count("outgrew the context") == 1
