"""What messages and responses take, refuse and stream. The model is a scripted server."""

import base64
import json

import anthropic
import openai
import pydantic
import pytest

from kvchat.backend.errors import ConfigError
from kvchat.backend.events import Delta, Notice, ToolCall
from kvchat.backend.replies.request import Outcome
from kvchat.backend.serve import app
from kvchat.backend.serve.access import parse_origin
from kvchat.backend.serve.checked_reply import generate_checked
from kvchat.backend.serve.client_behaviour import ClientBehaviour
from kvchat.backend.serve.client_hints import client_hints
from kvchat.backend.serve.errors import ApiError
from kvchat.backend.serve.parsing import ClientHints, Errand, ServedModel
from kvchat.backend.serve.protocols.anthropic_messages import AnthropicMessages, MessageWriter
from kvchat.sessions.settings.chat_settings import ChatSettings
from kvchat.tui.cli.serve import request_parser
from tests.support.scripted import calls
from tests.support.serving import CHAT, KEY, Served, events_of, message
from tests.support.vision import picture

MESSAGES, RESPONSES = "/messages", "/responses"
HELLO = {"messages": [message("user", "Hello")]}
LOOK = {"name": "look", "input_schema": {"type": "object"}}
FUNCTION = {"type": "function", "name": "look"}
# By path: a request with one tool.
WITH_A_TOOL = {
    CHAT: HELLO | {"tools": [{"type": "function", "function": {"name": "look"}}]},
    MESSAGES: HELLO | {"tools": [LOOK]},
    RESPONSES: {"input": "Hello", "tools": [FUNCTION]},
}
PAGE = "http://localhost:3000"


class Town(pydantic.BaseModel):
    name: str


@pytest.fixture
def served(home, model):
    with Served(home, ChatSettings(url=model.url), origins=(PAGE,)) as server:
        yield server


def parsed(**body):
    raw = json.dumps(HELLO | body).encode()
    return AnthropicMessages().parse(raw, request_parser(ChatSettings()), ServedModel("m"))[0]


def test_what_cannot_be_obeyed_is_refused_by_name_in_each_protocols_shape(served, model):
    by_address = {"type": "image", "source": {"type": "url", "url": f"{model.url}/cat.png"}}
    for name, fields in {
        "mcp_servers": {"mcp_servers": [{"name": "far"}]},
        "output_config.task_budget": {"output_config": {"task_budget": {"total": 9}}},
        "tools.0.type": {"tools": [{"type": "bash_20250124", "name": "bash"}]},
        "tool_choice": {"tools": [LOOK], "tool_choice": {"type": "tool", "name": "other"}},
        "max_tokens": {"max_tokens": 0},
        "source": {"messages": [message("user", [by_address])]},
    }.items():
        response = served.http.post(MESSAGES, json=HELLO | fields)
        assert (response.status_code, response.json()["type"]) == (400, "error")
        assert name in response.json()["error"]["message"]
    for name, fields in {
        "previous_response_id": {"previous_response_id": "resp_1"},
        "conversation": {"conversation": "conv_1"},
        "truncation": {"truncation": "auto"},
        "include": {"include": ["message.output_text.logprobs"]},
        "tools.0.type": {"tools": [{"type": "file_search"}]},
        "input.0.type": {"input": [{"type": "item_reference", "id": "a"}]},
        "input": {"input": []},
    }.items():
        response = served.http.post(RESPONSES, json={"input": "Hello"} | fields)
        assert (response.status_code, response.json()["error"]["param"]) == (400, name)
    with pytest.raises(anthropic.AuthenticationError) as refused:
        served.anthropic(api_key="wrong").messages.count_tokens(model="m", **HELLO)
    assert refused.value.body["error"]["type"] == "authentication_error"
    assert not model.requests


def test_what_agents_always_send_is_left_out_and_named_once(served, model):
    heard = []
    served.listener = heard.append
    search = {"type": "web_search_20250305", "name": "web_search"}
    unusable = {"context_management": {"edits": [{}]}}
    unusable["thinking"] = {"type": "enabled", "budget_tokens": 1024}
    for _ in range(2):
        served.post(MESSAGES, **HELLO, tools=[search, LOOK], **unusable)
    served.post(RESPONSES, input="Hello", tools=[FUNCTION, {"type": "web_search"}], store=False)
    notices = (event.text for event in heard if isinstance(event, Notice))
    first, second = (text for text in notices if "ignored" in text)
    assert all(name in first for name in ("context_management", "web_search", "budget_tokens"))
    assert "store" in second
    for sent in model.requests:
        assert [tool["function"]["name"] for tool in sent["tools"]] == ["look"]


def test_images_files_and_schemas_reach_the_model(served, model):
    png, note = base64.b64encode(picture()).decode(), base64.b64encode(b"Rain at noon.").decode()
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": png}}
    document = {"type": "document", "source": {"type": "text", "data": "Rain at noon."}}
    file = {"filename": "../note.txt", "file_data": f"data:text/plain;base64,{note}"}
    address = f"data:image/png;base64,{png}"
    for _ in range(2):
        model.say('{"name": "Oslo"}')
    asked = {"model": "m", "messages": [message("user", [image, document])], "max_tokens": 50}
    reply = served.anthropic().messages.parse(output_format=Town, **asked)
    parts = [{"type": "input_image", "image_url": address}, {"type": "input_file", **file}]
    items = [message("user", parts)]
    response = served.openai().responses.parse(model="m", input=items, text_format=Town)
    assert reply.parsed_output == response.output_parsed == Town(name="Oslo")
    assert all("name" in json.dumps(sent["response_format"]) for sent in model.requests)

    parts = [{"type": "image_url", "image_url": {"url": address}}, {"type": "file", "file": file}]
    served.post(messages=[message("user", parts)])
    for sent in model.requests:
        shown, said = sent["messages"][0]["content"]
        assert shown["type"] == "image_url" and "Rain at noon." in said["text"]


@pytest.mark.parametrize(
    ("path", "waiting"), [(MESSAGES, "event: ping"), (RESPONSES, "event: response.in_progress")]
)
def test_each_client_is_kept_waiting_in_its_own_way(served, model, monkeypatch, path, waiting):
    monkeypatch.setattr(app, "KEEP_ALIVE_SECONDS", 0.01)
    gate = model.say_slowly("Good", " day to you.")
    with served.http.stream("POST", path, json=WITH_A_TOOL[path] | {"stream": True}) as response:
        seen, lines = [], response.iter_lines()
        while seen.count(waiting) < 3 or not any("Good" in line for line in seen):
            seen.append(next(lines))
        gate.set()
        seen += lines
    assert list(events_of(seen))[-1]["type"] in ("message_stop", "response.completed")


def test_a_call_that_cannot_be_read_is_an_error_and_is_never_closed(served, model):
    for path, body in WITH_A_TOOL.items():
        for _ in range(2):
            model.say(*calls(("look", '{"city": "Os')))
        assert served.http.post(path, json=body).status_code == 502
        text = served.http.post(path, json=body | {"stream": True}).text
        assert "could not be read" in text.strip().splitlines()[-1]
        assert not any(end in text for end in ("block_stop", "item.done", 'reason": "'))
    model.say(*calls(("look", '{"city": "Os')))
    with pytest.raises(openai.APIError, match="could not be read"):
        list(served.openai().responses.create(model="m", stream=True, **WITH_A_TOOL[RESPONSES]))


def test_a_streamed_call_that_the_engine_then_drops_is_an_error():
    def generate(request, report):
        report(Delta(calls=(ToolCall("a", "look", '{"ci'),)))
        return Outcome(finish_reason="stop")

    with pytest.raises(ApiError, match="could not be read"):
        generate_checked(generate, parsed(stream=True), ServedModel("m"), lambda event: None)


def test_calls_whose_pieces_are_mixed_are_streamed_one_after_another():
    def both(first, second):
        return ToolCall("a", "look", first), ToolCall("b", "look", second)

    writer = MessageWriter("m", shows_reasoning=True)
    text = writer.more(Delta(calls=both('{"n"', '{"n"')))
    text += writer.more(Delta("Done.", calls=both('{"n"', '{"n": 2}')))
    text += writer.ending(Outcome(calls=both('{"n": 1}', '{"n": 2}')))
    blocks = ["", "", ""]
    for event in events_of(text.splitlines()):
        if event["type"] == "content_block_delta":
            blocks[event["index"]] += event["delta"].get("partial_json") or event["delta"]["text"]
    assert blocks == ['{"n": 1}', '{"n": 2}', "Done."]


def test_two_namespaces_may_have_tools_of_one_name(served, model):
    tools = [{"type": "namespace", "name": name, "tools": [FUNCTION]} for name in ("sky", "sea")]
    model.say(*calls(("sea__look", {})))
    (made,) = served.post(RESPONSES, input="Hello", tools=tools)["output"]
    assert (made["namespace"], made["name"]) == ("sea", "look")
    output = {"type": "function_call_output", "call_id": made["call_id"], "output": "waves"}
    served.post(RESPONSES, input=[message("user", "Hello"), made, output], tools=tools)
    assert model.requests[-1]["messages"][1]["tool_calls"][0]["function"]["name"] == "sea__look"


def test_a_reminder_beside_a_result_does_not_end_the_tool_turn_but_the_users_words_do():
    def roles(text):
        use = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
        blocks = [{"type": "tool_result", "tool_use_id": "a"}, {"type": "text", "text": text}]
        messages = [*HELLO["messages"], message("assistant", [use]), message("user", blocks)]
        history = parsed(messages=messages).history
        assert history.messages[-1].text.endswith(text)
        return [each.role for each in history.messages]

    assert roles("<system-reminder>Be brief.</system-reminder>") == ["user", "assistant", "tool"]
    assert roles("Stop that.") == ["user", "assistant", "tool", "user"]


def test_the_reminders_that_open_a_message_count_as_its_attachments():
    reminder = "<system-reminder>Use tabs.</system-reminder>"
    blocks = [{"type": "text", "text": text} for text in (reminder, "Fix it.", reminder)]
    [question] = parsed(messages=[message("user", blocks)]).history.messages
    assert question.text == f"{reminder}\nFix it.\n{reminder}"
    assert question.attachments_length == len(reminder)


def test_a_reply_that_the_client_has_begun_does_not_show_that_it_drops_reasoning():
    def drops(*more):
        history = parsed(messages=[*HELLO["messages"], message("assistant", "Well"), *more]).history
        return ClientBehaviour().after_seeing(None, history).drops_reasoning

    assert not drops() and drops(message("user", "Go on"))


def test_what_a_client_says_about_itself():
    def codex(**turn):
        return {"session-id": "s", "thread-id": "t", "x-codex-turn-metadata": json.dumps(turn)}

    claude = {"x-claude-code-session-id": "s"}
    for headers, hints in [
        ({"x-codex-turn-metadata": "[1]"}, ClientHints()),
        (claude | {"x-claude-code-agent-id": "a"}, ClientHints("s", "a")),
        ({"x-session-id": "a", "x-parent-session-id": "s"}, ClientHints("s", "a")),
        (codex(thread_source="subagent"), ClientHints("s", "t")),
        (codex(thread_source="thread_title"), ClientHints("t", errand=Errand.TITLE)),
        (codex(request_kind="compaction"), ClientHints("t", errand=Errand.SUMMARY)),
    ]:
        assert client_hints(headers, parsed()) == hints
    title = parsed(output_format={"type": "json_schema", "schema": {"properties": {"title": {}}}})
    assert client_hints(claude, title).errand is Errand.TITLE
    assert client_hints({}, title).errand is None
    title = parsed(system="You are a title generator. Be brief.")
    assert client_hints({"x-session-id": "s"}, title) == ClientHints("s", errand=Errand.TITLE)


def test_health_models_and_an_allowed_origin(served):
    health = served.url.removesuffix("/v1") + "/health"
    assert served.http.get(health, headers={"Authorization": ""}).json() == {"status": "ok"}
    assert served.openai().models.retrieve("scripted").id == "scripted"
    assert [each.display_name for each in served.anthropic().models.list()] == ["scripted"]
    with pytest.raises(openai.NotFoundError):
        served.openai().models.retrieve("other")
    # A Claude Code user's own token may come along with kvchat's key.
    both = {"Authorization": "Bearer other", "x-api-key": KEY}
    assert served.http.get("/models", headers=both).status_code == 200

    def allowed(response):
        return response.status_code, response.headers.get("access-control-allow-origin")

    asking = {"Access-Control-Request-Method": "POST", "Authorization": ""}
    page, other = {"Origin": PAGE, "Sec-Fetch-Site": "cross-site"}, {"Origin": "http://page.test"}
    assert allowed(served.http.options(CHAT, headers=page | asking)) == (200, PAGE)
    assert allowed(served.http.post(CHAT, json=HELLO, headers=page)) == (200, PAGE)
    assert allowed(served.http.post(CHAT, headers=page | {"Authorization": ""})) == (401, PAGE)
    assert allowed(served.http.options(CHAT, headers=other | asking)) == (400, None)
    assert allowed(served.http.post(CHAT, json=HELLO, headers=other)) == (403, None)
    assert allowed(served.http.get(health, headers=other)) == (403, None)

    assert parse_origin("HTTPS://App.test:443/") == "https://app.test"
    for text in ("*", "null", "localhost:3000", "http://*.test", "http://app.test/chat"):
        with pytest.raises(ConfigError):
            parse_origin(text)
