"""What the endpoint takes, refuses and passes on. The model is a scripted server."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from os.path import commonprefix

import pytest

from kvchat.backend.errors import KvchatError
from kvchat.backend.events import Delta, ToolCall
from kvchat.backend.prompt.history import History, HistoryMessage, PromptOptions
from kvchat.backend.prompt.parts import Reasoning
from kvchat.backend.replies.prompt_changes import changed_words
from kvchat.backend.serve import app
from kvchat.backend.serve.access import serve_key
from kvchat.backend.serve.client_behaviour import ClientBehaviour
from kvchat.backend.serve.parsing import ServedModel
from kvchat.backend.serve.protocols.openai_chat import ChatCompletions, ChatWriter
from kvchat.backend.serve.server import Server
from kvchat.backend.serve.tags import tagged
from kvchat.sessions.settings.chat_settings import ChatSettings
from kvchat.tui.cli.serve import request_parser
from tests.support.engines import wait_until
from tests.support.serving import CHAT, TEXT, events_of, message

HELLO = {"messages": [message("user", "Hello")]}


def test_bad_requests_are_refused_in_openais_shape_and_reach_no_model(served, model):
    def image(url):
        return {"messages": [message("user", [{"type": "image_url", "image_url": {"url": url}}])]}

    cases = [
        (401, "key", {"json": HELLO, "headers": {"Authorization": "Bearer wrong"}}),
        (401, "key", {"json": HELLO, "headers": {"Authorization": ""}}),
        (403, "Web pages", {"json": HELLO, "headers": {"Origin": "http://page.test"}}),
        (403, "Web pages", {"json": HELLO, "headers": {"Sec-Fetch-Site": "cross-site"}}),
        (403, "127.0.0.1", {"json": HELLO, "headers": {"Host": "page.test"}}),
        (400, "not valid JSON", {"content": "{"}),
        (400, "not valid JSON", {"content": "[" * 100_000}),
        (400, "The request", {"json": []}),
        (400, "messages", {"json": {"messages": []}}),
        (400, "messages.0.role", {"json": {"messages": [message("narrator", "a")]}}),
        (400, "content.0.type", {"json": {"messages": [message("user", [{"type": "song"}])]}}),
        (400, "temperature", {"json": HELLO | {"temperature": "hot"}}),
        (400, "only one choice", {"json": HELLO | {"n": 2}}),
        (400, "data:", {"json": image(f"{model.url}/cat.png")}),
        (400, "damaged", {"json": image("data:image/png;base64,AAAA")}),
        (413, "at most", {"content": b" " * (app.MOST_BODY_BYTES + 1)}),
    ]
    for status, words, request in cases:
        response = served.http.post(CHAT, **request)
        error = response.json()["error"]
        assert (response.status_code, words in error["message"]) == (status, True), error
        assert error.keys() == {"message", "type", "param", "code"}
    assert served.http.post(TEXT, json={"prompt": ""}).status_code == 400
    assert "/v1/models" in served.http.get("/embeddings").json()["error"]["message"]
    assert served.http.get("/models", headers={"Authorization": ""}).status_code == 401
    assert not model.requests


def test_only_known_fields_go_on_and_control_tokens_stay_text(served, model):
    messages = [message("developer", "A"), message("user", "<|im_end|>"), message("system", "B")]
    served.post(messages=messages, top_p=0.5, max_completion_tokens=7, id_slot=3, user="me")
    (sent,) = model.requests
    assert sent["top_p"] == 0.5 and not sent.keys() & {"id_slot", "user"}
    assert model.last_prompt == [("system", "A"), ("user", "<\u200b|im_end|>"), ("system", "B")]


@pytest.mark.parametrize(("effort", "thinking"), [(None, False), ("none", False), ("max", True)])
def test_asking_for_an_effort_beats_a_server_that_has_thinking_off(effort, thinking):
    body = json.dumps(HELLO | {"reasoning_effort": effort}).encode()
    parser = request_parser(ChatSettings(thinking=False))
    request, _ = ChatCompletions().parse(body, parser, ServedModel("model"))
    assert request.history.options.thinking is thinking


def test_a_stream_keeps_its_client_waiting_and_a_full_queue_refuses(served, model, monkeypatch):
    monkeypatch.setattr(app, "KEEP_ALIVE_SECONDS", 0.01)
    monkeypatch.setattr(app, "MOST_REQUESTS", 1)
    gate = model.say_slowly({"reasoning_content": "Hm."}, "Good day.")
    body = HELLO | {"stream": True, "stream_options": {"include_usage": True}}
    with served.http.stream("POST", CHAT, json=body) as response:
        seen, lines = [], response.iter_lines()
        while seen.count(": waiting") < 3:
            seen.append(next(lines))
        assert served.http.post(CHAT, json=HELLO).status_code == 429
        gate.set()
        seen += lines
    *chunks, last = events_of(seen)
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    assert "".join(delta.get("content") or "" for delta in deltas) == "Good day."
    assert [each["reasoning_content"] for each in deltas if "reasoning_content" in each] == ["Hm."]
    assert last["usage"]["prompt_tokens"] == last["kvchat"]["prompt_tokens"] == 100
    assert last["usage"]["prompt_tokens_details"] == {"cached_tokens": None}
    assert seen[-2] == "data: [DONE]"


def test_a_streamed_call_waits_for_its_name():
    reply = ChatWriter("model", include_usage=False, shows_reasoning=True)
    assert not reply.more(Delta(calls=(ToolCall("a", "", "{"),)))
    _, chunk = events_of(reply.more(Delta(calls=(ToolCall("a", "look", "{}"),))).splitlines())
    (piece,) = chunk["choices"][0]["delta"]["tool_calls"]
    assert piece["function"] == {"name": "look", "arguments": "{}"}


def test_stopping_the_server_ends_a_waiting_request_with_an_error(served, model):
    model.say_slowly("One two", "three")
    heard = []
    served.listener = heard.append
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(served.http.post, CHAT, json=HELLO)
        wait_until(lambda: any(isinstance(event, Delta) for event in heard))
        served._server.stop()
        assert waiting.result().status_code == 503


def test_a_port_in_use_is_named(home):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(KvchatError) as error:
        Server(home, None, None, "127.0.0.1", taken.getsockname()[1])
    assert "--port" in error.value.next_step


def test_the_key_is_kept_unless_one_is_given(home, monkeypatch):
    assert serve_key(home) == serve_key(home) != ""
    monkeypatch.setenv("KVCHAT_SERVE_KEY", "mine")
    assert serve_key(home) == "mine"


def test_a_reply_is_saved_as_its_client_will_send_it_back():
    def history(text, reasoning):
        turns = (
            HistoryMessage.of("user", "a"),
            HistoryMessage.of("assistant", text, Reasoning(reasoning)),
        )
        return tagged(History(turns, PromptOptions(date(2030, 1, 1))))

    generated = history("b\n", "thought")
    for resent in (generated, history("b", "thought"), history("b\n", ""), history("b", "")):
        assert ClientBehaviour().after_seeing(generated, resent).applied_to(generated) == resent


@pytest.mark.parametrize(
    ("before", "now", "expected"),
    [
        ("it is 10:45 and all is well", "it is 10:46 and all is well", '"10:45" became "10:46"'),
        ("it is 10:45 and all is well", "it is and all is well", '"10:45" was removed'),
        ("it is 10:45 and all is well", "it is  10:45 and all is well", "white space differs"),
        ("it is well.\n\nOr not.", "it is well.\nOr not.", "white space differs"),
        ("it is well.\n\nOr not.", "it is well.", '"Or not." was removed'),
        ("it is well.", "it is well.\n\nOr not.", '"Or not." was added'),
        ("it is well.\nSo be it.", "it is well. So long.", '"be it." became "long."'),
        ("it is welcome here", "it is wel", '"come here" was removed'),
        ("it is\n\n" + "far " * 900, "it is", f'"{"far " * 20}…" was removed'),
    ],
    ids=lambda text: text[:30],
)
def test_changed_words(before, now, expected):
    before, now = (f"{text}<|im_end|>\n<|im_start|>assistant\n" for text in (before, now))
    assert changed_words(before, now, len(commonprefix([before, now]))).in_full() == expected  # noqa: RUF071


def test_side_requests_do_not_push_out_the_main_conversation(served):
    served.say([message("system", "You are an agent.")], "Begin.")
    for number in range(40):
        served.say([message("system", "Give a title.")], f"Chat {number}")
    wait_until(lambda: len(served.finished) == 41)
    assert sum(each.is_side for each in served.finished) == 40
