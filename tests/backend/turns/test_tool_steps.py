"""Tool turns on the real engine, with a hybrid model that calls on cue."""

import json
from dataclasses import replace
from itertools import pairwise

import pytest

from kvchat.backend.cancel import Cancel
from kvchat.backend.checkpoints import ledger
from kvchat.backend.checkpoints.records import BoundaryId, BoundaryKind
from kvchat.backend.errors import EngineError
from kvchat.backend.events import Notice, Status, ignore
from kvchat.backend.turns.save_policy import Decision, SaveCosts, decide
from kvchat.sessions.chat.tools import Tool
from kvchat.sessions.settings.chat_settings import ChatSettings
from tests.support.chats import FEW, Session, assert_instant, evaluated, tiny, words
from tests.support.engines import GENERATIONS, llama_server
from tests.support.puppet import Steps, stepping_model, tool_template

REWRITING = tool_template(rewrites=True)


def session(home, template=REWRITING, generation="new", **settings):
    chosen = {"model": str(stepping_model(template)), "llama_server": llama_server(generation)}
    return Session(home, ChatSettings(**chosen, ctx_size=8192, temperature=0, **settings))


def replies(chat):
    return [message for message in chat.path() if message.role == "assistant"]


def saved_steps(chat):
    chat.workspace.backend.finish_saves()
    query = "SELECT c.length FROM marks JOIN checkpoints c USING (key, digest) WHERE kind = 'STEP'"
    return sorted(row[0] for row in chat.workspace.backend._cache.store.index.rows(query))


def assert_each_step_read_only_itself(steps, slack=FEW):
    for before, after in pairwise(each.run.counts for each in steps):
        assert after.reused_tokens >= before.prompt_tokens - slack
        assert after.reprocessed_tokens <= FEW or after.miss_reason


@pytest.mark.parametrize("generation", GENERATIONS)
def test_a_tool_turn_is_read_once(home, generation):
    with session(home, generation=generation) as talk:
        Steps(6).give_to(talk.chat)
        answer = talk.say("go on, more")
        assert answer.text == "That is all." and len(replies(talk.chat)) == 7
        # Older engines keep a way back only every 64 tokens.
        slack = FEW if generation == "new" else 64 + FEW
        assert_each_step_read_only_itself(replies(talk.chat), slack)
        assert len(saved_steps(talk.chat)) == 1
        talk.restart()
        assert_instant(talk.say("are we done"), "disk")
        assert_instant(talk.say("a branch, done", after=answer.id))
        assert_instant(talk.say("a new root, done", after=None))
        # Another chat with the same tools starts from the same checkpoint.
        other = talk.workspace.new_chat(talk.chat.settings)
        Steps(1).give_to(other)
        assert evaluated(other.send("done")) <= FEW
        # A chat that stores nothing still reads each step once, and leaves no tokens on disk.
        temporary, on_disk = talk.workspace.temporary_chat(talk.chat.settings), []
        Steps(3).give_to(temporary)
        record = next(home.run.glob("**/records/0"))

        def look(event):
            if event == Status("running step"):
                on_disk.append(json.loads(record.read_bytes().partition(b"\n")[0])["contents"])

        temporary.send("more", listener=look)
        assert_each_step_read_only_itself(replies(temporary), slack)
        assert on_disk == [None] * 3


def test_steps_are_kept_at_a_spacing_and_an_unfinished_turn_goes_on_from_disk(home, monkeypatch):
    monkeypatch.setattr(ledger, "STEP_SPACING", 300)
    monkeypatch.setenv("KVCHAT_TOOLS_MAX_STEPS", "9")
    with session(home) as talk:
        steps = Steps(10, words(30)).give_to(talk.chat)
        talk.chat.send("more")
        *earlier, _ = saved_steps(talk.chat)
        assert 2 <= len(earlier) <= 3 and all(b - a >= 300 for a, b in pairwise(earlier))
        talk.restart()
        steps.give_to(talk.chat)
        assert talk.chat.extend().text == "That is all." and steps.count == 10
        assert_instant(replies(talk.chat)[-2], "disk")
        # Without checkpoints the old steps are read again, and are counted as that.
        talk.workspace.clear_cache()
        talk.restart()
        counts = talk.chat.extend(talk.chat.leaf.parent_id).run.counts
        assert counts.new_tokens < 50 < counts.reprocessed_tokens and counts.miss_reason
        assert len(saved_steps(talk.chat)) == 1


def test_a_long_message_is_not_read_again_when_its_turn_is_rewritten(home):
    with session(home) as talk:
        Steps(2).give_to(talk.chat)
        talk.chat.send(f"{words(1500)} more")
        saved = talk.workspace.backend.runner(talk.chat.chat.id).wait_for_save(ignore, Cancel())
        assert saved.problem is None and saved.evaluated < 400


@pytest.mark.parametrize("parallel", [True, False])
def test_a_strict_template_that_moves_its_schemas(home, parallel):
    with session(home, tool_template(tools_first=False, parallel=parallel, strict=True)) as talk:
        steps = Steps(3).give_to(talk.chat)
        talk.say("twice" if parallel else "more")
        assert steps.count == 3 and len(replies(talk.chat)[0].tool_calls) == 1 + parallel
        assert_each_step_read_only_itself(replies(talk.chat))
        talk.restart()
        assert_instant(talk.say("done"), "disk")
        # As an import might have it: two calls at once, and only one result.
        first = replies(talk.chat)[0]
        both = replace(first, id="both", tool_calls=first.tool_calls * 2)
        talk.chat.add([both])
        assert talk.say("done").text == "That is all."


def test_a_refused_schema_is_left_out_and_a_cut_off_call_does_not_break_the_chat(home):
    with session(home, max_tokens=7) as talk:
        chat, events = talk.chat, []
        steps = Steps(1).give_to(chat)
        dangling = json.dumps({"type": "object", "properties": {"a": {"$ref": "#/$defs/gone"}}})
        bad = Tool("python", "bad", "bad", "", dangling)
        chat.change_tools(lambda tools: replace(tools, tools=(bad, *tools.tools)))
        chat.send("more", listener=events.append)
        assert any("bad is left out" in each.text for each in events if isinstance(each, Notice))
        assert "not a JSON object" in chat.path()[2].text and not steps.count
        assert chat.send("done").text == "That is all."
        (files, _) = chat.tools.report()
        assert files.tokens > 300 and not files.is_estimate


def test_a_template_without_tools_is_refused_beforehand(home):
    with Session(home, tiny()) as talk, pytest.raises(EngineError, match="cannot use tools"):
        talk.chat.tools.use("files")


def test_a_costly_step_is_saved_once_reading_it_again_would_cost_more():
    step = BoundaryId("chat", "", "reply", BoundaryKind.STEP)
    assert decide(step, SaveCosts(1.0, 4.0), back_to_back=False) is Decision.SKIP
    assert decide(step, SaveCosts(1.0, 5.0, can_cut_back=True), back_to_back=True) is Decision.SAVE
