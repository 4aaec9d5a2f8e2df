"""The user's own prompts, /write and `ask --extract`."""

import codecs

import pytest

from kvchat.backend.errors import KvchatError
from kvchat.sessions.file_writes import plan_write
from kvchat.sessions.markup.code_blocks import find_code_blocks
from tests.support.in_process import run, run_json


@pytest.fixture
def prompts(home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := home.config / "prompts").mkdir(parents=True)
    return folder


@pytest.mark.parametrize(
    ("saved", "words", "sent"),
    [
        (b"$2 then $1$3: $@ / $ARGUMENTS", ["a", "$1 b"], "$1 b then a: a $1 b / a $1 b"),
        (b"To $1: $2", ['"old Norse" don\'t stop'], "To old Norse: don't\n\nstop"),
        (b"@$1 @$2 @$3", ['@a.py @"b c.py" "d e.py"'], '@a.py @"b c.py" @"d e.py"'),
        (b"Costs $100 or $5.50, \\$1", ["now"], "Costs $100 or $5.50, $1\n\nnow"),
        (b"\xef\xbb\xbf---\r\ndescription: Hi\r\n---\r\n\r\nA\r\n$1\r\n", ["b"], "A\nb"),
        ("---\ntags:\n  - a\n---\nGrüß $1\n".encode("utf-16"), ["b"], "Grüß b"),
        (b"---\nNot front matter\n---\nText", [], "---\nNot front matter\n---\nText"),
    ],
)
def test_ask_expands_a_prompt(prompts, server, saved, words, sent):
    (prompts / "My Own.md").write_bytes(saved)
    run("ask", "--url", server.url, "--no-save", "--prompt", "my-own", *words)
    assert server.last_prompt[-1] == ("user", sent)


def test_a_prompt_comes_only_from_the_config_folder(prompts, server, tmp_path):
    (tmp_path / "prompts").mkdir()
    for path in (tmp_path / "prompts" / "other.md", prompts.parent / "other.md"):
        path.write_text("Not this.")
    for name in ("other", "../other", tmp_path / "prompts" / "other"):
        assert "no prompt" in run("ask", "--url", server.url, "--prompt", name, status=1).stderr


async def test_a_prompt_is_completed_and_its_expansion_runs_nothing(
    prompts, start, server, tmp_path
):
    (prompts / "say-2.md").write_text("---\ndescription: Repeats it\n---\n$ARGUMENTS")
    (prompts / "pin.md").write_text("A command keeps its name.")
    async with start() as app:
        await app.press(*"/sa")
        await app.see("/say-2 ARGUMENTS", "Repeats it")
        app.editor.put("")
        for text in ("!touch made", "/delete", "//x"):
            await app.say(f"/say-2 {text}")
            assert server.last_prompt[-1] == ("user", text)
        await app.press(*"/pin")
        await app.see("Your prompt needs another name")
        await app.press("enter")
        await app.until(lambda: app.chat.conversation.chat.pinned)
        assert len(server.requests) == 3 and not (tmp_path / "made").exists()


def test_extract_prints_the_first_block_or_says_that_there_is_none(server):
    ask = ("ask", "--url", server.url, "--no-save", "--extract", "Code?")
    for _ in range(2):
        server.say("Here:\n\n1. Run\n   ````md\n   ```\n   \tx\n   ````\n\n```\nsecond\n```")
    assert run(*ask).stdout == run_json(*ask)["code"] == "```\n\tx\n"
    server.say("No code.")
    result = run(*ask, status=3)
    assert result.stdout == "" and "No code." in result.stderr


README = "# A\n```sh\nmake\n```\nThen:\n```py\nrun()\n```\nEnd\n"


@pytest.mark.parametrize(
    ("reply", "codes"),
    [
        (f"```markdown\n{README}```\nAnd:\n```\nlast\n```", [README, "last\n"]),
        (f"```md\n{README}```\n```\n{README}```".replace("\n", "\r\n"), [README, README]),
        (f"~~~\n{README}~~~", [README]),
        ("```a\none\n```\n```\ntwo\n```", ["one\n", "two\n"]),
        ("```a\nopen\n```b\nmore\n```\nText\n```c\nlast\n```", ["open\n```b\nmore\n", "last\n"]),
    ],
)
def test_a_block_keeps_the_blocks_inside_it(reply, codes):
    assert [block.code for block in find_code_blocks(reply)] == codes


def test_a_read_only_file_is_refused_before_its_difference_is_shown(tmp_path):
    (file := tmp_path / "a").write_text("old")
    file.chmod(0o444)
    with pytest.raises(KvchatError, match="read-only"):
        plan_write(file, "new")


async def test_write_shows_the_difference_and_undo_spares_a_later_change(
    prompts, start, server, tmp_path
):
    (file := tmp_path / "run.sh").write_bytes(b"one\r\ntwo\r\n")
    file.chmod(0o751)
    server.say("Save as `new/a.txt`:\n```\nfirst\n```\n```sh\none\nthree\n```")
    async with start() as app:
        await app.say("Code?")
        for content in (b"one\r\ntwo\r\n", b"edited later"):
            await app.enter("/write 2 run.sh")
            await app.see("Change run.sh?", "-two", "+three")
            assert file.read_bytes() == b"one\r\ntwo\r\n"
            await app.press("enter")
            await app.until(lambda: file.read_bytes() == b"one\r\nthree\r\n")
            if content == b"edited later":
                file.write_bytes(content)
            await app.enter("/undo")
            assert file.read_bytes() == content and file.stat().st_mode & 0o777 == 0o751
        await app.see("has changed since /write")
        await app.press("2")
        await app.see("run.sh.orig")
        assert (tmp_path / "run.sh.orig").read_bytes() == b"one\r\ntwo\r\n"
        await app.enter("/write 1")
        await app.see("Write to which file?")
        await app.press("enter")
        await app.see("Create new/a.txt?")
        await app.press("enter")
        await app.see("Wrote new/a.txt")
        await app.enter("/undo")
        assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("mark", "codec"),
    [
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (b"", "cp1252"),
    ],
)
def test_a_written_file_keeps_its_encoding_and_line_ends(tmp_path, mark, codec):
    start = "Le café est déjà très chaud à côté"
    (file := tmp_path / "a").write_bytes(mark + f"{start}\nb\r\nc\r\nend".encode(codec))
    change = plan_write(file, f"{start}\né\nc\nend\n")
    change.apply()
    assert file.read_bytes() == mark + f"{start}\né\r\nc\r\nend".encode(codec)
    if not mark:
        with pytest.raises(KvchatError, match="Windows-1252"):
            plan_write(file, "日本\n")
    file.write_text("Changed while the difference was on the screen.")
    with pytest.raises(KvchatError, match="has changed"):
        change.apply()
