"""Files that are dropped on the app, and files that cannot fit the context."""

import shlex

import pytest

from kvchat.sessions.settings.chat_settings import ChatSettings
from kvchat.tui.chat.drops import as_mentions
from kvchat.tui.chat.mentions import find_mentions
from tests.support.chats import words
from tests.support.documents import write_files
from tests.support.driver import running_app
from tests.support.faulty import needs_posix
from tests.support.models import tiny_model


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(folder := write_files(tmp_path / "here", {"a.txt": "alpha"}))
    return folder


def escaped(path):
    return "".join(f"\\{each}" if each in " ()'\"&" else each for each in str(path))


def attached(message):
    return [each.name for each in message.attachments]


@needs_posix
@pytest.mark.parametrize("name", ["my chart (1)", "Jo's & co.md", '5" disk.md', "9\u202fAM.txt"])
@pytest.mark.parametrize("before", ["", "see ", "see @"])
def test_each_terminals_spelling_of_a_drop(here, name, before):
    path = write_files(here, {name: "text"}) / name
    for pasted in (str(path), f"{escaped(path)} ", shlex.quote(str(path)), f"{path.as_uri()}\r\n"):
        found = find_mentions(f"{before}{as_mentions(pasted, before)}why?")
        assert [each.path for each in found.sources] == [path], pasted


@needs_posix
def test_escapes_and_quotes_after_a_typed_at(here):
    write_files(here, {"b c.md": "b", "d (1)": "d"})
    found = find_mentions(r"@b\ c.md, @d\ \(1\) and @'./a.txt'? @'tis Jo's")
    assert [each.path.name for each in found.sources] == ["b c.md", "d (1)", "a.txt"]
    assert not found.missing


def test_pastes_that_stay_text(here):
    key = "-----BEGIN " + "PRIVATE KEY-----\n" + "QUJD" * 30
    write_files(here, {".env": "K=1", ".ssh/config": "x", "k.txt": key, "tool": bytes(99)})
    for name in (".env", ".ssh/config", "k.txt", "tool", "", "missing", "a.txt is short", "\0"):
        assert as_mentions(f"{here}/{name}", "") is None, name
    for before in ("!cat ", "/import ", "see `", "```\n", "path="):
        assert as_mentions(str(here / "a.txt"), before) is None, before
    assert as_mentions("a.txt", "") is as_mentions(" ", "") is None
    assert as_mentions(str(here / ".env"), "@") == f"{here / '.env'} "


@needs_posix
async def test_dropped_files_are_sent_and_undo_gives_the_text(start, here):
    write_files(here, {"b c.md": "b"})
    dropped = f"{escaped(here / 'b c.md')} {here / 'a.txt'}"
    async with start() as app:
        await app.paste(dropped)
        await app.see("+ b c.md", "+ a.txt")
        await app.press("ctrl+z")
        assert app.editor.text == dropped
        app.editor.put("")
        await app.paste(dropped)
        await app.say("Why?")
        assert attached(app.chat.conversation.path()[0]) == ["b c.md", "a.txt"]


async def test_files_are_taken_off_a_message_that_cannot_fit(home, here):
    sizes = {"big": 900, "lib/one": 500, "lib/two": 450, "[/small]": 100}
    write_files(here, {f"src/{name}": words(size, size) for name, size in sizes.items()})
    flags = ChatSettings(model=str(tiny_model("hybrid")), ctx_size=1024, max_tokens=2)
    async with running_app(home, flags) as app:
        await app.say("Hello")
        await app.say("@src Why?")
        await app.see("The files do not fit", "4 files", "[x] lib/")
        conversation = app.chat.conversation
        whole = conversation.leaf
        big = next(each for each in whole.attachments if each.name == "src/big")
        assert f"{conversation.count_attached([big])[0]:,}" in app.text
        assert conversation.branch_costs()[whole.id].tokens > 1024

        await app.press("enter")
        await app.see("more tokens first")
        await app.press("escape")
        await app.see("/retry offers")
        await app.say("/retry")
        await app.see("The files do not fit")
        await app.press("down", "space")
        await app.see("[ ] one", "[ ] two", "[-] src/", "2 files")
        await app.press("ctrl+f", "enter")
        await app.see("‹ 2/2 ›", "● saved")
        question, reply = conversation.path()[-2:]
        assert (attached(question), reply.status) == (["src/[/small]"], "done")
        assert conversation.branch_costs()[question.id].tokens == 0
