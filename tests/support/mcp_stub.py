"""An MCP server with tools that misbehave on request. It speaks the protocol by hand, so that it
starts at once. Run as a script it uses stdio; `HttpStub` serves it over streamable HTTP."""

import json
import os
import signal
import sys
import threading
import time
import uuid
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

_PLAIN = {"type": "object"}
_READ_ONLY = {"annotations": {"readOnlyHint": True}}
_NAMES = ("echo", "append", "environment", "mixed", "hang", "die", "refuse", "raise", "pid")
_PAGES = [
    [{"name": name, "inputSchema": _PLAIN, **_READ_ONLY} for name in _NAMES],
    [
        {"name": "read_file", "description": "On page two.", "inputSchema": _PLAIN},
        {"name": "slow_job", "inputSchema": _PLAIN, "execution": {"taskSupport": "required"}},
    ],
]
_MIXED = [
    {"type": "text", "text": "A chart:"},
    {"type": "image", "mimeType": "image/png", "data": "AAECAw=="},
    {"type": "resource", "resource": {"uri": "demo://notes", "text": "Low tide."}},
    {"type": "resource_link", "uri": "demo://more", "name": "More"},
]


def stub_entry(**fields):
    """The stub as `mcp.json` lists it."""
    return {"command": sys.executable, "args": ["-S", __file__], **fields}


def write_servers(home, **servers):
    home.config.mkdir(parents=True, exist_ok=True)
    home.mcp_file.write_text(json.dumps({"mcpServers": servers}))


def _said(text, **more):
    return {"result": {"content": [{"type": "text", "text": text}], **more}}


def _call(name, arguments):
    if name == "append":
        with Path(arguments["path"]).open("a") as file:
            file.write(f"{os.getpid()}\n")
    if name == "echo" and "content" in arguments:
        return {"result": arguments}
    if name == "large":
        return _said("x" * arguments["size"])
    if name == "shout":
        for _ in range(arguments["times"]):
            sys.stderr.write(arguments["text"])
        print("\nthe next line", file=sys.stderr, flush=True)
    if name == "die":
        os._exit(1)
    if name == "hang" or arguments.get("hang"):
        return None
    return {
        "environment": _said(json.dumps(dict(os.environ))),
        "mixed": {"result": {"content": _MIXED, "structuredContent": {"again": "A chart:"}}},
        "refuse": _said("Not today.", isError=True),
        "raise": {"error": {"code": -32602, "message": "Bad request."}},
        "pid": _said(str(os.getpid())),
    }.get(name, _said(json.dumps(arguments)))


def _answer(request):
    method, parameters = request.get("method"), request.get("params") or {}
    if "id" not in request:
        return None
    body = {"error": {"code": -32601, "message": "Method not found"}}
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "stub", "version": "1"}}
        body = {"result": {"protocolVersion": "2025-11-25", **about}}
    elif method == "tools/list" and (count := int(os.environ.get("TOOL_COUNT", 0))):
        about = {"description": "x" * int(os.environ.get("TOOL_SIZE", 1)), "inputSchema": _PLAIN}
        body = {"result": {"tools": [{"name": f"tool{n}", **about} for n in range(count)]}}
    elif method == "tools/list":
        is_first = not parameters.get("cursor")
        body = {
            "result": {"tools": _PAGES[not is_first]} | ({"nextCursor": "2"} if is_first else {})
        }
    elif method == "tools/call":
        body = _call(parameters["name"], parameters.get("arguments") or {})
    if body and "ID_LAST" in os.environ:
        return {**body, "jsonrpc": "2.0", "id": request["id"]}
    return body and {"jsonrpc": "2.0", "id": request["id"], **body}


class HttpStub(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/mcp"
        self.authorizations = set()
        # Clearing the sessions is a restart.
        self.sessions = set()
        self.unknown_session_status = 404
        self.keeps_sessions = True
        self.sends_events = False
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *failure):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *ignored):
        pass

    def do_GET(self):
        self.send_error(405)

    def do_POST(self):
        self.server.authorizations.add(self.headers.get("Authorization"))
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        session = self.headers.get("Mcp-Session-Id")
        if session and session not in self.server.sessions:
            error = {"code": -32000, "message": "No valid session ID provided"}
            answer = {"jsonrpc": "2.0", "id": None, "error": error}
            return self._send(self.server.unknown_session_status, answer, session)
        if request.get("method") == "initialize":
            session = uuid.uuid4().hex
            if self.server.keeps_sessions:
                self.server.sessions.add(session)
        answer = _answer(request)
        return self._send(200 if answer else 202, answer, session)

    def _send(self, status, answer, session):
        body, kind = json.dumps(answer) if answer else "", "application/json"
        if status == 200 and self.server.sends_events:
            body, kind = f"event: message\ndata: {body}\n\n", "text/event-stream"
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        if session:
            self.send_header("Mcp-Session-Id", session)
        self.end_headers()
        # A client hangs up on a message that is over its limit.
        with suppress(ConnectionError):
            self.wfile.write(body.encode())


def _serve_stdio():
    print("a stray line", flush=True)
    print(f"starting with {os.environ.get('STUB_TOKEN')}", file=sys.stderr, flush=True)
    if is_stubborn := "STUBBORN" in os.environ:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    for line in sys.stdin:
        if answer := _answer(json.loads(line)):
            print(json.dumps(answer), flush=True)
    time.sleep(60 * is_stubborn)


if __name__ == "__main__":
    _serve_stdio()
