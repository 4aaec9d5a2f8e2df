"""Folders, globs, line ranges, documents, addresses and command output."""

import os
import shutil
import subprocess
import threading

import psutil
import pytest

from kvchat.backend.cancel import Cancel
from kvchat.backend.errors import Cancelled
from kvchat.sessions.attachments import documents, material, web
from kvchat.sessions.attachments.material import attachments_of, read_material
from kvchat.sessions.attachments.shell import run_command
from kvchat.sessions.errors import InputError
from tests.support.documents import epub, paragraph, word_file, write_files
from tests.support.faulty import RawServer, needs_posix, response

PAGE = (
    "<!doctype html><title>Tides</title><style>p {color: red}</style><script>track()</script>"
    "<nav><a href='/'>Home</a></nav><!-- built --><h1>Café hours</h1><p>Low at <b>6</b>, see "
    "<a href='/long/link'>the_chart</a>.<img src='data:image/png;base64,AAAA'></p>"
)
PAGE_TEXT = "Tides\n\n# Café hours\n\nLow at **6**, see the_chart."


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    (folder := tmp_path / "here").mkdir()
    monkeypatch.chdir(folder)
    return folder


def names(*sources):
    return [each.name for each in attachments_of(map(read_material, sources))]


def text_of(source):
    (attachment,) = read_material(source).attachments
    return attachment.text


def test_a_folder_keeps_paths_in_order_and_says_what_it_left_out(here):
    key = "-----BEGIN " + "PRIVATE KEY-----\nMIIEvQIBADANBgkq"
    files = {"b/__init__.py": "b", "a/__init__.py": "a", "z.md": "z", ".env.example": "KEY="}
    files |= {".gitignore": "*.log\r\nbuild/\r\n", "x.log": "x", "build/out": "o", "nil": ""}
    files |= {".env": "K=1", "id_rsa": "k", "a/conf.json": key, "app": bytes(range(256)) * 99}
    write_files(here / "p", files | {".git/config": "c", "node_modules/m/i.js": "m"})
    read = read_material("p")
    kept = [".env.example", ".gitignore", "a/__init__.py", "b/__init__.py", "z.md"]
    assert [each.name for each in read.attachments] == [f"p/{name}" for name in kept]
    assert read.left_out_summary == (
        "3 likely secret (p/.env, p/a/conf.json, p/id_rsa), 1 binary (p/app), "
        "3 ignored (p/build/, p/node_modules/, p/x.log), 1 empty (p/nil)"
    )
    assert read_material("./p/").attachments == read_material(here / "p").attachments
    assert names("p/.env", "p/build") == ["p/.env", "p/build/out"]


@pytest.mark.skipif(not shutil.which("git"), reason="needs git to compare with")
def test_a_folder_within_a_repository_is_what_git_sees(here, monkeypatch):
    rules = "*.log\n!keep.log\n/src/gen\n**/tmp/*\n!**/tmp/a\ncache/\n!cache/x\n\\#*\n!\nsp \n"
    rules += "all/\n!all/**\nsome/**\n!some/a\n"
    paths = [
        "all/a",
        "some/a",
        "some/b",
        "a.log",
        "keep.log",
        "gen/a",
        "sub/gen/a",
        "tmp/a",
        "tmp/b",
        "cache/x",
        "sub/b.log",
        "sub/c",
        "#x",
        "sp",
        "own",
    ]
    write_files(here, {".gitignore": rules, "src/sub/.gitignore": "!b.log\nc"})
    write_files(here / "src", dict.fromkeys(paths, "text"))
    subprocess.run(["git", "init", "-q"], check=True)
    write_files(here, {".git/info/exclude": "own"})
    monkeypatch.chdir("src")
    listed = subprocess.check_output(["git", "ls-files", "-o", "--exclude-standard"], text=True)
    assert sorted(names(".")) == sorted(listed.split()) and "sub/b.log" in listed


@needs_posix
def test_a_link_never_brings_in_what_is_outside_or_secret(here, tmp_path):
    write_files(tmp_path, {"outside": "private", "here/p/a": "a", "here/p/.env": "K=1"})
    for name, target in {"b": "a", "loop": ".", "out": "../../outside", "s": ".env"}.items():
        (here / "p" / name).symlink_to(target)
    os.mkfifo(here / "p/pipe")
    assert names("p") == ["p/a", "p/b"]


def test_globs_and_names_that_would_be_the_same(here, tmp_path):
    paths = ["s/a.py", "s/b.txt", "s/d/c.py", "t.py", "[id].js", "i.js"]
    write_files(here, dict.fromkeys(paths, "x"))
    assert names("s/*.py") == ["s/a.py"] and names("s/?.*") == ["s/a.py", "s/b.txt"]
    assert names("**/*.py", "t.py") == ["s/a.py", "s/d/c.py", "t.py"]
    assert names("[id].js") == ["[id].js"] and names("[ix].js") == ["i.js"]
    write_files(tmp_path, {"a/__init__.py": "a", "b/__init__.py": "b", "b/n.txt": "n"})
    outside = [tmp_path / name for name in ("a/__init__.py", "b/__init__.py", "b/n.txt")]
    assert names(*outside) == ["a/__init__.py", "b/__init__.py", "n.txt"]


def test_line_ranges(here):
    write_files(here, {"f": "1\r\n2\f\r\n3\r\n4\r\n", "p.html": "<p>a</p>\n<p>b</p>", "g:2": "own"})
    wanted = {"f:2-3": "2\f\n3", "f:3": "3", "f:3-": "3\n4", "f:4-99": "4", "p.html:2-": "<p>b</p>"}
    assert {source: text_of(source) for source in wanted} == wanted
    assert names("f:1-2", "f:3-4", "f") == ["f:1-2", "f:3-4", "f"] and text_of("g:2") == "own"


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        *((f"p/a:{lines}", "has no lines") for lines in ("0-1", "2-1", "3")),
        *((missing, "No such file") for missing in ("", "p/b", "q/*.py", "\0", "x" * 5000)),
        ("p/*.py", "matches no files"),
        ("p/.e*", r"1 likely secret \(p/.env\)"),
        ("many", "limit of 3 files"),
        ("many/[12]", "more text than"),
        ("http://", "Cannot fetch"),
    ],
    ids=lambda value: value[:12].replace("\0", "nul"),
)
def test_refusals(here, monkeypatch, source, problem):
    monkeypatch.setattr(material, "MAX_FILES", 3)
    monkeypatch.setattr(material, "MAX_ATTACHMENT_BYTES", 10)
    write_files(here, {"p/a": "1\n2\n", "p/.env": "K"} | {f"many/{n}": "six..." for n in range(4)})
    with pytest.raises(InputError, match=problem):
        read_material(source)


def test_documents_become_clean_text(here):
    row = "<w:tr>" + "".join(f"<w:tc>{paragraph(cell)}</w:tc>" for cell in "ab") + "</w:tr>"
    word = paragraph("Plan", "Heading1") + paragraph("Où 2*3 &lt; 7") + f"<w:tbl>{row}</w:tbl>"
    book = epub({"a": "<p>Second.</p>", "b": "<h2>One</h2><p>Première.</p>"}, "ba")
    old = "<meta charset='iso-8859-2'><p>Łódź</p>".encode("iso-8859-2")
    write_files(here, {"e.html": "<p>日本語 ".encode() + b"\xa9</p>"})
    write_files(here, {"a.DOCX": word_file(word), "b.epub": book, "c.html": PAGE, "d.htm": old})
    assert [each.text for each in read_material(".").attachments] == [
        "# Plan\n\nOù 2*3 < 7\n\n| a | b |\n| --- | --- |",
        "## One\n\nPremière.\n\nSecond.",
        PAGE_TEXT,
        "Łódź",
        "日本語 �",
    ]


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("a.docx", lambda: b"\xd0\xcf\x11\xe0 locked", "needs a password"),
        ("a.docx", lambda: word_file("<w:p>"), "damaged Word file"),
        ("a.docx", lambda: word_file(" " * 2_000_000), "unpacks to more than"),
        ("a.epub", lambda: epub({"a": " " * 2_000_000}, "a"), "unpacks to more than"),
        ("a.html", lambda: "<td>x" * 190_000, "takes over"),
        ("b.html", lambda: "<td>x" * 300_000, "200,000 tags"),
        (
            "a.epub",
            lambda: epub(
                {"a": "x"}, "a", encryption='<e><CipherReference URI="b/text/a .xhtml"/></e>'
            ),
            "DRM",
        ),
    ],
)
def test_a_document_that_cannot_be_read_names_the_cause(here, monkeypatch, name, content, problem):
    monkeypatch.setattr(documents, "MAX_UNPACKED_BYTES", 1_000_000)
    if name == "a.html":
        monkeypatch.setattr(documents, "MAX_PIECE_SECONDS", 0.3)
    write_files(here, {name: content()})
    with pytest.raises(InputError, match=problem):
        read_material(name)


def test_an_address(monkeypatch):
    monkeypatch.setattr(web, "MAX_DOWNLOAD_BYTES", 1000)
    with RawServer() as server:
        server.pages = {
            "/old": response(b"", "302 Found", headers="Location: /page\r\n"),
            "/page": response(PAGE.encode("cp850"), kind="text/html; charset=cp850"),
            "/raw.html": response(b"<b>as written</b>", kind="text/plain"),
            "/big": response(b"x" * 2000, kind="text/plain"),
        }
        assert text_of(f"{server.url}/old") == PAGE_TEXT
        assert text_of(f"{server.url}/raw.html") == "<b>as written</b>"
        assert names(server.url.replace("//", "//me:s3cret@") + "/raw.html#top") == [
            f"{server.url}/raw.html"
        ]
        for path, problem in {"/none": "answered 404", "/big": "over the limit"}.items():
            with pytest.raises(InputError, match=problem):
                read_material(server.url + path)


@needs_posix
def test_a_command_gives_its_output_and_status():
    (output,) = run_command("echo out; echo err >&2; cat; exit 3", Cancel().check).attachments
    assert output.text == "out\nerr\n[exit status 3]"
    with pytest.raises(InputError, match="printed more than"):
        run_command("yes", Cancel().check)


@needs_posix
def test_stopping_a_command_ends_what_it_started(here):
    os.mkfifo("pid")
    cancel, started = Cancel(), []

    def stop():
        started.append(psutil.Process(int((here / "pid").read_text())))
        cancel.stop()

    threading.Thread(target=stop, daemon=True).start()
    with pytest.raises(Cancelled):
        run_command("sleep 600 & echo $! > pid; wait", cancel.check)
    _, alive = psutil.wait_procs(started, timeout=2)
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in alive)
