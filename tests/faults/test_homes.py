"""A home that is crowded, oddly named, or left alone."""

import json
import shutil
import stat
from contextlib import ExitStack

import pytest

from kvchat.backend.engine.state import RunFolder, running_engine, stop_engine
from kvchat.backend.home import Home
from kvchat.sessions.store.chats import Store
from tests.support.chats import Session, tiny, words
from tests.support.cli import run, run_json, tiny_flags
from tests.support.engines import is_gone, wait_until
from tests.support.faulty import (
    Watched,
    assert_sound,
    engine_processes,
    needs_posix,
    staged_files,
)
from tests.support.models import tiny_model


def test_eight_processes_start_on_one_fresh_home(home):
    flags = (*tiny_flags(), "--exact", "--seed", 1, "--json")
    with ExitStack() as stack:
        asks = [stack.enter_context(Watched("ask", words(50, n % 2), *flags)) for n in range(8)]
        assert [ask.finish() for ask in asks] == [0] * 8, [ask.stderr() for ask in asks]
    results = [json.loads(ask.stdout()) for ask in asks]
    texts = [result["text"] for result in results]
    assert texts == texts[:2] * 4 and texts[0] != texts[1]
    with Store(home) as store:
        assert [store.load(each["chat_id"]).messages[1].text for each in results] == texts
    state = running_engine(home)
    assert {process.pid for process in engine_processes(home)} == {state.pid, state.supervisor_pid}
    assert not home.engine_log.with_suffix(".previous.log").exists()
    assert staged_files(home) == []
    assert_sound(home)


@needs_posix
def test_odd_names_mean_nothing_to_kvchat_or_to_a_shell(tmp_path, monkeypatch):
    odd = "Zoë's 日本 [a]*?#%20 $(touch run1) `touch run2`; touch run3 \"&"
    home = Home.under(tmp_path / odd)
    monkeypatch.setenv("KVCHAT_HOME", str(tmp_path / odd))
    monkeypatch.setenv("KVCHAT_ENGINE_IDLE_SECONDS", "0")
    monkeypatch.chdir(tmp_path)
    model = shutil.copy(tiny_model("hybrid"), tmp_path / f"{odd}.gguf")
    (notes := tmp_path / f"{odd}.txt").write_text(odd)
    # With no mask, only kvchat's own care keeps its files private.
    unmasked = {"umask": 0}
    try:
        flags = ("--model", model, "--system", odd, "--attach", notes, "--max-tokens", 4)
        chat = run_json("ask", odd, *flags, "--ctx-size", 2048, **unmasked)["chat_id"]
        wait_until(lambda: not engine_processes(home))
        again = run_json("ask", words(10), "--chat", chat, **unmasked)
        assert (again["cache_source"], again["miss_reason"]) == ("disk", None)
        run("export", chat, "--with-cache", "-o", f"{odd}.kvchat", **unmasked)
    finally:
        stop_engine(home)
    with Store(home) as store:
        question = store.load(chat).messages[0]
    assert (question.text, question.attachments[0].name) == (odd, notes.name)
    names = {path.name for path in tmp_path.iterdir()}
    assert names == {odd + end for end in ("", ".gguf", ".txt", ".kvchat")}
    for path in [tmp_path / odd, tmp_path / f"{odd}.kvchat", *(tmp_path / odd).rglob("*")]:
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600), path


def test_an_idle_engine_ends_and_takes_its_files_along(home, monkeypatch):
    monkeypatch.setenv("KVCHAT_ENGINE_IDLE_SECONDS", "1")
    with Watched("ask", "hello", *tiny_flags()) as ask:
        state = wait_until(lambda: running_engine(home), seconds=90)
        assert ask.finish() == 0
    wait_until(lambda: is_gone(state.pid) and is_gone(state.supervisor_pid))
    assert [path for path in home.run.rglob("*") if path.is_file() and path.stat().st_size] == []
    assert staged_files(home) == []


@pytest.mark.parametrize("change", [{"kvchat_version": "0.2.9"}, {"an_unknown_field": 1}])
def test_the_engine_of_another_version_of_kvchat_is_replaced(home, change):
    with Session(home, tiny()) as session:
        session.say()
    old, file = running_engine(home), RunFolder(home.run).state
    # As after an upgrade of kvchat while its engine was up.
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    run("ask", "more", "--chat", session.chat.chat.id, timeout=40)
    assert is_gone(old.pid)
