"""An OpenAI-style server that says what it is told to, at a set pace.

The interface's tests and benchmark need given Markdown, and a reply that waits for them. A real
model can be made to do neither.
"""

import json
import re
import threading
import time
from collections import deque
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def tokens_of(text):
    return re.findall(r"\s*\S{1,4}|\s+", text)


def calls(*wanted):
    """The deltas of a reply that calls tools. Each is a name, and arguments as a dict or text."""
    deltas = []
    for index, (name, arguments) in enumerate(wanted):
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        first = {"id": f"id-{index}", "function": {"name": name, "arguments": text[:1]}}
        pieces = (first, {"function": {"arguments": text[1:]}})
        deltas += [{"tool_calls": [{"index": index, **piece}]} for piece in pieces]
    return deltas


class ScriptedServer(ThreadingHTTPServer):
    """Each entry of `replies` lists text, deltas as dicts, and events to wait for."""

    daemon_threads = True

    def __init__(self, tokens_per_second=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.tokens_per_second = tokens_per_second
        self.replies = deque()
        self.requests = []
        self.finish_reason = "stop"
        self.last_token_at = None
        self._gates = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *failure):
        for gate in self._gates:
            gate.set()
        self.shutdown()
        self.server_close()

    def say(self, *parts):
        self.replies.append(parts)

    def say_slowly(self, before, after):
        """A reply that stops in the middle until the returned event is set."""
        self._gates.append(gate := threading.Event())
        self.say(before, gate, after)
        return gate

    def refuse(self, status, message):
        self.replies.append({"code": status, "message": message})

    @property
    def last_prompt(self):
        return [(message["role"], message["content"]) for message in self.requests[-1]["messages"]]


class _Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def log_message(self, *ignored):
        pass

    def do_GET(self):
        if self.path == "/v1/models":
            self._answer(200, {"data": [{"id": "scripted", "max_model_len": 32768}]})
        else:
            self._answer(404, {"error": {"message": "not found"}})

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.path != "/v1/chat/completions":
            return self._answer(404, {"error": {"message": "not found"}})
        server = self.server
        server.requests.append(json.loads(body))
        reply = server.replies.popleft() if server.replies else [f"Reply {len(server.requests)}."]
        if isinstance(reply, dict):
            return self._answer(reply["code"], {"error": reply})
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        with suppress(ConnectionError):
            self._stream(reply)
        return None

    def _stream(self, parts):
        started, sent = time.monotonic(), 0
        for part in parts:
            if isinstance(part, threading.Event):
                part.wait()
                continue
            deltas = [part] if isinstance(part, dict) else [{"content": t} for t in tokens_of(part)]
            for delta in deltas:
                sent += 1
                if pace := self.server.tokens_per_second:
                    time.sleep(max(started + sent / pace - time.monotonic(), 0))
                self._event({"choices": [{"index": 0, "delta": delta}]})
        self.server.last_token_at = time.monotonic()
        self._event(
            {"choices": [{"index": 0, "delta": {}, "finish_reason": self.server.finish_reason}]}
        )
        # A count that is too low for the prompt would say that the server had cut it.
        read = max(100, int(self.headers["Content-Length"]) // 2)
        self._event({"choices": [], "usage": {"prompt_tokens": read, "completion_tokens": sent}})
        self.wfile.write(b"data: [DONE]\n\n")

    def _event(self, value):
        self.wfile.write(f"data: {json.dumps(value)}\n\n".encode())

    def _answer(self, status, value):
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
