"""`kvchat serve` on a thread of the test's own process, and a client that keeps a history."""

import json
import threading

import httpx

from kvchat.backend.engine.state import stop_engine
from kvchat.backend.events import ignore
from kvchat.backend.serve.app import Finished
from kvchat.backend.serve.server import Server
from kvchat.backend.service import Backend
from kvchat.sessions.settings.config import load_config
from kvchat.sessions.settings.targets import target_for
from kvchat.tui.cli.serve import request_parser
from tests.support.engines import LOCAL

KEY = "serve-key-0815"
CHAT, TEXT = "/chat/completions", "/completions"


def message(role, content, **more):
    return {"role": role, "content": content, **more}


def events_of(lines):
    return (json.loads(line[6:]) for line in lines if line.startswith("data: {"))


class Served:
    def __init__(self, home, settings, origins=()):
        self.home, self._settings = home, settings
        self._origins = origins
        self.finished = []
        # Hears every event, on its request's thread.
        self.listener = ignore

    def __enter__(self):
        config = load_config(self.home)
        self.backend = Backend(self.home, config.cache)
        target = target_for(self._settings, config)
        self._server = Server(self.home, self.backend, target, "127.0.0.1", 0)
        parser = request_parser(self._settings)
        self.about = self._server.start(parser, KEY, self._hear, ignore, self._origins)
        self.url = self._server.url
        headers = {"Authorization": f"Bearer {KEY}"}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=120, **LOCAL)
        self._thread = threading.Thread(target=self._server.run, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *error):
        self.http.close()
        self._server.stop()
        self._thread.join()
        self._server.close(ignore)
        self.backend.close()

    def restart(self):
        """Of the server and its engine."""
        self.__exit__()
        stop_engine(self.home)
        self.__enter__()

    def anthropic(self, api_key=KEY):
        # The SDKs take seconds to import, and most tests need neither.
        from anthropic import Anthropic, DefaultHttpxClient

        url, http = self.url.removesuffix("/v1"), DefaultHttpxClient(**LOCAL)
        return Anthropic(base_url=url, api_key=api_key, max_retries=0, http_client=http)

    def openai(self):
        from openai import DefaultHttpxClient, OpenAI

        http = DefaultHttpxClient(**LOCAL)
        return OpenAI(base_url=self.url, api_key=KEY, max_retries=0, http_client=http)

    def post(self, path=CHAT, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def say(self, messages, text=None, **body):
        """Add an exchange to `messages`, and return the reply's counts."""
        messages += [message("user", text)] if text else []
        answer = self.post(messages=messages, **body)
        messages.append(answer["choices"][0]["message"])
        return answer["kvchat"]

    def checkpoints(self):
        self.backend.finish_saves()
        return self.backend.cache_stats().checkpoints_by_group.get("served", 0)

    def _hear(self, number, event):
        if isinstance(event, Finished):
            self.finished.append(event)
        self.listener(event)
