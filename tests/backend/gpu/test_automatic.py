"""A first run on a machine with a GPU, as `kvchat ask` shows it."""

import os
import platform
import sys

import pytest

from kvchat.backend.engine.state import stop_engine
from kvchat.backend.gpu import install
from kvchat.backend.gpu.detect import Gpu
from kvchat.backend.home import Home
from tests.support.chats import FEW, words
from tests.support.cli import tiny_flags
from tests.support.in_process import run, run_json
from tests.support.old_engine import use_vulkan

# Stands in for the download: it notes each call, and "installs" $ENGINE, or fails if there is none.
INSTALLER = """
import json, os, pathlib
job = json.loads(input())
tell = lambda **message: print(json.dumps(message), flush=True)
with open(os.environ["CALLS"], "a") as calls:
    calls.write("x")
if not (engine := os.environ.get("ENGINE")):
    tell(problem="No connection.", next_step="Try again.")
    raise SystemExit
tell(backend="vulkan", version="9222", total=200_000_000)
server = pathlib.Path(job["prefix"], "bin/llama-server")
server.parent.mkdir()
server.write_text(f'#!/bin/sh\\nexec "{engine}" "$@"')
server.chmod(0o700)
tell(finished=True)
"""


@pytest.fixture
def installs(monkeypatch, tmp_path):
    """A machine with a card. Returns a function that counts the attempts to install."""
    if os.name == "nt":
        pytest.skip("The stand-in engine is a shell script.")
    (calls := tmp_path / "calls").touch()
    monkeypatch.setenv("CALLS", str(calls))
    monkeypatch.delenv("ENGINE", raising=False)
    monkeypatch.setattr(install, "INSTALLER", (sys.executable, "-c", INSTALLER))
    monkeypatch.setattr(install, "detect_gpus", lambda: [Gpu("AMD", "Radeon RX 7900", 20 * 2**30)])
    monkeypatch.setattr(platform, "system", lambda: "Linux")
    monkeypatch.delenv("KVCHAT_NO_GPU_INSTALL")
    return lambda: len(calls.read_text())


def ask(home, *flags):
    """What a run says on stderr. The next one has to start an engine again."""
    said = run("ask", "hello", *tiny_flags(max_tokens=2), *flags).stderr
    stop_engine(home)
    return said


def test_a_first_ask_installs_the_engine_and_resumes_on_it(home, installs, monkeypatch, tmp_path):
    use_vulkan(elsewhere := Home.under(tmp_path / "elsewhere"), monkeypatch)
    monkeypatch.setenv("ENGINE", str(install.installed_engine(elsewhere).server))
    monkeypatch.setenv("KVCHAT_ENGINE_EXTRA_ARGS", "--no-warmup")
    said = run("ask", words(40), *tiny_flags("dense", max_tokens=2)).stderr
    assert "Radeon RX 7900" in said and said.count("200 MB") == 1
    status = run_json("engine", "status")
    assert (status["kind"], status["device"], status["gpu_layers"]) == ("vulkan", "Vulkan0", 4)
    stop_engine(home)
    reply = run_json("ask", "-c", "and then")
    assert reply["cache_source"] == "disk" and reply["reprocessed_tokens"] <= FEW
    assert reply["reused_tokens"] > 40 and installs() == 1


def test_a_failed_install_is_told_once_and_not_tried_again(home, installs):
    said = ask(home)
    assert "Radeon RX 7900" in said and "goes on with the CPU. No connection." in said
    run("cache", "clear")
    assert "Radeon" not in ask(home) and installs() == 1


def test_a_choice_of_engine_is_left_alone_and_checkpoints_are_not_given_up_unasked(
    home, installs, monkeypatch
):
    assert "Radeon" not in ask(home, "--llama-server", "builtin")
    with monkeypatch.context() as on_cpu:
        on_cpu.setenv("KVCHAT_ENGINE_GPU_LAYERS", "0")
        assert "Radeon" not in ask(home)
    said = ask(home)
    assert "Radeon RX 7900" in said and "`kvchat engine install`" in said and "again, once" in said
    assert installs() == 0
