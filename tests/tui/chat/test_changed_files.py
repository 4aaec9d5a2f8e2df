"""The line that says which files have changed, its key, and starting afresh."""

from dataclasses import replace

from tests.support.documents import write_files

LONG = "".join(f"line {number}\n" for number in range(100))


async def test_changes_go_with_the_next_message_unless_left_out(
    start, server, tmp_path, monkeypatch
):
    monkeypatch.chdir(here := write_files(tmp_path / "here", {"src/a.py": LONG, "src/b.py": "b"}))
    async with start() as app:
        await app.say("/tools files")
        await app.say("@src/ why")
        write_files(here, {"src/a.py": LONG + "more\n", "src/b.py": "c", "src/new.py": "new"})
        await app.see("2 files changed · about", "F9 leaves them out · src/a.py, src/b.py")
        await app.press("f9")
        await app.see("left out of this message")
        await app.say("without")
        assert server.last_prompt[-1][1] == "without"
        await app.see("F9 leaves them out")
        await app.say("with")
        assert "+more" in server.last_prompt[-1][1] and "new.py" not in server.last_prompt[-1][1]
        await app.see("+ src/a.py · diff")
        assert "files changed" not in app.text

        app.chat.meter = replace(app.chat.meter, context_size=100)
        await app.see("/afresh starts from current files")
        await app.say("/afresh")
        await app.see("+ src/ · about", "3 files")
        await app.say("again")
        ((_, first),) = server.last_prompt
        assert "line 99\nmore" in first and "new.py" in first and "has changed" not in first
        assert app.chat.conversation.chat.tools.sets == ["files"]


async def test_the_key_also_leaves_changes_out_of_a_queued_message(
    start, server, tmp_path, monkeypatch
):
    monkeypatch.chdir(here := write_files(tmp_path / "here", {"a.py": LONG}))
    async with start() as app:
        gate = server.say_slowly("first", " half")
        await app.enter("@a.py why")
        await app.see("first")
        await app.enter("and")
        write_files(here, {"a.py": LONG * 400})
        await app.see("queued and", "1 file changed")
        app.chat.meter = replace(app.chat.meter, context_size=100)
        await app.see("tokens, too long")
        await app.press("f9")
        await app.see("left out of this message")
        gate.set()
        await app.until(lambda: len(server.last_prompt) == 3)
        assert server.last_prompt[-1][1] == "and"
