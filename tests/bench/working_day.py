"""A working day: the tokens read by kvchat, by the stock engine, and by an ideal cache.

kvchat plays the day first. The other two then get exactly the prompts that it sent.
"""

import random
from collections import Counter
from contextlib import chdir
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

from kvchat.backend.engine.state import running_engine, stop_engine
from kvchat.sessions import ChatSettings, Workspace
from tests.bench.counting import (
    counting_home,
    last_request,
    post,
    render,
    text_of,
    tokenize,
    tokens_read,
    with_word_changed,
)
from tests.bench.report import at_most, reported
from tests.support.chats import words
from tests.support.documents import write_files
from tests.support.engines import UserServer
from tests.support.models import REWRITING, tiny_model

CHATS, SITTINGS, TURNS_IN_A_SITTING = 4, 6, 10
RESTARTS_AFTER_SITTINGS = (1, 3, 4)
# Each is a sitting and a turn within it. A return goes to the branch that the chat last left.
FAR_BRANCHES = ((3, 2), (5, 2))
RETURNS = ((3, 6), (4, 6), (4, 8), (5, 6))
FILES, LINES_IN_A_FILE = 6, 25
REPLY_TOKENS, CONTEXT = 40, 16_384
SYSTEM, INSTRUCTION = text_of(20, "system"), text_of(55, "instruction")
# As in Qwen3.5, a reply follows two tokens that later prompts lack. The tests' longer opening
# would put the stock engine's last checkpoint out of its reach, which would be unfair to it.
TEMPLATE = REWRITING.replace("(draft)\n", ">\n")
FOLDER = "project"


@dataclass(eq=False)
class Turn:
    chat: str
    # The turn whose reply this message follows.
    parent: "Turn | None"
    text: str
    kind: str = "next message"
    # The folder's files as they are at this time, and the path that is attached.
    files: dict = field(default_factory=dict)
    attached: str | None = None

    def back(self, count):
        return self.parent.back(count - 1) if count else self

    @property
    def depth(self):
        return 1 + self.parent.depth if self.parent else 1


class Script:
    """Writes the day. Each sitting visits every long chat, and has three short chats."""

    def __init__(self):
        self._random = random.Random(0)
        self._files = {f"part{n}.txt": text_of(LINES_IN_A_FILE, n) for n in range(FILES)}
        self._leaves, self._left_behind = {}, {}
        self._turns = []

    def runs(self):
        """The day's turns, in one list for each start of the engine."""
        for sitting in range(SITTINGS):
            changed = self._change_a_file()
            for number in range(CHATS):
                self._visit(number, sitting, changed)
                if number % 2:
                    text = f"{INSTRUCTION}\n\n{text_of(15, f'input {sitting} {number}')}"
                    self._add(f"input {sitting} {number}", None, "repeated instruction", text)
            self._add(f"folder {sitting}", None, "new chat on the folder", attached=FOLDER)
            if sitting in (*RESTARTS_AFTER_SITTINGS, SITTINGS - 1):
                yield self._turns
                self._turns = []

    def _change_a_file(self):
        name = f"part{self._random.randrange(FILES)}.txt"
        changed = with_word_changed(self._files[name], self._random.randrange(LINES_IN_A_FILE))
        self._files = self._files | {name: changed}
        return name

    def _visit(self, number, sitting, changed):
        chat = f"chat {number}"
        leaf = self._leaves.get(chat)
        for index in range(TURNS_IN_A_SITTING):
            kind, attached = "next message", None
            if index == 0 and number == 0:
                # The first chat is about the folder, and is shown each file that changes.
                attached = f"{FOLDER}/{changed}" if sitting else FOLDER
            if (sitting, index) in FAR_BRANCHES:
                self._left_behind[chat] = leaf
                distance = self._random.randrange(leaf.depth // 2, leaf.depth)
                leaf, kind = leaf.back(distance), "branch far back"
            elif (sitting, index) in RETURNS:
                leaf, self._left_behind[chat] = self._left_behind[chat], leaf
                kind = "return to an old branch"
            elif index == 8:
                leaf, kind = leaf.parent, "last message rewritten"
            leaf = self._add(chat, leaf, kind, attached=attached)
        self._leaves[chat] = leaf

    def _add(self, chat, parent, kind, text=None, attached=None):
        text = text or words(self._random.randrange(10, 100), self._random.random())
        self._turns.append(Turn(chat, parent, text, kind, self._files, attached))
        return self._turns[-1]


def run():
    model, runs = tiny_model("hybrid", template=TEMPLATE), list(Script().runs())
    flags = ("--parallel", 1, "--ctx-size", CONTEXT)
    with counting_home() as home:
        ours, requests = read_by_kvchat(home, model, runs)
        with UserServer("new", model, home.run / "plain", *flags) as plain:
            ideal = read_by_an_ideal_cache(plain, requests)
            stock = read_by_the_stock_engine(plain, runs, requests)
    least, chats = ideal.total(), {turn.chat for turn in requests}
    detail = f"{ours.total():,} against {least:,}; {len(requests)} turns in {len(chats)} chats"
    what = "Tokens read in a working day: kvchat, against the ideal"
    yield at_most(what, ours.total() / least, 1.25, f"{detail}. {excess(ours, ideal)}")
    what = "The same: the stock engine with a saved slot for each chat, against the ideal"
    yield reported(what, stock.total() / least, f"{stock.total():,}. {excess(stock, ideal)}")


def excess(read, ideal):
    kinds = ", ".join(f"{kind} {count:,}" for kind, count in (read - ideal).most_common(3))
    return f"Most beyond the ideal: {kinds}"


def read_by_kvchat(home, model, runs):
    """Returns the tokens read for each kind of turn, and each turn's messages and token count."""
    settings = ChatSettings(
        model=str(model), system=SYSTEM, max_tokens=REPLY_TOKENS, ctx_size=CONTEXT, seed=1
    )
    read, requests, chat_ids, reply_ids = Counter(), {}, {}, {None: None}
    home.data.mkdir(parents=True, exist_ok=True)
    for turns in runs:
        counted, engine_ids = 0, set()
        with chdir(home.data), Workspace() as workspace:
            for name, visit in groupby(turns, lambda turn: turn.chat):
                is_new = name not in chat_ids
                chat = (
                    workspace.new_chat(settings) if is_new else workspace.open_chat(chat_ids[name])
                )
                chat_ids[name] = chat.chat.id
                for turn in visit:
                    write_files(Path(FOLDER), turn.files)
                    attachments = [turn.attached] if turn.attached else []
                    reply = chat.send(turn.text, attachments, after=reply_ids[turn.parent])
                    # A person reads the reply, so the background work has time to finish.
                    chat.save()
                    reply_ids[turn] = reply.id
                    requests[turn] = last_request(chat.chat.id), reply.run.counts.prompt_tokens
                    engine = running_engine(home)
                    engine_ids.add(engine.pid)
                    total = tokens_read(engine)
                    read[turn.kind] += total - counted
                    counted = total
        read["exit"] += tokens_read(running_engine(home)) - counted
        assert len(engine_ids) == 1, "The engine restarted by itself, which reset its counter."
        stop_engine(home)
    return read, requests


def read_by_an_ideal_cache(plain, requests):
    """Every prompt goes into a trie, and each new node is one token read.

    The template changes the tokens before a reply once it is history, so no later prompt holds a
    generated token in its place. All three sides therefore read each reply that they build on.
    """
    read, trie = Counter(), {}
    for turn, (messages, prompt_tokens) in requests.items():
        tokens = tokenize(plain, render(plain, messages))
        assert len(tokens) == prompt_tokens, "The export is not the prompt that kvchat sent."
        node = trie
        for token in tokens:
            read[turn.kind] += token not in node
            node = node.setdefault(token, {})
    return read


def read_by_the_stock_engine(plain, runs, requests):
    """The user saves the slot on leaving a chat, and restores it on coming back."""
    read, saved = Counter(), set()
    for turns in runs:
        plain.restart()
        counted = 0
        for name, visit in groupby(turns, lambda turn: turn.chat):
            filename = f"{name.replace(' ', '-')}.bin"
            if name in saved:
                post(plain, "/slots/0?action=restore", filename=filename)
            for turn in visit:
                messages, _ = requests[turn]
                post(plain, "/v1/chat/completions", messages=messages, max_tokens=REPLY_TOKENS)
                total = tokens_read(plain)
                read[turn.kind] += total - counted
                counted = total
            post(plain, "/slots/0?action=save", filename=filename)
            saved.add(name)
    return read
