"""Models' own defaults, reasoning effort, and models that think or not whatever they are told."""

import shutil
from datetime import date

import pytest

from kvchat.backend.events import Notice
from kvchat.backend.http.api import Api
from kvchat.backend.models.catalogue import defaults_for, find_entry
from kvchat.backend.prompt.history import History, PromptOptions
from kvchat.backend.prompt.thinking import effort_words, thinking_control
from kvchat.backend.tokens import digest_of
from kvchat.sessions.settings.chat_settings import ChatSettings
from tests.support.chats import Session, tiny, words
from tests.support.hosted import HostedServer, refusal, reply
from tests.support.in_process import run
from tests.support.models import PLAIN, tiny_model
from tests.support.replaying import chunk, stream_of

EFFORT = "Effort {{ reasoning_effort | default('medium') }}\n" + PLAIN
SWITCH = "{% if enable_thinking %}Think first.\n{% endif %}" + PLAIN
CHECKED = (
    "{% if enable_thinking and reasoning_effort not in ('xhigh', 'medium', 'low') %}"
    "{{ raise_exception('Odd effort') }}{% endif %}"
)


@pytest.fixture
def bodies(monkeypatch):
    """What is sent for each reply, which is then kept short."""
    sent, chat = [], Api.chat

    def note(api, body, *others):
        sent.append(body)
        return chat(api, body | {"max_tokens": 8}, *others)

    monkeypatch.setattr(Api, "chat", note)
    return sent


@pytest.mark.parametrize(
    ("template", "control", "levels"),
    [
        (PLAIN, "never", ""),
        (PLAIN + "<think>", "always", ""),
        (SWITCH, "switch", ""),
        (EFFORT, "effort", "low medium high low"),
        (CHECKED, "switch", "low medium xhigh"),
        ("{% if reasoning_effort == 'none' %}{% endif %}", "switch", "low medium high none"),
    ],
)
def test_what_a_template_takes(template, control, levels):
    assert thinking_control(template) == control
    assert list(effort_words(template).values()) == levels.split()


@pytest.mark.parametrize(
    ("name", "thinking"),
    [
        ("Qwen3.5-2B-Q4_K_M", False),
        ("Qwen_Qwen3.5-2B-IQ4_XS", False),
        ("qwen3.5-9b-UD-Q8_K_XL", True),
        ("Qwen3.5-2B-Base-Q4_K_M", None),
    ],
)
def test_defaults_go_by_the_models_name(name, thinking):
    defaults = defaults_for(name, ())
    assert defaults.thinking is thinking and defaults.max_tokens


def test_engine_arguments_come_before_defaults():
    defaults = defaults_for("Qwen3.5-2B-Q8_0", ("--temp", "0.2", "--top-k=5", "-n", "99"))
    assert defaults.samplers.keys() == {"top_p", "min_p", "presence_penalty"}
    assert defaults.max_tokens is None


def test_the_digest_of_a_chat_with_no_effort_is_the_released_one():
    history = History((), PromptOptions(date(2026, 1, 2), thinking=True), "Be brief.")
    assert history.prompt_digest == digest_of(["Be brief.", date(2026, 1, 2), True])
    assert history.with_options(template_effort="low").prompt_digest != history.prompt_digest


def test_a_chat_gets_the_makers_defaults_and_keeps_those_that_shape_its_prompt(
    home, tmp_path, monkeypatch, bodies
):
    model = shutil.copy(tiny_model("hybrid", template=SWITCH), tmp_path / "Qwen3.5-2B-Q8_0.gguf")
    settings = tiny(model=str(model), max_tokens=None, top_k=7)
    with Session(home, settings) as session:
        run = session.talk(2)[-1].run
        assert (run.counts.reprocessed_tokens, run.settings["presence_penalty"]) == (0, 2)
        assert bodies[-1]["chat_template_kwargs"]["enable_thinking"] is False
        assert [bodies[-1][name] for name in ("top_k", "top_p", "max_tokens")] == [7, 1, 8192]
        assert not session.chat.cost_of(thinking=False).tokens

        monkeypatch.setitem(find_entry("qwen3.5-2b").defaults, "thinking", True)
        session.restart()
        assert session.say().run.counts.reprocessed_tokens == 0
        assert bodies[-1]["chat_template_kwargs"]["enable_thinking"] is False
        session.chat.configure(thinking=True)
        assert "thinking was switched" in session.say().run.counts.miss_reason
        assert bodies[-1]["presence_penalty"] == 1.5

        session.chat = session.workspace.new_chat(settings)
        session.say()
        assert bodies[-1]["chat_template_kwargs"]["enable_thinking"] is True


def test_an_effort_counts_where_it_changes_the_prompt(home, bodies):
    with Session(home, tiny(template=EFFORT)) as session:
        session.talk(2)
        assert session.chat.cost_of(reasoning_effort="high").tokens > 60
        session.chat.configure(reasoning_effort="high")
        assert "effort changed" in session.say().run.counts.miss_reason
        assert bodies[-1]["chat_template_kwargs"]["reasoning_effort"] == "high"
        assert session.say().run.counts.reprocessed_tokens == 0
        session.chat.configure(reasoning_effort=None, thinking=False)
        session.say()
        assert bodies[-1]["chat_template_kwargs"]["reasoning_effort"] == "low"


def test_a_model_that_cannot_think_says_so_once_and_reads_nothing_again(home):
    with Session(home, tiny()) as session:
        session.say()
        assert not session.chat.cost_of(reasoning_effort="high").tokens
        session.chat.configure(thinking=True, reasoning_effort="high")
        events = []
        replies = [session.say(listener=events.append) for _ in range(2)]
    assert [each.run.counts.reprocessed_tokens for each in replies] == [0, 0]
    assert sum("cannot think" in each.text for each in events if isinstance(each, Notice)) == 1


def test_thinking_on_a_server_that_takes_only_an_effort(home):
    def respond(body):
        if (effort := body.get("reasoning_effort")) == "high":
            return refusal(400, '"m1" does not support thinking')
        return None if effort in ("none", None) else reply({"reasoning": "hm"}, {"content": "Yes."})

    with HostedServer(respond) as server:
        flags = [["--no-think"], ["--reasoning-effort", "low"], ["--reasoning-effort", "high"]]
        said = [run("ask", "hi", "--url", server.url, *each).stderr for each in flags]
    assert [body.get("reasoning_effort") for body in server.bodies] == ["none", "low", "high", None]
    assert said[:2] == ["", ""] and "cannot think" in said[2]


def test_a_model_that_cannot_stop_is_asked_to_think_little(home):
    def respond(body):
        if body["reasoning_effort"] == "none":
            return refusal(400, "reasoning_effort must be one of low, medium, high")
        return reply({"reasoning": "hm"}, {"content": "Yes."})

    with HostedServer(respond) as server:
        said = run("ask", "hi", "--url", server.url, "--no-think").stderr
    assert server.bodies[-1]["reasoning_effort"] == "low" and "even with thinking off" in said


def test_compaction_makes_room_for_a_model_that_thinks_anyway(home):
    def respond(body):
        prompt = sum(len(message["content"].split()) for message in body["messages"])
        if min(body["max_tokens"], 4096 - prompt) > 1500:
            return reply({"reasoning": "hm"}, {"content": "The gist."})
        return 200, {}, stream_of(chunk({"reasoning": "hm"}, finish_reason="length"))

    with (
        HostedServer(respond) as server,
        Session(home, ChatSettings(url=server.url, ctx_size=4096)) as session,
    ):
        session.write(*[(role, words(300)) for role in ("user", "assistant") * 5])
        assert session.chat.compact().text == "The gist."
