"""SIGKILL at seeded random moments of the background work that makes room in a long chat.

kvchat is suspended just before each kill, to see whether that work is still under way. A kill that
misses it is checked like the others, but does not count, and the next one comes sooner.
"""

import json
import random
import time
from collections import Counter
from contextlib import suppress

import psutil
import pytest

from kvchat.backend.engine import fit
from kvchat.backend.engine.local import LocalEngines
from kvchat.backend.engine.state import running_engine, stop_engine
from kvchat.sessions.chat.records import Attachment
from tests.support.chats import FEW, Session, assert_instant, tiny, words
from tests.support.engines import evaluated_tokens, wait_until
from tests.support.faulty import (
    KILLS,
    assert_sound,
    engine_processes,
    latest_chat,
    needs_posix,
    staged_files,
)
from tests.support.puppet import SUMMARY, summarising_model
from tests.support.stores import spawn

pytestmark = needs_posix

KILLS_OF_EACH_KIND, KILLS_A_HOME = KILLS // 4, 12
SEEDS = range(-(-KILLS_OF_EACH_KIND // KILLS_A_HOME))
VICTIMS = ("kvchat", "all", "engine")
CONTEXT, FIRST_CONTEXT = 2048, 1024
# What the app does in a pause. It leaves a file while the work that is to be killed goes on.
IDLE_WORK = """
    import pathlib, sys
    from kvchat.backend.engine import fit, local
    from kvchat.backend.events import Status
    from kvchat.sessions import KvchatError, Workspace

    fit.LARGEST_DEFAULT_CONTEXT = int(sys.argv[1])
    under_way, stop_engine = pathlib.Path(sys.argv[2]), local.stop_engine

    def begin():
        under_way.touch()
        print("begun", flush=True)

    def listener(event):
        if isinstance(event, Status) and event.text.startswith("preparing a summary"):
            begin()

    def replace_engine(home):
        begin()
        return stop_engine(home)

    local.stop_engine = replace_engine
    with Workspace() as workspace:
        try:
            workspace.open_chat("last").prepare(listener)
        except KvchatError as error:
            print(error, file=sys.stderr)
        under_way.unlink()
        print("ended", flush=True)
        sys.stdin.read()
"""


@pytest.mark.parametrize("seed", SEEDS)
def test_a_kill_while_a_summary_is_prepared_loses_nothing(home, tmp_path, seed):
    settings = tiny(model=str(summarising_model()), ctx_size=CONTEXT)
    series, outcomes = Series(home, tmp_path, seed), Counter()
    for victim in series.victims():
        with Session(home, settings) as session:
            notes = Attachment("notes.txt", series.text(200))
            session.chat.send(series.text(1400), [notes])
            session.chat.send(series.text(100))
        added = series.interrupt(victim)
        assert [(each.role, each.text) for each in added] in ([], [("summary", SUMMARY)])
        outcomes[f"{victim}: {len(added)} summaries"] += 1

        with Session(home, settings) as session:
            chat = session.workspace.open_chat("last")
            assert_instant(chat.send(series.text(20)))
            chat.prepare()
            chat.on_overflow = lambda overflow: "compact"
            before = tokens_read(home)
            reply = chat.send(series.text(450))
            # The one turn since the summary has fewer than 80 tokens.
            assert tokens_read(home) - before <= reply.run.counts.new_tokens + 80 + FEW
            summary = chat.context_path()[0]
            assert (summary.text, summary.attachments) == (SUMMARY, (notes,))
    series.end(outcomes)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_kill_while_the_context_grows_loses_nothing(home, tmp_path, monkeypatch, seed):
    monkeypatch.setattr(fit, "LARGEST_DEFAULT_CONTEXT", FIRST_CONTEXT)
    settings = tiny(ctx_size=None, temperature=0)
    series, outcomes = Series(home, tmp_path, seed), Counter()
    for victim in series.victims():
        stop_engine(home)
        with Session(home, settings) as session:
            session.chat.start_engine()
            session.chat.send(series.text(870))
            assert running_engine(home).contexts.chosen == FIRST_CONTEXT
        assert series.interrupt(victim) == []
        engine = running_engine(home)
        outcomes[f"{victim}: context {engine and engine.contexts.chosen}"] += 1

        with Session(home, settings) as session:
            session.chat = session.workspace.open_chat("last")
            if victim == "engine" and engine and engine.contexts.limit == FIRST_CONTEXT:
                # A kill while the larger engine loads looks just like a lack of memory. The chat
                # goes on in the old context, and may grow again at the engine's next start.
                assert_instant(session.say(series.text(10)), "disk")
                stop_engine(home)
            reply = session.say(series.text(200))
            assert_instant(reply)
            assert reply.run.counts.prompt_tokens > FIRST_CONTEXT
            assert reply.run.logprobs[0] == pytest.approx(session.cold_logprobs(reply)[0], abs=0.02)
    series.end(outcomes)


def test_an_engine_that_a_killed_process_had_just_asked_for_holds_up_no_other(home, monkeypatch):
    detach = LocalEngines._detach

    def lose_the_race(engines, job):
        abandoned = json.loads(job)
        abandoned["state"]["instance"] = "abandoned"
        detach(engines, json.dumps(abandoned).encode())
        wait_until(lambda: running_engine(home))
        return detach(engines, job)

    monkeypatch.setattr(LocalEngines, "_detach", lose_the_race)
    with Session(home, tiny()) as session:
        assert session.chat.send("Hello").text
        assert running_engine(home).instance != "abandoned" and len(engine_processes(home)) == 2


def tokens_read(home):
    engine = running_engine(home)
    return evaluated_tokens(engine.url, engine.key)


class Series:
    """The kills of one home. Each falls on the idle work of its latest chat."""

    def __init__(self, home, folder, seed):
        self._home, self._under_way, self._random = home, folder / "under-way", random.Random(seed)
        self._wanted = min(KILLS_OF_EACH_KIND - seed * KILLS_A_HOME, KILLS_A_HOME)
        self._hits = self._misses = 0
        # How long after the work begins a kill may come, as a share of the time that kvchat took
        # to get there, which follows the machine's speed.
        self._spread = 0.5

    def text(self, tokens):
        return f"{words(tokens, self._random.random())} done"

    def victims(self):
        while self._hits < self._wanted:
            assert self._misses < 3 * self._wanted + 3, "the kills keep missing the work"
            yield VICTIMS[self._hits % len(VICTIMS)]

    def interrupt(self, victim):
        """Kill during the idle work, and check what was stored before. Returns what was added."""
        known, started = latest_chat(self._home), time.monotonic()
        with spawn(IDLE_WORK, FIRST_CONTEXT, self._under_way) as process:
            try:
                assert process.stdout.readline() == "begun\n", running_engine(self._home).contexts
                time.sleep(self._random.uniform(0, self._spread * (time.monotonic() - started)))
                # Between the old engine and the new one, there is none to kill.
                wait_until(lambda: victim != "engine" or self._engines())
                self._count(self._kill(victim, psutil.Process(process.pid)))
                # Without its engine, kvchat either gives up or starts another.
                assert victim != "engine" or "ended\n" in process.stdout
            finally:
                process.kill()
        self._under_way.unlink(missing_ok=True)
        assert_sound(self._home)
        now = latest_chat(self._home)
        assert now.chat.active_message_id == known.chat.active_message_id
        assert now.messages[: len(known.messages)] == known.messages
        return list(now.messages[len(known.messages) :])

    def _kill(self, victim, kvchat):
        """Returns whether the work was under way, with a victim there to be killed."""
        kvchat.suspend()
        wait_until(lambda: kvchat.status() == psutil.STATUS_STOPPED)
        was_under_way = self._under_way.exists()
        everyone = [kvchat, *engine_processes(self._home)]
        victims = {"kvchat": [kvchat], "all": everyone, "engine": self._engines()}[victim]
        for each in victims:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        if victim == "engine":
            kvchat.resume()
        return was_under_way and bool(victims)

    def _engines(self):
        ours = engine_processes(self._home)
        return [each for each in ours if "--slot-save-path" in each.info["cmdline"]]

    def _count(self, is_hit):
        self._hits += is_hit
        self._misses += not is_hit
        self._spread *= 1.2 if is_hit else 0.6

    def end(self, outcomes):
        print(f"{self._hits} hits, {self._misses} misses: {dict(outcomes)}")
        # A supervisor that a killed kvchat had just started takes over when the running one ends.
        wait_until(lambda: not (stop_engine(self._home) or engine_processes(self._home)))
        assert staged_files(self._home) == []
