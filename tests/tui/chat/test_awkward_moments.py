"""Commands that meet side questions, @paths, a full context and pastes."""

import pytest

from kvchat.tui.terminal_input import BurstKey
from tests.support.documents import write_files


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(folder := write_files(tmp_path / "here", {"a.py": "old\n"}))
    return folder


async def test_copy_and_write_take_the_side_answer_while_it_is_shown(start, server, here):
    async with start() as app:
        server.say("```\nmain\n```")
        await app.say("First")
        server.say("```\nside\n```")
        await app.say("/btw And?")
        await app.say("/copy code")
        assert app.app.clipboard == "side"
        await app.enter("/write b.py")
        await app.see("Create b.py?")
        await app.press("enter")
        await app.see("Wrote b.py.")
        assert (here / "b.py").read_text() == "side\n"
        await app.say("Second")
        await app.say("/copy")
        assert app.app.clipboard == "Reply 3."


async def test_a_command_is_not_shown_to_attach_a_file_that_it_would_not_send(start, server, here):
    async with start() as app:
        await app.say("First")
        for typed, is_attached in (
            ("/btw @a.py", False),
            ("/write @no.py", False),
            ("@a.py", True),
        ):
            app.editor.put(typed)
            app.screen.controller.composer.read_ahead()
            assert bool(app.screen.controller.composer.tray_lines()) == is_attached
        app.editor.put("")
        await app.say("/btw what is in @a.py then?")
        assert len(server.requests) == 1 and app.editor.text == "/btw what is in @a.py then?"
        await app.see("A side question cannot attach a.py.")
        app.editor.put("/btw ")
        await app.paste("@a.py is a line of this log\n" * 20)
        await app.say("why?")
        assert server.last_prompt[-1][1].endswith("log\nwhy?")


async def test_alternatives_that_do_not_fit_leave_the_chat_as_it_is(start, server):
    async with start() as app:
        await app.say("First")
        server.refuse(400, "This model's maximum context length is 32768 tokens.")
        await app.say("/alternatives 2")
        await app.see("too long for the context")
        assert app.app.screen is app.screen and app.path == ["First", "Reply 1."]


async def test_pasted_lines_neither_write_a_file_nor_take_a_write_back(start, server, here):
    async with start() as app:
        server.say("```\nnew\n```")
        await app.say("First")
        for command in ("/write", "/undo"):
            app.editor.put(command)
            await app.editor.on_key(BurstKey("enter", "\r"))
            assert app.editor.text == command and app.app.screen is app.screen


async def test_a_long_side_answer_does_not_hide_an_error_or_a_note(start, server):
    async with start() as app:
        await app.say("First")
        server.say("Line.\n\n" * 30)
        await app.say("/btw And?")
        app.screen.controller.show_note("Something was done.")
        await app.say("/undo")
        await app.until(lambda: "nothing to undo" in app.text, seconds=10)
        assert "Something was done." in app.text
