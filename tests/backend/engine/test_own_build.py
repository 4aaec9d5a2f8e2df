"""What needs llama.cpp 1.0.0 or later, built with RPC and named by KVCHAT_TEST_LLAMA_SERVER."""

import socket
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from kvchat.backend.checkpoints.slotfile import parse_slot_file
from kvchat.backend.engine.state import running_engine
from kvchat.backend.events import Notice
from tests.support.chats import Session, assert_instant, tiny, words
from tests.support.engines import OWN_BUILD, free_port, wait_until
from tests.support.models import FAMILIES, tiny_model
from tests.support.mtp import hybrid_with_head

pytestmark = pytest.mark.skipif(not OWN_BUILD, reason="KVCHAT_TEST_LLAMA_SERVER is not set.")


@contextmanager
def rpc_server():
    """The address of a running rpc-server of the same build."""
    program, port = Path(OWN_BUILD).with_name("ggml-rpc-server"), free_port()

    def is_listening():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    command = [program, "--host", "127.0.0.1", "--port", str(port), "--threads", "1"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(is_listening)
            yield f"127.0.0.1:{port}"
        finally:
            process.kill()


@pytest.mark.parametrize("speculation", ["off", "draft", "mtp"])
def test_slot_files_parse_with_and_without_a_drafter(home, monkeypatch, speculation):
    monkeypatch.setenv("KVCHAT_ENGINE_SPECULATION", speculation)
    monkeypatch.setenv("KVCHAT_ENGINE_DRAFT_MODEL", str(tiny_model("dense")))
    model = hybrid_with_head() if speculation == "mtp" else tiny_model("dense")
    with Session(home, tiny(model=str(model))) as session:
        first = session.say(words(60))
        api = session.workspace.backend.last_engine(session.chat.target()).api
        api.save(0, "whole")
        with (home.run / "staging" / "whole").open("rb") as file:
            layout = parse_slot_file(file)
            file.seek(layout.end)
            assert (b"SDFT" in file.read()) == (speculation != "off")
        session.restart()
        restored = session.say()
        assert_instant(restored, "disk")
        assert_instant(session.say(after=first.id))
        assert bool(restored.run.drafted_tokens) == (speculation != "off")


def test_an_rpc_server_that_has_stopped_is_named(home, monkeypatch):
    events = []
    with rpc_server() as running:
        with rpc_server() as stopped:
            monkeypatch.setenv("KVCHAT_ENGINE_EXTRA_ARGS", f"--rpc {running},{stopped}")
        with Session(home, tiny()) as session:
            assert session.say(listener=events.append).text
    (notice,) = [event.text for event in events if isinstance(event, Notice)]
    assert f"{stopped} did not answer" in notice


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_split_over_two_rpc_servers_resumes_and_branches(home, monkeypatch, family):
    with ExitStack() as stack:
        addresses = [stack.enter_context(rpc_server()) for _ in range(2)]
        monkeypatch.setenv("KVCHAT_ENGINE_EXTRA_ARGS", f"--rpc {','.join(addresses)}")
        session = stack.enter_context(Session(home, tiny(family)))
        first, _ = session.talk(2, length=150)
        assert running_engine(home).facts.device == "RPC0+RPC1"
        log = home.engine_log.read_text("utf-8")
        assert all(f"[{address}] model buffer size" in log for address in addresses)
        # The servers change places, so each gets the state of layers that the other computed.
        monkeypatch.setenv("KVCHAT_ENGINE_EXTRA_ARGS", f"--rpc {','.join(reversed(addresses))}")
        session.restart()
        resumed, branch = session.say(), session.say(after=first.id)
        assert_instant(resumed, "disk")
        assert_instant(branch)
        for reply in (resumed, branch):
            assert reply.run.logprobs[0] == pytest.approx(session.cold_logprobs(reply)[0], abs=0.02)
