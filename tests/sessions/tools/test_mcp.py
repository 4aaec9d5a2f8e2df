"""MCP servers: lost sessions, whole results, the variables of mcp.json, secrets and limits."""

import json
import os
from base64 import b64encode
from contextlib import closing

import pytest

from kvchat.backend.errors import ConfigError
from kvchat.sessions.tools import mcp_server
from kvchat.sessions.tools.catalogue import ToolCatalogue
from kvchat.sessions.tools.mcp_config import server_config
from kvchat.sessions.tools.toolset import ToolError, result_of
from tests.support.engines import wait_until
from tests.support.mcp_stub import HttpStub, stub_entry, write_servers


@pytest.fixture
def start(home):
    with closing(ToolCatalogue(home)) as catalogue:

        def start(entry):
            write_servers(home, stub=entry)
            return catalogue.get("stub")

        yield start


def run(server, name, **arguments):
    return result_of(server.call(name, arguments), name, 60).text


def echo(server, *texts, **fields):
    return run(server, "echo", content=[{"type": "text", "text": t} for t in texts], **fields)


@pytest.mark.parametrize("status", [404, 400])
def test_a_call_is_sent_again_once_in_a_new_session(start, tmp_path, status):
    calls = tmp_path / "calls"
    with HttpStub() as http:
        http.unknown_session_status = status
        server = start({"url": http.url})
        for count in (1, 2, 3):
            run(server, "append", path=str(calls))
            assert len(calls.read_text().split()) == count
            http.sessions.clear()
        http.keeps_sessions = False
        with pytest.raises(ToolError, match="refused its own new session"):
            run(server, "append", path=str(calls))
        http.keeps_sessions = True
        run(server, "append", path=str(calls))
        assert len(calls.read_text().split()) == 4


def test_structured_content_is_added_unless_the_text_holds_it(start):
    server = start(stub_entry())
    for texts, data in [
        (["Done."], {"count": 412}),
        (['{"count": 412}'], {"count": 412, "more": True}),
        (["1"], {"ok": True, "rows": 1}),
        ([], {"city": "Köln"}),
        ([], {"result": []}),
    ]:
        expected = [*texts, json.dumps(data, ensure_ascii=False)]
        assert echo(server, *texts, structuredContent=data).splitlines() == expected
    for texts, data in [
        (["Found:", '{\n "b": "K\\u00f6ln",\n "a": 1\n}'], {"a": 1, "b": "Köln"}),
        (["Low tide."], {"result": "Low tide."}),
        (['{"a": 1}', '{"a": 2}'], {"result": [{"a": 1}, {"a": 2}]}),
        (["Low tide."], {"content": [{"type": "text", "text": "Low tide."}]}),
    ]:
        assert echo(server, *texts, structuredContent=data) == "\n".join(texts)


def test_text_that_is_sent_as_a_blob_reaches_the_model(start):
    table = {"uri": "demo://tides", "mimeType": "text/csv", "blob": b64encode(b"a,b").decode()}
    content = [{"type": "resource", "resource": table}]
    assert run(start(stub_entry()), "echo", content=content) == "[demo://tides]\na,b"


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("~/notes", "{home}/notes"),
        ("~", "{home}"),
        ("--root=~/notes", "--root={home}/notes"),
        ("~1.2 a~/b", "~1.2 a~/b"),
        ("${userHome}${/}a${pathSeparator}b", f"{{home}}{os.sep}a{os.sep}b"),
        ("${workspaceFolder} ${workspaceFolderBasename} ${cwd}", "{work} work {work}"),
        ("${EMPTY:-d} ${env:EMPTY:-e} [${EMPTY}]", "d e []"),
        ("${UNSET_HERE:-${userHome}/a}", "{home}/a"),
        ("${UNSET_HERE:-~/a}", "{home}/a"),
    ],
)
def test_values_are_filled_in(tmp_path, monkeypatch, written, expected):
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(work)
    for name, value in {"HOME": tmp_path, "USERPROFILE": tmp_path, "EMPTY": ""}.items():
        monkeypatch.setenv(name, str(value))
    config = server_config("s", {"command": "x", "args": [written], "env": {"A": written}})
    assert config.args[0] == config.env["A"] == expected.format(home=tmp_path, work=work)


def test_an_env_file_reaches_the_server_and_so_does_a_change_to_it(start, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    entry = stub_entry(envFile="${workspaceFolder}/.env", env={"B": "from env"})
    with pytest.raises(ConfigError, match=r"cannot read its envFile .*\.env: No such file"):
        start(entry)
    for port, encoding in (("Hull", "utf-8-sig"), ("Köln", "utf-16")):
        lines = f'export A="{port} #1" # note\r\nB=from file\r\nAPI_KEY=correct-horse\r\n'
        (tmp_path / ".env").write_bytes(lines.encode(encoding))
        found = json.loads(run(start(entry), "environment"))
        assert (found["A"], found["B"], found["API_KEY"]) == (f"{port} #1", "from env", "***")
    with pytest.raises(ConfigError, match=r"input:key.*Only VS Code"):
        start(stub_entry(env={"A": "${input:key}"}))


def test_ordinary_values_stay_in_results_and_secrets_do_not(start, home, tmp_path, monkeypatch):
    monkeypatch.setenv("TIDE_TOKEN", "from-a-variable")
    ordinary = {
        "JIRA_PROJECT_KEY": "PLATFORM",
        "GIT_AUTHOR_NAME": "Ada Lovelace",
        "AUTH_TYPE": "oauth2",
        "MAX_TOKENS": "100000",
        "USE_AUTH": "true",
        "TOKEN_URL": "https://example.com/oauth/token",
        "APPLICATION_CREDENTIALS": str(tmp_path),
        "MODEL": "qwen3-8b-instruct-2507",
        "PAGE_ID": "3f2b8c1e-5d4a-4c6b-9e7f-0a1b2c3d4e5f",
    }
    secret = {"API_KEY": "first-key", "PGPASSWORD": "hunter2", "APP_PASS": "xkqzvbnm"}
    secret |= {"APP_TOKEN": "topsecret"}
    secret |= {"OPAQUE": "a9F3kQ7zL2mX8vB1nC", "PASSPHRASE": 'say "friend" and enter'}
    env = {"DB_PASSWORD": "postgres", "DB": "pg://postgres:postgres@db/a", "PIN_SECRET": "4711"}
    env |= {"OTHER_DB": "pg://me:p%40ss-w0rd@db/b", "ODBC": "Server=db;Pwd=second-key;"}
    entry = stub_entry(env=ordinary | secret | env)
    entry["args"] += ["--token", "third-key", "-e", "SECRET=fourth-key", "${TIDE_TOKEN}"]
    entry["args"] += ["--header", "Authorization: Bearer fifth-key"]
    server = start(entry)

    plain = [*ordinary.values(), '{"key": "PLATFORM-7", "owner": "postgres"}', "4711 rows"]
    plain += ['password authentication failed for user "postgres"', "postgresql://db"]
    assert echo(server, *plain).splitlines() == plain
    hidden = [*secret.values(), "p@ss-w0rd", "p%40ss-w0rd", "from-a-variable"]
    hidden += [f"{nth}-key" for nth in ("second", "third", "fourth", "fifth")]
    assert echo(server, *hidden).splitlines() == ["***"] * len(hidden)
    assert echo(server, "password=postgres") == "password=***"
    found = json.loads(run(server, "environment"))
    assert {name: found[name] for name in ordinary} == ordinary
    assert {found[name] for name in (*secret, "DB_PASSWORD", "PIN_SECRET")} == {"***"}
    assert found["DB"] == "pg://postgres:***@db/a"
    run(server, "shout", text="trying postgres", times=1)
    log = home.logs / "mcp-stub.log"
    wait_until(lambda: log.exists() and "trying ***" in log.read_text())


@pytest.mark.parametrize("kind", ["stdio", "stdio with the id last", "json", "events"])
def test_a_result_arrives_whole_up_to_the_limit(start, monkeypatch, kind):
    monkeypatch.setattr(mcp_server, "MAX_MESSAGE_BYTES", 2_000_000, raising=False)
    with HttpStub() as http:
        http.sends_events = kind == "events"
        process = stub_entry(env={"ID_LAST": "1"} if "last" in kind else {})
        server = start(process if "stdio" in kind else {"url": http.url})
        with pytest.raises(ToolError, match=r"stub answered with more than 2(\.0)? MB"):
            run(server, "large", size=2_200_000)
        assert len(run(server, "large", size=1_900_000)) == 1_900_000


def test_a_long_line_of_stderr_is_cut_without_showing_half_a_secret(start, home):
    server = start(stub_entry(env={"STUB_TOKEN": "correct-horse"}))
    run(server, "shout", text="correct-horse ", times=20_000)
    log = home.logs / "mcp-stub.log"
    wait_until(lambda: log.exists() and "the next line" in log.read_text())
    *_, long, last = log.read_text().splitlines()
    assert len(long) < 11_000 and last == "the next line"
    assert set(long.removesuffix("[kvchat cut this line]")) == {"*", " "}


def test_a_list_of_tools_has_limits(start):
    def listed(count, size=1):
        server = start(stub_entry(env={"TOOL_COUNT": count, "TOOL_SIZE": size}))
        return result_of(server.list_tools(), "the list", 60)

    assert len(listed(1000)) == 1000
    with pytest.raises(ToolError, match="stub lists more than 1,000 tools"):
        listed(1001)
    with pytest.raises(ToolError, match="more than 2,000,000 characters"):
        listed(2, 1_000_000)
