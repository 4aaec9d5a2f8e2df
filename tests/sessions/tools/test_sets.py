"""The three kinds of tool set, each used by itself."""

import json
import os
from contextlib import closing
from dataclasses import dataclass
from typing import Literal

import pytest

from kvchat.backend.errors import ConfigError
from kvchat.sessions.chat.tools import named_and_sorted
from kvchat.sessions.tools.catalogue import ToolCatalogue
from kvchat.sessions.tools.files import FileTools
from kvchat.sessions.tools.functions import FunctionTools
from kvchat.sessions.tools.mcp_config import read_servers, server_config
from kvchat.sessions.tools.toolset import Media, ToolError, new_tool, result_of
from tests.support.engines import free_port, is_gone, wait_until
from tests.support.mcp_stub import HttpStub, stub_entry, write_servers

SECRET = "correct-horse"


def run(tools, name, seconds=60, **arguments):
    return result_of(tools.call(name, arguments), name, seconds)


def names(tools):
    return [tool.name for tool in result_of(tools.list_tools(), "the list", 60)]


@pytest.fixture
def files(tmp_path):
    root = tmp_path / "work"
    (root / "src").mkdir(parents=True)
    (root / "src" / "tide.txt").write_bytes("one\r\nHigh Water\r\nthree\r\n".encode("utf-16"))
    (root / ".env").write_text("water key")
    (root / "image.png").write_bytes(b"\x89PNG\r\n\x1a\n\0\0water")
    (tmp_path / "work-private").mkdir()
    (tmp_path / "work-private" / "outside.txt").write_text("water outside")
    (root / "file-link").symlink_to(tmp_path / "work-private" / "outside.txt")
    (root / "folder-link").symlink_to(tmp_path / "work-private")
    (root / "loop").symlink_to(root / "loop")
    os.mkfifo(root / "pipe")
    return FileTools(root)


def test_files_lists_reads_and_searches(files):
    assert "src/" in run(files, "list_files").text.split()
    note = "[src/tide.txt was read as UTF-16, and has CRLF line ends.]\n"
    assert run(files, "read_file", path="src/tide.txt").text == f"{note}one\nHigh Water\nthree"
    part = run(files, "read_file", path="src/tide.txt", first_line=2, last_line="2")
    assert part.text == f"{note}High Water"
    found = run(files, "search_files", text="WATER").text.splitlines()
    assert found[1:] == ["[src/tide.txt was read as UTF-16.]", "src/tide.txt:2: High Water"]
    assert run(files, "search_files", text="tide", path=None).text.endswith("]\nsrc/tide.txt")


@pytest.mark.parametrize("name", ["list_files", "read_file", "search_files"])
def test_files_never_leaves_the_working_folder(files, tmp_path, name):
    extra = {"text": "water"} if name == "search_files" else {}
    outside = str(tmp_path / "work-private")
    for path in ("..", "src/../../work-private", "file-link", "folder-link/outside.txt", outside):
        with pytest.raises(ToolError, match="outside the working folder"):
            run(files, name, path=path, **extra)


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({"path": "pipe"}, "not a regular file"),
        ({"path": "gone"}, "No such file"),
        ({"path": "loop"}, "Cannot read"),
        ({"path": "a\0b"}, "not a valid path"),
        ({"file": "src"}, "needs path"),
        ({"path": "src/tide.txt", "first_line": 9}, "ends at line 3"),
    ],
)
def test_files_says_why_it_cannot_read(files, arguments, problem):
    with pytest.raises(ToolError, match=problem):
        run(files, "read_file", **arguments)


def test_a_function_gets_a_schema_and_checked_arguments():
    @dataclass
    class Tide:
        metres: float

    async def tide(port: str, day: int = 1, kind: Literal["high", "low"] = "high") -> Tide:
        """The tide at a port."""
        return Tide(6 / day)

    tools = FunctionTools("python", [tide])
    (tool,) = tools.list_tools().result()
    schema = json.loads(tool.parameters)
    assert (tool.description, schema["required"]) == ("The tide at a port.", ["port"])
    assert schema["properties"]["kind"]["enum"] == ["high", "low"]
    assert run(tools, "tide", port="Hull", day="2").text == '{"metres":3.0}'
    with pytest.raises(ToolError, match="day: Input should be a valid integer"):
        run(tools, "tide", port="Hull", day="soon")
    with pytest.raises(ToolError, match="ZeroDivisionError"):
        run(tools, "tide", port="Hull", day=0)


def test_a_function_without_usable_types_is_refused():
    def untyped(port): ...

    def opaque(files: FileTools): ...

    for function in (untyped, opaque, lambda: None, 7):
        with pytest.raises(ToolError, match="cannot be a tool"):
            FunctionTools("python", [function])


def test_tools_are_sorted_and_keep_their_names_unless_they_clash():
    origins = [("my git", "log"), ("files", "read"), ("b", "read"), ("b", "files_read")]
    tools = [new_tool(*origin, "", {}) for origin in origins]
    assert [t.name for t in named_and_sorted(tools)] == [
        "b_read",
        "files_read",
        "files_read_",
        "log",
    ]
    assert named_and_sorted(tools[::-1]) == named_and_sorted(tools)


def test_mcp_json_is_read_as_other_clients_write_it(tmp_path, monkeypatch):
    monkeypatch.setenv("TIDE_KEY", SECRET)
    entry = {"command": "x", "args": ["-p", 80], "env": {"KEY": "${env:TIDE_KEY}", "B": "${NO:-b}"}}
    path = tmp_path / "mcp.json"
    for key, encoding in (("mcpServers", "utf-8-sig"), ("servers", "utf-16")):
        servers = {"on": entry, "off": entry | {"disabled": True}}
        path.write_text(json.dumps({key: servers}), encoding)
        assert read_servers(path) == {"on": entry}
    config = server_config("on", entry)
    assert (config.args, config.env) == (("-p", "80"), {"KEY": SECRET, "B": "b"})
    path.write_text('{\n"mcpServers": {},\n}')
    with pytest.raises(ConfigError, match="line 3"):
        read_servers(path)
    for wrong in (7, {}, {"command": "x", "args": "-y"}, {"url": "http://a/${NO_SUCH_VARIABLE}"}):
        with pytest.raises(ConfigError, match="The server bad of"):
            server_config("bad", wrong)


@pytest.fixture
def catalogue(home, monkeypatch):
    monkeypatch.setenv("NOT_FOR_SERVERS", "1")
    write_servers(home, stub=stub_entry(env={"STUB_TOKEN": SECRET}))
    with closing(ToolCatalogue(home)) as catalogue:
        yield catalogue


def test_a_server_lists_every_page_and_gives_every_kind_of_result(catalogue, home, capfd):
    server = catalogue.get("stub")
    assert "read_file" in names(server) and "slow_job" not in names(server)
    mixed = run(server, "mixed")
    assert mixed.text.splitlines() == [
        "A chart:",
        "[result-1.png: image/png, 4 bytes]",
        "[demo://notes]",
        "Low tide.",
        "[Link to More: demo://more]",
    ]
    assert mixed.media == (Media("result-1.png", "image/png", bytes(range(4))),)
    assert run(server, "refuse").is_error
    with pytest.raises(ToolError, match="Bad request"):
        run(server, "raise")
    environment = json.loads(run(server, "environment").text)
    assert environment["STUB_TOKEN"] == "***" and "NOT_FOR_SERVERS" not in environment
    log = home.logs / "mcp-stub.log"
    wait_until(lambda: "starting with ***" in log.read_text())
    assert SECRET not in log.read_text() and capfd.readouterr() == ("", "")


def test_a_server_outlives_a_time_out_and_is_restarted_after_it_dies(catalogue):
    server = catalogue.get("stub")
    first = run(server, "pid").text
    with pytest.raises(ToolError, match="Timed out"):
        run(server, "hang", seconds=0.05)
    assert run(server, "pid").text == first
    with pytest.raises(ToolError, match="outcome is unknown"):
        run(server, "die")
    second = run(server, "pid").text
    catalogue.close()
    assert second != first and is_gone(int(second))


def test_a_server_over_http_gets_its_headers(home, catalogue):
    with HttpStub() as http:
        write_servers(home, web={"url": http.url, "headers": {"Authorization": f"Bearer {SECRET}"}})
        assert run(catalogue.get("web"), "echo", said=SECRET).text == '{"said": "***"}'
        assert http.authorizations == {f"Bearer {SECRET}"}


def test_a_server_that_cannot_start_says_why(home, catalogue):
    write_servers(
        home,
        missing={"command": "no-such-program"},
        quits=stub_entry(args=["-c", "exit(3)"]),
        down={"url": f"http://127.0.0.1:{free_port()}/mcp"},
    )
    for name in ("missing", "quits", "down"):
        with pytest.raises(ToolError, match=f"{name} could not be started or reached.*mcp-{name}"):
            names(catalogue.get(name))
