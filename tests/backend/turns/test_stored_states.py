"""What the real engines write, through the store and back."""

from pathlib import Path

import pytest

from kvchat.backend.checkpoints import store as store_module
from kvchat.backend.checkpoints.slotfile import UnknownLayout, parse_slot_file
from kvchat.backend.checkpoints.store import CheckpointStore
from kvchat.backend.http.api import Api
from kvchat.backend.prompt.rendering import PromptRenderer
from kvchat.backend.slots.checkpoints import SlotCheckpoints
from tests.support.chats import Session, assert_instant, exchanges, tiny, words
from tests.support.models import FAMILIES, PLAIN, REWRITING

CASES = [(family, generation, {}) for family in FAMILIES for generation in ("new", "old")]
CASES += [("hybrid", "middle", {}), ("dense", "new", {"KV_TYPE": "q8_0"})]
CASES += [("sliding", "new", {"FLASH_ATTENTION": "off", "SLOTS": "2"})]


@pytest.mark.parametrize(("family", "generation", "engine"), CASES)
def test_each_state_is_rebuilt_from_shared_rows(
    home, tmp_path, monkeypatch, family, generation, engine
):
    written, add_file = [], CheckpointStore.add_file

    def keeping_a_copy(store, namespace, boundary_id, tokens, path, *rest):
        with Path(path).open("rb") as file:
            end = parse_slot_file(file).end
        written.append((store, namespace, tokens, path.read_bytes()[:end]))
        add_file(store, namespace, boundary_id, tokens, path, *rest)

    monkeypatch.setattr(CheckpointStore, "add_file", keeping_a_copy)
    for name, value in engine.items():
        monkeypatch.setenv(f"KVCHAT_ENGINE_{name}", value)
    with Session(home, tiny(family, generation)) as session:
        first, *_ = session.talk(6, length=40)
        session.say(after=first.id)
    assert len(written) == 7
    for store, namespace, tokens, data in written:
        store.fetch(store.lookup(namespace, tokens).checkpoint, tmp_path / "state")
        assert (tmp_path / "state").read_bytes() == data
    if family == "dense":
        packed = sum(path.stat().st_size for path in home.checkpoints.glob("*.pack"))
        assert packed < 1.4 * max(len(data) for *_, data in written)


@pytest.mark.parametrize(
    ("generation", "length"), [("new", 10), ("new", 150), ("middle", 150), ("old", 1500)]
)
def test_a_sliding_window_goes_on_after_a_restart_with_nothing_read_again(home, generation, length):
    with Session(home, tiny("sliding", generation)) as session:
        first = session.say(words(length))
        live = session.say("the dog")
        session.restart()
        restored = session.say("the dog", after=first.id)
        assert restored.run.counts.reprocessed_tokens == 0
        assert restored.run.counts.cache_source == "disk"
        assert restored.run.logprobs == pytest.approx(live.run.logprobs, abs=0.01)


def test_a_chat_whose_states_were_cut_by_content_goes_on_by_structure(home, monkeypatch):
    def unknown(*arguments):
        raise UnknownLayout

    with Session(home, tiny("sliding")) as session:
        with monkeypatch.context() as patch:
            patch.setattr(store_module, "split_slot_file", unknown)
            first, _ = session.talk(2, length=90)
        for after in (session.chat.leaf.id, first.id):
            session.restart()
            assert session.say(after=after).run.counts.reprocessed_tokens == 0


def test_a_person_gets_every_checkpoint_however_soon_they_send(home, monkeypatch):
    monkeypatch.setattr(SlotCheckpoints, "write_seconds", lambda self, tokens: 60)
    with Session(home, tiny()) as session:
        replies = []
        for number in range(3):
            replies.append(session.chat.send(words(30, number)))
            # As in the TUI, which follows the save until the next message pre-empts that.
            session.chat.prepare(lambda event: session.chat.stop())
        session.restart()
        assert {session.chat.branch_costs()[reply.id].tokens for reply in replies} == {0}


def test_back_to_back_slow_saves_are_skipped_but_not_the_last(home, monkeypatch):
    monkeypatch.setattr(SlotCheckpoints, "write_seconds", lambda self, tokens: 600)
    monkeypatch.setattr("kvchat.backend.turns.runner.BACK_TO_BACK_SECONDS", 600)
    with Session(home, tiny()) as session:
        replies = [session.chat.send(words(30, number)) for number in range(4)]
        session.restart()
        assert session.workspace.cache_stats().checkpoints == 1
        cost = session.chat.branch_costs()[replies[1].id]
        assert_instant(session.say(), "disk")
        counts = session.say(after=replies[1].id).run.counts
        assert counts.reprocessed_tokens == cost.tokens > 60 and "thinned" in counts.miss_reason


@pytest.mark.parametrize("template", [PLAIN, REWRITING], ids=["plain", "rewriting"])
def test_warming_renders_a_fixed_number_of_times(home, monkeypatch, template):
    renders, render = [], Api.render
    monkeypatch.setattr(Api, "render", lambda *arguments: renders.append(1) or render(*arguments))
    odd = [("tool", "a result"), ("assistant", "so"), ("user", "\nthe cat"), ("assistant", "so\n")]
    with Session(home, tiny(template=template, system="be brief")) as session:
        path = session.write(*exchanges(15, 5), *odd, *exchanges(15, 6))
        session.chat.warm()
        assert len(renders) < 25
        engine = session.workspace.backend.last_engine(session.chat.target())
        coverage = session.workspace.backend.coverage(
            session.chat.target(), session.chat.history(None), session.chat.cache_policy(None)
        )
        for question in (message for message in path[1:] if message.role == "user"):
            boundary = PromptRenderer(engine).boundary(session.chat.history(question.parent_id))
            record = coverage.boundaries[question.parent_id]
            assert record.saved and record.length == len(boundary)
