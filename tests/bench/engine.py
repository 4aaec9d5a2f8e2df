"""Generation speed, the cost of starting `ask`, and resident chats."""

import subprocess
import sys
import time
import venv
from contextlib import ExitStack
from statistics import median

from kvchat.sessions.settings import ChatSettings
from tests.bench.harness import REPEATS, Plain, fresh_home, ms
from tests.bench.report import at_least, at_most, reported
from tests.support.chats import Session, words
from tests.support.cli import run_json, start, tiny_flags
from tests.support.models import CACHE, starter_model

STORY = "Write a very long story about a lighthouse."
GENERATED = 300


def run():
    yield through_ask()
    yield start_up()
    yield beside_resident_chats()


def through_ask():
    """Both sides stream, and both are timed by the engine."""
    flags = ["--model", starter_model(), "--temperature", 0, "--max-tokens", GENERATED]
    ours, theirs = [], []
    with fresh_home(), Plain(starter_model()) as plain:
        for _ in range(REPEATS):
            start("ask", STORY, *flags, stdout=subprocess.DEVNULL).communicate()
            reply = run_json("show", run_json("list")[0]["id"])["messages"][-1]
            ours.append(reply["run"]["tokens_per_second"])
            plain.turn([], STORY, GENERATED, temperature=0)
            theirs.append(plain.timings["predicted_per_second"])
    detail = f"{median(ours):.0f} against {median(theirs):.0f}; SmolLM2"
    what = "Tokens a second through `ask`, against plain"
    return at_least(what, median(ours) / median(theirs), 0.97, detail)


def start_up():
    folder = CACHE / "llm"
    if not (llm := folder / "bin" / "llm").exists():
        venv.create(folder, with_pip=True)
        subprocess.run([folder / "bin" / "pip", "install", "--quiet", "llm"], check=True)
    ask = [sys.executable, "-m", "kvchat.tui", "ask", "hi", *tiny_flags("dense", max_tokens=1)]
    with fresh_home():
        rounds = [(seconds(ask), seconds([llm, "--version"])) for _ in range(REPEATS + 1)]
    ours, theirs = (median(times) for times in zip(*rounds[1:], strict=True))
    what = "A whole `ask` for one token on a running engine, against `llm --version`"
    return at_most(what, ours / theirs, 0.6, f"{ms(ours)} against {ms(theirs)}")


def seconds(command):
    began = time.monotonic()
    subprocess.run(list(map(str, command)), input="", capture_output=True, check=True)
    return time.monotonic() - began


def beside_resident_chats():
    settings = ChatSettings(str(starter_model()), max_tokens=GENERATED // 2, temperature=0)
    speeds = []
    for slots in (1, 4):
        with fresh_home(engine_slots=slots) as home, ExitStack() as stack:
            for number in range(slots - 1):
                resident = stack.enter_context(Session(home, settings))
                resident.write(("user", words(1500, number)), ("assistant", "yes"))
                resident.chat.warm()
            chat = stack.enter_context(Session(home, settings)).chat
            chat.post(STORY)
            speeds.append(median(chat.retry().run.tokens_per_second for _ in range(3)))
    what = "Tokens a second beside three resident chats of 1,500 tokens, against alone"
    return reported(what, speeds[1] / speeds[0], f"{speeds[1]:.0f} against {speeds[0]:.0f}")
