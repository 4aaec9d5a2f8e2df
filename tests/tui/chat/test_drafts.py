"""A draft across restarts, and the attachments of an edit."""

import io

import pytest
from PIL import Image
from textual.events import Enter

from kvchat.sessions import image_attachment
from kvchat.sessions.attachments import clipboard
from kvchat.sessions.attachments.material import Material
from tests.support.documents import write_files
from tests.support.faulty import RawServer, needs_posix, response

FILES = ("a.py", "b.py", "src/c.py", "src/d.md", "my notes.txt")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    folder = write_files(tmp_path / "here", {name: f"text of {name}" for name in FILES})
    monkeypatch.chdir(folder)
    return folder


def attached(app):
    return [each.name for each in app.chat.conversation.path()[-2].attachments]


@needs_posix
async def test_a_draft_returns_with_all_that_was_attached_and_pasted(start, here, monkeypatch):
    Image.new("RGB", (8, 8)).save(picture := io.BytesIO(), "PNG")
    image = image_attachment("pasted.png", picture.getvalue())
    monkeypatch.setattr(clipboard, "read_clipboard", lambda: Material(image.name, (image,)))
    log = "mail @b.py\n" * 12
    async with start() as app:
        await app.press("!")
        await app.say("echo once >> ran; cat ran")
        await app.say("/attach a.py")
        await app.press("ctrl+v")
        await app.see("+ pasted.png")
        app.editor.type("why ")
        await app.paste(log)
        await app.until(lambda: "paste 1" in app.editor.text)
        app.editor.type(" so?")
    async with start() as app:
        assert app.editor.text == "why [paste 1: 12 lines] so?"
        await app.say("")
        sent = app.chat.conversation.path()[0]
    assert sent.text == f"why {log} so?"
    assert [each.text for each in sent.attachments] == ["once", "text of a.py", ""]
    assert sent.images == (image.image,) and (here / "ran").read_text() == "once\n"
    async with start() as app:
        assert app.editor.text == "" and app.chat.draft.files == []


async def test_an_edit_is_still_an_edit_after_a_restart(start):
    async with start() as app:
        await app.say("/attach b.py")
        await app.say("first @a.py")
        chat_id = app.chat.conversation.chat.id
        app.editor.type("for later")
        await app.press("shift+tab", "up", "e")
        app.editor.type(" again")
        await app.press("f8")
        await app.see("Take off which?")
        await app.press("2")
    async with start(chat_id) as app:
        await app.see("editing your message")
        await app.say("")
        assert app.path == ["first @a.py again", "Reply 2."] and attached(app) == ["a.py"]
        assert app.editor.text == "for later"


async def test_deleting_a_mention_from_an_edit_takes_its_files_off(start, here):
    mentions = {
        "@a.py": ["a.py"],
        "@b.py:1": ["b.py:1"],
        "@src/*.py": ["src/c.py"],
        '@"my notes.txt"': ["my notes.txt"],
        f"@{here.parent}/outside": ["outside/e.py"],
    }
    write_files(here.parent, {"outside/e.py": "e"})
    async with start() as app:
        await app.say("/attach src/d.md")
        await app.say(f"{' '.join(mentions)} short")
        (here / "a.py").unlink()
        while mentions:
            del mentions[next(iter(mentions))]
            await app.say("/edit")
            app.editor.put(f"{' '.join(mentions)} short")
            await app.say("")
            assert attached(app) == ["src/d.md", *(names[0] for names in mentions.values())]


async def test_an_edit_can_take_off_a_folder_or_everything(start):
    async with start() as app:
        await app.say("/attach src")
        await app.say("see @a.py and @b.py")
        await app.say("/edit")
        for name in ("src", "a.py"):
            app.screen.action_command("detach", name)
        await app.say("")
        assert app.path[0] == "see a.py and @b.py" and attached(app) == ["b.py"]
        await app.say("/edit")
        app.screen.action_command("attach")
        await app.say("")
        assert app.path[0] == "see a.py and b.py" and attached(app) == []


async def test_a_token_in_a_mentioned_address_is_not_sent_and_an_edit_can_drop_the_page(
    start, server
):
    with RawServer() as site:
        site.pages["/p?access_token=SECRET"] = response(b"A page.", kind="text/plain")
        async with start() as app:
            await app.say(f"read @{site.url}/p?access_token=SECRET now")
            assert "A page." in server.last_prompt[0][1] and "SECRET" not in str(server.last_prompt)
            await app.say("/edit")
            app.editor.put("read now")
            await app.say("")
            assert server.last_prompt == [("user", "read now")]


async def test_a_long_text_from_another_editor_still_attaches_what_it_names(start):
    async with start() as app:
        await app.paste("mail @b.py\n" * 12)
        await app.until(lambda: app.editor.text)
        written = "see @a.py\n" + "line\n" * 50 + app.editor.whole_text + "why"
        app.screen.controller.replace_typed_text(written)
    async with start() as app:
        await app.say("")
        assert app.path[0] == written and attached(app) == ["a.py"]


async def test_the_mouse_entering_the_screen_sends_nothing(start):
    async with start() as app:
        app.editor.type("not yet")
        app.screen.post_message(Enter(app.screen))
        await app.pilot.pause()
        assert (app.editor.text, app.path) == ("not yet", [])
