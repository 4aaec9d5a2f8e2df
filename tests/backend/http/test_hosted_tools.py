"""Tools on servers that want fields back with their calls, or that refuse some names."""

import json
import re

import pytest

from tests.support import mcp_stub
from tests.support.hosted import HostedServer, refusal, reply
from tests.support.in_process import run, run_json

pytestmark = pytest.mark.usefixtures("home")

SIGNATURE = {"google": {"thought_signature": "c2ln"}}
SEALED = {"type": "reasoning.encrypted", "id": "own-1", "data": "c2VhbA", "index": 1}


def calling(name, number=0, **more):
    function = {"name": name, "arguments": "{}"}
    return {"tool_calls": [{"index": number, "id": f"own-{number}", "function": function, **more}]}


def thought(text, **more):
    return {"reasoning_details": [{"type": "reasoning.text", "text": text, "index": 0, **more}]}


def test_what_comes_with_a_call_goes_back_to_that_server_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    step = reply(
        thought("Let me "),
        thought("look."),
        thought("", signature="abc"),
        calling("list_files", extra_content=SIGNATURE),
        calling("list_files", 1),
        {"reasoning_details": [SEALED]},
    )
    with HostedServer(lambda body: step if len(body["messages"]) == 1 else None) as server:
        flags = ("--url", server.url, "--tools", "files", "--allow", "files")
        chat = run_json("ask", "look", *flags)["chat_id"]
        # Each command opens the chat anew.
        run("ask", "again", "--chat", chat)
        run("export", chat, "--format", "json", "--output", tmp_path / "chat.json")
        run("delete", chat, "--yes")
        run("import", tmp_path / "chat.json")
        run("ask", "imported", "--chat", chat, *flags)
        run("ask", "another model", "--chat", chat, "--model", "m2")
    *own, other = server.bodies[1:]
    assert len(own) == 3
    for body in own:
        _, step, *results = body["messages"][:4]
        assert [call.get("extra_content") for call in step["tool_calls"]] == [SIGNATURE, None]
        whole = thought("Let me look.", signature="abc")["reasoning_details"]
        assert step["reasoning_details"] == [*whole, SEALED]
        assert [call["id"] for call in step["tool_calls"]] == ["own-0", "own-1"]
        assert [result["tool_call_id"] for result in results] == ["own-0", "own-1"]
    assert not re.search("c2ln|c2VhbA|origin", json.dumps(other))


def test_names_that_a_server_refuses_are_mapped_and_mapped_back(home, monkeypatch):
    names = ["a.b", "a_b", "a/b", "2nd", "größe", "x" * 70, "x" * 70 + "y"]
    tools = [{"name": name, "inputSchema": {"type": "object"}} for name in names]
    monkeypatch.setattr(mcp_stub, "_PAGES", [tools, []])

    def respond(body):
        offered = [each["function"]["name"] for each in body["tools"]]
        calls = [c["function"]["name"] for m in body["messages"] for c in m.get("tool_calls", ())]
        if not all(re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,63}", name) for name in offered + calls):
            return refusal(400, "Invalid 'name': it does not match the pattern.")
        return None if calls else reply(*(calling(name, n) for n, name in enumerate(offered)))

    with HostedServer(respond) as server, mcp_stub.HttpStub() as stub:
        mcp_stub.write_servers(home, odd={"url": stub.url})
        result = run_json("ask", "go", "--url", server.url, "--tools", "odd", "--allow", "odd")
    calls = result["steps"][0]["tool_calls"]
    assert result["text"] == "Fine." and [call["name"] for call in calls] == sorted(names)
    assert [message["content"] for message in server.bodies[1]["messages"][2:]] == ["{}"] * 7
