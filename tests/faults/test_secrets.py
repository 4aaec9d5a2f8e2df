"""Keys stay secret, and a deleted chat stays gone."""

import json

import httpx
import psutil
import pytest

from kvchat.backend.checkpoints.staging import Staging, client_name, discard
from kvchat.backend.engine.state import RunFolder, running_engine
from kvchat.backend.errors import KvchatError
from kvchat.backend.http.api import Api
from kvchat.backend.http.transport import Transport
from kvchat.sessions.settings.chat_settings import ChatSettings
from kvchat.sessions.store.chats import Store
from kvchat.sessions.workspace import Workspace
from tests.support.chats import Session, tiny, words
from tests.support.cli import tiny_flags
from tests.support.engines import GENERATIONS
from tests.support.faulty import ENDING, engine_processes, event, response, says, staged_files
from tests.support.in_process import run, run_json
from tests.support.records import chain

KEY = "sk-qzxjvkw-0123456789"
ECHOES = {
    "a refusal": response(json.dumps({"error": f"bad key {KEY}"}).encode(), "401 Unauthorized"),
    "a page": response(f"Bearer {KEY}".encode(), kind="text/plain"),
    "a line of a stream": response(says("So far") + f"data: Bearer {KEY}\n\n".encode()),
    "an odd event": response(says("So far") + event(delta={"content": [KEY]})),
    "a cut quotation": response(says("So far") + f"data: {'.' * 65}{KEY}\n\n".encode()),
}


def files_holding(home, content):
    paths = [*home.data.parent.rglob("*"), *staged_files(home)]
    return [path.name for path in paths if path.is_file() and content in path.read_bytes()]


@pytest.mark.parametrize("generation", GENERATIONS)
def test_the_engine_answers_only_on_loopback_and_only_with_its_key(
    home, server, monkeypatch, generation
):
    settings = tiny(generation=generation)
    for name, value in {"http_proxy": server.url, "all_proxy": server.url, "no_proxy": ""}.items():
        monkeypatch.setenv(name, value)
    with Session(home, settings) as session:
        reply = session.say(question := words(30))
    assert server.authorizations == [], "the chat went through a proxy"
    log = home.engine_log.read_text("utf-8", "replace")
    assert question[:30] not in log and reply.text[:30] not in log
    state = running_engine(home)
    sockets = psutil.Process(state.pid).net_connections()
    listening = [tuple(each.laddr) for each in sockets if each.status == psutil.CONN_LISTEN]
    assert listening == [("127.0.0.1", state.port)]

    pages = ["/props", "/slots", "/metrics", "/lora-adapters"]
    actions = ["/completion", "/v1/chat/completions", "/tokenize", "/slots/0?action=erase"]
    for headers in ({}, {"Authorization": "Bearer wrong"}):
        with httpx.Client(base_url=state.url, headers=headers, trust_env=False) as client:
            assert {client.get(page).status_code for page in pages} == {401}
            assert {client.post(action, json={}).status_code for action in actions} == {401}

    for process in engine_processes(home):
        assert state.key not in " ".join(process.cmdline())
    assert files_holding(home, state.key.encode()) == ["engine.json"]
    assert state.key not in run("engine", "status", "--json").stdout


@pytest.mark.parametrize("echo", ECHOES.values(), ids=ECHOES)
def test_a_servers_key_is_never_shown_or_stored(home, server, monkeypatch, tmp_path, echo):
    monkeypatch.setenv("KVCHAT_API_KEY", KEY)
    with Workspace(home) as workspace:
        chat = workspace.new_chat(ChatSettings(url=server.url))
        server.answer = response(says("Fine.") + ENDING)
        chat.send("hello")
        server.answer = echo
        with pytest.raises(KvchatError) as failure:
            chat.send("again")
        workspace.export_file([chat.chat.id], "json", home.data / "export.json")
    assert set(server.authorizations) == {f"Bearer {KEY}"}
    assert KEY[:10] not in str(failure.value)
    assert files_holding(home, KEY[:10].encode()) == []


def test_a_deleted_chat_leaves_neither_text_nor_tokens(home):
    secret = words(40, seed=7)
    with Session(home, tiny()) as other:
        other.say()
    first = run_json("ask", secret, *tiny_flags())
    state = running_engine(home)
    tokens = Api(Transport(state.url, state.key)).tokenize(secret)[4:20]
    traces = [secret[:40].encode(), first["text"][1:40].encode(), tokens.tobytes()]
    assert all(files_holding(home, trace) for trace in traces)
    run("delete", first["chat_id"])
    assert [files_holding(home, trace) for trace in traces] == [[], [], []]
    with Session(home, tiny()) as later:
        assert later.say(secret).run.counts.reused_tokens < len(tokens)


def test_deleting_a_chat_removes_the_state_that_a_kill_left_in_staging(home):
    with Store(home) as store:
        store.add_chat(chain("question", "answer"))
    # As after kvchat and its supervisor were both killed in the middle of a save.
    folder = RunFolder(home.run)
    left = Staging(folder.staging, client_name(folder.clients), own=True).create(100)
    left.write_bytes(b"the chat's tokens")
    try:
        run("delete", "chat")
        assert staged_files(home) == []
    finally:
        discard(left)
