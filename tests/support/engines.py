"""Real engines for tests: kvchat's own, and servers started as a user would start them."""

import os
import re
import socket
import subprocess
import sys
import time

import httpx
import psutil

from kvchat.backend.engine.state import running_engine
from tests.support.middle_engine import middle_engine
from tests.support.old_engine import conda_engine

GENERATIONS = ("new", "old")
KEY = "test-key-4711"
# A llama-server program that takes the place of the built-in engine as the "new" generation.
OWN_BUILD = os.environ.get("KVCHAT_TEST_LLAMA_SERVER")
# For plain HTTP on this machine. httpx would otherwise spend 50 ms a call loading certificates.
LOCAL = {"trust_env": False, "verify": False}


def llama_server(generation):
    """The value of the `llama_server` setting for a generation."""
    if generation == "middle":
        return str(middle_engine())
    return OWN_BUILD if generation == "new" else str(conda_engine().server)


def wait_until(condition, describe=lambda: "", seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Timed out.\n{describe()}"
        time.sleep(0.02)
    return result


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def kill_engine(home):
    """End the home's engine as a crash would."""
    state = running_engine(home)
    psutil.Process(state.pid).kill()
    wait_until(lambda: is_gone(state.supervisor_pid))


def evaluated_tokens(url, key):
    """The server's own count of all prompt tokens that it has evaluated."""
    answer = httpx.get(f"{url}/metrics", headers={"Authorization": f"Bearer {key}"}, **LOCAL)
    return int(float(re.search(r"^llamacpp:prompt_tokens_total (\S+)", answer.text, re.M)[1]))


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


class UserServer:
    """llama-server with its default flags: four slots in one pool, a RAM cache, 32 checkpoints."""

    def __init__(self, generation, model, slot_dir, *flags):
        self.url = f"http://127.0.0.1:{(port := free_port())}"
        self.slot_dir = slot_dir
        self._process = None
        self.command = [sys.executable, "-m", "kvchat.backend.engine.builtin"]
        self.command += ["--parallel", "4", "--kv-unified"]
        if generation == "old" or OWN_BUILD:
            self.command = [llama_server(generation)]
        self.command += ["--model", str(model)] if model else []
        self.command += ["--port", str(port), "--ctx-size", "8192", "--metrics"]
        self.command += ["--threads", "1", "--threads-batch", "1"]
        if slot_dir:
            slot_dir.mkdir(exist_ok=True)
            self.command += ["--slot-save-path", f"{slot_dir}{os.sep}"]
        self.command += map(str, flags)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self.stop()

    def start(self):
        self._process = subprocess.Popen(
            self.command,
            env=os.environ | {"LLAMA_API_KEY": KEY},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        wait_until(self._is_up)

    def stop(self):
        if self._process.poll() is None:
            for child in psutil.Process(self._process.pid).children(recursive=True):
                child.kill()
            self._process.kill()
        self._process.communicate()

    def restart(self):
        self.stop()
        self.start()

    def post(self, path, **body):
        headers = {"Authorization": f"Bearer {KEY}"}
        return httpx.post(self.url + path, json=body, headers=headers, timeout=60, **LOCAL)

    def _is_up(self):
        assert self._process.poll() is None, f"the server exited: {self.command}"
        try:
            return httpx.get(f"{self.url}/health", **LOCAL).status_code == 200
        except httpx.TransportError:
            return False
