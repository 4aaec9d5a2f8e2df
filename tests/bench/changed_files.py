"""Changed files: what the next message reads, and what looking for changes costs the app."""

import asyncio
import sys
import time
from contextlib import chdir
from statistics import median
from unittest.mock import patch

from textual.events import Key

from kvchat.backend.engine.state import stop_engine
from kvchat.sessions.conversation.editing import new_message
from kvchat.sessions.settings.chat_settings import ChatSettings
from kvchat.sessions.workspace import Workspace
from kvchat.tui.cli.start_app import _SWITCH_SECONDS
from tests.bench.harness import fresh_home, ms, question
from tests.bench.report import at_most
from tests.support.chats import words
from tests.support.cli import run_json, tiny_flags
from tests.support.documents import write_files
from tests.support.driver import running_app
from tests.support.scripted import ScriptedServer

FILES, KEYS = 2000, 200


def run():
    with fresh_home() as home, chdir(write_files(home.data / "work", {"empty": ""})):
        yield one_changed_line(home, home.data / "work")
    with fresh_home() as home, ScriptedServer() as server:
        yield from many_files(home, ChatSettings(url=server.url))


def lines_of(number, count):
    return [words(8, number * 100 + line) + "\n" for line in range(count)]


def one_changed_line(home, folder):
    files = {f"notes/file{n}.txt": lines_of(n, 30) for n in range(10)}
    write_files(folder, {name: "".join(lines) for name, lines in files.items()})
    first = run_json("ask", "--attach", "notes", question(1), *tiny_flags())
    (lines := files["notes/file2.txt"])[20] = words(8, 9999) + "\n"
    write_files(folder, {"notes/file2.txt": "".join(lines)})
    stop_engine(home)
    second = run_json("ask", "-c", "--attach", "notes", question(2))
    read = second["prompt_tokens"] - second["reused_tokens"]
    what = "Tokens read after one line of an attached folder changes, after a restart, hybrid"
    return at_most(what, read, 200, f"{first['prompt_tokens']:,} at first")


def many_files(home, settings):
    files = {f"part{n // 20}/file{n}.txt": "".join(lines_of(n, 3)) for n in range(FILES)}
    folder = write_files(home.data / "many", files).resolve()
    with Workspace(home) as workspace:
        chat = workspace.new_chat(settings)
        # No context holds these files, so the reply is written by hand.
        chat.add([new_message(chat.post("Why?", [folder]).id, "assistant", "Because.")])
    changed = write_files(folder, {"part0/file7.txt": "changed"}) / "part0/file7.txt"
    opened = []

    def audit(event, arguments):
        if event == "open" and str(arguments[0]).startswith(str(folder / "part")):
            opened.append(str(arguments[0]))

    sys.addaudithook(audit)
    usual_interval = sys.getswitchinterval()
    # Threads take turns as they do in a real launch.
    sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        idle, looking, unasked = asyncio.run(type_keys(home, settings, chat.chat.id))
    finally:
        sys.setswitchinterval(usual_interval)
    assert str(changed) in opened, "The hook must see the files that kvchat reads."
    unchanged = len(set(opened) - {str(changed)})
    what = "Unchanged files read while looking for changes among 2,000, after a restart"
    yield at_most(what, unchanged, 0, f"{len(looking)} looks read {len(set(opened))} file in all")
    what = "Looks that start during 5 s of typing"
    yield at_most(what, unasked, 0, "one is otherwise due each second")
    what = "Time to show a key that is typed just as a look starts, against between looks"
    detail = f"{ms(median(looking))} against {ms(median(idle))}; {ms(max(looking))} at worst"
    yield at_most(what, median(looking) / median(idle), 1.5, detail)


async def type_keys(home, settings, chat_id):
    """Seconds for each key that is typed between looks, and for each typed as a look starts.

    Also returns how many looks the app started by itself during steady typing.
    """
    async with running_app(home, settings, chat_id) as app:
        await app.see("1 file changed")
        composer, times = app.screen.controller.composer, ([], [])
        watcher = composer.changed_files
        for number in range(KEYS):
            await app.until(lambda: not watcher.is_looking)
            began = time.monotonic()
            if number % 2:
                watcher.look(app.chat, (), at_once=True)
            await show_key(app)
            times[number % 2].append(time.monotonic() - began)
        await app.until(lambda: not watcher.is_looking)
        with patch.object(watcher, "_find", wraps=watcher._find) as find:
            for _ in range(50):
                await show_key(app)
                await asyncio.sleep(0.1)
        return *times, find.call_count


async def show_key(app):
    """Pilot's own `press` waits until the process is idle, and so for the whole look."""
    length, drawn = len(app.editor.text), asyncio.Event()
    app.app.post_message(Key("x", "x"))
    while len(app.editor.text) == length:
        await asyncio.sleep(0.001)
    app.editor.call_after_refresh(drawn.set)
    await drawn.wait()
