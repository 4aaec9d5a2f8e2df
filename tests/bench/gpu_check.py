"""The offline part of scripts/gpu-check.sh: chat, restart and branch on each family, on a GPU."""

import argparse
import os
import sys
import time
from contextlib import contextmanager
from functools import partial
from statistics import median
from unittest import mock

import httpx

from kvchat.backend.engine import fit
from kvchat.backend.engine.log import read_log
from kvchat.backend.engine.state import running_engine
from kvchat.backend.errors import KvchatError
from kvchat.backend.events import Notice
from kvchat.backend.slots import partial_restore
from kvchat.backend.slots.slot import Slot
from kvchat.sessions.settings.chat_settings import ChatSettings
from tests.bench.growth import SMALL_FIRST_CONTEXT, outgrow
from tests.bench.harness import first_token, fresh_home, question, restarted
from tests.support.chats import FEW, Session, exchanges
from tests.support.models import FAMILIES, tiny_model
from tests.support.mtp import hybrid_with_head
from tests.support.real_shapes import real_shape_model

FULL_SIZE = {
    "dense": "dense-8b",
    "sliding": "sliding-4b",
    "hybrid": "hybrid-9b",
    "recurrent": "recurrent-7b",
}
TARGET, TARGET_TOKENS = 50, 32_000
_EXCHANGES, _RESTARTS, _SPARE_TOKENS = 4, 3, 512
_LOG_LINES = 30
# Quantised weights give slightly other results when a prompt is cut into other batches.
_LOGPROB_TOLERANCE = 0.25


class CheckFailed(Exception):
    pass


def main():
    options = _options()
    failed = []
    for family in options.family or FAMILIES:
        try:
            check(family, options)
        except (CheckFailed, KvchatError) as error:
            failed.append(family)
            say(f"  FAILED: {error}")
    if "hybrid" in (options.family or FAMILIES):
        for name, further_check in (("growth", check_growth), ("mtp", compare_mtp)):
            try:
                further_check(options)
            except (CheckFailed, KvchatError, AssertionError) as error:
                failed.append(name)
                say(f"  FAILED: {error}")
    say(f"Failed: {', '.join(failed)}." if failed else "All passed.")
    return bool(failed)


def check(family, options):
    say(f"{family}: {'a tiny model' if options.small else FULL_SIZE[family]}")
    model = (
        tiny_model(family) if options.small else real_shape_model(FULL_SIZE[family], full_size=True)
    )
    settings = ChatSettings(
        model=str(model),
        llama_server=options.llama_server,
        ctx_size=options.tokens + _SPARE_TOKENS,
        max_tokens=8,
        temperature=0,
    )
    history = exchanges(_EXCHANGES, options.tokens // (2 * _EXCHANGES))
    with _logged_home() as home, Session(home, settings) as session:
        _start_on_gpu(session)
        messages = session.write(*history)
        session.chat.warm()
        leaf, middle = messages[-1].id, messages[_EXCHANGES - 1].id
        live = session.say(question(0), leaf)
        _expect_no_rereading("chat", live)
        _expect_no_rereading("next turn", session.say(question(1)))
        session.restart()
        branch = session.say(question(2), middle)
        _expect_no_rereading("branch after a restart", branch, "disk")
        if family in ("hybrid", "sliding"):
            _check_partial_restore(session, question(2), middle, branch)
        session.restart()
        restored = session.say(question(0), leaf)
        _expect_no_rereading("restart", restored, "disk")
        _expect_same_reply(live, restored)
        resumed = median(_first_token_after_a_restart(session, leaf, n) for n in range(_RESTARTS))
        tokens, cold = _cold_read(home, history)
    ratio = cold / resumed
    say(f"  first token at {tokens:,} tokens: {resumed:.2f} s after a restart, {cold:.2f} s cold")
    if options.small or options.tokens < TARGET_TOKENS:
        say(f"  {ratio:.1f} times sooner; the target of {TARGET} is for the full size")
    else:
        _expect(ratio >= TARGET, f"{ratio:.1f} times sooner, against a target of {TARGET}")


def check_growth(options):
    """The context grows with nothing read again, and with the same layers on the GPU."""
    say(f"growth: {'a tiny model' if options.small else FULL_SIZE['hybrid']}")
    full_size = partial(real_shape_model, FULL_SIZE["hybrid"], full_size=True)
    model = str(tiny_model("hybrid") if options.small else full_size())
    settings = ChatSettings(model=model, llama_server=options.llama_server, max_tokens=8)
    first = SMALL_FIRST_CONTEXT if options.small else fit.LARGEST_DEFAULT_CONTEXT
    with (
        mock.patch.object(fit, "LARGEST_DEFAULT_CONTEXT", first),
        _logged_home() as home,
        Session(home, settings) as session,
    ):
        _start_on_gpu(session)
        about = session.workspace.backend.last_engine(session.chat.target()).about
        if not about.grows_to:
            say(f"  skipped: this GPU has no room beyond {about.context_size:,} tokens")
            return
        for way, again, before, after in outgrow(session):
            layers = running_engine(home).facts.gpu_layers
            found = f"{way}: {before:,} to {after:,}, {again} reprocessed, {layers} layers"
            _expect(after > before and again <= FEW and layers >= about.gpu_layers, found)


def compare_mtp(options):
    """Tokens a second with and without MTP, in a live chat and straight after a restore."""
    say(f"mtp: {options.mtp_model or 'a tiny random head; --mtp-model gives real speeds'}")
    settings = ChatSettings(
        model=options.mtp_model or str(hybrid_with_head()),
        llama_server=options.llama_server,
        ctx_size=4096,
        max_tokens=16 if options.small else 256,
        temperature=0,
        thinking=False,
    )
    speeds = {}
    for speculation in ("off", "mtp"):
        chosen = mock.patch.dict(os.environ, KVCHAT_ENGINE_SPECULATION=speculation)
        with chosen, _logged_home() as home, Session(home, settings) as session:
            _start_on_gpu(session)
            first = session.say("Write a Python function that merges two sorted lists.")
            for when in ("live", "restored"):
                if when == "restored":
                    session.restart()
                reply = session.say("Now write it again, with comments.", first.id)
                _expect_no_rereading(f"{speculation}, {when}", reply)
                run = reply.run
                speeds[speculation, when] = run.tokens_per_second
                if speculation == "mtp":
                    ratio = run.tokens_per_second / speeds["off", when]
                    found = f"{run.accepted_tokens} of {run.drafted_tokens} drafts accepted"
                    _expect(run.drafted_tokens, f"{when}: {ratio:.2f} times as fast, {found}")


def _check_partial_restore(session, text, after, whole):
    """Going back over rows that the slot holds must give the reply of a whole restore."""
    restored, restore_partly = [], Slot.restore_partly

    def noting(slot, *arguments):
        restore_partly(slot, *arguments)
        restored.append(slot)

    with (
        # In a short chat the rows are too small a share of the state for kvchat to bother.
        mock.patch.object(partial_restore, "_LEAST_ROW_SHARE", 0),
        mock.patch.object(Slot, "restore_partly", noting),
    ):
        # The first branch on a device runs the probe, which decides for those that follow.
        session.say(question(3), after)
        restored.clear()
        reply = session.say(text, after)
    outcome = "passed its probe and is used" if restored else "failed its probe or was not tried"
    _expect(restored, f"a partial restore {outcome}")
    _expect_no_rereading("partial restore", reply)
    _expect_same_reply(whole, reply)


@contextmanager
def _logged_home():
    """A fresh home. It is deleted afterwards, so an engine's failure shows the log's end first."""
    with fresh_home() as home:
        try:
            yield home
        except KvchatError:
            for line in read_log(home.engine_log).splitlines()[-_LOG_LINES:]:
                say(f"  log: {line}")
            raise


def _start_on_gpu(session):
    session.chat.start_engine(lambda event: isinstance(event, Notice) and say(f"  {event.text}"))
    facts = running_engine(session.home).facts
    _expect(facts.gpu_layers > 0, f"{facts.gpu_layers} layers on a GPU ({facts.device})")


def _expect_no_rereading(step, reply, source=None):
    counts = reply.run.counts
    holds = (
        reply.text and counts.reprocessed_tokens <= FEW and source in (None, counts.cache_source)
    )
    found = f"{counts.reused_tokens:,} reused from {counts.cache_source}"
    _expect(holds, f"{step}: {found}, {counts.reprocessed_tokens:,} reprocessed")


def _expect_same_reply(first, second):
    gaps = []
    # Each word is one token.
    steps = (zip(reply.text.split(), reply.run.logprobs, strict=True) for reply in (first, second))
    for (word, logprob), (other_word, other_logprob) in zip(*steps, strict=True):
        gaps.append(abs(logprob - other_logprob))
        # After a near tie that fell the other way, the replies have nothing in common.
        if word != other_word:
            break
    found = (
        f"log-probabilities within {max(gaps):.3f} of the first reply's, over {len(gaps)} tokens"
    )
    _expect(max(gaps) <= _LOGPROB_TOLERANCE, found)


def _first_token_after_a_restart(session, leaf, number):
    return first_token(restarted(session), question(10 + number), leaf)[0]


def _cold_read(home, history):
    """Tokens and seconds when the same engine is asked directly, so that nothing is saved."""
    engine = running_engine(home)
    messages = [{"role": role, "content": text} for role, text in [*history, ("user", question(0))]]
    began = time.monotonic()
    answer = httpx.post(
        f"{engine.url}/v1/chat/completions",
        json={"messages": messages, "max_tokens": 1, "cache_prompt": False},
        headers={"Authorization": f"Bearer {engine.key}"},
        timeout=None,
        trust_env=False,
    )
    return answer.raise_for_status().json()["timings"]["prompt_n"], time.monotonic() - began


def _expect(holds, found):
    if not holds:
        raise CheckFailed(found)
    say(f"  ok: {found}")


def say(text):
    print(text, flush=True)


def _options():
    parser = argparse.ArgumentParser("scripts/gpu-check.sh", description=__doc__.partition(": ")[2])
    parser.add_argument("--llama-server", metavar="PATH", help="use this build, and no network")
    parser.add_argument("--small", action="store_true", help="tiny models, for a software device")
    parser.add_argument("--tokens", type=int, help="the chat's length: 32000, or 200 with --small")
    parser.add_argument("--family", choices=FAMILIES, action="append", help="only this family")
    parser.add_argument("--mtp-model", metavar="PATH", help="a real model that has an MTP head")
    options = parser.parse_args()
    options.tokens = options.tokens or (200 if options.small else TARGET_TOKENS)
    return options


if __name__ == "__main__":
    sys.exit(main())
