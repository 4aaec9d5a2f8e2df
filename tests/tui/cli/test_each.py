"""`kvchat ask --each`, `--attach -`, and the advice for material that cannot fit."""

import json

import pytest

from kvchat.backend.engine.state import stop_engine
from kvchat.backend.home import Home
from tests.support.chats import FEW, words
from tests.support.cli import tiny_flags
from tests.support.documents import write_files
from tests.support.in_process import run, run_json
from tests.support.models import tiny_model
from tests.support.scripted import ScriptedServer


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    (folder := tmp_path / "here").mkdir()
    monkeypatch.chdir(folder)
    return folder


def each(*arguments, **options):
    result = run("ask", "--each", *arguments, "--json", **options)
    return [json.loads(line) for line in result.stdout.splitlines()], result.stderr


def read(reply):
    return reply["prompt_tokens"] - reply["reused_tokens"]


def test_a_pile_is_read_once_and_its_checkpoints_can_be_erased(here):
    write_files(here, {"p/a": words(150, 1), "p/b": "x", "p/c": words(99, 3)})
    flags = tiny_flags(max_tokens=2)
    each("p", "One?", "--no-save", *flags)
    assert run_json("cache")["checkpoints"] == 0
    each("p", "One?", *flags)
    stop_engine(Home.locate())
    replies, _ = each("p", words(40, 4), *flags)
    assert run_json("list") == []
    cache = run_json("cache")
    assert cache["checkpoints"] == cache["each_checkpoints"] == 3
    alone = run_json("ask", words(40, 4), *flags)
    assert len(replies) == 3 and all(read(reply) <= read(alone) + FEW for reply in replies)
    of_the_chat = run_json("cache")["checkpoints"] - 3
    run("cache", "clear", "--each")
    assert of_the_chat and run_json("cache")["checkpoints"] == of_the_chat

    write_files(here, {"big/a": words(9000, 5)})
    advice = run("ask", "--attach", "big", "Why?", "--overflow", "compact", *flags, status=1).stderr
    assert "--each" in advice and "--tools files" in advice and "--overflow" not in advice
    assert "raise --ctx-size" in advice and "model's limit" not in advice


def test_a_larger_context_is_not_advised_beyond_the_models_limit(here):
    write_files(here, {"big/a": words(140_000, 5)})
    for option in ("--attach", "--each"):
        advice = run("ask", option, "big", "Why?", "-m", tiny_model("hybrid"), status=1).stderr
        assert "131,072, which is this model's limit" in advice and "--ctx-size" not in advice


def test_saving_stops_at_half_the_budget_and_chats_are_evicted_last(here):
    write_files(here, {f"p/{n}": words(200, n) for n in range(6)})
    flags, config = tiny_flags(max_tokens=2), Home.locate().config_file
    each("p/0", "One?", *flags)
    budget = 7 * run_json("cache")["state_bytes"]
    write_files(config.parent, {config.name: f"[cache]\nbudget = {budget}"})
    replies, stderr = each("p", "One?", *flags)
    assert len(replies) == 6 and stderr.count("half of the cache budget") == 1
    assert run_json("cache")["each_checkpoints"] == 3
    run("ask", words(60, 9), *flags)
    before = run_json("cache")
    write_files(config.parent, {config.name: f"[cache]\nbudget = {before['bytes'] - 1}"})
    after = run_json("cache")
    assert after["each_checkpoints"] < 3
    assert len({cache["checkpoints"] - cache["each_checkpoints"] for cache in (before, after)}) == 1


def test_one_failure_does_not_stop_the_rest(here):
    files = {"p/a.txt": "alpha", "p/b.pdf": "%PDF-1.4 cut", "p/c.txt": "gamma", "p/d.txt": "delta"}
    write_files(
        here, files | {"p/.env": "K=1", "p/e.bin": bytes(99), "s.json": '{"type": "array"}'}
    )
    with ScriptedServer() as server:
        for reply in ("[1]", "{}", "[3]"):
            server.say(reply)
        paths = ["p/d.txt", "p/.env", "p/e.bin", "p/a.txt", "p/b.pdf", "p/c.txt"]
        replies, stderr = each(
            *paths, "Why so?", "--schema", "s.json", "--url", server.url, status=1
        )
    assert [(r["source"], r["text"], bool(r["error"])) for r in replies] == [
        ("p/a.txt", "[1]", False),
        ("p/b.pdf", None, True),
        ("p/c.txt", "{}", True),
        ("p/d.txt", "[3]", False),
    ]
    assert "2 of 4 files failed: p/b.pdf, p/c.txt" in stderr
    assert "1 likely secret (p/.env), 1 binary (p/e.bin)" in stderr


def test_piped_input_as_an_attachment():
    with ScriptedServer() as server:
        assert "Nothing was piped" in run("ask", "--attach", "-", "Hi", status=1).stderr
        run("ask", "--attach", "-", "Why?", "--url", server.url, input="a log\n")
    question = run_json("show", "last")["messages"][0]
    assert question["text"] == "Why?" and question["attachments"][0]["name"] == "stdin"


def test_a_shared_file_is_sent_once_and_failures_have_the_same_fields(here):
    write_files(here, {"p/a.txt": "alpha", "p/b.pdf": "%PDF-1.4 cut", "p/c.txt": "gamma"})
    with ScriptedServer() as server:
        flags = ("--attach", "p/a.txt", "--extract", "--logprobs", "--url", server.url)
        replies, _ = each("p", "Why so?", *flags, status=1)
    assert replies[1]["error"] and replies[0].keys() == replies[1].keys()
    assert [str(request["messages"]).count("alpha") for request in server.requests] == [1, 1]


def test_piped_input_is_read_once_and_only_after_the_files(here):
    write_files(here, {"a.txt": "alpha"})
    with ScriptedServer() as server:
        ask = ("ask", "Why?", "--url", server.url, "--attach", "-")
        run(*ask, "a.txt", "--attach", "-", input="a log\n")
        text = server.last_prompt[-1][1]
        assert text.count("a log") == 1 and text.index("a log") < text.index("alpha")
        # The pipe is empty here, so reading it first would give another error.
        assert "no.txt" in run(*ask, "--attach", "no.txt", status=1).stderr


def test_flags_that_cannot_work_together_are_refused_before_asking(here):
    write_files(here, {"s.json": '{"type": "array"}'})
    with ScriptedServer() as server:
        ask = ("ask", "--url", server.url)
        assert "--extract" in run(*ask, "--extract", "--schema", "s.json", "Hi", status=2).stderr
        assert "--each" in run(*ask, "--each", "s.json", "--retry", status=2).stderr
