"""Checkpoints wherever prompts diverge, and the counts of text that is read a second time."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from kvchat.backend.cancel import Cancel
from kvchat.backend.engine.state import running_engine
from kvchat.backend.events import Delta, EngineReady, Notice, Status
from kvchat.sessions import Attachment, Workspace
from kvchat.sessions.conversation.editing import new_message
from tests.support.chats import FAMILIES_AND_GENERATIONS, FEW, Session, evaluated, tiny, words
from tests.support.engines import wait_until
from tests.support.serving import Served, message

# What the tiny models' template adds after a message, and a little white space before it.
FRAMING = 24


def lines(count, seed):
    return "\n".join(words(20, 1000 * seed + line) for line in range(count))


def changed(text, line):
    rows = text.split("\n")
    rows[line] = words(20, 777 + line)
    return "\n".join(rows)


def first_message(session, text, files=()):
    """The reply to a new chat's first message, with nothing left in the engine's slot."""
    chat = session.workspace.new_chat(session.chat.chat.settings)
    chat.post(text, files)
    reply = chat.reply(logprobs=True)
    chat.save()
    session.workspace.backend.restart(chat.target(), lambda event: None, Cancel())
    session.chat = chat
    return reply


@pytest.mark.parametrize("family", ["hybrid", "dense"])
def test_a_folder_whose_last_file_keeps_changing(home, family):
    fixed = [Attachment(f"{number}.txt", lines(10, number)) for number in range(3)]
    last = lines(10, 9)
    with Session(home, tiny(family)) as session:
        _, second, third = (
            first_message(session, "why", [*fixed, Attachment("z.txt", changed(last, line))])
            for line in (8, 7, 1)
        )
        assert third.run.counts.prompt_tokens > 800
        assert (
            evaluated(third)
            <= session.chat.count_attached([Attachment("z.txt", last)])[0] + FRAMING
        )
        assert evaluated(second) < 100 if family == "dense" else evaluated(second) > 800
        assert third.run.logprobs[0] == pytest.approx(session.cold_logprobs(third)[0], abs=0.02)


def test_input_piped_after_one_instruction_even_if_two_inputs_began_alike(home):
    instruction, header = words(600, 1), lines(3, 2)
    with Session(home, settings := tiny()) as session:
        for piped in (f"{header}\n{words(30, 3)}", f"{header}\n{words(30, 4)}", words(30, 5)):
            chat = session.workspace.new_chat(settings)
            chat.mark_piped(chat.post(f"{instruction}\n\n{piped}").id, len(piped))
            reply = chat.reply()
            chat.save()
        assert evaluated(reply) <= chat.count_tokens(piped)[0] + FRAMING


def test_a_word_changed_near_the_end_of_a_long_message(home):
    text = words(7000, 1)
    with Session(home, tiny()) as session:
        first_message(session, f"{text} the dog {words(50, 2)}")
        reply = first_message(session, f"{text} the cat {words(50, 2)}")
        assert evaluated(reply) < reply.run.counts.prompt_tokens / 3
        assert reply.run.logprobs[0] == pytest.approx(session.cold_logprobs(reply)[0], abs=0.02)


def test_deleting_the_chats_erases_the_states_within_their_text(home):
    text = lines(150, 1)
    with Session(home, tiny()) as session:
        for line in (149, 148):
            first_message(session, changed(text, line))
        assert session.workspace.cache_stats().checkpoints >= 6
        session.workspace.delete_chats([each.id for each in session.workspace.store.list_chats()])
    with Workspace(home) as workspace:
        assert workspace.cache_stats().checkpoints == 0


def test_a_served_system_prompt_that_keeps_changing_near_its_end(home):
    system = lines(30, 1)
    with Served(home, tiny()) as served:
        for seed in range(3):
            served.restart()
            counts = served.say([message("system", f"{system}\n{words(20, seed)}")], words(9, seed))
        assert counts["reused_tokens"] > 600
        assert counts["prompt_tokens"] - counts["reused_tokens"] <= 20 + 9 + 2 * FRAMING


def test_served_counts_tell_nothing_about_a_private_chat(home):
    secret = words(300, 1)
    with Session(home, settings := tiny("dense")) as session:
        session.say(f"{secret} the dog")
        with Served(home, settings) as served:
            # The private chat is both in the slot and on disk.
            counts = served.say([], f"{secret} the cat")
    assert counts["reused_tokens"] <= FEW and counts["reprocessed_tokens"] == 0


def test_served_text_that_was_never_seen_is_new(home):
    examples = [message(role, words(60, seed)) for seed, role in enumerate(["user", "assistant"])]
    with Served(home, tiny()) as served:
        messages = [message("system", words(60, 7)), *examples]
        assert served.say(messages, words(60, 8))["reprocessed_tokens"] == 0
        served.checkpoints()
        messages.append(message("user", words(60, 9)))
        counts = served.say(messages, words(60, 10))
    assert counts["reprocessed_tokens"] == 0 and counts["new_tokens"] > 120


@pytest.mark.parametrize(("family", "generation"), FAMILIES_AND_GENERATIONS)
def test_retries_in_a_row_read_almost_nothing(home, family, generation):
    with Session(home, tiny(family, generation, temperature=0)) as session:
        session.chat.post(words(479))
        first = session.chat.reply(logprobs=True)
        for _ in range(4):
            again = session.chat.retry(logprobs=True)
            # Builds before b10068 step back further: to the start of their last request.
            assert evaluated(again) <= (FEW if generation == "new" else 40)
            assert again.run.counts.new_tokens <= 1
            assert again.run.logprobs[0] == pytest.approx(first.run.logprobs[0], abs=0.02)


@pytest.mark.parametrize("restarts", [False, True])
def test_continuing_an_edited_reply_reads_only_that_reply(home, restarts):
    with Session(home, tiny(max_tokens=100)) as session:
        old = session.talk(3, length=200)[-1]
        for ending in (" the dog", " the cat", " the sun"):
            text = old.text.rsplit(" ", 9)[0] + ending
            session.chat.add([new_message(old.parent_id, "assistant", text)])
            if restarts:
                session.restart()
            assert evaluated(session.chat.extend()) <= session.chat.count_tokens(text)[0] + 64


def test_an_exact_chat_gives_the_same_bits_after_damage(home):
    with Session(home, tiny(exact=True, system=words(20))) as session:
        second = session.talk(2, length=90)[-1]
        undamaged = session.say(words(30, 5))
        session.chat.select(second.id)
        session.restart()
        for pack in home.checkpoints.glob("*.pack"):
            data = bytearray(pack.read_bytes())
            data[::997] = bytes(byte ^ 1 for byte in data[::997])
            pack.write_bytes(data)
        events = []
        session.chat.prepare(events.append)
        assert session.say(words(30, 5)).run.logprobs == undamaged.run.logprobs
        assert any(isinstance(each, Notice) and "damaged" in each.text for each in events)


def test_a_temporary_chat_gives_the_true_reason_for_reading_again(home):
    with Workspace(home) as workspace:
        chat = workspace.temporary_chat(tiny(system=words(100)))
        chat.send("the dog")
        counts = chat.send("the cat", after=None).run.counts
    assert counts.miss_reason == "a chat that stores nothing makes no checkpoints"


def test_a_save_never_starts_an_engine(home, monkeypatch):
    monkeypatch.setenv("KVCHAT_ENGINE_SLOTS", "2")
    loads, waiting, instances = [], [], set()

    def listener(event):
        if isinstance(event, Status) and event.text.startswith("waiting"):
            waiting.append(event)
        if isinstance(event, EngineReady):
            instances.add(running_engine(home).instance)

    with Workspace(home) as one, Workspace(home) as two, ThreadPoolExecutor() as pool:
        first, other = one.new_chat(tiny(max_tokens=30)), two.new_chat(tiny("dense"))

        def let_the_other_queue(event):
            listener(event)
            if isinstance(event, Delta) and not loads:
                loads.append(pool.submit(other.send, "the cat", listener=listener))
                wait_until(lambda: waiting)

        first.send(words(50), listener=let_the_other_queue)
        loads[0].result()
        saved = []
        first.save(saved.append)
        other.save()
        instances.add(running_engine(home).instance)
    assert len(instances) == 2 and saved[-1].state == "saved"
