"""The tool loop, on a server that is not llama.cpp."""

import cProfile
import json
import subprocess
import sys
import threading
from dataclasses import replace

import pytest

from kvchat.backend.events import Delta, Notice, Status, ToolCall
from kvchat.sessions import (
    ChatSettings,
    ContextOverflow,
    Permission,
    Workspace,
    image_attachment,
)
from kvchat.sessions.chat.tools import UNKNOWN_OUTCOME
from kvchat.sessions.conversation.editing import new_message
from kvchat.sessions.settings.config import Config, ToolSettings
from tests.support.cli import start
from tests.support.engines import is_gone, wait_until
from tests.support.in_process import run, run_json
from tests.support.mcp_stub import stub_entry, write_servers
from tests.support.scripted import ScriptedServer, calls
from tests.support.vision import picture

ADD = ("add", {"a": 1, "b": 2})


@pytest.fixture
def server():
    with ScriptedServer() as server:
        yield server


@pytest.fixture
def ran():
    return []


@pytest.fixture
def chat(home, server, ran):
    release = threading.Event()

    def add(a: int, b: int) -> int:
        ran.append((a, b))
        return a + b

    def hang() -> None:
        release.wait()

    def long(size: int) -> str:
        return "word " * size

    with Workspace(home, Config(tools=ToolSettings(result_limit=1000))) as workspace:
        chat = workspace.new_chat(ChatSettings(url=server.url))
        chat.tools.use(add, hang, long)
        yield chat
        release.set()


def configure(chat, **limits):
    config = chat.workspace.config
    chat.workspace.config = replace(config, tools=replace(config.tools, **limits))


def results(chat):
    return [(each.status, each.text) for each in chat.path() if each.role == "tool"]


def sent_results(server):
    return [text for role, text in server.last_prompt if role == "tool"]


def notices(events):
    return " ".join(event.text for event in events if isinstance(event, Notice))


def test_parallel_calls_stream_run_and_go_back_as_calls(chat, server):
    chat.tools.allow("python")
    server.say("Adding.", *calls(ADD, ("add", {"a": 3, "b": 4})))
    server.say("Ten.")
    events = []
    assert chat.send("Sum", listener=events.append).text == "Ten."
    streamed = [e.calls[0].arguments for e in events if isinstance(e, Delta) and e.calls]
    assert streamed[:2] == ["{", '{"a": 1, "b": 2}']
    _, reply, *answers = server.requests[-1]["messages"]
    assert [(each["tool_call_id"], each["content"]) for each in answers] == [
        (call["id"], text) for call, text in zip(reply["tool_calls"], "37", strict=True)
    ]
    assert [t["function"]["name"] for t in server.requests[-1]["tools"]] == ["add", "hang", "long"]
    assert list(chat.workspace.store.load(chat.chat.id).messages) == chat.path()


def test_every_failure_of_a_call_is_reported_and_the_turn_goes_on(chat, server, ran):
    chat.tools.allow("python")
    configure(chat, timeout=0.1)
    server.say(*calls(("subtract", {}), ("add", '{"a": 1,'), ("add", "[1]"), ("hang", {})))
    assert chat.send("Go").text == "Reply 2."
    problems = ("no tool named 'subtract'", "not a JSON object", "not a JSON object", "Timed out")
    for (status, text), problem in zip(results(chat), problems, strict=True):
        assert status == "failed" and problem in text
    sent = server.requests[-1]["messages"][1]["tool_calls"]
    assert [call["function"]["arguments"] for call in sent] == ["{}"] * 4 and not ran


def test_a_call_that_the_engine_could_not_read_is_reported(chat, server):
    # Newer builds of llama.cpp count its tokens and send nothing. Older ones fail the request.
    server.say({}, {}, {}, {})
    server.refuse(500, "Failed to parse input at pos 0")
    for _ in range(2):
        events = []
        assert chat.send("Go", listener=events.append).warning == "empty"
        assert "a tool that does not exist" in notices(events)


def test_nothing_runs_unasked(chat, server, ran):
    answers, events = [Permission.NO, True, Permission.ONCE, Permission.ALWAYS], []
    server.say(*calls(ADD))
    chat.send("Unasked", listener=events.append)
    assert not ran and "--allow add" in notices(events)
    chat.tools.ask = lambda request: answers.pop(0)
    server.say(*calls(*[ADD] * 5))
    chat.send("Asked")
    assert [status for status, _ in results(chat)] == ["failed"] * 3 + ["done"] * 3
    assert chat.workspace.store.chat(chat.chat.id).tools.always
    assert chat.fork().chat.tools == replace(chat.chat.tools, always=())


def test_always_for_files_lapses_in_another_folder(chat, server, tmp_path, monkeypatch):
    asked = []
    chat.tools.use("files")
    chat.tools.ask = lambda request: asked.append(request.tool.name) or Permission.ALWAYS
    for folder in (tmp_path, tmp_path, tmp_path / "home"):
        monkeypatch.chdir(folder)
        server.say(*calls(("list_files", {})))
        chat.send("List")
    assert asked == ["list_files"] * 2


def test_a_stop_during_a_call_leaves_it_unknown_and_the_rest_unrun(chat, server, ran):
    chat.tools.allow("python")
    server.say(*calls(("hang", {}), ADD))
    reply = chat.send("Go", listener=lambda e: e == Status("running hang") and chat.stop())
    assert reply.tool_calls and [status for status, _ in results(chat)] == ["interrupted", "failed"]
    chat.select(reply.id)
    assert chat.extend().text == "Reply 2." and not ran
    assert sent_results(server)[0] == UNKNOWN_OUTCOME


def test_a_call_that_was_stopped_while_it_streamed_never_runs(chat, server, ran):
    chat.tools.allow("python")
    server.say(*calls(ADD), (gate := threading.Event()))
    reply = chat.send("Go", listener=lambda e: isinstance(e, Delta) and chat.stop())
    gate.set()
    assert reply.status == "interrupted" and reply.tool_calls
    chat.extend()
    assert not ran and sent_results(server) == ["No result is recorded for this call."]


def test_the_step_limit_ends_a_turn_that_can_go_on(chat, server, ran):
    chat.tools.allow("add")
    configure(chat, max_steps=2)
    for _ in range(3):
        server.say(*calls(ADD))
    events = []
    chat.send("Go", listener=events.append)
    assert len(ran) == 2 and "limit of 2 steps" in notices(events)
    assert chat.extend().text == "Reply 4." and len(ran) == 3


def test_a_late_step_of_a_long_turn_is_about_as_much_work_as_an_early_one(chat, server):
    chat.tools.allow("add")

    def python_calls_in_a_step(earlier_steps):
        added = [chat.post("Go", after=None)]
        for number in range(earlier_steps):
            call = ToolCall(f"id-{number}", "add", json.dumps({"a": number, "b": 1}))
            added.append(replace(new_message(added[-1].id, "assistant", ""), tool_calls=(call,)))
            added.append(replace(new_message(added[-1].id, "tool", "3"), tool_call_id=call.id))
        chat.add(added[1:])
        profile = cProfile.Profile(builtins=False)
        # The profile runs from the second call to the third.
        switches = [profile.disable, profile.enable, lambda: None]
        for _ in switches:
            server.say(*calls(ADD))
        chat.reply(lambda event: event == Status("running add") and switches.pop()())
        return sum(entry.callcount for entry in profile.getstats())

    # Each request still holds every message, which takes a few small calls for each.
    assert python_calls_in_a_step(200) < 3.5 * python_calls_in_a_step(1)


def test_a_long_result_is_cut_for_the_model_and_stored_whole(chat, server):
    chat.tools.allow("long")
    server.say(*calls(("long", {"size": 1000})))
    events = []
    chat.send("Go", listener=events.append)
    (sent,) = sent_results(server)
    assert sent == "word " * 200 + "\n[Cut: these are the first 1,000 of 5,000 characters.]"
    assert results(chat) == [("done", "word " * 1000)] and "first 1,000" in notices(events)
    assert chat.cost_of(system="Be brief.").tokens < 600
    chat.tools.use()
    chat.refresh()
    chat.send("With the tools off")
    assert ("user", f"[Tool result]\n{sent}") in server.last_prompt


@pytest.mark.parametrize("way", ["keep_latest", "compact"])
def test_a_turn_that_fills_the_context_goes_on_once_room_is_made(chat, server, way):
    chat.tools.allow("long")
    chat.configure(ctx_size=1800)
    for _ in range(10):
        server.say(*calls(("long", {"size": 200})))
    with pytest.raises(ContextOverflow):
        chat.send("Count the words")
    getattr(chat, way)()
    assert chat.extend().text.startswith("Reply")
    assert "Count the words" in server.last_prompt[0][1] and 0 < len(sent_results(server)) < 5


def test_the_request_outlasts_steps_that_are_too_large_to_keep(chat, server):
    chat.tools.allow("long")
    chat.configure(ctx_size=1800)
    chat.post("Count the words")
    for _ in range(2):
        server.say(*calls(*[("long", {"size": 200})] * 10))
        with pytest.raises(ContextOverflow):
            chat.reply()
        chat.keep_latest()
    chat.reply()
    assert "Count the words" in server.last_prompt[0][1] and not sent_results(server)


def test_a_chat_with_all_of_it_goes_on_the_same_after_an_export(home, server, tmp_path):
    (folder := tmp_path / "notes").mkdir()
    (folder / "a.txt").write_bytes(b"caf\xe9")
    photo, chart = image_attachment("a.png", picture()), image_attachment("b", picture(1)).image
    parts = [{"type": "image", "mimeType": "image/png", "data": chart.base64()}]
    parts.append({"type": "text", "text": "word " * 6000})
    write_servers(home, stub=stub_entry())
    with Workspace(home) as workspace, Workspace(tmp_path / "other") as other:
        chat = workspace.new_chat(ChatSettings(url=server.url, ctx_size=100_000))
        chat.send("First")
        chat.tools.use("stub")
        chat.tools.allow("stub")
        server.say(*calls(("echo", {"content": parts})))
        chat.send("Look", [folder, photo])
        chat.compact()
        for kind in ("markdown", "html", "openai", "json"):
            workspace.export_file([chat.chat.id], kind, path := tmp_path / kind)
            for part in ("café", photo.image.data_url(), chart.data_url(), "echo", "Reply 4."):
                assert part in path.read_text("utf-8"), kind
        sent = json.loads((tmp_path / "openai").read_text("utf-8"))["messages"]
        assert [type(each["content"]) for each in sent if each["role"] == "tool"] == [str]
        copy = other.open_chat(*other.import_files([path]).chat_ids, ChatSettings(url=server.url))
        assert list(copy.tree) == list(chat.tree)
        chat.tools.use()
        for each in (chat, copy):
            each.send("Again")
        assert server.requests[-1]["messages"] == server.requests[-2]["messages"]
        assert "[Cut:" in str(server.last_prompt)


def test_replay_uses_the_recorded_results(chat, server, ran):
    chat.tools.allow("add")
    for second_call in (ADD, ("add", {"a": 0, "b": 0})):
        server.say(*calls(ADD))
        server.say(*calls(second_call))
        server.say("Three.")
    chat.send("Go")
    assert [turn.identical for turn in chat.replay()] == [True, False, True]
    assert len(ran) == 2 and sent_results(server) == ["3", "3"]


def test_an_import_turns_no_tool_on_and_its_calls_become_real_with_tools(chat, server, tmp_path):
    chat.tools.ask = lambda request: Permission.ALWAYS
    server.say(*calls(ADD))
    chat.send("Go")
    chat.workspace.export_file([chat.chat.id], "json", path := tmp_path / "chat.json")
    tools = {"tools": [{"set_name": "files"}], "always": ["x"]}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"tools": tools}))
    with Workspace(tmp_path / "other") as other:
        (chat_id,) = other.import_files([path]).chat_ids
        imported = other.open_chat(chat_id, ChatSettings(url=server.url))
        imported.send("Without")
        assert "tools" not in server.requests[-1]
        assert ("user", "[Tool result]\n3") in server.last_prompt
        events = []
        imported.tools.use("files", listener=events.append)
        imported.send("With")
        assert sent_results(server) == ["3"] and "must re-read about" in notices(events)


def test_a_chat_keeps_its_list_and_goes_on_when_its_server_is_gone(home, server):
    write_servers(home, stub=stub_entry(), broken={"command": "no-such-program"})
    server.say(*calls(("echo", {"a": 1})))
    done = run("ask", "Go", "--url", server.url, "--tools", "stub,broken,files", "--json", status=3)
    assert "goes on without it" in done.stderr and "--allow echo" in done.stderr
    first, chat_id = server.requests[0]["tools"], json.loads(done.stdout)["chat_id"]
    assert {"stub_read_file", "files_read_file", "echo"} <= {t["function"]["name"] for t in first}
    write_servers(home, stub={"command": "no-such-program"})
    server.say(*calls(("echo", {})))
    fields = run_json("ask", "-c", "Again", "--allow", "stub", "--tools", "files,stub")
    assert "could not be started" in fields["steps"][0]["tool_calls"][0]["result"]
    assert server.requests[-1]["tools"] == first
    listed = run_json("tools", "--chat", chat_id, "--tools", "files")
    assert [(each["name"], each["state"]) for each in listed] == [
        ("files", "on"),
        ("stub", "failed"),
    ]
    assert "Did you mean files" in run("ask", "Go", "--tools", "file", status=1).stderr


def test_tools_that_are_wanted_arrive_with_the_first_reply_at_no_cost(home, server):
    with Workspace(home) as workspace:
        workspace.new_chat_tools, events = ["files"], []
        workspace.new_chat(ChatSettings(url=server.url)).send("word " * 50, listener=events.append)
        assert len(server.requests[0]["tools"]) == 3 and not notices(events)


def test_ask_reports_each_step(home, server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text("tide")
    server.say(*calls(("read_file", {"path": "a.txt"}), ("list_files", {})))
    flags = ("--url", server.url, "--tools", "files", "--allow", "read_file")
    fields = run_json("ask", "Go", *flags, status=3)
    first, last = fields["steps"]
    read = {
        "name": "read_file",
        "arguments": {"path": "a.txt"},
        "result": "tide",
        "is_error": False,
    }
    assert first["tool_calls"][0] == read and first["tool_calls"][1]["is_error"]
    assert (last["tool_calls"], last["message_id"]) == ([], fields["message_id"])
    with Workspace(home) as workspace:
        assert workspace.open_chat(fields["chat_id"]).path()[0].id == fields["user_message_id"]


def test_ask_makes_room_as_often_as_a_turn_needs(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text("word " * 300)
    for _ in range(14):
        server.say(*calls(("read_file", {"path": "a.txt"})))
    flags = ("--url", server.url, "--tools", "files", "--allow", "files", "--ctx-size", 1800)
    done = run("ask", "Go", *flags, "--overflow", "latest")
    assert done.stdout == "Reply 15.\n" and done.stderr.count("outgrew the context") == 2

    for _ in range(14):
        server.say(*calls(("read_file", {"path": "a.txt"})))
    monkeypatch.setenv("KVCHAT_TOOLS_MAX_STEPS", "8")
    endless = run("ask", "Go", *flags, "--overflow", "latest", status=3)
    assert "limit of 8 steps" in endless.stderr
    assert endless.stderr.count("outgrew the context") == 1 and "--continue" in endless.stderr


@pytest.mark.slow
def test_a_turn_without_tools_imports_none_of_their_code(server):
    script = (
        "import sys; from kvchat.tui.cli.main import run; run(sys.argv[1:]); print(*sys.modules)"
    )
    command = [sys.executable, "-c", script, "ask", "Hi", "--no-stdin", "--url", server.url]
    loaded = set(subprocess.check_output(command, text=True).split())
    assert "Reply" in loaded and not loaded & {"mcp", "pydantic", "kvchat.sessions.tools"}


@pytest.mark.slow
def test_after_a_kill_the_server_ends_and_the_call_does_not_run_again(home, server, tmp_path):
    write_servers(home, stub=stub_entry(env={"STUBBORN": "1"}))
    record = tmp_path / "ran"
    server.say(*calls(("append", {"path": str(record), "hang": True})))
    flags = ("--url", server.url, "--tools", "stub", "--allow", "append")
    with start("ask", "Go", *flags) as process:
        pid = wait_until(lambda: record.exists() and record.read_text())
        process.kill()
    wait_until(lambda: is_gone(int(pid)))
    fields = run_json("ask", "-c", "--continue", "--allow", "stub")
    assert fields["steps"][0]["tool_calls"][0]["result"] == UNKNOWN_OUTCOME
    assert sent_results(server) == [UNKNOWN_OUTCOME] and record.read_text() == pid
    exported = json.loads(run("export", fields["chat_id"], "--format", "openai").stdout)
    assert exported["messages"][2]["content"] == UNKNOWN_OUTCOME


def test_an_image_in_a_result_is_stored_and_shown_to_the_model(home, server):
    image = image_attachment("a", picture()).image
    write_servers(home, stub=stub_entry())
    part = {"type": "image", "mimeType": "image/png", "data": image.base64()}
    server.say(*calls(("echo", {"content": [part]})))
    run("ask", "--url", server.url, "--tools", "stub", "--allow", "stub", "Look.")
    # OpenAI's protocol has images only in a user's message.
    (_, result), (role, (sent,)) = server.last_prompt[-2:]
    assert "result-1.png" in result
    assert (role, sent["image_url"]["url"]) == ("user", image.data_url())
    with Workspace(home) as workspace:
        assert workspace.open_chat(workspace.store.latest()).path()[2].images == (image,)
