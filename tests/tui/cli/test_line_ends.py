"""The model can tell which line ends a file has."""

from tests.support.documents import write_files
from tests.support.in_process import run
from tests.support.scripted import ScriptedServer


def test_crlf_is_named_in_the_prompt_and_survives_an_export(tmp_path, monkeypatch):
    files = {"dos.sh": b"#!/bin/sh\r\nls\r\n", "mixed.sh": b"a\nb\r\n", "unix.sh": b"ls\n"}
    monkeypatch.chdir(write_files(tmp_path / "here", files))
    with ScriptedServer() as server:
        monkeypatch.setenv("KVCHAT_URL", server.url)
        server.say("Fine.")
        run("ask", "--attach", ".", "Why?", input=b"x\r\ny\r\n")
        first = server.last_prompt[0]
        assert first[1] == (
            '<file name="dos.sh" line_ends="CRLF">\n#!/bin/sh\nls\n\n</file>\n\n'
            '<file name="mixed.sh" line_ends="CRLF and LF">\na\nb\n\n</file>\n\n'
            '<file name="unix.sh">\nls\n\n</file>\n\nWhy?\n\nx\r\ny'
        )
        run("export", "last", "-o", "chat.json")
        monkeypatch.setenv("KVCHAT_HOME", str(tmp_path / "other"))
        run("import", "chat.json")
        server.say("Fine.")
        run("ask", "-c", "More")
        assert server.last_prompt[0] == first
