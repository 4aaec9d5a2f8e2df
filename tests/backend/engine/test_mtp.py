"""`speculation = "mtp"` on the real engine, with a head of random weights."""

import pytest

from kvchat.backend.engine.state import running_engine
from kvchat.backend.events import Notice
from tests.support.chats import Session, assert_instant, tiny, words
from tests.support.hub import hide_other_models, serve_hub
from tests.support.models import tiny_model
from tests.support.mtp import head_of_hybrid, hybrid_with_head


@pytest.fixture(autouse=True)
def mtp(monkeypatch):
    monkeypatch.setenv("KVCHAT_ENGINE_SPECULATION", "mtp")


def test_a_head_inside_drafts_and_changes_no_reply(home, monkeypatch):
    with Session(home, tiny(model=str(hybrid_with_head()), temperature=0)) as session:
        first = session.say(words(30))
        session.restart()
        restored = session.say(words(30, 1))
        assert_instant(restored, "disk")
        assert first.run.drafted_tokens and restored.run.drafted_tokens
        monkeypatch.setenv("KVCHAT_ENGINE_SPECULATION", "off")
        session.restart()
        plain = session.say(words(30, 1), after=first.id)
        assert_instant(plain, "disk")
        assert plain.text == restored.text and not plain.run.drafted_tokens


def test_a_head_in_the_models_repository_is_downloaded(home, monkeypatch, tmp_path):
    files = {"M-Q8_0.gguf": tiny_model("hybrid"), "MTP/mtp-M-Q4_0.gguf": head_of_hybrid()}
    hide_other_models(monkeypatch, tmp_path / "user")
    with serve_hub(monkeypatch) as hub, Session(home, tiny(model="lab/M-GGUF")) as session:
        hub.add("lab/M-GGUF", {name: path.read_bytes() for name, path in files.items()})
        assert session.chat.send(words(30)).run.drafted_tokens
        session.restart()
        assert_instant(session.chat.send(words(30, 1)), "disk")


def test_a_model_without_a_head_says_so_and_runs(home, tmp_path):
    model, events = tmp_path / "Qwen3.5-9B-Q8_0.gguf", []
    model.write_bytes(tiny_model("hybrid").read_bytes())
    with Session(home, tiny(model=str(model))) as session:
        assert session.chat.send(words(30), listener=events.append).text
        assert running_engine(home).draft_tokens == 0
    (notice,) = [each.text for each in events if isinstance(each, Notice) and "MTP" in each.text]
    assert "no MTP head" in notice and "unsloth/Qwen3.5-9B-MTP-GGUF" in notice
