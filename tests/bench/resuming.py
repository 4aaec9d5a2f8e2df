"""Time to the first token: after a restart, on a branch, and on a live turn."""

import time
from statistics import median

from kvchat.backend.slots.checkpoints import SlotCheckpoints
from kvchat.sessions.settings.chat_settings import ChatSettings
from tests.bench.harness import (
    REPEATS,
    Plain,
    as_messages,
    first_token,
    fresh_home,
    ms,
    question,
    restarted,
)
from tests.bench.report import at_least, at_most, reported
from tests.support.chats import Session, exchanges, tiny
from tests.support.models import starter_model, timed_hybrid


def run():
    yield from after_a_restart()
    yield from hybrid_branch()
    yield live_turn()
    yield growth()


def settings(model):
    return ChatSettings(model=str(model), max_tokens=12, ctx_size=8192, temperature=0)


def after_a_restart():
    history, model = exchanges(12, 160), starter_model()
    with fresh_home() as home, Session(home, settings(model)) as session:
        leaf = session.write(*history)[-1].id
        tokens = session.chat.warm().tokens
        live, restored = [], []
        for number in range(REPEATS):
            restored.append(first_token(restarted(session), question(number), leaf)[0])
            session.chat.save()
            live.append(first_token(session.chat, question(number + 100))[0])
        with Plain(model) as plain:
            messages = as_messages(history)
            cold = plain.turn(messages, question(0), temperature=0)[0]
    ours = median(restored)
    detail = f"{cold:.1f} s against {ms(ours)}; SmolLM2, {tokens:,} tokens"
    yield at_least(
        "First token after a restart: a cold read, against kvchat", cold / ours, 40, detail
    )
    what = "The same: kvchat, against a turn that never left memory"
    yield at_most(what, ours / median(live), 1.3, f"{ms(ours)} against {ms(median(live))}")


def hybrid_branch():
    history, model, restores = exchanges(12, 160), timed_hybrid(), []
    restore = SlotCheckpoints.restore

    def timed(*arguments):
        began = time.monotonic()
        restore(*arguments)
        restores.append(time.monotonic() - began)

    with fresh_home() as home, Session(home, settings(model)) as session:
        middle = session.write(*history)[11].id
        session.chat.warm()
        live, branched = [], []
        for number in range(REPEATS):
            chat, SlotCheckpoints.restore = restarted(session), timed
            branched.append(first_token(chat, question(number), middle)[0])
            SlotCheckpoints.restore = restore
            chat.save()
            live.append(first_token(chat, question(number + 100))[0])
        with Plain(model) as plain:
            messages = as_messages(history)
            cold = plain.turn(messages[:12], question(0))[0]
    ours, restoring = median(branched), median(restores)
    what = "Hybrid, branch at the middle after a restart, less the restore, against a live turn"
    detail = f"{ms(ours)}, of which {ms(restoring)} to restore, against {ms(median(live))}"
    yield at_most(what, (ours - restoring) / median(live), 1.5, detail)
    yield reported("The same branch: a cold read, against kvchat", cold / ours, f"{cold:.1f} s")


def live_turn():
    history, model = exchanges(24, 158), starter_model()
    with fresh_home() as home, Session(home, settings(model)) as session, Plain(model) as plain:
        session.write(*history)
        session.chat.warm()
        messages, ours, theirs = as_messages(history), [], []
        plain.turn(messages, question(99), max_tokens=4, temperature=0)
        session.chat.configure(max_tokens=4)
        session.say(question(99))
        for number in range(REPEATS):
            seconds, reply = first_token(session.chat, question(number))
            session.chat.prepare()
            ours.append(seconds)
            theirs.append(plain.turn(messages, question(number), max_tokens=4, temperature=0)[0])
    tokens = reply.run.counts.prompt_tokens
    detail = f"{ms(median(ours))} against {ms(median(theirs))}; SmolLM2, {tokens:,} tokens"
    ratio = median(ours) / median(theirs)
    return at_most("First token on a live turn, against plain", ratio, 1.1, detail)


def growth():
    costs = []
    for turns in (30, 300):
        with fresh_home() as home, Session(home, tiny(ctx_size=32768)) as session:
            session.write(*exchanges(turns, 20))
            tokens, spent = session.chat.warm().tokens, []
            for number in range(REPEATS):
                began = time.process_time()
                session.say(question(number))
                spent.append(time.process_time() - began)
            costs.append((median(spent), tokens))
    (short, few), (long, many) = costs
    what = "Growth of a turn's own CPU time at ten times the turns, against that of its tokens"
    detail = f"{ms(short)} at {few:,} tokens, {ms(long)} at {many:,}; saving included"
    return at_most(what, (long / short) / (many / few), 1, detail)
