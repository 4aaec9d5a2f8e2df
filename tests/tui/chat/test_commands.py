import pytest

from kvchat.sessions.settings.chat_settings import ChatSettings
from kvchat.sessions.settings.config import load_config
from kvchat.tui.commands.completion import suggest
from kvchat.tui.commands.files import export_target
from kvchat.tui.commands.registry import COMMANDS
from tests.support.driver import running_app
from tests.support.hosted import HostedServer, answer
from tests.support.models import tiny_model


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_typed_in_full_is_the_one_that_enter_takes(name):
    assert suggest(None, f"/{name}")[0].text.strip() == f"/{name}"


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("", ("markdown", "a-b.md")),
        ("html", ("html", "a-b.html")),
        ("my chat.kvchat", ("bundle", "my chat.kvchat")),
        ("openai out.txt", ("openai", "out.txt")),
    ],
)
def test_export_works_out_what_was_left_out(argument, expected):
    kind, path = export_target(argument, "../A/b?")
    assert (kind, path.name) == expected


async def test_each_screen_opens_and_closes(start):
    async with start() as app:
        await app.say("Hi")
        for name in ("tree", "resume", "stats", "cache", "help", "system", "theme", "model"):
            await app.enter(f"/{name}")
            assert app.app.screen is not app.screen, app.text
            await app.press("escape")
            await app.until(lambda: app.app.screen is app.screen)
        assert app.path == ["Hi", "Reply 1."] and "┃ Hi" in app.text


async def test_the_menu_and_the_palette_run_commands(start):
    async with start() as app:
        await app.say("Hi")
        await app.press("slash", "r", "e")
        await app.see("/retry", "/resume [WORDS]")
        await app.press("enter")
        await app.see("Reply 2.")
        await app.press("ctrl+p", "p", "i", "n")
        await app.until(lambda: "/pin" in app.text and "/tree" not in app.text)
        await app.press("enter")
        await app.see("★ Hi")


async def test_a_chat_can_be_renamed_labelled_forked_deleted_and_restored(start):
    async with start() as app:
        await app.say("Hi")
        await app.enter("/rename Greetings")
        await app.enter("/label good")
        await app.see("Greetings", "[good]")
        await app.enter("/fork")
        store, fork_id = app.workspace.store, app.chat.conversation.chat.id
        assert len(store.chat_ids()) == 2 and app.path == ["Hi", "Reply 1."]
        await app.enter("/delete")
        await app.see("/undo brings it back")
        assert fork_id not in store.chat_ids() and app.path == []
        await app.enter("/undo")
        assert app.chat.conversation.chat.id == fork_id and app.path == ["Hi", "Reply 1."]


async def test_a_chat_deleted_and_restored_in_the_picker_goes_on(start):
    async with start() as app:
        await app.say("Hi")
        await app.press("ctrl+r")
        await app.see("1 chat")
        await app.press("ctrl+x")
        await app.until(lambda: not app.workspace.store.chat_ids())
        await app.press("ctrl+z")
        await app.until(app.workspace.store.chat_ids)
        await app.press("escape")
        await app.enter("/fork")
        await app.see("Hi (fork)")


async def test_settings_and_presets_reach_the_model(start, server, home):
    async with start() as app:
        await app.enter("/set temperature hot")
        await app.see("temperature cannot be 'hot'.")
        await app.press("ctrl+c")
        for command in ("/system Be brief.", "/set temperature 0.25", "/preset save brief", "/new"):
            await app.enter(command)
        await app.enter("/preset brief")
        await app.enter("/background off")
        await app.say("Hi")
        assert server.last_prompt[0] == ("system", "Be brief.")
        assert server.requests[-1]["temperature"] == 0.25
        assert load_config(home).presets["brief"].temperature == 0.25
        assert not load_config(home).cache.background


async def test_an_export_can_be_imported_again(start, tmp_path):
    path = tmp_path / "my chat.json"
    async with start() as app:
        await app.say("Hi")
        await app.say(f"/export {path}")
        await app.enter("/delete")
        await app.say(f"/import {path}")
        await app.see("Imported 1 chat.")
        assert app.path == ["Hi", "Reply 1."]


async def test_an_import_is_undone_while_its_chat_is_on_screen(start, tmp_path):
    (path := tmp_path / "chat.json").write_text('[{"role": "user", "content": "Imported"}]')
    async with start() as app:
        await app.say("Hi")
        await app.say(f"/import {path}")
        await app.see("/undo import takes it back.")
        await app.enter("/undo import")
        await app.until(lambda: app.app.screen is not app.screen)
        await app.press("enter")
        await app.see("Deleted 1 chat.")
        assert app.path == []
        assert [chat.title for chat in app.workspace.store.list_chats()] == ["Hi"]


async def test_a_failure_stays_on_screen_and_the_message_can_be_retried(start, server):
    server.refuse(400, "no [/such] thing")
    async with start() as app:
        await app.say("Hi")
        await app.see("no [/such] thing", "/retry")
        await app.say("/retry")
        assert app.path == ["Hi", "Reply 2."] and "such" not in app.text


async def test_on_the_real_engine_it_continues_and_makes_room(home):
    flags = ChatSettings(model=str(tiny_model("dense")), ctx_size=512, max_tokens=4)
    async with running_app(home, flags) as app:
        await app.say("one two three " * 8)
        await app.see("● saved")
        await app.see("cut off at the length limit · /continue")
        start = app.path[-1]
        await app.say("/continue")
        await app.see("‹ 2/2 ›", "● saved")
        assert app.path[-1].startswith(start) and app.path[-1] != start

        await app.enter("/model missing.gguf")
        await app.see("Going on with the model from before.", "● saved")
        assert load_config(home).chat.model is None

        while app.app.screen is app.screen:
            await app.say("one two three " * 8)
        await app.see("The context is full", "older turns · ")
        await app.press("2")
        await app.rest()
        await app.see("Kept the latest turns.")
        roles = [message.role for message in app.chat.conversation.path()]
        assert roles[-3:] == ["summary", "user", "assistant"]

        await app.say("/new")
        await app.enter(f"/model {flags.model}")
        await app.see("This chat and new chats now use")
        assert load_config(home).chat.model == flags.model


async def test_the_model_screen_offers_the_servers_models(home):
    listed = answer(200, {"data": [{"id": name} for name in ("small", "large.gguf", "other")]})
    with HostedServer(models=listed) as server:
        async with running_app(home, ChatSettings(url=server.url)) as app:
            await app.enter("/model")
            await app.see("On the server", "small", "large.gguf", "other")
            await app.press("down", "enter")
            await app.until(lambda: app.chat.conversation.settings.model)
            await app.say("Hi")
    assert server.bodies[-1]["model"] == "large.gguf"


async def test_a_model_that_the_server_does_not_list_is_refused(
    start, server, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "scripted").mkdir()
    async with start() as app:
        await app.say("Hi")
        await app.say("/retry 3")
        await app.see('no model named "3"', "It has scripted.")
        await app.say("/model 4")
        await app.see('no model named "4"')
        await app.say("/model scripted")
        await app.until(lambda: app.chat.conversation.settings.model == "scripted")
    assert len(server.requests) == 1
