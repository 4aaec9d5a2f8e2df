"""A turn of 30 tool calls on a hybrid model, counted by the server's own counter, and in bytes."""

import os
import signal
import subprocess
import sys
from itertools import pairwise
from pathlib import Path
from unittest.mock import patch

from kvchat.backend.checkpoints import ledger
from kvchat.backend.events import Delta
from kvchat.sessions import Workspace
from kvchat.sessions.chat.events import MessageAdded
from tests.bench.harness import fresh_home
from tests.bench.report import Row, at_most
from tests.support.chats import FEW, Session, on_server, words
from tests.support.engines import KEY, UserServer, evaluated_tokens
from tests.support.puppet import Steps, stepping_model, tool_template

STEPS, KILLED_IN, RESULT = 30, 20, words(60)
# As in Qwen3.5, the recurrent state is as large as the rows of about 1,500 tokens.
SHAPE = {"layers": 4, "width": 128, "state": 128, "heads": 4}
# The policy saves each step of so small a model. A kill can lose the step under way, and the two
# states that may still wait to be stored.
MOST_STEPS_LOST = 3


def run():
    model = stepping_model(tool_template(rewrites=True), **SHAPE)
    with (
        fresh_home(api_key=KEY) as home,
        UserServer("new", model, home.run.parent / "slots", "--parallel", 1) as server,
    ):
        with Session(home, _settings(server), server) as talk:
            yield _each_step(talk)
            kept = talk.workspace.cache_stats()
            yield _after_a_restart(talk)
        yield _after_a_kill(home, server)
        with (
            fresh_home(api_key=KEY) as other,
            patch.object(ledger, "STEP_SPACING", 0),
            Session(other, _settings(server), server) as talk,
        ):
            _each_step(talk)
            every = talk.workspace.cache_stats()
        detail = " against ".join(
            f"{s.bytes / 1e6:.1f} MB in {s.checkpoints}" for s in (kept, every)
        )
        what = f"Disk after the {STEPS} steps, against a checkpoint for each"
        yield at_most(what, kept.bytes / every.bytes, 0.25, f"{detail} checkpoints")


def _settings(server):
    return on_server(server, temperature=0, max_tokens=100)


def _counter(server):
    return evaluated_tokens(server.url, KEY)


def _each_step(talk):
    Steps(STEPS, RESULT).give_to(talk.chat)
    totals = []

    def listener(event):
        # As a reply begins: its prompt has been read, and nothing after it.
        if isinstance(event, MessageAdded) and event.message.role == "assistant":
            totals.append(_counter(talk.server))

    talk.chat.send("more", listener=listener)
    talk.chat.save()
    prompts = [each.run.counts.prompt_tokens for each in talk.chat.path() if each.run]
    assert len(prompts) == len(totals) == STEPS + 1
    steps = [
        (b - a, d - c) for (a, b), (c, d) in zip(pairwise(totals), pairwise(prompts), strict=True)
    ]
    read, added = max(steps, key=lambda step: step[0] - step[1])
    what = f"The worst of {STEPS} steps: tokens read, against its reply and result"
    detail = f"{read} against {added}; the last prompt has {prompts[-1]:,}"
    return Row(what, read / added, f"at most {FEW} more", 0 < read <= added + FEW, detail)


def _after_a_restart(talk):
    """Each is a message in a fresh server: the next one, then a branch at each user message."""
    answer, worst = talk.chat.leaf, 0
    for text, after in (("now done", answer.id), ("yes done", answer.id), ("new done", None)):
        talk.restart()
        talk.chat.start_engine()
        before, totals = _counter(talk.server), []

        def listener(event, totals=totals):
            if isinstance(event, Delta) and not totals:
                totals.append(_counter(talk.server))

        counts = talk.chat.send(text, after=after, listener=listener).run.counts
        assert totals[0] > before
        worst = max(worst, totals[0] - before - counts.new_tokens)
    what = f"Tokens reprocessed by the next message or a branch, after a restart, against {FEW}"
    return at_most(what, worst / FEW, 1, f"{worst} at worst")


def _after_a_kill(home, server):
    record = home.run.parent / "calls"
    with Workspace(home) as workspace:
        chat = workspace.new_chat(_settings(server))
        chat.post("again, more")
    killed = subprocess.run([sys.executable, "-m", __name__, chat.chat.id, record])
    assert killed.returncode == -signal.SIGKILL
    server.restart()
    with Workspace(home) as workspace:
        chat, totals = workspace.open_chat(chat.chat.id), []
        steps = Steps(STEPS, RESULT).give_to(chat)
        steps.count, before = KILLED_IN, _counter(server)
        chat.extend(
            listener=lambda e: isinstance(e, MessageAdded) and totals.append(_counter(server))
        )
        path = chat.path()
    runs = len(record.read_text()) + steps.count - KILLED_IN
    calls = sum(len(each.tool_calls) for each in path)
    counts = [each.run.counts for each in path if each.run]
    reread = totals[0] - before - counts[KILLED_IN].new_tokens
    bound = MOST_STEPS_LOST * (
        counts[KILLED_IN - 1].prompt_tokens - counts[KILLED_IN - 2].prompt_tokens
    )
    what = f"Tokens read again after a kill in step {KILLED_IN}, against {MOST_STEPS_LOST} steps"
    detail = f"{reread} of {counts[KILLED_IN].prompt_tokens:,}; {calls} calls, {runs} runs"
    return Row(
        what,
        reread / bound,
        "at most 1; no call runs twice",
        reread <= bound and runs == calls,
        detail,
    )


def _be_killed(chat_id, record):
    steps = Steps(STEPS, RESULT)

    def step(n: int) -> str:
        """Take one step."""
        result = steps.step(n)
        record.write_text("." * steps.count)
        if steps.count == KILLED_IN:
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    with Workspace() as workspace:
        chat = workspace.open_chat(chat_id)
        chat.tools.use(step)
        chat.tools.allow("step")
        chat.reply()


if __name__ == "__main__":
    _be_killed(sys.argv[1], Path(sys.argv[2]))
