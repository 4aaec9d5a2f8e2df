import threading

import pytest

from kvchat.tui.screens import permission
from tests.support.scripted import calls

HOSTILE = "[/bold] \x1b[2J tide"
READ = ("read_file", {"path": "a.txt"})


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(permission, "SETTLE_SECONDS", 0)
    (tmp_path / "a.txt").write_text(f"{HOSTILE}\nsecond line")


async def test_tools_are_chosen_asked_about_and_folded(start, server):
    async with start() as app:
        await app.enter("/tools")
        await app.see("[ ] files", "3 tools · about", "read_file")
        await app.press("space", "enter")
        await app.see("files: 3 tools on.", "· tools: files")
        await app.rest()
        for _ in range(4):
            server.say(*calls(READ))
        await app.enter("Read it")
        for answered, key in enumerate("312"):
            await app.until(lambda: len(server.requests) > answered)  # noqa: B023
            await app.see("Run read_file, from files?", 'path: "a.txt"')
            await app.press(key)
        await app.see("Reply 5.", "▸ read_file  path: a.txt\n     └ ", "[/bold] ␛[2J tide")
        await app.rest()
        await app.enter("/tree")
        await app.see("▸ 4 steps: read_file ×4")
        await app.press("up", "right")
        await app.until(lambda: "4 steps" not in app.text and app.text.count("read_file") >= 4)
        await app.press("down", "left")
        await app.see("▸ 4 steps")
        await app.press("escape", "ctrl+r")
        await app.see("you · just now")
        await app.press("escape")
        server.say(*calls(("list_files", {})))
        await app.enter("/replay")
        await app.see("Done.", "0 identical · 5 different")
        await app.press("home")
        await app.see("list_files {}")
        await app.press("escape")
        await app.enter("/tools off")
        await app.see("The chat will be read again")
        await app.press("1")
        await app.see("Tools are off.")


async def test_a_refusal_carries_a_message_and_a_whole_set_can_be_allowed(start, server):
    async with start() as app:
        await app.say("/tools files")
        server.say("Filler.\n\n" * 20 + "I will look.", *calls(READ, READ, ("list_files", {})))
        await app.enter("Read it")
        await app.see("Run read_file")
        rows = app.transcript.region
        await app.until(lambda: app.transcript.region.bottom == 24 - 8)
        assert rows.height >= 11 and "I will look." in app.transcript.text
        await app.press("4", *"try 2", "enter")
        await app.until(lambda: len(app.path) == 3 and "Run it once" in app.text)
        await app.press("5")
        await app.see("Reply 2.", "▸ list_files")
        results = [text for role, text in server.last_prompt if role == "tool"]
        assert results[0].endswith("said: try 2")
        assert "tide" in results[1] and "a.txt" in results[2]
        await app.press("x")
        assert app.editor.text == "x"


async def test_typing_cannot_answer_the_question_and_escape_stops_the_turn(start, server):
    permission.SETTLE_SECONDS = 1000
    async with start() as app:
        await app.say("/tools files")
        server.say(gate := threading.Event(), *calls(READ))
        chat_id = app.chat.conversation.chat.id
        await app.enter("Read it")
        await app.press("ctrl+n")
        gate.set()
        await app.see("a tool waits for permission in Read it")
        app.screen.controller.open(chat_id)
        app.screen.redraw()
        await app.see("Run read_file")
        await app.press("2", "enter")
        await app.see("That key was ignored")
        await app.press("escape")
        await app.see("the user stopped the turn", "/continue goes on")
        await app.rest()
        await app.say("/continue")
        assert app.path[-1] == "Reply 2."
