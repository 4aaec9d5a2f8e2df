"""A stand-in for Ollama, and the real one. `test_ollama.py` runs the same checks against both.

The real one is used only if TEST_OLLAMA names its program, such as that of conda-forge's `ollama`.
"""

import hashlib
import json
import os
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from tests.support.engines import free_port

DEFAULT_CONTEXT = 1024
# That of the tiny models.
MODEL_LIMIT = 131072

# Shows tools, calls and reasoning, and leaves a final reply open so that the model continues it.
TEMPLATE = """{{- if .Tools }}<|im_start|>system
{{ .Tools }}<|im_end|>
{{ end }}{{- range $i, $m := .Messages }}<|im_start|>{{ .Role }}
{{ if .Thinking }}<think>{{ .Thinking }}</think>{{ end }}{{ .Content }}
{{- if .ToolCalls }}<tool_call>
{{ range .ToolCalls }}{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}
{{ end }}</tool_call>{{ end }}
{{- if or (ne .Role "assistant") (gt (len (slice $.Messages $i)) 1) }}<|im_end|>
{{ if eq (len (slice $.Messages $i)) 1 }}<|im_start|>assistant
{{ end }}{{ end }}{{ end }}"""


def loaded_context(url, model):
    loaded = httpx.get(f"{url}/api/ps", trust_env=False, verify=False).json()["models"]
    return next(each["context_length"] for each in loaded if each["name"] == f"{model}:latest")


class StandInOllama(ThreadingHTTPServer):
    """Has the model `tiny`, for which each word is a token. `replies` holds its next messages."""

    daemon_threads = True

    def __init__(self, capabilities=(), limit=MODEL_LIMIT, parameters=""):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.shown = {
            "capabilities": ["completion", *capabilities],
            "model_info": {"general.architecture": "llama", "llama.context_length": limit},
            "parameters": parameters,
        }
        self.limit, self.tokens_per_word, self.has_model = limit, 1, True
        # The context of each load of the model.
        self.loads, self.bodies, self.replies = [], [], []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def read(self, body, context):
        """The number of tokens in the prompt, and the context that the model then has."""
        self.bodies.append(body)
        context = min(context, self.limit)
        if self.loads[-1:] != [context]:
            self.loads.append(context)
        words = sum(len(str(message["content"]).split()) + 5 for message in body["messages"])
        return words * self.tokens_per_word, context


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *ignored):
        pass

    def do_GET(self):
        loaded = [{"name": "tiny:latest", "context_length": n} for n in self.server.loads[-1:]]
        answers = {
            "/api/version": {"version": "0.24.0"},
            "/api/ps": {"models": loaded},
            "/v1/models": {"data": [{"id": "tiny:latest", "owned_by": "library"}]},
        }
        if self.path in answers:
            self._send(200, json.dumps(answers[self.path]))
        else:
            self._send(404, "404 page not found", "text/plain")

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self.server.has_model:
            self._send(404, json.dumps({"error": f"model '{body['model']}' not found"}))
        elif self.path == "/api/show":
            self._send(200, json.dumps(self.server.shown))
        elif self.path == "/api/chat":
            self._chat(body)
        else:
            read = min(self.server.read(body, DEFAULT_CONTEXT))
            choices = [{"delta": {"content": "Fine."}, "finish_reason": "stop"}]
            event = json.dumps({"choices": choices, "usage": {"prompt_tokens": read}})
            self._send(200, f"data: {event}\n\ndata: [DONE]\n\n", "text/event-stream")

    def _chat(self, body):
        server = self.server
        tokens, context = server.read(body, body["options"].get("num_ctx", DEFAULT_CONTEXT))
        if body.get("think") and "thinking" not in server.shown["capabilities"]:
            return self._send(400, json.dumps({"error": '"tiny" does not support thinking'}))
        if tokens > context and body.get("truncate") is False:
            error = {"error": "the input length exceeds the context length"}
            return self._send(400, json.dumps(error))
        message = server.replies.pop(0) if server.replies else {"content": "Fine."}
        counts = {"prompt_eval_count": min(tokens, context), "eval_count": 3}
        lines = [
            message if "error" in message else {"message": message, "done": False},
            {"done": True, "done_reason": "stop", "eval_duration": 10**8, **counts},
        ]
        text = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
        return self._send(200, text, "application/x-ndjson")

    def _send(self, status, text, kind="application/json"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(text.encode())


class RealOllama:
    def __init__(self, url):
        self.url = url

    def create(self, name, *paths, template=TEMPLATE):
        files = {}
        with httpx.Client(base_url=self.url, trust_env=False, verify=False, timeout=60) as client:
            for path in paths:
                content = path.read_bytes()
                digest = files[path.name] = f"sha256:{hashlib.sha256(content).hexdigest()}"
                client.post(f"/api/blobs/{digest}", content=content).raise_for_status()
            model = {"model": name, "files": files, "template": template, "stream": False}
            model["parameters"] = {"num_thread": 1}
            client.post("/api/create", json=model).raise_for_status()


@contextmanager
def real_ollama(folder):
    """Runs with no models, and with `folder` as its home."""
    if not (program := os.environ.get("TEST_OLLAMA")):
        pytest.skip("TEST_OLLAMA does not name the ollama program.")
    url = f"http://127.0.0.1:{free_port()}"
    environment = {"HOME": str(folder), "OLLAMA_HOST": url, "OLLAMA_NO_CLOUD": "1"}
    environment["OLLAMA_CONTEXT_LENGTH"] = str(DEFAULT_CONTEXT)
    with (folder / "log").open("wb") as log:
        process = subprocess.Popen([program, "serve"], env=environment, stdout=log, stderr=log)
    try:
        while process.poll() is None:
            with suppress(httpx.TransportError):
                httpx.get(url, trust_env=False, verify=False)
                break
            time.sleep(0.1)
        yield RealOllama(url)
    finally:
        process.terminate()
        process.wait()
