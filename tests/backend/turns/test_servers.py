"""Servers that kvchat did not start."""

import shutil
from unittest import mock

import pytest

from kvchat.backend.errors import (
    ConfigError,
    ConnectionLost,
    ContextOverflow,
    EngineError,
    RequestRefused,
)
from kvchat.backend.events import Counts, Delta, Notice
from kvchat.backend.home import write_private
from kvchat.backend.http.api import Api
from kvchat.backend.http.transport import Transport
from kvchat.sessions.settings.chat_settings import ChatSettings
from tests.support.chats import Session, assert_instant, on_server, tiny, words
from tests.support.engines import GENERATIONS, KEY, UserServer, free_port
from tests.support.models import PLAIN, tiny_model
from tests.support.puppet import tool_template
from tests.support.replaying import ReplayingServer, chunk, stream_of


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("KVCHAT_API_KEY", KEY)


@pytest.mark.parametrize("generation", GENERATIONS)
def test_a_remote_server_resumes_through_a_few_files(home, tmp_path, monkeypatch, generation):
    monkeypatch.setenv("KVCHAT_CACHE_REMOTE_FILES", "3")
    with (
        UserServer(generation, tiny_model("hybrid"), tmp_path / "far") as server,
        Session(home, on_server(server, slot_dir=None), server) as session,
    ):
        session.talk(7)
        assert len(list(server.slot_dir.iterdir())) == 3
        session.restart()
        assert_instant(session.say(), "disk")
        shutil.rmtree(server.slot_dir)
        server.slot_dir.mkdir()
        session.restart()
        assert "refused" in session.say().run.counts.miss_reason


def test_a_restart_between_two_turns_is_noticed(home, tmp_path):
    with (
        UserServer("new", tiny_model("hybrid"), tmp_path / "slots") as server,
        Session(home, on_server(server), server) as session,
    ):
        session.talk(2)
        assert_instant(session.say(), "memory")
        server.restart()
        assert_instant(session.say(), "disk")


@pytest.mark.parametrize("generation", GENERATIONS)
@pytest.mark.parametrize("slot", [0, 1])
def test_another_client_of_the_server(home, tmp_path, generation, slot):
    """With default flags, a request on any slot empties the idle ones."""
    with (
        UserServer(generation, tiny_model("hybrid"), tmp_path / "slots") as server,
        Session(home, on_server(server), server) as session,
    ):
        session.talk(2)
        server.post("/completion", prompt=words(50, 9), n_predict=1, id_slot=slot)
        assert_instant(session.say())
        session.restart()
        assert_instant(session.say(), "disk")


def test_router_mode(home, tmp_path):
    folder = tmp_path / "models"
    folder.mkdir()
    for family in ("dense", "hybrid"):
        shutil.copy(tiny_model(family), folder / f"{family}.gguf")
    with (
        UserServer("old", None, tmp_path / "slots", "--models-dir", folder) as server,
        Session(home, on_server(server, model="hybrid"), server) as session,
    ):
        first, _ = session.talk(2)
        session.restart()
        assert_instant(session.say(after=first.id), "disk")
        assert first.run.model == "hybrid"


def test_a_server_that_cannot_save_still_chats_and_says_so(home):
    with (
        UserServer("new", tiny_model("dense"), None) as server,
        Session(home, on_server(server), server) as session,
    ):
        events = []
        session.say(listener=events.append)
        assert any("--slot-save-path" in e.text for e in events if isinstance(e, Notice))
        assert_instant(session.say(), "memory")
        session.restart()
        assert "cannot save" in session.say().run.counts.miss_reason
        with pytest.raises(ContextOverflow) as refused:
            session.say(words(9000))
        assert refused.value.context_size == 8192


def test_a_restart_in_mid_reply_keeps_the_text_and_offers_to_continue(home, tmp_path):
    with (
        UserServer("new", tiny_model("hybrid"), tmp_path / "slots") as server,
        Session(home, on_server(server, max_tokens=8000), server) as session,
    ):
        restarts = [server.restart]
        with pytest.raises(ConnectionLost, match=r"answers again.*continue"):
            session.say(listener=lambda e: isinstance(e, Delta) and restarts and restarts.pop()())
        cut = session.chat.leaf
        assert cut.status == "interrupted" and cut.text
        session.chat.configure(max_tokens=5)
        assert session.chat.extend().text.startswith(cut.text)


def test_an_unreachable_server_is_named_and_the_message_kept(home):
    url = f"http://127.0.0.1:{free_port()}"
    with Session(home, ChatSettings(url=url)) as session:
        with pytest.raises(ConnectionLost, match=url):
            session.say("keep me")
        session.restart(engine=False)
        assert session.chat.leaf.text == "keep me"


def usage(prompt, **details):
    counts = {"prompt_tokens": prompt, "completion_tokens": 2}
    return {
        "choices": [],
        "usage": counts | ({"prompt_tokens_details": details} if details else {}),
    }


END = chunk({}, finish_reason="stop")
HELLO = [chunk({"content": None}), ": keep-alive", chunk({"content": "a\u2028"})]
HELLO += [chunk({"content": "b\x85"}), END]


@pytest.mark.parametrize(
    ("last", "counts"),
    [
        (usage(50, cached_tokens=32), Counts(50, 32, 0, 18, "memory")),
        (usage(50), Counts(50)),
        (usage(50, cached_tokens=64), Counts(50)),
        (": no usage", Counts()),
    ],
)
def test_counts_are_what_the_server_reports_and_unknown_otherwise(home, last, counts):
    with ReplayingServer(stream_of(*HELLO, last)) as server, server.session(home) as session:
        reply = session.say("hi")
        assert (reply.text, reply.run.counts) == ("a\u2028b\x85", counts)
        session.say("again", after=None)
        assert [message["content"] for message in server.requests[-1]["messages"]] == ["again"]


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_reasoning_is_kept_apart_and_sent_back_unchanged(home, field):
    answer = stream_of(chunk({field: " hm\n"}), chunk({"content": "yes"}), END)
    with ReplayingServer(answer) as server, server.session(home) as session:
        assert session.talk(2)[0].reasoning == " hm\n"
        assert server.requests[-1]["messages"][1][field] == " hm\n"


@pytest.mark.parametrize(
    "failure",
    [
        {"error": {"message": f"bad {KEY}"}},
        {"error": f"bad {KEY}"},
        f'error: {{"message": "bad {KEY}"}}',
    ],
)
def test_an_error_inside_a_stream_keeps_the_text_and_hides_the_key(home, failure):
    answer = stream_of(chunk({"content": "so far"}), failure)
    with ReplayingServer(answer) as server, server.session(home) as session:
        with pytest.raises(EngineError, match=r"bad \*\*\*"):
            session.say()
        assert (session.chat.leaf.text, session.chat.leaf.status) == ("so far", "interrupted")


@pytest.mark.parametrize("answer", [b"", stream_of()])
def test_an_empty_stream_points_at_the_context(home, answer):
    with (
        ReplayingServer(answer) as server,
        server.session(home) as session,
        pytest.raises(EngineError, match="context"),
    ):
        session.say()


def test_a_reply_to_a_prompt_that_was_cut_is_an_overflow_and_no_answer(home):
    with ReplayingServer(stream_of(*HELLO, usage(100))) as server, server.session(home) as session:
        with pytest.raises(ContextOverflow, match="read only 100"):
            session.say(words(500))
        question = session.chat.leaf
        (reply,) = session.chat.tree.children(question.id)
        assert reply.status == "interrupted" and "dropped" in reply.run.error


def test_a_continuation_that_repeats_the_old_text_is_not_doubled(home):
    answer = stream_of(chunk({"content": "the start of it and the rest"}), END)
    with ReplayingServer(answer) as server, server.session(home) as session:
        session.write(("user", "go"), ("assistant", "the start of it"))
        assert session.chat.extend().text == "the start of it and the rest"


def test_a_profile_names_the_address_key_and_model(home, monkeypatch):
    with ReplayingServer(stream_of(*HELLO)) as server:
        home.config.mkdir(parents=True)
        profile = f'[servers.big]\nurl = "{server.url}/v1"\napi_key_env = "BIG"\nmodel = "m2"\n'
        home.config_file.write_text(profile)
        with Session(home, ChatSettings(server="big")) as session:
            with pytest.raises(ConfigError, match="BIG is not set"):
                session.say()
            monkeypatch.setenv("BIG", "s3cret")
            session.say()
    assert (server.requests[-1]["model"], server.authorization) == ("m2", "Bearer s3cret")
    assert not any(b"s3cret" in p.read_bytes() for p in home.data.parent.rglob("*") if p.is_file())


def test_one_failure_of_props_does_not_turn_off_saving(home, tmp_path, monkeypatch):
    failures, props = [RequestRefused(502, "bad gateway")], Api.props

    def failing_once(*arguments):
        if failures:
            raise failures.pop()
        return props(*arguments)

    monkeypatch.setattr(Api, "props", failing_once)
    with (
        UserServer("new", tiny_model("hybrid"), tmp_path / "slots") as server,
        Session(home, on_server(server), server) as session,
    ):
        session.talk(2)
        session.restart()
        assert_instant(session.say(), "disk")


def test_a_slot_that_the_ram_cache_emptied_is_not_stored_as_a_state(home, tmp_path, monkeypatch):
    with (
        UserServer("new", tiny_model("hybrid"), tmp_path / "slots") as server,
        Session(home, on_server(server), server) as session,
    ):
        session.chat.send(words(100))
        answers, save = [], Api.save

        def after_another_client(*arguments):
            server.post("/completion", prompt=words(50, 9), n_predict=1, id_slot=1)
            answers.append(save(*arguments))
            return answers[-1]

        monkeypatch.setattr(Api, "save", after_another_client)
        session.chat.save()
        assert {tokens for tokens, _ in answers} == {0}
        assert session.workspace.cache_stats().checkpoints == 0


def test_a_restore_that_gives_no_reuse_is_counted_as_a_miss(home, monkeypatch):
    restore = Api.restore

    def emptied_afterwards(api, slot, name):
        restored = restore(api, slot, name)
        api.erase(slot)
        return restored

    with Session(home, tiny()) as session:
        session.talk(2)
        session.restart()
        monkeypatch.setattr(Api, "restore", emptied_afterwards)
        counts = session.chat.send("the dog").run.counts
        assert counts.reused_tokens == 0 and "did not reuse" in counts.miss_reason


def test_a_profiles_template_arguments_are_in_the_tokens_that_are_saved(home, tmp_path):
    model = tiny_model("hybrid", template="{{ greeting }}" + PLAIN)
    with UserServer("new", model, tmp_path / "slots") as server:
        body = f'body = {{ chat_template_kwargs = {{ greeting = "{words(40)}" }} }}'
        write_private(home.config_file, f'[servers.own]\nurl = "{server.url}"\n{body}'.encode())
        settings = ChatSettings(server="own", slot_dir=str(server.slot_dir), max_tokens=12)
        with Session(home, settings, server) as session:
            assert session.say("hi").run.counts.prompt_tokens > 40
            session.restart()
            assert_instant(session.say(), "disk")


def test_the_template_is_probed_once_for_each_engine(home):
    with Session(home, tiny(template=tool_template())) as session:
        session.chat.tools.use("files")
        session.say("hi")
        with mock.patch.object(
            Transport, "call", autospec=True, side_effect=Transport.call
        ) as call:
            session.say("again")
    paths = [each.args[1] for each in call.call_args_list]
    assert "/apply-template" in paths and "/props" not in paths
