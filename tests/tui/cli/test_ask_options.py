"""Options of `ask` that must work together."""

import json

import pytest

from kvchat.sessions import ChatSettings, KvchatError, Workspace
from tests.support.chats import FEW, words
from tests.support.cli import tiny_flags
from tests.support.in_process import run, run_json
from tests.support.models import tiny_model
from tests.support.puppet import OPENING, puppet_model
from tests.support.replaying import ReplayingServer, chunk, stream_of
from tests.support.scripted import ScriptedServer, calls

SCHEMA = {"type": "object", "properties": {"ok": {"const": True}}, "required": ["ok"]}
SCHEMA["additionalProperties"] = False
# Calls are written as tags, as in Qwen3.5's template.
TAGGED_CALLS = """
{%- if tools %}{{ '<|im_start|>system\\n' + tools | tojson }}
{{- '\\nCall with <tool_call><function=name><parameter=key>.<|im_end|>\\n' }}{% endif %}
{%- for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + (m.content or '') }}
{%- for call in m.tool_calls or [] %}{{ '<tool_call>\\n<function=' + call.function.name + '>\\n' }}
{%- for key, value in call.function.arguments | items %}
{{- '<parameter=' + key + '>\\n' + value | string + '\\n</parameter>\\n' }}{% endfor %}
{{- '</function>\\n</tool_call>' }}{% endfor %}{{ '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}
"""


@pytest.fixture
def schema(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text(words(200) + " done")
    (tmp_path / "s.json").write_text(json.dumps(SCHEMA))
    return ("--schema", "s.json", "--tools", "files", "--allow", "files")


def test_the_engine_runs_tools_and_then_follows_the_schema(schema):
    read = "<tool_call>\n<function=read_file>\n<parameter=path>\na.txt\n</parameter>\n</function>"
    replies = {"more" + OPENING: read + "\n</tool_call>", "done" + OPENING: "It is fine."}
    flags = ("-m", puppet_model(replies, TAGGED_CALLS), "--ctx-size", 8192, "--temperature", 0)
    result = run_json("ask", "more", *schema, *flags)
    assert result["steps"][0]["tool_calls"][0]["result"].endswith("done")
    assert json.loads(result["text"]) == {"ok": True}
    assert result["reused_tokens"] >= result["steps"][0]["prompt_tokens"] - FEW


@pytest.mark.parametrize("answers", [["It is fine.", '{"ok": true}'], ['{"ok": true}']])
def test_with_tools_and_a_schema_stdout_holds_only_the_json(schema, answers):
    with ScriptedServer() as server:
        server.say("Let me look.", *calls(("list_files", {})))
        for answer in answers:
            server.say(answer)
        assert run("ask", "Go", "--url", server.url, *schema).stdout == '{"ok": true}\n'
    sent = [(each.get("tool_choice"), "response_format" in each) for each in server.requests]
    assert sent == [(None, False), (None, False), ("none", True)][: len(answers) + 1]


def test_a_tool_turn_that_reached_its_limit_can_go_on_under_the_schema(schema, monkeypatch):
    monkeypatch.setenv("KVCHAT_TOOLS_MAX_STEPS", "1")
    with ScriptedServer() as server:
        server.say("Let me look.", *calls(("list_files", {})))
        assert run("ask", "Go", "--url", server.url, *schema, status=3).stdout == ""
        server.say('{"ok": true}')
        assert run("ask", "-c", "--continue", *schema).stdout == '{"ok": true}\n'
        assert "--retry" in run("ask", "-c", "--continue", *schema, status=2).stderr


def test_a_reply_to_a_cut_prompt_is_replaced_and_never_printed():
    def answer(text, read):
        usage = {"choices": [], "usage": {"prompt_tokens": read}}
        return stream_of(chunk({"content": text}, finish_reason="stop"), usage)

    class CutsLongPrompts(ReplayingServer):
        @property
        def answer(self):
            read = len(json.dumps(self.requests[-1]["messages"]).split()) + 20
            return answer("Right." if read <= 1000 else "Wrong.", min(read, 1000))

        @answer.setter
        def answer(self, unused):
            pass

    with CutsLongPrompts(None) as server:
        run("ask", words(900), "--url", server.url)
        assert "--retry" in run("ask", "-c", words(350), status=1).stderr
        assert run("ask", "-c", "--retry", "--overflow", "latest").stdout == "Right.\n"


def test_with_speculation_each_token_still_has_a_log_probability(monkeypatch):
    monkeypatch.setenv("KVCHAT_ENGINE_SPECULATION", "ngram")
    question = ("ask", words(30), *tiny_flags("dense", max_tokens=400), "--temperature", 0)
    assert run_json(*question)["accepted_tokens"] > 0
    result = run_json("ask", "-c", "--retry", "--logprobs")
    assert len(result["logprobs"]) == result["completion_tokens"] == 400
    assert max(result["logprobs"]) < 0 and result["cache_source"] == "disk"


def test_a_name_on_a_server_is_never_taken_for_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("llama3", "qwen"):
        (tmp_path / name).mkdir()
    with ScriptedServer() as server:
        run("ask", "hi", "--url", server.url, "-m", "llama3")
        run("ask", "-c", "again", "-m", "qwen")
    assert [request["model"] for request in server.requests] == ["llama3", "qwen"]


def test_a_models_file_is_remembered_by_its_whole_path(home, monkeypatch):
    monkeypatch.chdir((model := tiny_model("dense").resolve()).parent)
    with Workspace(home) as workspace:
        assert workspace.new_chat(ChatSettings(model=model.name)).settings.model == str(model)


def test_a_retry_with_a_model_that_the_server_does_not_list_is_refused(home):
    with ScriptedServer() as server, Workspace(home) as workspace:
        chat = workspace.new_chat(ChatSettings(url=server.url))
        chat.send("hi")
        with pytest.raises(KvchatError, match='no model named "3"') as refusal:
            chat.retry(model="3")
        assert "scripted" in refusal.value.next_step and len(server.requests) == 1
        assert chat.retry(model="scripted").text == "Reply 2."
