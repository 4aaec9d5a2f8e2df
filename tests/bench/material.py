"""Attachments: a second question about a folder or about each of its files, and many files."""

import json
import time
from statistics import median

from kvchat.backend.engine.state import stop_engine
from kvchat.sessions.attachments.material import attachments_of, read_material
from kvchat.sessions.workspace import Workspace
from tests.bench.harness import fresh_home, ms, question
from tests.bench.report import at_most
from tests.support.chats import FEW, words
from tests.support.cli import run as run_kvchat
from tests.support.cli import run_json, tiny_flags
from tests.support.documents import write_files

REPEATS = 3


def run():
    with fresh_home() as home:
        yield second_question(home)
        yield second_question_about_each(home)
        yield many_files(home)


def folder_of(path, count, length):
    files = {f"part{n // 20}/file{n}.txt": words(length, n) for n in range(count)}
    return write_files(path, files | {".gitignore": "*.log\nbuild/\n"})


def second_question(home):
    folder, flags = folder_of(home.data / "notes", 10, 350), tiny_flags()
    first = run_json("ask", "--attach", folder, question(1), *flags)
    stop_engine(home)
    second = run_json("ask", "--attach", folder, question(2), *flags)
    read = second["prompt_tokens"] - second["reused_tokens"]
    # In a chat with no attachments, so that the template's framing of a question is counted too.
    empty = run_json("ask", question(3), *flags)["chat_id"]
    alone = run_json("ask", "--chat", empty, question(2))["new_tokens"]
    what = "Tokens read beyond a second question about a folder, after a restart, hybrid"
    detail = f"{read} against {alone} for the question alone; {first['prompt_tokens']:,} at first"
    return at_most(what, read - alone, FEW, detail)


def second_question_about_each(home):
    def tokens_read(text):
        result = run_kvchat("ask", "--each", ".", text, "--json", *flags, cwd=folder)
        lines = result.stdout.splitlines()
        return [each["prompt_tokens"] - each["reused_tokens"] for each in map(json.loads, lines)]

    # The lengths differ, and the first files are too short for a checkpoint in a chat.
    files = {f"{n:02}": words(1 + n * n * 2, 100 + n) for n in range(20)}
    folder, flags = write_files(home.data / "pile", files), tiny_flags(max_tokens=2)
    first = tokens_read(question(4))
    stop_engine(home)
    second = tokens_read(question(5))
    alone = run_json("ask", question(5), "--no-save", *flags)
    alone = alone["prompt_tokens"] - alone["reused_tokens"]
    what = "Most tokens read for a file beyond a second `--each` question, after a restart, hybrid"
    detail = f"{max(second)} against {alone} in an empty chat; {len(second)} files took "
    return at_most(
        what, max(second) - alone, FEW, f"{detail}{sum(second):,}, and {sum(first):,} at first"
    )


def many_files(home):
    def seconds(folder):
        began = time.process_time()
        workspace.new_chat().post("Why?", attachments_of([read_material(folder)]))
        return time.process_time() - began

    folders = [folder_of(home.data / str(count), count, 200) for count in (200, 2000)]
    with Workspace(home) as workspace:
        seconds(folders[0])
        few, many = (median(seconds(each) for _ in range(REPEATS)) for each in folders)
    what = "CPU time to attach and store 2,000 files, against 200"
    return at_most(what, many / few, 12, f"{ms(many)} against {ms(few)}")
