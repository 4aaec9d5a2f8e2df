"""Files that change after they were attached, through the Python API and `ask`."""

import json
import os
import random
import shutil
import subprocess
import time
from pathlib import Path

import PIL.Image
import pytest

from kvchat.sessions import ChatSettings, Workspace
from kvchat.sessions.attachments import changes, origins
from kvchat.sessions.attachments.diffs import unified_diff
from kvchat.sessions.chat.file_versions import latest_versions
from kvchat.sessions.conversation.histories import prompt_text
from tests.support.documents import paragraph, word_file, write_files
from tests.support.faulty import needs_posix
from tests.support.in_process import run
from tests.support.scripted import ScriptedServer

LONG = "".join(f"line {number}\n" for number in range(1, 101))
EDITED = LONG.replace("line 50\n", "fifty\n")
TOKEN = "ghp_" + "a1B2c3" * 6


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    files = {"src/a.py": LONG, "src/b.py": "b = 1\n", "src/c.py": LONG, ".env": "K=1\n"}
    monkeypatch.chdir(folder := write_files(tmp_path / "here", files))
    return folder


@pytest.fixture
def chat(workspace):
    chat = workspace.new_chat()
    chat.post("Why?", ["src"])
    return chat


def kinds(holder):
    return {each.name: each.change for each in holder.attachments}


def test_attaching_again_sends_a_diff_a_short_file_a_deletion_and_a_new_file(chat, here):
    write_files(here, {"src/a.py": EDITED, "src/b.py": "b = 2\n", "src/new.py": "new\n"})
    (here / "src/c.py").unlink()
    changed = {"src/a.py": "diff", "src/b.py": "replacement", "src/c.py": "deletion"}
    assert kinds(chat.changed_files()) == changed
    # This wording is part of stored chats' prompts.
    assert prompt_text("", chat.post("Now?", ["src"]).attachments) == (
        "src/a.py has changed. In this diff, - marks removed lines and + marks added lines.\n"
        '<diff name="src/a.py">\n@@ -47,7 +47,7 @@\n line 47\n line 48\n line 49\n'
        "-line 50\n+fifty\n line 51\n line 52\n line 53\n</diff>\n\n"
        "src/b.py has changed. This version replaces the earlier one.\n"
        '<file name="src/b.py">\nb = 2\n\n</file>\n\n'
        '<file name="src/new.py">\nnew\n\n</file>\n\n'
        "src/c.py has been deleted or moved. Its earlier text no longer applies."
    )
    assert [each.text for each in latest_versions(chat.path())] == [EDITED, "b = 2\n", "new\n"]
    assert not chat.changed_files().attachments and not chat.post("And?", ["src"]).attachments


def test_each_branch_and_fork_knows_its_version_and_a_new_chat_gets_whole_files(chat, here, home):
    first = chat.leaf
    write_files(here, {"src/a.py": EDITED})
    second = chat.post("Now?", chat.changed_files().attachments)
    write_files(here, {"src/a.py": EDITED + "end\n"})
    forks = [chat.fork(each.id).chat.id for each in (first, second)]
    with Workspace(home) as restarted:
        diffs = [restarted.open_chat(each).changed_files().attachments[0].text for each in forks]
        assert ["+fifty" in each for each in diffs] == [True, False]
        assert restarted.new_chat().post("", ["src"]).attachments[0].text == EDITED + "end\n"
        assert restarted.new_chat().post("", second.attachments).attachments[0].text == EDITED
    assert "+fifty" in chat.post("Or?", ["src"], after=first.id).attachments[0].text


def test_a_file_is_read_once_for_each_write_even_if_size_and_time_stay(chat, here, monkeypatch):
    read, read_parts = [], changes.read_parts
    monkeypatch.setattr(
        changes, "read_parts", lambda path, *a, **k: read.append(path) or read_parts(path, *a, **k)
    )
    assert not chat.changed_files().attachments and not read
    path = here / "src/b.py"
    before = path.stat()
    for text in ("b = 2\n", "b = 3\n"):
        path.write_text(text)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert [chat.changed_files().attachments[0].text for _ in range(2)] == [text, text]
    assert read == [path, path]


def test_on_a_disk_that_stores_whole_seconds_a_fresh_stamp_is_not_trusted(here):
    path, second = here / "src/b.py", int(time.time())
    os.utime(path, (second, second))
    assert origins.stamp_before_reading(path) != origins.stamp_of(path.stat())


@needs_posix
def test_secrets_ignored_files_and_links_are_held_back_until_named_again(chat, here):
    write_files(here, {"notes.md": "n", "other.md": "o", "../outside": "private"})
    chat.post("And?", [".env", "notes.md", "other.md"])
    write_files(here, {".env": "K=2\n", "notes.md": TOKEN, "src/a.py": LONG + TOKEN})
    write_files(here, {".gitignore": "b.py\n", "src/b.py": "b = 2\n"})
    for name in ("src/c.py", "other.md"):
        (here / name).unlink()
        (here / name).symlink_to(here.parent / "outside")
    found = chat.changed_files()
    assert not found.attachments
    assert dict(found.held_back) == {
        **dict.fromkeys(["src/a.py", ".env", "notes.md"], "likely secret"),
        **{"src/b.py": "ignored", "src/c.py": "link", "other.md": "link"},
    }
    assert [source.path.name for source in chat.files.sources(chat.leaf.id)] == ["src"]
    assert kinds(chat.post("Now?", [".env"])) == {".env": "replacement"}


def test_a_moved_working_folder_is_followed_and_another_project_is_not(chat, here, monkeypatch):
    monkeypatch.chdir(write_files(here.with_name("other"), {"src/a.py": "unrelated"}))
    moved = here.rename(here.with_name("moved"))
    found = chat.changed_files()
    assert not found.attachments and len(found.held_back) == 3
    monkeypatch.chdir(moved)
    write_files(moved, {"src/a.py": EDITED})
    assert kinds(chat.changed_files()) == {"src/a.py": "diff"}
    assert kinds(chat.post("Now?", ["src"])) == {"src/a.py": "diff"}
    assert chat.changed_files() == changes.FileChanges()
    assert len(latest_versions(chat.path())) == 3


def test_another_file_of_the_same_name_is_told_apart(chat, here, monkeypatch):
    monkeypatch.chdir(write_files(here.with_name("other"), {"src/a.py": EDITED}))
    assert kinds(chat.post("And?", ["src"])) == {"other/src/a.py": None}


def test_line_ends_encodings_ranges_documents_and_images(workspace, here):
    def save(text, height):
        Path("dos.txt").write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
        Path("src/a.py").write_text(text)
        Path("plan.docx").write_bytes(word_file("".join(map(paragraph, text.splitlines()))))
        PIL.Image.new("RGB", (400, height)).save("page.png")

    save(LONG, 4000)
    chat = workspace.new_chat()
    sources = ["dos.txt", "src/a.py:20-90", "plan.docx", "page.png"]
    assert len(chat.post("Why?", sources).attachments) > 4
    assert not chat.post("Same?", ["page.png"]).attachments
    save(EDITED, 100)
    dos, lines, plan, image = chat.post("Now?", chat.changed_files().attachments).attachments
    assert dos.text == lines.text == unified_diff(LONG, EDITED) and "+fifty" in plan.text
    assert (image.change, image.image.height) == ("replacement", 100)
    assert len(latest_versions(chat.path())) == 4
    Path("dos.txt").write_text(EDITED, newline="")
    assert [each.text for each in chat.changed_files().attachments] == [
        "No text changed. The line ends are now LF."
    ]


@pytest.mark.skipif(not shutil.which("patch"), reason="patch is not installed")
def test_patch_turns_the_old_text_into_the_new(here):
    draw, diffs, wanted = random.Random(1), [], {}
    for number in range(60):
        old = draw.choices(["a", "", "-- x", "@@ 1", "\f", "long " * 40], k=draw.randint(1, 40))
        new = [each if draw.random() < 0.9 else draw.choice(["+", "b\nc"]) for each in old]
        old, new = ("\n".join(each) + draw.choice(["\n", "z"]) for each in (old, [*new, "new"]))
        write_files(here, {f"f{number}": old})
        diffs.append(f"--- f{number}\n+++ f{number}\n{unified_diff(old, new)}\n")
        wanted[f"f{number}"] = new
    said = subprocess.run(["patch", "-F0"], input="".join(diffs), text=True, capture_output=True)
    assert said.returncode == 0 and "offset" not in said.stdout, said.stdout
    assert {name: Path(name).read_text() for name in wanted} == wanted


def test_exports_hold_no_path_and_an_import_reads_no_file(chat, workspace, here, tmp_path):
    write_files(here, {"src/a.py": EDITED})
    chat.post("Now?", [here / "src"])
    out = tmp_path / "out"
    for kind in ("markdown", "html", "openai", "json"):
        workspace.export_file([chat.chat.id], kind, out)
        assert tmp_path.name not in out.read_text()
    document = json.loads(out.read_text())
    document["messages"][0]["attachments"][1]["origin"] = {"base": str(here), "path": "src/c.py"}
    out.write_text(json.dumps(document))
    with Workspace(tmp_path / "elsewhere") as other:
        imported = other.open_chat(other.import_files([out]).chat_ids[0])
        write_files(here, {"src/a.py": "later"})
        assert imported.changed_files() == changes.FileChanges()
        assert imported.history(imported.leaf.id).messages == chat.history(chat.leaf.id).messages
        assert latest_versions(imported.path())[0].text == EDITED
        again = imported.post("Now?", ["src/a.py", "src/b.py"])
        assert kinds(again) == {"src/a.py": "replacement", "src/b.py": None}
        assert len(latest_versions(imported.path())) == 3


def test_after_shortening_a_carried_file_gets_diffs_and_a_dropped_one_goes_whole(workspace, here):
    write_files(here, {"large.txt": LONG * 100})
    sources = ["large.txt", "src/a.py"]
    with ScriptedServer() as server:
        chat = workspace.new_chat(ChatSettings(url=server.url))
        chat.send("Why?", sources)
        write_files(here, {"src/a.py": EDITED})
        chat.send("And?", sources)
        chat.keep_latest()
    (carried,) = (file for each in chat.context_path() for file in each.attachments)
    assert (carried.text, carried.change) == (EDITED, None)
    write_files(here, {"src/a.py": EDITED + "end\n", "large.txt": LONG * 100 + "end\n"})
    assert kinds(chat.changed_files()) == {"src/a.py": "diff"}
    message = chat.post("Now?", sources)
    assert kinds(message) == {"large.txt": None, "src/a.py": "diff"}
    assert "fifty" not in message.attachments[1].text


def test_ask_names_changed_files_and_sends_them_only_when_attached_again(home, here):
    with ScriptedServer() as server:
        run("ask", "--url", server.url, "--attach", "src", "Why?")
        write_files(here, {"src/a.py": EDITED})
        said = run("ask", "-c", "And?").stderr
        assert "Changed since the model saw them: src/a.py." in said
        assert server.last_prompt[-1][1] == "And?"
        said = run("ask", "-c", "--attach", "src/a.py", "src/b.py", "Now what?").stderr
        assert "Changed since" not in said and "only the changes, in 1 file" in said
        assert "+fifty" in server.last_prompt[-1][1] and "b = 1" not in server.last_prompt[-1][1]


def test_ask_can_tell_of_files_that_were_emptied_or_deleted_however_they_were_attached(home, here):
    write_files(here, {"alone.md": "a", "blank.md": "b", "old/x.py": "x"})
    sources = [f"--attach={each}" for each in ("src", "alone.md", "blank.md", "old")]
    with ScriptedServer() as server:
        run("ask", "--url", server.url, *sources, "Why?")
        write_files(here, {"src/b.py": "", "blank.md": "\n"})
        (here / "alone.md").unlink()
        shutil.rmtree(here / "old")
        assert "Changed" not in run("ask", "-c", *sources, "Now what?").stderr
        sent = server.last_prompt[-1][1]
    for name in ("src/b.py", "blank.md"):
        assert f'<file name="{name}">\n\n</file>' in sent
    assert "alone.md has been deleted" in sent and "old/x.py has been deleted" in sent


def test_a_file_that_comes_back_after_its_deletion_is_named_until_attached_again(chat, here):
    (here / "src/c.py").unlink()
    assert kinds(chat.post("Now?", ["src"])) == {"src/c.py": "deletion"}
    assert chat.changed_files() == changes.FileChanges()
    write_files(here, {"src/c.py": LONG})
    assert chat.changed_files() == changes.FileChanges((), (("src/c.py", "restored"),))
    assert kinds(chat.post("And?", ["src"])) == {"src/c.py": None}
    assert chat.changed_files() == changes.FileChanges()
