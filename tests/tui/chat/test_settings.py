from datetime import date

import pytest

from kvchat.sessions.settings.chat_settings import ChatSettings
from kvchat.sessions.settings.config import load_config
from kvchat.sessions.workspace import Workspace
from tests.support.chats import tiny
from tests.support.driver import running_app
from tests.support.models import tiny_model
from tests.support.screens import messages_from, stored


def write_config(home, text):
    home.config_file.parent.mkdir(parents=True, exist_ok=True)
    home.config_file.write_text(text)


def row(app, name):
    return next(line for line in app.text.splitlines() if f"┃ {name} " in line).split()[2:]


async def test_a_preset_keeps_only_what_the_user_set(start, home):
    write_config(home, 'top_k = 7\nsystem = "From the file."\n')
    async with start() as app:
        await app.enter("/preset save none")
        await app.see("There is nothing to save.")
        await app.press("ctrl+c")
        for command in ("/set temperature 0.25", "/set stop END", "/preset save a"):
            await app.enter(command)
        for command in ("/set date 2020-02-02", "/preset save b"):
            await app.enter(command)
    presets = load_config(home).presets
    assert presets["a"].chosen() == {"temperature": 0.25, "stop": ("END",)}
    assert presets["b"].date == "2020-02-02"


async def test_what_is_in_force_is_on_screen(start, home):
    write_config(home, 'top_k = 7\n[presets.brief]\nsystem = "Be brief."\nthinking = false\n')
    async with start() as app:
        await app.say("Hi " * 30)
        await app.enter("/preset brief")
        await app.see("scripted · preset brief · system · thinking off", "│ Be brief.")
        await app.enter("/system Be long.")
        await app.see("scripted · system · thinking off", "│ Be long.")
        await app.enter('/set stop "\\nUser:"')
        await app.enter("/set")
        await app.see("frequency_penalty")
        assert row(app, "top_k") == ["7", "config"]
        assert row(app, "stop") == ['"\\nUser:"', "this", "chat"]
        assert row(app, "date") == [date.today().isoformat(), "default"]
        await app.say("More")
        await app.enter("/set")
        await app.until(lambda: "top_k" in app.chat.notes[-1][1].text)


async def test_only_a_noticeable_re_read_is_asked_about(start):
    async with start() as app:
        await app.say("Hi")
        await app.enter("/system One.")
        assert app.chat.conversation.settings.system == "One."
        await app.say("word " * 900)
        await app.enter("/system Two.")
        await app.see("must re-read")
        assert app.chat.conversation.settings.system == "One."


async def test_the_counts_can_be_hidden_for_good(start, home):
    async with start() as app:
        await app.say("Hi")
        await app.see("Reply 1.\n\n   100 in the prompt · ")
        await app.enter("/counts")
        await app.until(lambda: "in the prompt" not in app.text)
    assert not load_config(home).ui.counts


async def test_another_model_answers_once_and_is_named(home):
    """No model is chosen here, so the chat goes by the last file that it used."""
    first, other = tiny_model("dense"), tiny_model("hybrid")
    with Workspace(home) as workspace:
        chat = workspace.new_chat(tiny("dense"))
        chat.send("the dog")
        chat.configure(model=None)
    async with running_app(home, ChatSettings(), chat.chat.id, size=(100, 30)) as app:
        await app.until(lambda: app.app.screen is not app.screen)
        await app.press("escape")
        await app.see("● saved")
        await app.say(f"/retry {other}")
        conversation = app.chat.conversation
        assert conversation.leaf.run.model == other.stem
        await app.see(f"reply · {other.stem}", "‹ 2/2 ›")
        await app.until(lambda: app.chat.engine.model == first.stem)
        assert app.chat.meter.counts is None
        await app.say("the cat")
        await app.see(f"reply · {first.stem}")
        assert conversation.leaf.run.model == first.stem
        assert conversation.settings.model is None and load_config(home).chat.model is None
        await app.enter("/set top_k")
        await app.until(lambda: "┃ top_k" in app.text)
        assert row(app, "top_k") == ["40", "engine"]


@pytest.mark.parametrize(("turns", "suggested"), [(8, "Summarise"), (300, "Keep only")])
async def test_the_overflow_dialog_does_not_suggest_a_long_job(home, server, turns, suggested):
    lines = [
        f"m{n} {f'm{n - 1}' if n else '-'} {('you', 'ai')[n % 2]} {'word ' * 200}"
        for n in range(2 * turns)
    ]
    with Workspace(home) as workspace:
        chat_id = stored(workspace, messages_from("\n".join(lines)))
    async with running_app(home, ChatSettings(url=server.url, ctx_size=2048), chat_id) as app:
        await app.say("And so?")
        await app.see("The context is full", "›")
        await app.until(lambda: app.text.count("tokens of work") == 2)
        assert suggested in next(line for line in app.text.splitlines() if "› " in line)


async def test_think_takes_an_effort_and_off_beats_it(start, server):
    async with start() as app:
        for command in ("/think high", "Hi", "/think", "Again"):
            await app.say(command)
    assert [request["reasoning_effort"] for request in server.requests] == ["high", "none"]
