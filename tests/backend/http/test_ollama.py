"""Ollama, through its native API."""

import base64
import json

import pytest

from kvchat.backend.errors import RequestRefused
from kvchat.backend.home import write_private
from kvchat.sessions.settings.chat_settings import ChatSettings
from kvchat.sessions.workspace import Workspace
from tests.support import models
from tests.support.chats import words
from tests.support.in_process import run, run_json
from tests.support.models import tiny_model
from tests.support.ollama import StandInOllama, loaded_context, real_ollama
from tests.support.puppet import OPENING, Steps, call, puppet_model
from tests.support.vision import picture, tiny_projector

pytestmark = pytest.mark.usefixtures("home")


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    with real_ollama(tmp_path_factory.mktemp("ollama")) as server:
        server.create("tiny", tiny_model("dense"))
        yield server


@pytest.fixture(params=["stand-in", "real"])
def ollama(request):
    if request.param == "real":
        yield request.getfixturevalue("real")
    else:
        with StandInOllama() as server:
            yield server


def on(server, model="tiny"):
    return "--url", f"{server.url}/v1", "--model", model


def test_the_whole_prompt_is_read_in_a_context_that_changes_seldom(ollama):
    first = run_json("ask", words(1900), *on(ollama), "--max-tokens", 3)
    assert 1900 < first["prompt_tokens"] < 1950 and first["completion_tokens"] == 3
    sizes = [loaded_context(ollama.url, "tiny")]
    for count in (100, 6500):
        last = run_json("ask", words(count), "--chat", first["chat_id"])
        sizes.append(loaded_context(ollama.url, "tiny"))
    assert last["prompt_tokens"] > 8500
    # A short chat takes the model as it finds it.
    run("ask", "hello", *on(ollama), "--max-tokens", 3)
    assert [*sizes, loaded_context(ollama.url, "tiny")] == [8192, 8192, 16384, 16384]


def test_the_users_context_is_never_exceeded_and_nothing_is_cut_to_fit_it(ollama):
    # Only Ollama can tell that this is too long.
    failed = run("ask", words(1100), *on(ollama), "--ctx-size", 1024, status=1)
    assert "the context holds 1,024" in failed.stderr and not failed.stdout
    assert loaded_context(ollama.url, "tiny") == 1024


def test_an_estimate_that_was_too_low_grows_the_context_up_to_the_models_limit():
    with StandInOllama(limit=40000) as server:
        server.tokens_per_word = 20
        assert run_json("ask", words(1000), *on(server))["prompt_tokens"] == 20100
        assert "holds 40,000" in run("ask", words(2100), *on(server), status=1).stderr
    assert server.loads == [8192, 16384, 32768, 40000]


def test_a_modelfiles_context_and_stop_strings_are_kept():
    parameters = 'num_ctx      20000\nstop         "<|end|>"'
    with StandInOllama(parameters=parameters) as server, Workspace() as workspace:
        settings = ChatSettings(url=server.url, stop=("END",), repeat_penalty=1.1, seed=4)
        workspace.new_chat(settings).send("hi")
    expected = {"num_ctx": 20000, "stop": ["END", "<|end|>"], "repeat_penalty": 1.1, "seed": 4}
    assert server.bodies[0]["options"] == expected and server.bodies[0]["shift"] is False


def test_a_profile_that_was_written_for_the_v1_routes_still_holds(home):
    with StandInOllama(["thinking"]) as server:
        fields = 'top_p = 0.5, temperature = 0.1, reasoning_effort = "none", keep_alive = "1h"'
        profile = f'[servers.o]\nurl = "{server.url}/v1"\nbody = {{ {fields} }}'
        write_private(home.config_file, profile.encode())
        run("ask", "hi", "--server", "o", "--temperature", 0.7, "--seed", 1)
        write_private(home.config_file, profile.replace("top_p", "options.num_ctx").encode())
        assert "whole number" in run("ask", "hi", "--server", "o", status=1).stderr
    (body,) = server.bodies
    assert body["options"] == {"top_p": 0.5, "temperature": 0.7, "seed": 1, "num_ctx": 8192}
    assert (body["think"], body["keep_alive"]) == (False, "1h")


def test_thinking_tools_and_images_have_ollamas_shapes(tmp_path):
    (image := tmp_path / "a.png").write_bytes(picture())
    # Old versions give every call the same number and no id.
    calls = [{"function": {"index": 0, "name": "step", "arguments": {"n": n}}} for n in (1, 2)]
    with StandInOllama(["thinking", "tools", "vision"]) as server, Workspace() as workspace:
        server.replies = [{"thinking": "hm\u2028", "tool_calls": calls}]
        chat = workspace.new_chat(ChatSettings(url=server.url, reasoning_effort="low"))
        Steps(2).give_to(chat)
        reply = chat.send("go")
        run("ask", "Is [img] [img-7] here?", *on(server), "--attach", image)
    assert (reply.text, reply.run.tokens_per_second) == ("Fine.", 30)
    _, step, *results = server.bodies[1]["messages"]
    assert step["thinking"] == "hm\u2028" and server.bodies[1]["think"] == "low"
    assert [call["function"]["arguments"] for call in step["tool_calls"]] == [{"n": 1}, {"n": 2}]
    assert [result["tool_name"] for result in results] == ["step", "step"]
    (question,) = server.bodies[2]["messages"]
    assert question["content"].count("[img") == 1
    assert base64.b64decode(question["images"][0]).startswith(b"\x89PNG")


def test_what_the_model_lacks_is_not_asked_of_it(tmp_path):
    (image := tmp_path / "a.png").write_bytes(picture())
    with StandInOllama() as server:
        assert "cannot see" in run("ask", "what", *on(server), "--attach", image, status=1).stderr
        assert "cannot use" in run("ask", "hi", *on(server), "--tools", "files", status=1).stderr
        assert not server.bodies
        assert "cannot think" in run("ask", "hi", *on(server), "--think").stderr


def test_a_context_that_does_not_fit_in_memory_is_named():
    with StandInOllama() as server:
        server.replies = [{"error": "model requires more system memory (9 GiB) than is available"}]
        assert "smaller --ctx-size" in run("ask", "hi", *on(server), status=1).stderr


def test_a_model_that_is_pulled_later_is_asked_natively():
    with StandInOllama() as server, Workspace() as workspace:
        chat = workspace.new_chat(ChatSettings(url=server.url, model="tiny"))
        server.has_model = False
        with pytest.raises(RequestRefused, match="not found"):
            chat.send("hi")
        server.has_model = True
        assert chat.send(words(1900)).run.counts.prompt_tokens > 1900


def test_the_real_one_continues_and_obeys_samplers_and_schemas(real, tmp_path):
    greedy = (*on(real), "--temperature", 0)
    whole = run_json("ask", "the rain", *greedy, "--max-tokens", 8, "--logprobs")
    half = run_json("ask", "the rain", *greedy, "--max-tokens", 4)
    assert len(whole["logprobs"]) == 8 and half["finish_reason"] == "length"
    assert run_json("ask", "--chat", half["chat_id"], "--continue")["text"] == whole["text"]
    (schema := tmp_path / "schema.json").write_text('{"enum": ["yes"]}')
    # With thinking on, Ollama applies the schema only once the model has thought.
    asked = run("ask", "well", *on(real), "--no-think", "--seed", 1, "--schema", schema)
    assert json.loads(asked.stdout) == "yes"


def test_the_real_one_sees_thinks_and_calls_tools(real, tmp_path, monkeypatch):
    real.create("sees", tiny_model("dense"), tiny_projector("dense"))
    (image := tmp_path / "a.png").write_bytes(picture())
    question = ("ask", "what is [img-7]", *on(real, "sees"), "--max-tokens", 1)
    counts = [run_json(*question, *more)["prompt_tokens"] for more in ((), ("--attach", image))]
    assert counts[1] - counts[0] > 64
    replies = {"more": call("step", n=1), "done": "<think>Let me see.</think>That is all."}
    # Ollama has its own code for hybrid models, so this puppet is made from the dense one.
    monkeypatch.setattr(models, "_hybrid", models._dense)
    real.create("steps", puppet_model({cue + OPENING: r for cue, r in replies.items()}, "dense"))
    with Workspace() as workspace:
        chat = workspace.new_chat(ChatSettings(url=real.url, model="steps"))
        steps = Steps(2).give_to(chat)
        reply = chat.send("more")
    assert (steps.count, reply.reasoning, reply.text) == (2, "Let me see.", "That is all.")
