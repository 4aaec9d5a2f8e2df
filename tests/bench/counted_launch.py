"""Runs `kvchat ARGUMENTS`, and adds a line of measurements to FILE for each served request.

    python -m tests.bench.counted_launch FILE ARGUMENTS

What a request shares with earlier ones is worked out here, from the history as the client sent it,
so that a fault in kvchat's own handling of dates or summaries cannot shorten it.
"""

import json
import re
import sys
import threading
from array import array
from dataclasses import replace
from pathlib import Path

from kvchat.backend.engine.state import stop_engine
from kvchat.backend.events import Delta
from kvchat.backend.home import Home
from kvchat.backend.prompt.history import HistoryMessage, ToolDefinition
from kvchat.backend.prompt.rendering import PromptRenderer
from kvchat.backend.serve.answerer import Answerer
from kvchat.backend.serve.tags import tagged
from kvchat.backend.tokens import common_length
from kvchat.tui.cli.main import run
from tests.bench.counting import tokens_read_in

DATE = re.compile(r"\w{3} \w{3} \d\d \d{4}|\d{4}-\d\d-\d\d")
ONE_AT_A_TIME = threading.Lock()
unmeasured = Answerer.answer


def measured(self, asked, client, outcome, report, cancel):
    def hear(event):
        # Later, the counter would include the reply, which is read back for its checkpoint.
        if isinstance(event, Delta) and len(counters) == 1:
            counters.append(tokens_read_in(home))
        report(event)

    with ONE_AT_A_TIME:
        self._backend.finish_saves()
        counters = [tokens_read_in(home)]
        is_side = unmeasured(self, asked, client, outcome, hear, cancel)
        renderer = PromptRenderer(self._backend.last_engine(self._target))
        record(renderer, tagged(asked.history), outcome, counters[1] - counters[0])
        return is_side


def record(renderer, sent, outcome, read):
    earlier = [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []
    first = next((e for e in earlier if DATE.sub("", e["system"]) == DATE.sub("", sent.system)), {})
    tools = sent.tools or tuple(ToolDefinition(*each) for each in first.get("tools", ()))
    history = replace(sent, system=first.get("system", sent.system), tools=tools)
    prompt = renderer.tokens(history)
    beginnings = [list(prompt)]
    if not outcome.calls:
        reply = HistoryMessage.of("assistant", "".join(outcome.text))
        beginnings.append(list(renderer.boundary(history.then(reply))))
    seen = (array(prompt.typecode, tokens) for each in earlier for tokens in each["beginnings"])
    shared = max((common_length(prompt, tokens) for tokens in seen), default=0)
    start = len(renderer.boundary(history.first(0)))
    start_read = start - (outcome.counts.prompt_tokens - read)
    line = {
        "system": history.system,
        "tools": tools,
        "beginnings": beginnings,
        "dates": DATE.findall("".join([sent.system, *(each.text for each in sent.messages)])),
        "has_tools": bool(sent.tools),
        "asks_for_summary": not sent.tools or "detailed summary" in sent.messages[-1].text,
        "read": read,
        "shared": shared,
        "read_again": max(read - (len(prompt) - shared), 0),
        "start": start,
        "start_read": max(start_read, 0),
    }
    with log.open("a") as file:
        print(json.dumps(line), file=file)


if __name__ == "__main__":
    log, home = Path(sys.argv[1]), Home.locate()
    Answerer.answer = measured
    try:
        sys.exit(run(sys.argv[2:]))
    finally:
        stop_engine(home)
