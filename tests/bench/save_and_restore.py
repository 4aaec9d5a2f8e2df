"""What saves add to a cold read, and kvchat's restore beside the stock engine's."""

import time
from statistics import median

from kvchat.backend.engine.state import running_engine, stop_engine
from kvchat.backend.events import Delta
from kvchat.sessions import ChatSettings, Workspace
from tests.bench.counting import metric, post, text_of, tokens_read, tokens_read_in
from tests.bench.harness import REPEATS, Plain, as_messages, fresh_home, ms, question, start_engine
from tests.bench.report import at_most
from tests.support.chats import Session, exchanges
from tests.support.cli import run_json
from tests.support.documents import write_files
from tests.support.models import starter_model, timed_hybrid

FILES, LINES_IN_A_FILE = 20, 40
TURNS, WORDS_IN_A_MESSAGE = 12, 160


def run():
    yield cold_read("a folder", as_folder=True)
    yield cold_read("one long message", as_folder=False)
    yield from against_a_saved_slot("SmolLM2", starter_model())
    yield from against_a_saved_slot("hybrid", timed_hybrid())


def settings(model, ctx_size=8192):
    return ChatSettings(model=str(model), max_tokens=12, ctx_size=ctx_size, temperature=0)


def seconds_to_first_text(chat, text, then, **options):
    """Returns the seconds, and what `then` returns when it is called at that moment."""
    found = []

    def listener(event):
        if isinstance(event, Delta) and not found:
            found.extend([time.monotonic() - began, then()])

    began = time.monotonic()
    chat.send(text, listener=listener, **options)
    return found


def cold_read(name, as_folder):
    """All of the wait that the engine does not spend reading is charged to the saves.

    Both figures come from one read, so the drift of the machine's speed does not enter.
    """
    chosen = settings(timed_hybrid(), 16_384)
    files = {f"part{n:02}.txt": text_of(LINES_IN_A_FILE, n) for n in range(FILES)}
    with fresh_home() as home:
        start_engine(chosen)
        engine = running_engine(home)
        attachments = [write_files(home.data / "notes", files)] if as_folder else []
        text = question(0) if as_folder else "\n".join(files.values())

        def counters():
            return metric(engine, "prompt_seconds_total"), tokens_read(engine)

        before, _ = counters()
        with Workspace() as workspace:
            chat = workspace.new_chat(chosen)
            waited, (after, tokens) = seconds_to_first_text(
                chat, text, counters, attachments=attachments
            )
        saved = run_json("cache")["checkpoints"]
    reading = after - before
    what = f"Time that saves add to a cold read of {name}, against the engine's reading"
    detail = (
        f"{ms(waited - reading)} against {reading:.1f} s; {tokens:,} tokens, {saved} checkpoints"
    )
    return at_most(what, waited / reading - 1, 0.1, detail)


def against_a_saved_slot(name, model):
    history, chosen = exchanges(TURNS, WORDS_IN_A_MESSAGE), settings(model)
    with fresh_home() as home:
        with Session(home, chosen) as session:
            stored = session.write(*history)
            session.chat.warm()
        with Plain(model, home.run / "plain") as plain:
            # Turn by turn, as in a real chat, so that the engine has its own checkpoints.
            for length in range(0, len(history), 2):
                plain.turn(as_messages(history[:length]), history[length][1], max_tokens=1)
            plain.turn(as_messages(history), question(99), max_tokens=1)
            post(plain, "/slots/0?action=save", filename="exit.bin")
            for case, length in (
                ("after a restart", len(history)),
                ("on a branch", TURNS // 2 * 2),
            ):
                ours, theirs = [], []
                for number in range(REPEATS):
                    text = question(length * REPEATS + number)
                    after = stored[length - 1].id
                    ours.append(kvchat_restoring(home, chosen, session.chat.chat.id, after, text))
                    theirs.append(stock_restoring(plain, history[:length], text))
                yield compared(f"First token {case}, {name}, against a saved slot", ours, theirs)


def kvchat_restoring(home, chosen, chat_id, after, text):
    stop_engine(home)
    start_engine(chosen)
    before = tokens_read_in(home)
    with Workspace() as workspace:
        chat = workspace.open_chat(chat_id)
        return seconds_to_first_text(chat, text, lambda: tokens_read_in(home) - before, after=after)


def stock_restoring(plain, history, text):
    plain.restart()
    began = time.monotonic()
    post(plain, "/slots/0?action=restore", filename="exit.bin")
    restoring = time.monotonic() - began
    first, _ = plain.turn(as_messages(history), text, temperature=0)
    return restoring + first, tokens_read(plain)


def compared(what, ours, theirs):
    our_seconds, our_tokens = map(median, zip(*ours, strict=True))
    their_seconds, their_tokens = map(median, zip(*theirs, strict=True))
    detail = f"{ms(our_seconds)} against {ms(their_seconds)}"
    detail += f"; {our_tokens:,.0f} tokens read against {their_tokens:,.0f}"
    return at_most(what, our_seconds / their_seconds, 1.1, detail)
