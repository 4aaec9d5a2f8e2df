"""Starting, joining and losing kvchat's own engine."""

from dataclasses import replace

import psutil
import pytest

from kvchat.backend.engine import identity
from kvchat.backend.engine.state import running_engine
from kvchat.backend.engine.target import BUILTIN_STATE_FORMAT
from kvchat.backend.errors import EngineError
from kvchat.backend.events import EngineReady, Notice
from kvchat.backend.gpu.installed import InstalledEngine, record_engine
from kvchat.backend.models.shape import read_shape
from tests.support.chats import Session, assert_instant, tiny
from tests.support.cli import run_json
from tests.support.engines import is_gone, kill_engine, wait_until
from tests.support.faulty import needs_posix
from tests.support.models import tiny_model
from tests.support.old_engine import use_conda_engine, use_vulkan


def test_a_second_process_joins_the_engine_and_it_ends_when_idle(home, monkeypatch):
    monkeypatch.setenv("KVCHAT_ENGINE_IDLE_SECONDS", "0")
    with Session(home, tiny()) as first:
        first.say()
        state = running_engine(home)
        with Session(home, tiny()) as second:
            second.say()
        first.say()
        assert running_engine(home).pid == state.pid
    wait_until(lambda: is_gone(state.pid) and is_gone(state.supervisor_pid))
    assert state.facts.fingerprint["state_format"] == BUILTIN_STATE_FORMAT


def test_a_dead_engine_is_restarted_and_the_chat_goes_on_from_disk(home):
    with Session(home, tiny()) as session:
        session.talk(2)
        kill_engine(home)
        assert_instant(session.say(), "disk")
        deaths = [lambda: kill_engine(home)]
        dying = session.say(
            listener=lambda e: isinstance(e, EngineReady) and deaths and deaths.pop()()
        )
        assert_instant(dying, "disk")


def test_settings_reach_the_engine(home, monkeypatch):
    for name, value in {"KV_TYPE": "q8_0", "SLOTS": "2", "BATCH_SIZE": "64"}.items():
        monkeypatch.setenv(f"KVCHAT_ENGINE_{name}", value)
    with Session(home, tiny(ctx_size=1024)) as session:
        session.say()
    state, log = running_engine(home), home.engine_log.read_text()
    assert (state.facts.context_size, state.facts.fingerprint["kv_type"]) == (1024, "q8_0/q8_0")
    assert "n_threads = 1" in log and "n_slots = 2" in log
    assert psutil.Process(state.pid).cmdline().count("64") == 1


def test_an_unknown_extra_argument_is_named(home, monkeypatch):
    monkeypatch.setenv("KVCHAT_ENGINE_EXTRA_ARGS", "--no-such-thing")
    with Session(home, tiny()) as session, pytest.raises(EngineError, match="--no-such-thing"):
        session.say()
    assert running_engine(home) is None


def test_a_model_is_hashed_once(home, monkeypatch):
    hashed = []
    monkeypatch.setattr(identity, "hash_files", lambda files, report: hashed.append(1) or "hash")
    first, second = (identity.identify(home, tiny_model("dense"), print) for _ in range(2))
    assert first == second and len(hashed) == 1


def test_chat_save_restart_and_resume_through_vulkan(home, monkeypatch):
    device = use_vulkan(home, monkeypatch)
    with Session(home, tiny(max_tokens=4, ctx_size=512)) as session:
        session.talk(2, length=15)
        status = run_json("engine", "status")
        assert (status["kind"], status["device"]) == ("vulkan", device.id)
        assert status["gpu_layers"] > 0
        session.restart()
        assert_instant(session.say("the dog"), "disk")


def test_an_installed_engine_that_lists_no_device_is_passed_over(home, monkeypatch):
    use_conda_engine(home)
    monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", "")
    with Session(home, tiny()) as session:
        session.say()
    assert running_engine(home).kind == "builtin"


@needs_posix
@pytest.mark.parametrize(
    ("log_line", "cause"),
    [
        ("ggml_vulkan: ErrorOutOfDeviceMemory", "out of memory"),
        ("error loading model: unknown model architecture: 'qwen35'", "architecture"),
        ("libvulkan.so.1: cannot open shared object file", "libvulkan"),
    ],
)
def test_a_gpu_engine_that_fails_gives_way_to_the_built_in_one(home, tmp_path, log_line, cause):
    program = tmp_path / "llama-server"
    device = "  Vulkan0: Card (8000 MiB, 8000 MiB free)"
    program.write_text(
        f'#!/bin/sh\n[ "$1" = --list-devices ] && echo "{device}" && exit\n'
        f'echo "{log_line}"\nexit 1\n'
    )
    program.chmod(0o700)
    record_engine(home, InstalledEngine(program, "vulkan", "1"))
    with Session(home, tiny()) as session:
        events = []
        assert session.say(listener=events.append).text
    (notice,) = (event.text for event in events if isinstance(event, Notice))
    assert cause in notice and "Falling back" in notice
    assert running_engine(home).kind == "builtin"


def test_the_default_context_is_the_models_up_to_a_limit(home):
    with Session(home, replace(tiny(), ctx_size=None)) as session:
        session.say()
    trained = read_shape(tiny_model("hybrid")).trained_context
    assert running_engine(home).facts.context_size == min(trained, 32_768)
