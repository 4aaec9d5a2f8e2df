"""What a checkpoint costs with the state shape of a real model, beside the engine's own file."""

import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from statistics import median
from unittest.mock import patch

import psutil

from kvchat.backend.checkpoints.budget import bytes_in
from kvchat.backend.checkpoints.cache import Cache
from kvchat.backend.checkpoints.records import BoundaryId
from kvchat.backend.checkpoints.slotfile import parse_slot_file
from kvchat.backend.checkpoints.staging import Staging
from kvchat.backend.engine.state import running_engine
from kvchat.backend.events import SaveState
from kvchat.backend.prompt.rendering import PromptRenderer
from kvchat.backend.slots.checkpoints import SlotCheckpoints
from kvchat.backend.slots.slot import Slot
from kvchat.backend.units import format_bytes
from kvchat.sessions import ChatSettings
from tests.bench.harness import first_token, fresh_home, ms, question
from tests.bench.long_states import lengthen
from tests.bench.report import at_least, at_most, reported
from tests.support.chats import Session, words
from tests.support.real_shapes import SHAPES, real_shape_model

LENGTH, NEW, TURNS = 32_000, 500, 3
# Each kind runs back to back and its first time is left out: in a virtual machine, whoever first
# touches memory that has lain idle pays several times the copy itself.
COPIES = 6


def run():
    growths = []
    for name in ("hybrid-9b", "dense-8b", "sliding-4b"):
        settings = ChatSettings(str(real_shape_model(name)), max_tokens=4, ctx_size=34_816)
        with fresh_home(cache_budget="30GB") as home, Session(home, settings) as session:
            chat = LongChat(session, name, growths)
            yield from saving(chat, name)
            if name == "hybrid-9b":
                yield from going_back(chat)
                yield from copying(chat)
                yield from chatting(chat)
    what = "Extra memory to save or restore any of these, against 200 MB"
    yield at_most(what, max(growths) / 200e6, 1, format_bytes(max(growths)))


class LongChat:
    """A real engine's slot, filled with as much of a long chat as is asked for."""

    def __init__(self, session, name, growths):
        self.session, self.growths, self._window = session, growths, SHAPES[name].window
        session.write(("user", words(LENGTH - 40)), ("assistant", "yes"))
        session.chat.start_engine()
        engine = session.workspace.backend.last_engine(session.chat.target())
        self.history = session.chat.history(session.chat.leaf.id)
        self.tokens = PromptRenderer(engine).boundary(self.history)
        cache = Cache(session.home, session.workspace.config.cache, "bench")
        self.checkpoints = SlotCheckpoints(cache, engine, session.chat.cache_policy(None))
        self.store, self.slot = cache.store, Slot(engine, 0, unlock=lambda: None)
        self.staging = Staging(engine.slot_dir, "bench", own=True)
        self.process = psutil.Process(running_engine(session.home).pid)
        engine.api.clear(0)
        engine.api.save(0, "short.bin")
        self._short = engine.slot_dir / "short.bin"

    def fill(self, length):
        """The bytes of one recurrent state and of a token's rows, and the CPU to free the file."""
        tokens = (self.tokens * 2)[:length]
        with self.staging.file(2**32) as file:
            lengthen(self._short, file, tokens, self._window)
            self.slot.restore(self.checkpoints.user, file.name, tokens)
            with file.open("rb") as state:
                layout = parse_slot_file(state)
            began = time.process_time()
        freeing = time.process_time() - began
        last, count = layout.caches[-1].tensors[-1], len(layout.caches[-1].positions)
        row = sum(tensor.row_bytes for cache in layout.caches for tensor in cache.tensors)
        return layout.end - last.offset - count * last.row_bytes, row, freeing

    def save(self):
        """kvchat's CPU seconds, the engine's, and the bytes added to the cache."""
        before = bytes_in(self.store.index.folder)
        ours, engines = time.process_time(), sum(self.process.cpu_times()[:2])
        boundary_id = BoundaryId("bench", "", str(len(self.slot.contents.tokens)))
        assert self.checkpoints.save(self.slot, boundary_id).result() is None
        ours, engines = time.process_time() - ours, sum(self.process.cpu_times()[:2]) - engines
        return ours, engines, bytes_in(self.store.index.folder) - before


def saving(chat, name):
    costs = {}
    for length in (LENGTH // 10, LENGTH):
        chat.store.clear()
        turns = []
        for turn in range(TURNS + 1):
            recurrent, row, freeing = chat.fill(length + NEW * turn)
            with peak_memory(chat.growths if turn == 0 else None):
                turns.append((*chat.save(), freeing))
        costs[length] = [median(column) for column in zip(*turns[1:], strict=True)]
    (short, *_, short_freeing), (ours, engines, added, freeing) = costs.values()
    whole = chat.checkpoints.speed.saved_bytes
    what = f"{name}: disk added by a turn, against its rows and one recurrent state"
    detail = f"{format_bytes(int(added))}; the engine's own file is {format_bytes(whole)}"
    yield at_most(what, added / (NEW * row + recurrent), 1.1, detail)
    what = f"{name}: kvchat's CPU for a save, against the engine's own write"
    detail = f"{ms(ours)} against {ms(engines)}; {(ours - freeing) / engines:.2f} without "
    yield reported(what, ours / engines, f"{detail}the {ms(freeing)} that free its file")
    what = f"{name}: the same CPU, against that at a tenth of the history"
    growth = (ours - freeing) / (short - short_freeing)
    detail = f"{ms(ours)} against {ms(short)}; {growth:.2f} without freeing"
    yield reported(what, ours / short, detail)


def going_back(chat):
    """A branch at the last user message but one, with the chat's end in the slot and without."""
    slot, api, tokens = chat.slot, chat.slot.engine.api, chat.tokens[: -2 * NEW]
    chat.store.clear()
    chat.fill(len(tokens))
    chat.save()
    checkpoint = chat.checkpoints.lookup(tokens).checkpoint
    files, times, sizes, restore = [], {}, {}, api.restore

    def measured(number, name):
        files.append((slot.engine.slot_dir / name).stat().st_size)
        return restore(number, name)

    # The first round is left out of the times. Its partial restore runs the probe.
    for is_whole in (False, True) * (TURNS + 1):
        chat.fill(len(chat.tokens))
        if is_whole:
            slot.invalidate()
        files.clear()
        with patch.object(api, "restore", measured):
            began = time.monotonic()
            chat.checkpoints.restore(slot, checkpoint)
            slot.read_one_more(tokens[-1])
        times.setdefault(is_whole, []).append(time.monotonic() - began)
        sizes[is_whole] = sum(files)
        chat.checkpoints.cache.finish()
    what = "hybrid-9b: bytes restored for a branch with the engine up, against the whole state"
    detail = f"{format_bytes(sizes[False])} against {format_bytes(sizes[True])}"
    yield at_most(what, sizes[False] / sizes[True], 0.1, detail)
    partial, whole = median(times[False][1:]), median(times[True][1:])
    what = "hybrid-9b: first token of that branch, against a whole restore"
    yield at_most(what, partial / whole, 0.5, f"{ms(partial)} against {ms(whole)}")


def copying(chat):
    store, namespace, tokens = chat.store, chat.checkpoints.namespace, chat.tokens
    chat.fill(len(tokens))
    chat.save()
    checkpoint, times = store.lookup(namespace, tokens).checkpoint, {}
    on_disk = chat.session.home.cache / "copy"

    @contextmanager
    def timed(name):
        began = time.monotonic()
        with peak_memory(chat.growths):
            yield
        times.setdefault(name, []).append(time.monotonic() - began)

    for _ in range(COPIES):
        with chat.staging.file(checkpoint.size) as state, timed("rebuild"):
            store.fetch(checkpoint, state)
    with chat.staging.file(checkpoint.size) as state:
        store.fetch(checkpoint, state)
        for _ in range(COPIES):
            store.clear()
            with timed("store"):
                store.add_file(namespace, BoundaryId("bench", "", ""), tokens, state, 65536)
        for _ in range(COPIES):
            on_disk.unlink(missing_ok=True)
            with timed("copy out"):
                shutil.copyfile(state, on_disk)
    for _ in range(COPIES):
        with chat.staging.file(checkpoint.size) as state, timed("copy in"):
            shutil.copyfile(on_disk, state)
    on_disk.unlink()
    for verb, ours, plain in (
        ("The first save of", "store", "copy out"),
        ("Rebuilding", "rebuild", "copy in"),
    ):
        mine, copy = median(times[ours][1:]), median(times[plain][1:])
        what = f"{verb} a state of {format_bytes(checkpoint.size)}, against a plain copy"
        yield reported(what, mine / copy, f"{mine:.2f} s against {copy:.2f} s")


def chatting(long_chat):
    """As the TUI does it: each reply is followed by `prepare`, which the next message pre-empts."""
    chat, replies, quiet, hurried, writes = long_chat.session.chat, [], [], [], []
    chat.prepare()
    with ThreadPoolExecutor() as pool:
        for number in range(TURNS + 1):
            replies.append(chat.send(question(number)))
            pool.submit(chat.prepare)
            time.sleep(2)
        chat.save()
        costs = chat.branch_costs()
        saved = sum(costs[reply.id].tokens == 0 for reply in replies)
        for number in range(TURNS):
            quiet.append(first_token(chat, question(number + 10))[0])
            saving = threading.Event()
            pool.submit(chat.prepare, lambda e, s=saving: isinstance(e, SaveState) and s.set())
            saving.wait()
            time.sleep(0.05)
            hurried.append(first_token(chat, question(number + 20))[0])
            speed = long_chat.store.boundary_index.speed(long_chat.checkpoints.namespace)
            writes.append(speed.saved_seconds)
            chat.save()
    what = "hybrid-9b: share of boundaries saved, with 2 s between turns"
    yield at_least(what, saved / len(replies), 1, f"{saved} of {len(replies)}")
    extra, write = median(hurried) - median(quiet), median(writes)
    what = "hybrid-9b: wait of a message sent 50 ms into a save, against the engine's own write"
    yield reported(what, extra / write, f"{ms(extra)} against {ms(write)}")


@contextmanager
def peak_memory(growths):
    """Watching costs CPU of its own, so with None it does nothing."""
    process, done = psutil.Process(), threading.Event()
    before = process.memory_info().rss

    def watch():
        while growths is not None and not done.wait(0.02):
            growths.append(process.memory_info().rss - before)

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
