"""The interface in a real pseudo-terminal, beside a bare Textual app and beside plain HTTP."""

import fcntl
import os
import pty
import random
import select
import statistics
import struct
import subprocess
import sys
import tempfile
import termios
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from kvchat.backend.home import Home
from kvchat.sessions.chat.records import Chat, ChatRecord, Message
from kvchat.sessions.store.chats import Store
from tests.bench.harness import GENERATED, REPEATS, STORY, fresh_home, paired_speeds
from tests.bench.report import at_most, reported
from tests.support.models import starter_model
from tests.support.scripted import ScriptedServer, tokens_of

KVCHAT = [sys.executable, "-m", "kvchat.tui"]
BARE = [
    sys.executable,
    "-c",
    "from textual.app import App\n"
    "from textual.widgets import TextArea\n"
    "class Bare(App):\n"
    "    def compose(self): yield TextArea('›')\n"
    "Bare().run()",
]
BYTECODE = Path(__file__).resolve().parents[2] / ".cache" / "bytecode"
COLUMNS, LINES = 120, 40
PACE, STREAM_SECONDS = 200, 15
LAUNCHES = 15
LAST = "§"
WORDS = "the a of cache token model reads branch message engine state **prefix** `slot` reply"


class Session:
    """A program in a pseudo-terminal."""

    def __init__(self, command, root):
        self._master, slave = pty.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("HHHH", LINES, COLUMNS, 0, 0))
        terminal = {"TERM": "xterm-256color", "COLORTERM": "truecolor", "KVCHAT_HOME": str(root)}
        size = {"COLUMNS": str(COLUMNS), "LINES": str(LINES)}
        # Both programs run from compiled bytecode, as they would once installed.
        compiled = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(BYTECODE)}
        environment = os.environ | terminal | size | compiled
        self.started = time.monotonic()
        self._child = subprocess.Popen(
            command, stdin=slave, stdout=slave, stderr=slave, env=environment
        )
        os.close(slave)
        self.process = psutil.Process(self._child.pid)

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        self._child.kill()
        self._child.wait()
        os.close(self._master)

    def send(self, text):
        os.write(self._master, text.encode())

    def wait_for(self, text):
        """The time at which `text` is next written to the terminal."""
        seen = b""
        while text.encode() not in seen:
            if not select.select([self._master], [], [], 120)[0]:
                raise TimeoutError(f"{text!r} never came. The last output was {seen[-2000:]!r}")
            seen = seen[-2000:] + os.read(self._master, 65536)
        return time.monotonic()

    def wait_until_quiet(self):
        while select.select([self._master], [], [], 1)[0]:
            os.read(self._master, 65536)

    def cpu(self):
        return sum(self.process.cpu_times()[:2])


def run():
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        return [*launches(root / "launch"), *stream(root / "stream"), generation()]


def bare_launch():
    """Seconds until a bare Textual app shows a typed key."""
    with tempfile.TemporaryDirectory() as root:
        return statistics.median(launch(BARE, root, "›").seconds for _ in range(REPEATS))


class Launch(NamedTuple):
    seconds: float
    cpu_seconds: float
    memory: int


def launch(command, root, *awaited):
    """The cost of a launch, once each of the `awaited` texts and then a typed key are drawn."""
    with Session(command, root) as session:
        for text in awaited:
            session.wait_for(text)
        session.send("¶")
        seconds = session.wait_for("¶") - session.started
        return Launch(seconds, session.cpu(), session.process.memory_info().rss)


def launches(root):
    store_long_chat(Home.under(root))
    with ScriptedServer() as server:
        new = [*KVCHAT, "--url", server.url]
        kinds = (
            (BARE, root, "›"),
            (new, root, "›"),
            ([*new, "-c"], root, LAST),
            # The model's name appears once the chat has loaded and the server has answered.
            ([*new, "-c"], root, LAST, "scripted"),
        )
        rounds = [[launch(*kind) for kind in kinds] for _ in range(LAUNCHES)]
    bare, empty, drawn, ready = (
        Launch(*map(statistics.median, zip(*samples, strict=True)))
        for samples in zip(*rounds, strict=True)
    )
    for moment, ours, most in (
        ("an editor that takes keys", empty, 1.6),
        ("2,000 messages on screen", drawn, 2),
        ("that chat, ready to send", ready, None),
    ):
        what, ratio = f"Launch to {moment}, against a bare Textual app", ours.seconds / bare.seconds
        detail = f"{ours.seconds:.2f} s against {bare.seconds:.2f} s"
        detail += f"; CPU {ours.cpu_seconds:.2f} s against {bare.cpu_seconds:.2f} s"
        yield at_most(what, ratio, most, detail) if most else reported(what, ratio, detail)
    detail = f"{ready.memory / 1e6:.0f} MB; the bare app takes {bare.memory / 1e6:.0f} MB"
    what = "Memory when that chat is ready to send, against 120 MB"
    yield at_most(what, ready.memory / 120e6, 1, detail)


def stream(root):
    text = streamed_text()
    with ScriptedServer(PACE) as server, Session([*KVCHAT, "--url", server.url], root) as session:
        server.say(text)
        session.wait_for("scripted")
        cpu, started = session.cpu(), time.monotonic()
        session.send("Go\r")
        shown = session.wait_for(LAST)
        cpu, seconds = session.cpu() - cpu, shown - started
        late = max(shown - (server.last_token_at or shown), 0)
    detail = f"{cpu:.2f} s of CPU in {seconds:.1f} s"
    yield at_most(f"Share of a core to show {PACE} tokens a second", cpu / seconds, 0.2, detail)
    yield at_most("Delay of the last token, against 0.1 s", late / 0.1, 1, f"{late * 1000:.0f} ms")


def generation():
    flags = ["--model", starter_model(), "--temperature", "0", "--max-tokens", str(GENERATED)]

    def retry():
        session.send("/retry\r")
        session.wait_until_quiet()
        return store.load(store.latest()).messages[-1].run.tokens_per_second

    with (
        fresh_home() as home,
        Session([*KVCHAT, *flags], home.data.parent) as session,
        Store(home) as store,
    ):
        session.wait_for("CPU")
        session.send(f"{STORY}\r")
        session.wait_until_quiet()
        what = "Tokens a second through the interface, against plain"
        return paired_speeds(what, retry, home, 0.9)


def prose(chance, words):
    return " ".join(chance.choices(WORDS.split(), k=words)).capitalize() + "."


def streamed_text():
    """A 40-item list and a 150-line fence, after enough prose to fill the time."""
    chance = random.Random(0)
    items = "".join(f"{n}. {prose(chance, 10)}\n" for n in range(1, 41))
    code = "".join(f"def step_{n}(x):\n    return x + {n}  # add\n\n" for n in range(50))
    text = f"{items}\n```python\n{code}```\n\n{LAST}"
    while len(tokens_of(text)) < PACE * STREAM_SECONDS:
        text = f"{prose(chance, 60)}\n\n{text}"
    return text


def store_long_chat(home):
    chance, roles = random.Random(0), ("user", "assistant")
    texts = [f"{prose(chance, 60)}\n\n{prose(chance, 60)}" for _ in range(2000)]
    texts[-1] += rf" So $x^2 = \frac{{a}}{{b}}$. {LAST}"
    messages = tuple(
        Message(f"m{n}", f"m{n - 1}" if n else None, roles[n % 2], text)
        for n, text in enumerate(texts)
    )
    with Store(home) as store:
        store.add_chat(ChatRecord(Chat(title="Long", active_message_id="m1999"), messages))
