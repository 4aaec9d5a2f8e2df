"""What a conversation does beyond a plain turn, on the real engine."""

import io
import re
from pathlib import Path

import pytest

from kvchat.backend.engine.state import running_engine
from kvchat.backend.errors import ContextOverflow
from kvchat.sessions.chat.records import Attachment
from kvchat.sessions.errors import InputError
from kvchat.sessions.settings.chat_settings import ChatSettings
from kvchat.sessions.workspace import Workspace
from tests.support.chats import FEW, Session, assert_instant, exchanges, tiny, words
from tests.support.engines import evaluated_tokens
from tests.support.exports import turns
from tests.support.models import REWRITING, tiny_model
from tests.support.puppet import summarising_model
from tests.support.stores import lines

STRICT = (
    "{% set rest = messages[1:] if messages[0].role == 'system' else messages %}"
    "{% for m in rest %}{% if m.role != ('user' if loop.index0 is even else 'assistant') %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}{% endfor %}"
) + REWRITING


def test_a_strict_template_takes_an_untidy_history(home):
    with Session(home, tiny(template=STRICT, system="be brief")) as session:
        roles = ("system", "assistant", "assistant", "user", "user", "system", "tool", "assistant")
        session.write(*((role, words(20, seed)) for seed, role in enumerate(roles)))
        assert session.say().run.counts.prompt_tokens > 8 * 20
        session.restart()
        assert_instant(session.say(), "disk")


def test_compacting_extends_the_cached_prompt_and_keeps_the_originals(home):
    with Session(home, tiny(model=str(summarising_model()), ctx_size=2048)) as session:
        last = [session.say(f"{words(120, turn)} done") for turn in range(8)][-1]
        state = running_engine(home)
        before = evaluated_tokens(state.url, state.key)
        summary = session.chat.compact()
        assert evaluated_tokens(state.url, state.key) - before < 200
        assert summary.run.counts.reprocessed_tokens <= FEW and summary.text
        assert len(session.chat.path()) == 17 and session.chat.context_path()[-1] == last
        session.chat.prepare()
        session.restart()
        after = session.say()
        assert_instant(after, "disk")
        assert after.run.counts.prompt_tokens < 0.8 * last.run.counts.prompt_tokens
        assert_instant(session.say(after=last.id), "disk")


@pytest.mark.parametrize("way", ["compact", "keep_latest"])
def test_a_chat_far_longer_than_the_context_can_be_continued(home, way):
    with Session(home, tiny(model=str(summarising_model()), ctx_size=1024)) as session:
        session.write(*exchanges(10, 100), ("user", words(3000)), *exchanges(3)[1:])
        session.chat.prepare()
        with pytest.raises(ContextOverflow, match="1,024"):
            session.say("the question")
        getattr(session.chat, way)()
        assert session.chat.reply().run.counts.prompt_tokens < 1024
        assert [m.text for m in session.chat.context_path()][-2] == "the question"
        assert len(session.chat.path()) == 26 + 3


def test_a_message_that_alone_overflows_is_refused_and_kept(home):
    with Session(home, tiny(ctx_size=512)) as session:
        session.say()
        session.chat.post(words(600))
        with pytest.raises(InputError, match="alone"):
            session.chat.compact()
        assert session.chat.leaf.text == words(600)


def test_replay_repeats_each_turn_with_its_own_settings(home):
    with Session(home, tiny(exact=True, seed=None)) as session:
        session.talk(2)
        session.chat.configure(temperature=1.5, system="be odd", max_tokens=20)
        leaf = session.say()
        session.restart()
        session.workspace.clear_cache()
        assert [turn.identical for turn in session.chat.replay()] == [True] * 3
        other = ChatSettings(model=str(tiny_model("dense")))
        for _ in range(2):
            turns = session.chat.replay(settings=other)
            assert [turn.identical for turn in turns] == [False] * 3
        session.restart()
        assert len(session.chat.tree) == 9 and session.chat.leaf.id == leaf.id
        assert session.chat.tree.siblings(leaf.id)[-1].run.model == "dense"
        assert session.chat.settings.model == str(tiny_model("hybrid"))


def test_deleting_a_branch_frees_its_checkpoints_and_can_be_undone(home):
    with Session(home, tiny()) as session:
        first, second, third = session.talk(3)
        session.chat.restore_branch(session.chat.delete_branch(second.parent_id))
        session.restart()
        assert session.chat.leaf.id == third.id
        assert session.workspace.cache_stats().checkpoints == 3
        session.chat.delete_branch(second.parent_id)
        session.restart()
        assert session.chat.leaf.id == first.id
        assert session.workspace.cache_stats().checkpoints == 1


def test_undoing_an_import_frees_the_checkpoints_of_what_it_added(home):
    with Session(home, tiny()) as session:
        for texts in (("the dog", "ran"), ("the dog", "ran", "the cat", "sat")):
            imported = session.workspace.import_files([io.BytesIO(lines(turns(*texts)))])
            session.workspace.open_chat(*imported.chat_ids, tiny()).warm()
    counts = []
    for _ in range(3):
        with Workspace(home) as workspace:
            counts.append(workspace.cache_stats().checkpoints)
            if workspace.store.list_imports():
                workspace.undo_import()
    assert counts == [2, 1, 0]


def test_costs_are_estimated_before_a_chat_is_read(home):
    with Session(home, tiny()) as session:
        path = session.write(*exchanges(3))
        costs = [session.chat.branch_costs()[message.id] for message in path]
        assert costs[0].tokens == 0 and costs[1] == costs[2] and costs[-1].estimated
        assert costs[1].tokens < costs[3].tokens < costs[5].tokens


def test_switching_thinking_costs_nothing_where_the_template_ignores_it(home):
    with Session(home, tiny()) as session:
        session.talk(2)
        assert session.chat.cost_of(thinking=True).tokens == 0


def test_a_flag_beats_the_chat_which_beats_the_environment_and_the_file(home, monkeypatch):
    home.config.mkdir(parents=True)
    home.config_file.write_text('temperature = 0.1\ntop_k = 1\nseed = 1\nmin_p = 0.1\nsystem = "a"')
    for name in ("TOP_K", "SEED", "TEMPERATURE"):
        monkeypatch.setenv(f"KVCHAT_{name}", "2")
    with Workspace(home) as workspace:
        (chat := workspace.new_chat(ChatSettings(seed=3, temperature=3))).post("hi")
    home.config_file.write_text('min_p = 0.1\nsystem = "b"')
    with Workspace(home) as workspace:
        now = workspace.open_chat(chat.chat.id, ChatSettings(temperature=4)).settings
    assert (now.min_p, now.top_k, now.seed, now.temperature, now.system) == (0.1, 2, 3, 4, "a")


def test_the_example_in_the_manual(home, monkeypatch, capsys):
    manual = (Path(__file__).parents[2] / "docs" / "python-api.md").read_text()
    monkeypatch.setenv("KVCHAT_MODEL", str(tiny_model("hybrid")))
    exec(re.search(r"```python\n(.*?)```", manual, re.S)[1], {})
    printed = capsys.readouterr().out
    assert "reprocessed: 0" in printed and printed.count("user:") == 3


def test_a_title_names_the_attachment_and_not_its_path(home):
    with Workspace(home) as workspace:
        chat = workspace.new_chat()
        chat.post("@~/far/away/notes.md what is this?", [Attachment("notes.md", "text")])
        assert chat.chat.title == "notes.md: what is this?"
        chat = workspace.new_chat()
        chat.post("what is in @notes.md", [Attachment("notes.md", "text")])
        assert chat.chat.title == "what is in @notes.md"
