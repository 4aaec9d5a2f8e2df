"""Chats on tiny models, through the same objects that the TUI and the command line use."""

import random
from dataclasses import replace

from kvchat.backend.engine.state import stop_engine
from kvchat.backend.events import Delta
from kvchat.sessions.conversation.editing import ACTIVE, new_message
from kvchat.sessions.settings.chat_settings import ChatSettings
from kvchat.sessions.workspace import Workspace
from tests.support.engines import llama_server
from tests.support.models import FAMILIES, tiny_model
from tests.support.vocabulary import WORDS

# The promise: no more than this is ever read again.
FEW = 8
# Families with engine generations. The old engine differs in how it steps back in a window or a
# recurrent state, and a hybrid has both a recurrent state and a dense model's rows.
FAMILIES_AND_GENERATIONS = [
    *((family, "new") for family in FAMILIES),
    ("sliding", "old"),
    ("hybrid", "old"),
]


def words(count, seed=0):
    """Text of about `count` tokens."""
    return " ".join(random.Random(seed).choices(WORDS, k=count))


def tiny(family="hybrid", generation="new", template=None, **settings):
    chosen = {"model": str(tiny_model(family, template=template)), "max_tokens": 12, "seed": 1}
    chosen |= {"ctx_size": 8192, "llama_server": llama_server(generation)}
    return ChatSettings(**chosen | settings)


def on_server(server, **settings):
    folder = str(server.slot_dir) if server.slot_dir else None
    return ChatSettings(**{"url": server.url, "slot_dir": folder, "max_tokens": 12} | settings)


def stop_after(conversation, deltas):
    """A listener that presses Esc."""
    seen = []

    def listener(event):
        if isinstance(event, Delta):
            seen.append(event)
            if len(seen) == deltas:
                conversation.stop()

    return listener


class Session:
    """One chat, with restarts of kvchat and its engine."""

    def __init__(self, home, settings, server=None):
        self.home, self.server, self._settings = home, server, settings
        self.workspace = Workspace(home)
        self.chat = self.workspace.new_chat(settings)
        self._sent = 0

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.workspace.close()

    def say(self, text=None, after=ACTIVE, listener=lambda event: None):
        """Send, do the idle work, and return the reply."""
        self._sent += 1
        self.chat.post(text or words(30, self._sent), after=after)
        reply = self.chat.reply(listener, logprobs=True)
        self.chat.prepare()
        return reply

    def talk(self, turns, length=30):
        return [self.say(words(length, 100 + self._sent)) for _ in range(turns)]

    def write(self, *turns):
        """Add (role, text) turns that no engine has read, as an import would."""
        for role, text in turns:
            self.chat.add([new_message(self.chat.resolve(ACTIVE), role, text)])
        return self.chat.path()

    def restart(self, engine=True, **changes):
        self.workspace.close()
        if engine:
            self.server.restart() if self.server else stop_engine(self.home)
        self.workspace = Workspace(self.home)
        self.chat = self.workspace.open_chat(self.chat.chat.id, ChatSettings(**changes))

    def cold_logprobs(self, reply):
        """The same reply's log-probabilities with nothing reused, in a scope of its own."""
        chat = self.chat.chat
        self.chat.chat = replace(chat, cache_scope=f"cold-{reply.id}")
        try:
            again = self.chat.retry(reply.id, logprobs=True)
        finally:
            self.chat.chat = chat
            self.chat.select(chat.active_message_id)
        assert again.run.counts.reused_tokens == 0
        return again.run.logprobs


def exchanges(count, length=40):
    roles = ("user", "assistant")
    return [(roles[index % 2], words(length, 500 + index)) for index in range(2 * count)]


def assert_instant(reply, source=None):
    counts = reply.run.counts
    assert counts.reprocessed_tokens <= FEW, counts
    assert counts.miss_reason is None
    assert (
        counts.prompt_tokens == counts.reused_tokens + counts.reprocessed_tokens + counts.new_tokens
    )
    assert source in (None, counts.cache_source), counts


def evaluated(reply):
    return reply.run.counts.prompt_tokens - reply.run.counts.reused_tokens
