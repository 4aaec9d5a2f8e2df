"""Changed files, summaries, side questions and dates, where they meet edits, search and exports."""

from dataclasses import replace

import pytest

from kvchat.sessions import Attachment, ChatSettings, Workspace
from kvchat.sessions.attachments.changes import FileChanges
from kvchat.sessions.chat.file_versions import latest_versions
from kvchat.sessions.chat.tree import PREPARED_SUMMARY
from kvchat.sessions.conversation.editing import new_message
from kvchat.sessions.conversation.histories import pinned_tags
from tests.support.documents import write_files
from tests.support.faulty import needs_posix
from tests.support.scripted import ScriptedServer

FIRST = "".join(f"line {number}\n" for number in range(1, 101))
SECOND = FIRST.replace("line 20\n", "twenty\n")
THIRD = SECOND.replace("line 80\n", "eighty\n")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(folder := write_files(tmp_path / "here", {"a.py": FIRST}))
    return folder


@pytest.fixture(scope="module")
def server():
    with ScriptedServer() as running:
        yield running


@pytest.fixture
def chat(workspace, server):
    chat = workspace.new_chat(ChatSettings(url=server.url, ctx_size=4096))
    chat.send("What is this?", ["a.py"])
    return chat


def prepare_summary(chat, text="A digest."):
    """Stores what the background does when the context is nearly full."""
    summary = new_message(chat.leaf.id, "summary", text)
    chat.add([summary := replace(summary, label=PREPARED_SUMMARY)], activate=False)
    return summary


def exported(chat, format, folder):
    chat.workspace.export_file([chat.chat.id], format, out := folder / f"chat.{format}")
    return out


def test_an_edited_summary_keeps_the_files_that_it_carried(chat, server, here):
    chat.send("And?")
    chat.edit_reply(chat.keep_latest().id, "We read a file.")
    chat.send("Go on")
    assert "line 100" in server.last_prompt[0][1]
    write_files(here, {"a.py": SECOND})
    assert [each.change for each in chat.changed_files().attachments] == ["diff"]


def test_a_diff_is_always_from_the_version_that_its_branch_has(chat, here):
    start = chat.leaf.id
    write_files(here, {"a.py": SECOND})
    (to_second,) = chat.post("Now?", ["a.py"]).attachments
    assert chat.post("The same change again", [to_second]).attachments == ()
    write_files(here, {"a.py": THIRD})
    (to_third,) = chat.changed_files().attachments

    (sent,) = chat.post("On an older branch", [to_third], after=start).attachments
    assert "+twenty" in sent.text and "+eighty" in sent.text
    both = chat.post("Both in turn", [to_second, to_third], after=start)
    assert both.attachments == (to_second, to_third)


def test_a_prepared_summary_does_not_make_its_chat_the_latest(chat, workspace):
    other = workspace.new_chat()
    other.post("Hello")
    prepare_summary(chat)
    assert workspace.store.latest() == other.chat.id


def test_a_prepared_summary_does_not_keep_an_import_from_being_undone(chat, tmp_path):
    with Workspace(tmp_path / "elsewhere") as other:
        other.import_files([exported(chat, "json", tmp_path)])
        prepare_summary(other.open_chat(chat.chat.id))
        assert other.undo_import().deleted == [chat.chat.id]


def test_search_finds_a_prepared_summary_only_once_the_chat_goes_on_from_it(chat, workspace):
    summary = prepare_summary(chat)
    assert workspace.store.search("digest") == []
    chat.post("Go on", after=summary.id)
    assert [hit.message_id for hit in workspace.store.search("digest")] == [summary.id]


def test_a_prepared_summary_is_pinned_until_it_is_used_or_a_newer_one_is_ready(chat):
    prepare_summary(chat)
    chat.send("And?")
    newest = prepare_summary(chat)
    assert pinned_tags(chat.tree) == {newest.id}
    assert chat.compact().text == newest.text
    assert pinned_tags(chat.tree) == set()


@needs_posix
@pytest.mark.parametrize("becomes", ["link", "file"])
def test_a_link_that_leads_elsewhere_is_named_until_it_is_attached_again(chat, here, becomes):
    write_files(here, {"one.log": FIRST, "two.log": SECOND})
    (link := here / "latest.log").symlink_to("one.log")
    chat.post("Why?", ["latest.log"])
    assert chat.changed_files() == FileChanges()
    link.unlink()
    if becomes == "link":
        link.symlink_to("two.log")
    else:
        link.write_text(SECOND)
    assert chat.changed_files() == FileChanges(held_back=(("latest.log", "link"),))
    (sent,) = chat.post("Now?", ["latest.log"]).attachments
    assert (sent.name, sent.change) == ("latest.log", "diff")
    assert chat.changed_files() == FileChanges()
    link.write_text(THIRD)
    assert [each.whole_text for each in chat.changed_files().attachments] == [THIRD]


def test_a_page_folds_side_questions_under_their_turn_and_has_no_prepared_summary(chat, tmp_path):
    prepare_summary(chat)
    aside = chat.ask_aside("Which <language>?")
    page = exported(chat, "html", tmp_path).read_text()
    assert "<summary>Side question: Which &lt;language&gt;?</summary>" in page
    assert page.count("<article") == 2 and "digest" not in page
    chat.select(aside.id)
    page = exported(chat, "html", tmp_path).read_text()
    assert page.count("<article") == 4 and "Side question" not in page


def test_every_new_field_survives_an_export_and_an_import(chat, here, tmp_path):
    write_files(here, {"a.py": SECOND})
    chat.configure(date="2030-01-02", thinking_budget=7)
    chat.send("Now?", ["a.py", Attachment("dos.txt", "a\n", line_ends="CRLF")])
    chat.ask_aside("Why?")
    chat.keep_latest()
    chat.send("Go on")
    prepared = prepare_summary(chat)
    with Workspace(tmp_path / "elsewhere") as other:
        other.import_files([exported(chat, "json", tmp_path)])
        imported = other.open_chat(chat.chat.id)
        assert list(imported.tree) == list(chat.tree) and imported.leaf == chat.leaf
        assert imported.chat.settings == replace(chat.chat.settings, url=None)
        assert imported.tree.prepared_summary(imported.leaf.id) == prepared
        assert latest_versions(imported.context_path())[0].text == SECOND


def test_a_temporary_copy_stores_no_side_branch_summary_or_change(chat, workspace, here):
    before = workspace.store.load(chat.chat.id)
    copy = workspace.temporary_chat(chat=chat.chat.id)
    write_files(here, {"a.py": SECOND})
    assert copy.send("Now?", ["a.py"]).status == copy.ask_aside("Why?").status == "done"
    assert len(copy.alternatives(1)) == 1
    copy.keep_latest()
    assert workspace.store.load(chat.chat.id) == before
