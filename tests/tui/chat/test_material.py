"""Attaching folders, globs, addresses and command output in the app."""

import threading
import time

import pytest

from kvchat.sessions.attachments import material
from kvchat.sessions.attachments.sources import source_name
from kvchat.tui.chat.mentions import find_mentions
from kvchat.tui.chat.paths import suggest_mentions
from tests.support.documents import write_files
from tests.support.faulty import RawServer, needs_posix, response
from tests.support.stores import files_holding


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    files = {
        f"src/{name}.py": f"{name}\nline 2" for name in ("a", "b", "c", "d", "deep/view_model")
    }
    files |= {"src/.env": "K=1", ".gitignore": "out", "out/view_model.py": "x", "notes.md": "n"}
    monkeypatch.chdir(folder := write_files(tmp_path / "here", files))
    return folder


def attached(app, number=0):
    return [each.name for each in app.chat.conversation.path()[number].attachments]


@pytest.mark.parametrize(
    ("text", "names", "missing"),
    [
        ("see @src/*.py, @src/ (@notes.md:1)?", ["src/*.py", "src/", "notes.md:1"], []),
        (
            "@notes.mdd or @srcc/a.py:3 or @nowhere/*.py.",
            [],
            ["notes.mdd", "srcc/a.py:3", "nowhere/*.py"],
        ),
        ("@someone? me@notes.md @property @a*b @3.50 @app.route('/x')", [], []),
        ("`see @notes.md`\n```\n@pytest.mark.slow\n```", [], []),
        ("(@http://127.0.0.1/a_(b)).", ["http://127.0.0.1/a_(b)"], []),
    ],
)
def test_what_a_text_mentions(text, names, missing):
    found = find_mentions(text)
    assert (list(map(source_name, found.sources)), found.missing) == (names, missing)


def test_completion_is_fuzzy_and_skips_what_is_ignored():
    deadline = time.monotonic() + 30
    while not (offered := suggest_mentions("see @vwmdl")) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert [each.text for each in offered] == ["@src/deep/view_model.py "]


async def test_a_folder_shows_its_cost_and_is_sent_as_it_is_then(start, server, here):
    async with start() as app:
        app.editor.type("@src/ why")
        await app.see("+ src/ · about", "5 files", "left out: 1 likely secret (src/.env)")
        write_files(here, {"src/a.py": "changed"})
        await app.say("")
        assert (
            attached(app)[:2] == ["src/a.py", "src/b.py"] and "changed" in server.last_prompt[0][1]
        )
        await app.see("▸ 5 files in src/", "Left out of src/")
        await app.say("/new")
        await app.say("/attach src/[ab].py")
        await app.say("and @src/c.py:2")
        assert attached(app) == ["src/a.py", "src/b.py", "src/c.py:2"]


async def test_a_message_waits_for_what_is_still_being_attached(start, monkeypatch):
    gate, read = threading.Event(), material.read_source
    monkeypatch.setattr(material, "read_source", lambda source: gate.wait(30) and read(source))
    async with start() as app:
        await app.enter("/attach notes.md")
        await app.enter("why")
        await app.see("reading notes.md", "queued why")
        gate.set()
        await app.see("Reply 1.")
        assert attached(app) == ["notes.md"] and app.chat.draft.files == []


async def test_an_edit_reads_in_the_background_and_stays_an_edit_if_stopped(start, monkeypatch):
    gate, read = threading.Event(), material.read_source
    monkeypatch.setattr(material, "read_source", lambda source: gate.wait(30) and read(source))
    async with start() as app:
        await app.say("why")
        await app.say("/edit")
        await app.enter(" @src/ now")
        await app.see("reading the attachments")
        await app.press("escape")
        await app.see("editing your message")
        gate.set()
        # Let the stopped read end first: its notice must not take the place of the real one.
        await app.see("+ src/ · about")
        await app.pilot.pause(0.3)
        await app.say("")
        assert app.path == ["why @src/ now", "Reply 2."] and len(attached(app)) == 5
        assert app.editor.text == ""
        await app.see("Left out of src/")


@pytest.mark.parametrize("name", ["notes.mdd", "src/*.rs"])
async def test_a_path_that_matches_nothing_warns_once(start, name):
    async with start() as app:
        await app.say(f"see @{name}")
        await app.see(f"No file matches @{name}")
        assert app.path == [] and app.editor.text == f"see @{name}"
        await app.say("")
        assert app.path[0] == f"see @{name}" and attached(app) == []


async def test_what_cannot_fit_is_not_read_ahead(start, here, monkeypatch):
    write_files(here, {"big": "word " * 500_000})
    async with start() as app:
        await app.until(lambda: app.chat.engine)
        app.chat.meter = type(app.chat.meter)(4096)
        read = []
        monkeypatch.setattr(app.chat.conversation, "read_ahead", lambda *args: read.append(args))
        app.editor.type("@big ")
        await app.see("Too long:", "has room for 4,096")
        app.editor.put("@notes.md ")
        await app.until(lambda: read)
        assert [[each.name for each in args[1]] for args in read] == [["notes.md"]]


async def test_an_address_is_fetched_only_when_asked(start):
    with RawServer() as site:
        site.pages["/p"] = response(b"A page.", kind="text/plain")
        async with start() as app:
            await app.paste(f"read @{site.url}/p now")
            await app.see("fetched when you send")
            assert site.authorizations == []
            await app.say("")
            await app.say(f"/attach {site.url}/p")
            await app.see("/p · about")
            await app.say("again")
            assert attached(app) == attached(app, 2) == [f"{site.url}/p"]
            await app.say(f"see @{site.url}/none")
            await app.see("answered 404")
            assert app.editor.text == f"see @{site.url}/none" and len(site.authorizations) == 3


async def test_a_token_in_an_address_leaves_the_message_too(start, server, home):
    with RawServer() as site:
        site.pages["/p?access_token=T0KEN"] = response(b"A page.", kind="text/plain")
        async with start() as app:
            await app.say(f"read @{site.url}/p?access_token=T0KEN now")
            assert server.last_prompt[0][1].endswith(f"A page.\n</file>\n\nread @{site.url}/p now")
    assert "T0KEN" not in str(server.requests) and not files_holding(home.data, "T0KEN")


@needs_posix
async def test_only_a_typed_bang_runs_a_command(start, here):
    async with start() as app:
        await app.press("!")
        await app.see("runs in your shell")
        await app.say("echo one >> ran; cat ran")
        await app.see("+ $ echo one")
        await app.press("up", "enter")
        await app.rest()
        await app.say("why")
        assert [each.text for each in app.chat.conversation.path()[0].attachments] == [
            "one",
            "one\none",
        ]

        await app.paste("!touch pasted")
        await app.say("")
        await app.press("up")
        await app.say("")
        await app.paste("!touch uncovered")
        await app.press("home", "!", "backspace")
        await app.say("")
        await app.paste("!touch undone")
        app.editor.select_all()
        app.editor.history.checkpoint()
        await app.press("!", "ctrl+z")
        assert app.editor.text == "!touch undone"
        await app.press("enter")
        await app.rest()
        assert app.path[2::2] == [
            f"!touch {name}" for name in ("pasted", "pasted", "uncovered", "undone")
        ]
        assert not {"pasted", "uncovered", "undone"} & {path.name for path in here.iterdir()}

        await app.press("!")
        await app.enter("sleep 600")
        await app.see("running sleep 600")
        await app.press("escape")
        await app.rest()
        assert app.chat.draft.files == []
