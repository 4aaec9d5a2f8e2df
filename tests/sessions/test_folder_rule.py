"""What the model may see of a folder or an address, whichever way it is reached."""

import shutil
import subprocess
from pathlib import Path

import pytest

from kvchat.sessions.attachments.material import read_material
from kvchat.sessions.tools.files import FileTools
from kvchat.sessions.tools.toolset import ToolError
from tests.support.documents import write_files
from tests.support.faulty import RawServer, needs_posix, response
from tests.support.in_process import run, run_json
from tests.support.scripted import ScriptedServer
from tests.support.stores import files_holding
from tests.support.vision import picture

needs_git = pytest.mark.skipif(not shutil.which("git"), reason="needs git")
# Tokens are put together here, so that no scanner takes this file for a leak.
NOISE = "q7Zk2Lm9Xw4Rt8Bv3Nc6Hj5Fd1Gs0PaE" * 3
HIDDEN = {
    ".env": "PASSWORD=hidden",
    ".ssh/id_ed25519": "password hidden",
    ".git/config": "password hidden",
    "build/deep/out.txt": "password hidden",
    "src/local.cfg": "password hidden",
    "src/client.py": f"password = 'hidden'\nkey = 'hf_{NOISE[:34]}'",
    "deploy": "-----BEGIN OPENSSH " + f"PRIVATE KEY-----\n{NOISE} password hidden",
}
SHOWN = {".gitignore": "build/\n", "src/.gitignore": "*.cfg\n", "src/app.py": "ask_password()"}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    (folder := tmp_path / "here").mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL"):
        monkeypatch.delenv(name, raising=False)
    return folder


@pytest.fixture
def server(monkeypatch):
    with ScriptedServer() as running:
        for _ in range(3):
            running.say("Fine.")
        monkeypatch.setenv("KVCHAT_URL", running.url)
        yield running


def call(name, **arguments):
    return FileTools(Path.cwd()).call(name, arguments).result(30).text


def names(source):
    return [each.name for each in read_material(source).attachments]


def sent_names():
    return [each["name"] for each in run_json("show", "last")["messages"][0]["attachments"]]


@needs_posix
def test_the_tools_leave_out_what_an_attached_folder_does(here):
    write_files(here, HIDDEN | SHOWN)
    links = {f"link{number}": target for number, target in enumerate(HIDDEN)}
    for name, target in (links | {"keys": ".ssh", "prod.env": "src/app.py"}).items():
        (here / name).symlink_to(target)
    assert names(".") == sorted(SHOWN)
    detours = ["keys/id_ed25519", "src/../.env", "gone/../.env", str(here / ".env"), "prod.env"]
    for path in [*HIDDEN, *links, *detours]:
        with pytest.raises(ToolError, match="is left out"):
            call("read_file", path=path, last_line=1)
    for folder in (".ssh", ".git", "build/deep", "keys"):
        with pytest.raises(ToolError, match="is left out"):
            call("list_files", path=folder)
        with pytest.raises(ToolError, match="is left out"):
            call("search_files", path=folder, text="password")
    note, *found = call("search_files", text="password").splitlines()
    assert found == ["src/app.py:1: ask_password()"] and "likely secret (.env, .ssh/" in note
    assert call("search_files", text="hidden", path="src/client.py").endswith("Nothing matches.")
    assert call("list_files").splitlines()[1:] == [".gitignore", "src/"]
    assert call("list_files", path="src").splitlines() == [
        "[Left out: 1 likely secret (client.py), 1 ignored (local.cfg).]",
        ".gitignore",
        "app.py",
    ]


def test_a_glob_that_the_shell_expanded_leaves_out_the_same(server, here):
    write_files(here, HIDDEN | SHOWN | {"id_rsa": "hidden", "app.bin": bytes(range(256))})
    told = run("ask", "--attach", "app.bin", "build", "deploy", "id_rsa", "src", "--", "Q").stderr
    assert sent_names() == names("[!.]*") == ["src/.gitignore", "src/app.py"]
    assert "3 likely secret (deploy, id_rsa, src/client.py)" in told
    run("ask", "--attach", "build/deep/out.txt", "src/app.py", "--", "Q")
    assert sent_names() == ["src/app.py"]
    run("ask", "--attach", "id_rsa", "--attach", "deploy", "--", "Q")
    assert sent_names() == ["id_rsa", "deploy"]


@needs_git
@pytest.mark.parametrize("place", [".config/git/ignore", "own-excludes"])
def test_global_excludes_hold_in_and_out_of_a_repository(here, tmp_path, place):
    write_files(tmp_path, {place: "*.private\n/top\n"})
    if place == "own-excludes":
        write_files(tmp_path, {".gitconfig": "[core]\nexcludesFile = ~/own-excludes\n"})
    write_files(here, dict.fromkeys(["a.private", "r/b.private", "r/top", "r/own", "r/s/top"], "x"))
    subprocess.run(["git", "init", "-q", "r"], check=True)
    write_files(here, {"r/.git/info/exclude": "own"})
    assert names(".") == names("r") == ["r/s/top"]
    with pytest.raises(ToolError, match="ignored"):
        call("read_file", path="r/b.private")


@needs_git
def test_a_worktree_has_the_excludes_of_its_repository(here):
    git = ["git", "-C", "r", "-c", "user.name=a", "-c", "user.email=a@b"]
    subprocess.run(["git", "init", "-q", "r"], check=True)
    subprocess.run([*git, "commit", "-qm", "x", "--allow-empty"], check=True)
    subprocess.run([*git, "worktree", "add", "-q", "../w"], check=True)
    write_files(here, {"r/.git/info/exclude": "own", "w/own": "x", "w/a": "x"})
    assert names("w") == ["w/a"]


def test_naming_an_ignored_folder_lifts_only_the_patterns_that_ignore_it(here):
    write_files(here, {".gitignore": "out/\n*.private\n", "out/a": "x", "out/b.private": "x"})
    assert names("out") == ["out/a"]


def test_code_with_a_credential_is_left_out_and_placeholders_are_not(here):
    prefixes = ["hf_", "sk-or-v1-", "AIza", "glpat-", "gsk_", "npm_", "xai-", "sk-", "ghs_"]
    secret = [f'client = Client("{prefix}{NOISE[:48]}")' for prefix in prefixes]
    secret += [
        "postgres://user:" + "password@db.internal/app",
        "redis://:" + "h%40rd$1@localhost",
        "url = 'https://ann:" + "hunter2@example.com/'",
        f"aws_secret_access_key = {NOISE[:40]}",
        f'{{"Authorization": "Bearer {NOISE[:30]}"}}',
        f"eyJ{NOISE[:20]}.eyJ{NOISE[:30]}.{NOISE[:43]}",
    ]
    logins = ["${DB_PASSWORD}", "$PASS", "{password}", "<password>", "%s", "****", "password"]
    plain = [f"postgres://user:{each}@localhost:5432/db" for each in logins]
    plain += [
        "from huggingface_hub import hf_hub_download, hf_raise_for_status_and_retry_once",
        f"HF_TOKEN=hf_{'x' * 34}",
        "key = 'sk-or-v1-your-api-key-goes-here-0123456789'",
        "key = 'AIza...'; PREFIX = 'glpat-'",
        "token = os.environ['GITHUB_TOKEN']\npassword = read_password_from_base64_sha256_file",
        "http://localhost:8080/@ann ssh://git@host:22/x https://host:443?to=a@b.org",
        f"data:image/png;base64,{NOISE}AIza{NOISE}",
        f"commit = '{NOISE[:40]}'",
    ]
    write_files(here, {f"{number:02}.py": text for number, text in enumerate(secret + plain)})
    assert [each.text for each in read_material(".").attachments] == plain


@pytest.mark.parametrize(
    ("tail", "name"),
    [
        ("/page?access_token=T0KEN-T0KEN", "/page"),
        ("/page?page=2&t=T0KEN&T0KEN#T0KEN", "/page?page=2"),
        ("/page;jsessionid=T0KEN?to=a@T0KEN", "/page"),
    ],
)
def test_a_token_in_an_address_is_neither_sent_nor_stored(server, home, tail, name):
    echo = "T0KEN-T0KEN" if "access_token" in tail else ""
    with RawServer() as site:
        site.pages = {tail.partition("#")[0]: response(f"Tides {echo}".encode(), kind="text/plain")}
        told = run("ask", "--attach", site.url.replace("//", "//me:T0KEN@") + tail, "Q").stderr
    assert sent_names() == [site.url + name]
    exported = run("export", "last", "--format", "json").stdout
    assert "Tides" in exported and "T0KEN" not in exported + told + str(server.requests)
    assert "Tides" in str(server.requests) and not files_holding(home.data, "T0KEN")


def test_images_that_the_shell_listed_are_still_attached(server, here):
    write_files(here, {"a.png": picture(), "b.png": picture(size=(9, 9)), "n.txt": "x"})
    run("ask", "--attach", "a.png", "b.png", "n.txt", "--", "Q")
    assert sent_names() == ["a.png", "b.png", "n.txt"]
