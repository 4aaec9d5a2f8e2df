"""What the engine benchmarks share: homes, timed turns, and the same engine used plainly."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median, quantiles

import httpx

from kvchat.backend.engine.cores import thread_counts
from kvchat.backend.engine.state import running_engine, stop_engine
from kvchat.backend.events import Delta
from kvchat.backend.gpu.installed import installed_engine, record_engine
from kvchat.backend.home import Home
from kvchat.sessions import Workspace
from kvchat.sessions.conversation.editing import ACTIVE
from tests.bench.report import at_least
from tests.support.chats import words
from tests.support.engines import KEY, UserServer
from tests.support.models import CACHE

REPEATS = 7
# Two identical clients differ by about 9% in one pair, and the tightest target allows 3%.
PAIRS = 45
STORY, GENERATED = "Write a very long story about a lighthouse.", 200
# The GPU check sets this to a home whose installed engine both sides should use.
ENGINE_HOME = "BENCH_ENGINE_HOME"


def gpu_engine():
    return (
        installed_engine(Home.under(Path(root))) if (root := os.environ.get(ENGINE_HOME)) else None
    )


@contextmanager
def fresh_home(**settings):
    """On the checkout's disk, since the system's temporary folder may be in RAM."""
    CACHE.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as root:
        home = Home.under(Path(root))
        variables = {f"KVCHAT_{name.upper()}": str(value) for name, value in settings.items()}
        # On a machine with a GPU, each fresh home would otherwise download an engine.
        os.environ["KVCHAT_NO_GPU_INSTALL"] = "1"
        os.environ.update(variables, KVCHAT_HOME=root)
        if engine := gpu_engine():
            record_engine(home, engine)
        try:
            yield home
        finally:
            stop_engine(home)
            for name in (*variables, "KVCHAT_HOME"):
                os.environ.pop(name, None)


def question(number):
    """A short follow-up, such as "And what happened next?"."""
    return words(5, 9000 + number)


def start_engine(settings, images=()):
    """Start it from a new chat, so that no checkpoint is unpacked while the model loads.

    The projector is loaded only for a chat that has `images`.
    """
    with Workspace() as workspace:
        chat = workspace.temporary_chat(settings)
        if images:
            chat.post("Look.", images)
        chat.start_engine()


def restarted(session, images=()):
    """The session's chat after a restart, with a new engine up and nothing restored yet.

    A clock that starts here covers the whole restore, as it does for the stock engine.
    """
    session.restart()
    start_engine(session.chat.settings, images)
    return session.chat


def first_token(chat, text, after=ACTIVE):
    """Seconds to the first text, and the reply."""
    times = [time.monotonic()]

    def listener(event):
        if isinstance(event, Delta):
            times.append(time.monotonic())

    reply = chat.send(text, after=after, listener=listener)
    return times[1] - times[0], reply


class Plain(UserServer):
    """One slot, all cores, and otherwise the engine's defaults."""

    def __init__(self, model, slot_dir=None):
        generating, reading = thread_counts()
        flags = ["--parallel", 1, "--threads", generating, "--threads-batch", reading]
        super().__init__("new", model, slot_dir, *flags)
        if engine := gpu_engine():
            self.command[:3] = [str(engine.server)]
        self._client = httpx.Client(verify=False, trust_env=False, timeout=None)

    def post(self, path, **body):
        """On the client that exists already, since making one would count in a timed restore."""
        headers = {"Authorization": f"Bearer {KEY}", "Connection": "close"}
        return self._client.post(self.url + path, json=body, headers=headers)

    def turn(self, messages, text, max_tokens=12, **options):
        """Add an exchange to `messages`. Returns seconds to the first text, and to the last."""
        messages.append({"role": "user", "content": text})
        body = {"messages": messages, "stream": True, "max_tokens": max_tokens, **options}
        headers = {"Authorization": f"Bearer {KEY}", "Connection": "close"}
        url, parts, times = f"{self.url}/v1/chat/completions", [], []
        began = time.monotonic()
        with self._client.stream("POST", url, json=body, headers=headers) as response:
            for line in response.iter_lines():
                event = json.loads(line[6:]) if line.startswith("data: {") else {}
                if event.get("choices") and (part := event["choices"][0]["delta"].get("content")):
                    parts.append(part)
                    times.append(time.monotonic() - began)
        messages.append({"role": "assistant", "content": "".join(parts)})
        return times[0], times[-1]


def paired_speeds(what, generate, home, least, generate_plain=None):
    """A machine's speed drifts, so each reply is set beside a plain one from the same engine."""
    pairs, generate_plain = [], generate_plain or plain_speed
    for number in range(PAIRS):
        plain_first = generate_plain(running_engine(home)) if number % 2 else None
        pairs.append((generate(), plain_first or generate_plain(running_engine(home))))
    low, middle, high = quantiles(ours / plain for ours, plain in pairs)
    ours, plain = (median(speeds) for speeds in zip(*pairs, strict=True))
    detail = f"{ours:.0f} against {plain:.0f}; SmolLM2; quartiles {low:.2f} and {high:.2f}"
    return at_least(what, middle, least, detail)


def plain_speed(engine):
    body = {"messages": [{"role": "user", "content": STORY}], "stream": True}
    body |= {"temperature": 0, "max_tokens": GENERATED}
    job = json.dumps([f"{engine.url}/v1/chat/completions", engine.key, body])
    client = [sys.executable, "-m", "tests.bench.plain_client"]
    return float(subprocess.check_output(client, input=job, text=True))


def as_messages(turns):
    return [{"role": role, "content": text} for role, text in turns]


def ms(seconds):
    return f"{seconds * 1000:,.0f} ms"
