"""Generation speed through `ask`, and beside other chats that the engine holds."""

import subprocess
from contextlib import ExitStack
from statistics import median

from kvchat.sessions.settings.chat_settings import ChatSettings
from kvchat.sessions.store.chats import Store
from tests.bench.harness import GENERATED, REPEATS, STORY, fresh_home, paired_speeds
from tests.bench.report import reported
from tests.support.chats import Session, words
from tests.support.cli import start
from tests.support.models import starter_model


def run():
    yield through_ask()
    yield beside_resident_chats()


def through_ask():
    flags = ["--model", starter_model(), "--temperature", 0, "--max-tokens", GENERATED]

    def ask():
        start("ask", STORY, *flags, stdout=subprocess.DEVNULL).communicate()
        with Store(home) as store:
            return store.load(store.latest()).messages[-1].run.tokens_per_second

    with fresh_home() as home:
        return paired_speeds("Tokens a second through `ask`, against plain", ask, home, 0.97)


def beside_resident_chats():
    settings = ChatSettings(str(starter_model()), max_tokens=GENERATED, temperature=0)
    speeds = []
    for slots in (1, 4):
        with fresh_home(engine_slots=slots) as home, ExitStack() as stack:
            for number in range(slots - 1):
                resident = stack.enter_context(Session(home, settings))
                resident.write(("user", words(1500, number)), ("assistant", "yes"))
                resident.chat.warm()
            chat = stack.enter_context(Session(home, settings)).chat
            chat.post(STORY)
            speeds.append(median(chat.retry().run.tokens_per_second for _ in range(REPEATS)))
    what = "Tokens a second beside three resident chats of 1,500 tokens, against alone"
    return reported(what, speeds[1] / speeds[0], f"{speeds[1]:.0f} against {speeds[0]:.0f}")
