"""Changed files: what the next message reads, and what looking for changes costs the app."""

import asyncio
import sys
import time
from contextlib import chdir
from statistics import median

from kvchat.backend.engine.state import stop_engine
from kvchat.sessions.conversation.editing import new_message
from kvchat.sessions.settings.chat_settings import ChatSettings
from kvchat.sessions.workspace import Workspace
from tests.bench.harness import fresh_home, ms, question
from tests.bench.report import at_most
from tests.support.chats import words
from tests.support.cli import run_json, tiny_flags
from tests.support.documents import write_files
from tests.support.driver import running_app
from tests.support.scripted import ScriptedServer

FILES, KEYS = 2000, 60


def run():
    with fresh_home() as home, chdir(write_files(home.data / "work", {"empty": ""})):
        yield one_changed_line(home, home.data / "work")
    with fresh_home() as home, ScriptedServer() as server:
        yield from many_files(home, ChatSettings(url=server.url))


def lines_of(number, count):
    return [words(8, number * 100 + line) + "\n" for line in range(count)]


def one_changed_line(home, folder):
    files = {f"notes/file{n}.txt": lines_of(n, 40) for n in range(10)}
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
    folder = write_files(home.data / "many", files)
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
    idle, looking, looks = asyncio.run(type_keys(home, settings, chat.chat.id))
    unchanged = len(set(opened) - {str(changed)})
    what = "Unchanged files read while looking for changes among 2,000, after a restart"
    yield at_most(what, unchanged, 0, f"{looks} looks read {len(set(opened))} file in all")
    what = "Time to show a key while looking for changes among 2,000 files, against between looks"
    detail = f"{ms(median(looking))} against {ms(median(idle))}; {ms(max(looking))} at worst"
    yield at_most(what, median(looking) / median(idle), 1.5, detail)


async def type_keys(home, settings, chat_id):
    """Seconds for each key that is typed between looks, and for each typed as a look starts."""
    async with running_app(home, settings, chat_id) as app:
        await app.see("1 file changed")
        composer, times = app.screen.controller.composer, ([], [])
        watcher = composer.changed_files
        for number in range(KEYS):
            await app.until(lambda: not watcher.is_looking)
            began = time.monotonic()
            if number % 2:
                watcher.look(app.chat, (), at_once=True)
            await app.press("x")
            times[number % 2].append(time.monotonic() - began)
        return *times, len(times[1])
