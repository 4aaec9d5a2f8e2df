"""The promise, on real engines: after a restart or a branch, only new text is evaluated."""

import pytest

from kvchat.backend.checkpoints.store import CheckpointStore
from kvchat.backend.engine.state import running_engine
from kvchat.backend.events import Background, Delta, Reading, SaveState
from kvchat.backend.turns import execute, save_policy
from kvchat.sessions.chat.records import Attachment
from tests.support.chats import (
    FAMILIES_AND_GENERATIONS,
    FEW,
    Session,
    assert_instant,
    evaluated,
    exchanges,
    on_server,
    stop_after,
    tiny,
    words,
)
from tests.support.engines import GENERATIONS, KEY, UserServer, evaluated_tokens, kill_engine
from tests.support.models import FAMILIES, PLAIN, REWRITING, tiny_model

every_family = pytest.mark.parametrize("family", FAMILIES)
every_generation = pytest.mark.parametrize("generation", GENERATIONS)


def check_branches(session):
    replies = session.talk(4, length=90)
    session.restart()
    assert_instant(session.say(), "disk")
    for reply in (replies[1], replies[0], replies[2]):
        branch = session.say(after=reply.id)
        assert_instant(branch)
    assert_instant(session.say(after=None))
    # Batches differ from a cold run's, so the match is close rather than exact.
    assert branch.run.logprobs[0] == pytest.approx(session.cold_logprobs(branch)[0], abs=0.02)


@every_generation
@every_family
def test_any_branch_after_a_restart(home, family, generation):
    with Session(home, tiny(family, generation, system=words(40))) as session:
        check_branches(session)


@pytest.mark.parametrize(("family", "generation"), FAMILIES_AND_GENERATIONS)
def test_any_branch_on_a_server_with_default_flags(home, tmp_path, monkeypatch, family, generation):
    monkeypatch.setenv("KVCHAT_API_KEY", KEY)
    with (
        UserServer(generation, tiny_model(family), tmp_path / "slots") as server,
        Session(home, on_server(server, system=words(40), seed=1), server) as session,
    ):
        check_branches(session)
    assert not list(server.slot_dir.iterdir())


@pytest.mark.parametrize("family", ["dense", "hybrid"])
def test_the_engines_own_counter_agrees(home, family):
    with Session(home, tiny(family)) as session:
        session.talk(5, length=100)
        kill_engine(home)
        session.restart()
        session.chat.start_engine()
        state = running_engine(home)
        before = evaluated_tokens(state.url, state.key)
        session.chat.prepare()
        reply = session.chat.send(words(10))
        counted = evaluated_tokens(state.url, state.key) - before
    assert reply.run.counts.prompt_tokens > 550
    assert reply.run.counts.new_tokens < 30
    assert evaluated(reply) <= counted <= reply.run.counts.new_tokens + FEW


@pytest.mark.parametrize(("family", "generation"), FAMILIES_AND_GENERATIONS)
def test_retry_and_continue_after_a_restart(home, family, generation):
    with Session(home, tiny(family, generation)) as session:
        session.say()
        session.say(words(700))
        session.restart()
        assert evaluated(session.chat.retry()) <= FEW
        assert evaluated(session.chat.retry()) <= FEW
        session.chat.configure(max_tokens=5000)
        cut = session.say(words(100, 1), listener=stop_after(session.chat, 40))
        assert cut.status == "interrupted"
        session.restart(max_tokens=5)
        continued = session.chat.extend()
        assert evaluated(continued) <= FEW
        assert continued.text.startswith(cut.text) and continued.text.count(cut.text) == 1
        assert continued.parent_id == cut.parent_id
        assert_instant(session.say(after=cut.id))


@every_generation
@pytest.mark.parametrize("template", [PLAIN, REWRITING], ids=["plain", "rewriting"])
def test_saving_does_not_read_a_long_message_twice(home, template, generation):
    with Session(home, tiny("hybrid", generation, template, max_tokens=200)) as session:
        session.chat.send(words(1500))
        state = running_engine(home)
        before = evaluated_tokens(state.url, state.key)
        session.chat.prepare()
        assert evaluated_tokens(state.url, state.key) - before < 260
        assert_instant(session.say(), "memory")


@every_generation
@pytest.mark.parametrize("template", [PLAIN, REWRITING], ids=["plain", "rewriting"])
def test_a_prompt_never_equals_what_the_slot_holds(home, template, generation):
    """Older engines abort on that. One-token replies and instant retries come closest to it."""
    with Session(home, tiny("hybrid", generation, template, max_tokens=1)) as session:
        session.chat.send(words(200))
        engine = running_engine(home).pid
        for step in (session.chat.retry, session.chat.extend) * 3:
            assert step().status == "done"
        for step in (session.chat.prepare, session.chat.prepare, session.chat.warm):
            step()
        assert running_engine(home).pid == engine


@every_family
def test_sending_before_the_idle_work_still_leaves_a_checkpoint(home, family):
    with Session(home, tiny(family)) as session:
        replies = [session.chat.send(words(80, seed)) for seed in range(3)]
        session.restart()
        for reply in replies:
            assert_instant(session.say(after=reply.id))


@every_family
def test_warming_covers_every_message(home, family):
    with Session(home, tiny(family)) as session:
        path = session.write(*exchanges(6))
        events = []
        tally = session.chat.warm(events.append)
        assert tally.tokens <= tally.evaluated + FEW < 2 * tally.tokens
        assert any(isinstance(event, Background) for event in events)
        assert events[-1] == SaveState("saved", tally.tokens)
        assert session.chat.warm().evaluated == 0
        session.restart()
        assert {cost.tokens for cost in session.chat.branch_costs().values()} == {0}
        for message in path[1::2]:
            assert_instant(session.say(after=message.id))


def test_tool_results_and_late_system_messages_add_no_checkpoints(home):
    with Session(home, tiny()) as session:
        roles = ("user", "assistant", "tool", "tool", "assistant", "system", "user", "assistant")
        path = session.write(*((role, words(30, seed)) for seed, role in enumerate(roles)))
        assert session.chat.warm().checkpoints == 2
        session.restart()
        assert_instant(session.say(), "disk")
        assert_instant(session.say(after=path[5].id), "disk")


@pytest.mark.parametrize("family", ["dense", "hybrid"])
def test_new_chats_share_a_long_system_prompt(home, family):
    settings = tiny(family, system=words(400))
    with Session(home, settings) as first:
        first.say()
        first.restart()
    with Session(home, settings) as second:
        counts = second.say().run.counts
        assert counts.reused_tokens > 400 and counts.cache_source == "disk"
        second.workspace.delete_chat(first.chat.chat.id)
        second.restart()
        assert_instant(second.say(after=None), "disk")


MOVING_SYSTEM = (
    "{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
    "{% set last = messages | selectattr('role', 'equalto', 'user') | list | length %}"
    "{% set seen = namespace(n=0) %}{% for m in messages if m.role != 'system' %}"
    "<|im_start|>{{ m.role }}\n{% if m.role == 'user' %}{% set seen.n = seen.n + 1 %}"
    "{% if seen.n == last %}{{ system }}\n{% endif %}{% endif %}{{ m.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def test_a_template_that_moves_the_system_prompt(home):
    with Session(home, tiny(template=MOVING_SYSTEM, system=words(30))) as session:
        replies = session.talk(3)
        session.restart()
        for reply in replies:
            assert_instant(session.say(after=reply.id), "disk")


@every_generation
def test_a_template_that_prints_the_date_is_told_the_chats_own(home, generation):
    # The clock shows in seconds here, so that each render would differ unless it is pinned.
    template = "{{ strftime_now('%Y-%m-%d %H:%M:%S') }}" + REWRITING
    with Session(home, tiny("hybrid", generation, template, date="2020-02-03")) as session:
        reply = session.say()
        assert "2020-02-03 00:00:00" in reply.run.settings["template_arguments"].values()
        session.restart()
        assert_instant(session.say(), "disk")
        session.chat.configure(date="2020-02-04")
        assert session.say().run.counts.reprocessed_tokens > 60


def test_a_message_that_opens_with_a_newline_keeps_its_boundary(home):
    with Session(home, tiny(template=PLAIN)) as session:
        session.talk(2)
        session.restart()
        assert_instant(session.say("\n\nthe dog"), "disk")


@every_family
def test_a_paste_is_read_while_the_question_is_typed(home, family):
    with Session(home, tiny(family)) as session:
        session.say()
        files = [Attachment("notes.txt", words(600))]
        session.chat.read_ahead("", files)
        reply = session.chat.send("the question", files)
        assert reply.run.counts.reused_tokens > 600 and evaluated(reply) < 40
        session.chat.read_ahead(words(600, 1))
        changed = session.say(words(600, 2))
        assert_instant(changed)
        assert changed.run.logprobs[0] == pytest.approx(session.cold_logprobs(changed)[0], abs=0.02)


def test_a_fork_reuses_the_checkpoints_and_outlives_its_source(home):
    with Session(home, tiny()) as session:
        replies = session.talk(3)
        source, session.chat = session.chat, session.chat.fork(replies[1].id)
        session.workspace.delete_chat(source.chat.id)
        session.restart()
        assert session.workspace.cache_stats().checkpoints == 2
        assert_instant(session.say(), "disk")


@pytest.mark.parametrize("family", ["dense", "hybrid"])
def test_a_listener_that_fails_does_not_cost_the_message_a_second_reading(home, family):
    def closed_pipe(event):
        if isinstance(event, Delta):
            raise BrokenPipeError

    with Session(home, tiny(family)) as session:
        with pytest.raises(BrokenPipeError):
            session.chat.send(words(1500), listener=closed_pipe)
        session.restart(engine=False)
        state = running_engine(home)
        assert evaluated_tokens(state.url, state.key) < 1700
        assert_instant(session.say())


@pytest.mark.parametrize("family", ["dense", "hybrid"])
def test_progress_through_a_long_message_survives_a_crash(home, monkeypatch, family):
    monkeypatch.setattr(save_policy, "PROGRESS_SECONDS", 0)
    monkeypatch.setattr(execute, "step_size", lambda *_: 256)

    def crash(event):
        if isinstance(event, Reading) and event.position > 1200:
            raise KeyboardInterrupt

    with Session(home, tiny(family)) as session:
        with pytest.raises(KeyboardInterrupt):
            session.chat.send(words(2000), listener=crash)
        session.restart()
        assert session.chat.retry().run.counts.reused_tokens == 1024
        # Each state of progress stays until it is evicted, and the crash made none twice.
        query = "SELECT length FROM marks WHERE kind = 'PROGRESS' ORDER BY length"
        session.workspace.backend.finish_saves()
        kept = session.workspace.backend._cache.store.index.rows(query)
        assert [length for (length,) in kept] == list(range(256, 1537, 256))


def test_costs_are_right_again_after_the_cache_is_cleared_and_warmed(home):
    with Session(home, tiny(thinking=True)) as session:
        session.talk(2)
        session.workspace.clear_cache()
        session.chat.warm()
        assert {cost.tokens for cost in session.chat.branch_costs().values()} == {0}


@pytest.mark.parametrize("family", ["dense", "hybrid"])
def test_a_checkpoint_is_unpacked_once_while_the_engine_loads(home, monkeypatch, family):
    fetch, engines = CheckpointStore.fetch, []

    def watched(*arguments):
        state = running_engine(home)
        engines.append(state and state.facts)
        return fetch(*arguments)

    with Session(home, tiny(family)) as session:
        session.talk(2)
        fork = session.say("what").id
        session.say("the cat")
        session.restart()
        monkeypatch.setattr(CheckpointStore, "fetch", watched)
        # Its sibling opens with the same word, which must not draw kvchat to that one's state.
        assert_instant(session.chat.send("the dog", after=fork), "disk")
        session.chat.save()
        # A chat that a slot holds needs no unpacking.
        assert_instant(session.chat.send("the cat"), "memory")
    assert engines == [None] and not list((home.run / "staging").iterdir())
