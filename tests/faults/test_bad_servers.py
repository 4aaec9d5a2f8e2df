"""Servers that stall, break off or talk nonsense."""

import json

import pytest

from kvchat.backend.errors import KvchatError
from kvchat.backend.home import write_private
from kvchat.backend.slots import connector
from kvchat.sessions.settings.chat_settings import ChatSettings
from kvchat.sessions.workspace import Workspace
from tests.support.faulty import ENDING, event, latest_chat, response, says
from tests.support.in_process import run

JSON = "application/json"
NONSENSE = {
    "not JSON": b"data: <html>\n\n",
    "a list": b"data: [1, 2]\n\n",
    "text that is a number": event(delta={"content": 7}),
    "choices that are text": b'data: {"choices": "many"}\n\n',
    "binary": b"data: " + bytes(range(128, 256)) + b"\n\n",
    "deep": b"data: " + b"[" * 100_000 + b"\n\n",
    "an error": b'data: {"error": [null]}\n\n',
}
NO_ANSWERS = {
    "nothing": b"",
    "not HTTP": b"SSH-2.0-Something\r\n",
    "a web page": response(b"<html>Sign in</html>", kind="text/html"),
    "a failure": response(b"\xff\xfe", "502 Bad Gateway", "text/plain"),
    "a redirect": response(b"", "302 Found", headers="Location: /elsewhere\r\n"),
    "bad gzip": response(b"plain", headers="Content-Encoding: gzip\r\n"),
    "bad chunks": response(b"zz\r\n", headers="Transfer-Encoding: chunked\r\n"),
    "null": response(b"null", kind=JSON),
    "an empty object": response(b"{}", kind=JSON),
}
ODD_PROPS = [
    {"default_generation_settings": {}},
    {"default_generation_settings": {"n_ctx": "large"}, "model_path": 7, "chat_template": []},
    {"default_generation_settings": {"n_ctx": -1}, "model_path": "a\0b"},
    {"default_generation_settings": {}, "role": "router"},
]


@pytest.fixture
def ask(home, server, monkeypatch):
    """Sends a message in a new chat. Returns the failure, if any, and the reply as stored."""
    monkeypatch.setattr(connector, "_BACKOFF_SECONDS", (0,))
    with Workspace(home) as workspace:

        def ask():
            chat, failure = workspace.new_chat(ChatSettings(url=server.url)), None
            try:
                chat.send("hello")
            except KvchatError as error:
                failure = error
                assert error.next_step and len(error.problem) < 500
            question, *replies = workspace.store.load(chat.chat.id).messages
            assert question.text == "hello" and len(replies) <= 1
            return failure, replies[0] if replies else None

        yield ask


@pytest.mark.slow
def test_a_stall_is_named_and_the_reply_can_be_continued(home, server):
    write_private(home.config_file, f'[servers.slow]\nurl = "{server.url}"\ntimeout = 2'.encode())
    server.answer, server.stalls = response(says("The first half")), True
    stalled = run("ask", "hello", "--server", "slow", status=1)
    assert stalled.stdout == "The first half\n" and "stalled" in stalled.stderr
    server.answer, server.stalls = response(says(", and the rest.") + ENDING), False
    run(*stalled.stderr.rpartition("kvchat ")[2].split())
    assert latest_chat(home).messages[-1].text == "The first half, and the rest."


@pytest.mark.slow
def test_a_cut_at_any_byte_keeps_the_text_so_far(server, ask):
    parts = ["Gé", "日本"]
    whole = response(b"".join(map(says, parts)) + ENDING)
    for length in range(len(whole)):
        server.answer = whole[:length]
        failure, reply = ask()
        arrived = "".join(part for part in parts if says(part).strip() in server.answer)
        assert (reply.text if reply else "") == arrived, server.answer
        is_complete = ENDING.partition(b"\n")[0] in server.answer
        assert (failure is None) == is_complete, server.answer
        assert reply is None or reply.status == ("done" if is_complete else "interrupted")


@pytest.mark.parametrize("nonsense", NONSENSE.values(), ids=NONSENSE)
def test_nonsense_in_a_stream_keeps_the_text_so_far(server, ask, nonsense):
    server.answer = response(says("So far") + nonsense + says(" and no further") + ENDING)
    failure, reply = ask()
    assert (reply.text, reply.status, reply.run.error) == ("So far", "interrupted", failure.problem)


@pytest.mark.parametrize("answer", NO_ANSWERS.values(), ids=NO_ANSWERS)
def test_what_is_no_answer_is_refused_on_any_page(server, ask, answer):
    server.answer = server.other_pages = answer
    for pages in ({}, server.pages):
        server.pages = pages
        failure, reply = ask()
        assert failure is not None and reply is None


@pytest.mark.parametrize("props", ODD_PROPS)
def test_a_server_that_describes_itself_oddly_is_answered_or_refused(server, ask, props):
    server.pages["/props"] = response(json.dumps(props).encode(), kind=JSON)
    failure, reply = ask()
    assert failure or reply.text == "Fine."


@pytest.mark.parametrize("url", ["http://[::1", "http://127.0.0.1:port", "ftp://127.0.0.1"])
def test_an_address_that_is_no_address_is_refused(url):
    assert "HTTP address" in run("ask", "hello", "--url", url, status=2).stderr
