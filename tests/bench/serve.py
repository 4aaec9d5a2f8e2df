"""`kvchat serve`, as a process of its own, beside the stock server."""

import json
import random
import re
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from statistics import median
from typing import NamedTuple

import httpx
import psutil

from kvchat.backend.engine.state import stop_engine
from tests.bench.harness import (
    GENERATED,
    STORY,
    Plain,
    as_messages,
    fresh_home,
    ms,
    paired_speeds,
    question,
)
from tests.bench.report import Row, at_least, at_most
from tests.support import cli
from tests.support.chats import FEW, exchanges, words
from tests.support.engines import KEY
from tests.support.models import starter_model, timed_hybrid, tiny_model
from tests.support.serving import events_of, message

RESTARTS, LIVE_TURNS = 3, 7
CLIENTS, REQUESTS = 8, 200
# Longer than a script's turn-round, so that the last reply has been saved, as when a person types.
PAUSE_SECONDS = 0.7


class Answer(NamedTuple):
    text: str
    first: float
    last: float
    counts: dict


def run():
    yield from after_a_restart()
    yield from live_turns()
    yield from many_clients()


@contextmanager
def serving(model):
    flags = ("--port", 0, "-m", model, "--ctx-size", 8192)
    process = cli.start("serve", *flags, stderr=subprocess.DEVNULL)
    try:
        yield re.search(r"http://\S+/v1", process.stdout.readline())[0], process
    finally:
        process.send_signal(signal.SIGTERM)
        process.communicate()


def ask(url, messages, key=KEY, leave_after=None, **body):
    """A streamed reply with the seconds to its first and last text. None if it was left."""
    body = {"messages": messages, "stream": True, "max_tokens": 4, "temperature": 0} | body
    headers, parts, times = {"Authorization": f"Bearer {key}"}, [], []
    with httpx.Client(verify=False, trust_env=False, timeout=None, headers=headers) as client:
        began = time.monotonic()
        with client.stream("POST", f"{url}/chat/completions", json=body) as response:
            response.raise_for_status()
            for event in events_of(response.iter_lines()):
                if part := event["choices"][0]["delta"].get("content"):
                    parts.append(part)
                    times.append(time.monotonic() - began)
                if leave_after and len(parts) >= leave_after:
                    return None
    assert event["choices"][0]["finish_reason"]
    return Answer("".join(parts), times[0], times[-1], event.get("kvchat"))


def turn(url, messages, text, **body):
    messages.append(message("user", text))
    answer = ask(url, messages, **body)
    messages.append(message("assistant", answer.text))
    return answer


def after_a_restart():
    history, model = as_messages(exchanges(12, 160)), timed_hybrid()
    starts = {"resume": history, "branch at the middle": history[:12]}
    ours = {name: [] for name in starts}
    with fresh_home(serve_key=KEY) as home:
        with serving(model) as (url, _):
            turn(url, history, question(0))
        for number in range(1, RESTARTS + 1):
            for name, messages in starts.items():
                stop_engine(home)
                with serving(model) as (url, _):
                    ours[name].append(turn(url, list(messages), question(number)))
        stop_engine(home)
        for name, messages in starts.items():
            with Plain(model) as plain:
                cold = turn(f"{plain.url}/v1", list(messages), question(1)).first
            first, counts = median(each.first for each in ours[name]), ours[name][0].counts
            again = max(each.counts["reprocessed_tokens"] for each in ours[name])
            what, size = f"Served, {name} after a restart", f"{counts['prompt_tokens']:,} tokens"
            yield at_most(f"{what}: tokens beyond the message", again, FEW, f"hybrid, {size}")
            detail = f"{cold:.1f} s against {ms(first)}"
            yield at_least(
                "The same, first token: a cold read, against kvchat", cold / first, 30, detail
            )


def live_turns():
    history, model = as_messages(exchanges(12, 160)), starter_model()
    with fresh_home(serve_key=KEY) as home, serving(model) as (url, _):
        with Plain(model) as plain:
            chats, waits = {url: list(history), f"{plain.url}/v1": list(history)}, ([], [])
            for number in range(LIVE_TURNS + 1):
                for (address, messages), seconds in zip(chats.items(), waits, strict=True):
                    seconds.append(turn(address, messages, question(number)).first)
                    time.sleep(PAUSE_SECONDS)
        ours, theirs = (median(seconds[1:]) for seconds in waits)
        detail = f"{ms(ours)} against {ms(theirs)}; SmolLM2"
        yield at_most(
            "Served, first token on a live turn, against plain", ours / theirs, 1.1, detail
        )
        yield paired_speeds(
            "Served, tokens a second, against plain",
            lambda: speed(url, KEY),
            home,
            0.97,
            lambda engine: speed(f"{engine.url}/v1", engine.key),
        )


def speed(url, key):
    """As the client times it."""
    answer = ask(url, [message("user", STORY)], key, max_tokens=GENERATED, ignore_eos=True)
    time.sleep(PAUSE_SECONDS / 2)
    return (GENERATED - 1) / (answer.last - answer.first)


def many_clients():
    with fresh_home(serve_key=KEY), serving(tiny_model("hybrid")) as (url, process):
        results, sizes = [], []
        for part in range(5):
            with ThreadPoolExecutor(CLIENTS) as pool:
                seeds = range(part * CLIENTS, (part + 1) * CLIENTS)
                for some in pool.map(lambda seed: session(url, seed), seeds):
                    results += some
            sizes.append(psutil.Process(process.pid).memory_info().rss / 1e6)
    finished = [each for each in results if each is not None]
    what = (
        f"Served, {CLIENTS} clients at once: share of finished replies that are whole and their own"
    )
    detail = f"{len(finished)} finished, {len(results) - len(finished)} disconnected"
    yield Row(what, sum(finished) / len(finished), "1", all(finished), detail)
    what = f"The same: memory after {len(results)} requests, against that after the first 80"
    yield at_most(what, sizes[-1] / sizes[1], 1.05, f"{sizes[-1]:.0f} MB against {sizes[1]:.0f} MB")


def session(url, seed):
    """For each request: whether the reply is the one text that its schema allows, or None."""
    chance, messages, results = random.Random(seed), [message("system", words(300, seed))], []
    for number in range(REQUESTS // CLIENTS // 5):
        kind = chance.choices(["turn", "side", "leave"], [3, 1, 1])[0]
        own = f"{seed} {number} {words(6, 100 * seed + number)}"
        wanted = {"type": "json_schema", "json_schema": {"schema": {"const": own}}}
        body = {"response_format": wanted, "max_tokens": 200}
        if kind == "leave":
            asked = [*messages, message("user", question(number))]
            results.append(ask(url, asked, leave_after=2, max_tokens=2000, ignore_eos=True))
        else:
            answer = turn(url, messages if kind == "turn" else [], own, **body)
            results.append(answer.text.strip() == json.dumps(own))
    return results
