"""Slot files stored by their structure, and the parser that anyone's bundle can reach."""

import io
import json
import random
import shutil
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kvchat.backend.checkpoints import structure
from kvchat.backend.checkpoints.assembly import split_slot_file
from kvchat.backend.checkpoints.chunks import Piece
from kvchat.backend.checkpoints.records import BoundaryId, BoundaryKind, CacheError, CacheNamespace
from kvchat.backend.checkpoints.slotfile import UnknownLayout, parse_slot_file
from kvchat.backend.checkpoints.store import CheckpointStore
from kvchat.backend.checkpoints.windows import make_window_reusable
from kvchat.backend.settings import CacheSettings
from kvchat.backend.tokens import as_tokens
from tests.support.slotfiles import Form, slot_file

NAMESPACE = CacheNamespace({"weights": "a"})
HYBRID = Form(layers=4, row=256, recurrent=100_000)
ROW = 4 * 2 * 256

forms = st.builds(
    Form,
    version=st.sampled_from([2, 3, 4]),
    layers=st.integers(1, 3),
    row=st.sampled_from([2, 16, 34]),
    extras=st.sampled_from([0, 2, 3]),
    transposed=st.booleans(),
    window=st.sampled_from([0, 8]),
    recurrent=st.sampled_from([0, 40]),
    streams=st.integers(1, 2),
    rotation=st.integers(0, 9),
) | st.sampled_from([Form(has_values=False), Form(layers=0, recurrent=40)])
reusing_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def chat(length, branch_at=None):
    return as_tokens(
        n + (branch_at is not None and n >= branch_at + 5) for n in range(5, length + 5)
    )


class Store(CheckpointStore):
    def __init__(self, home, folder, **chosen):
        super().__init__(home, CacheSettings(**chosen))
        self.file = folder / "state"

    def put(self, tokens, data, owner="a", kind=BoundaryKind.MESSAGE, namespace=NAMESPACE):
        """Returns the bytes that the packs grew by."""
        before = self.pack_bytes()
        self.file.write_bytes(data)
        boundary = BoundaryId(owner, "", str(len(tokens)), kind, kind is BoundaryKind.MESSAGE)
        self.add_file(namespace, boundary, tokens, self.file, 4096)
        return self.pack_bytes() - before

    def get(self, tokens, namespace=NAMESPACE):
        self.fetch(self.lookup(namespace, tokens).checkpoint, self.file)
        return self.file.read_bytes()

    def pack_bytes(self):
        return sum(path.stat().st_size for path in self.index.folder.glob("*.pack"))


@pytest.fixture
def store(home, tmp_path):
    return Store(home, tmp_path)


@pytest.fixture
def split(tmp_path):
    def pieces(data, largest):
        file.truncate(0)
        file.write(data)
        return split_slot_file(file, [], largest, exact=False)

    with (tmp_path / "fuzzed").open("a+b", buffering=0) as file:
        yield pieces


@reusing_fixtures
@given(forms, st.lists(st.tuples(st.integers(2, 30), st.integers(0, 1)), min_size=1, max_size=4))
def test_any_layout_comes_back_byte_for_byte_less_its_appendix(store, form, states):
    store.clear()
    salts = dict(states)
    for length, salt in salts.items():
        moved = replace(form, rotation=form.rotation * length)
        data = slot_file(chat(length), moved, salt, appendix=9 * (form.version == 4))
        assert parse_slot_file(io.BytesIO(data)).header.tokens == chat(length)
        store.put(chat(length), data)
    for length, salt in salts.items():
        moved = replace(form, rotation=form.rotation * length)
        assert store.get(chat(length)) == slot_file(chat(length), moved, salt)


@pytest.mark.parametrize("changes", [{}, {"transposed": True}, {"rotation": 77}, {"window": 64}])
def test_a_checkpoint_costs_its_new_rows_and_one_recurrent_state(store, changes):
    form = replace(HYBRID, **changes)
    store.put(chat(2000), slot_file(chat(2000), form))
    store.put(chat(2100), slot_file(chat(2100), form))
    for tokens, new in ((chat(2300), 200), (chat(2050, branch_at=2000), 50)):
        added = store.put(tokens, slot_file(tokens, form, appendix=500_000), owner="fork")
        rows = (new + min(new, form.window)) * ROW + form.window * ROW * (new < form.window)
        assert added < rows + form.recurrent + 20 * len(tokens)


@pytest.mark.parametrize("appendix", [0, 9])
@pytest.mark.parametrize("form", [Form(), Form(window=8), HYBRID, Form(layers=0, recurrent=64)])
def test_a_drafters_state_at_the_end_is_understood_and_dropped(store, form, appendix):
    data = slot_file(chat(20), form, appendix=appendix, draft=100)
    store.put(chat(20), data)
    assert store.get(chat(20)) == slot_file(chat(20), form)
    with pytest.raises(UnknownLayout):
        parse_slot_file(io.BytesIO(data[:-1]))


def test_a_cache_written_by_0_1_0_still_serves_and_grows(store, home):
    form = Form(recurrent=500)
    shutil.unpack_archive(Path(__file__).with_name("cache-0.1.0.zip"), home.checkpoints)
    store.put(chat(180), slot_file(chat(180), form))
    for length, appendix in ((60, 40), (120, 40), (180, 0)):
        assert store.get(chat(length)) == slot_file(chat(length), form, appendix=appendix)
    store.release({"a": None})
    assert store.pack_bytes() == 0


def test_old_rows_that_differ_are_not_shared(store):
    store.put(chat(100), slot_file(chat(100), HYBRID))
    again = slot_file(chat(120), HYBRID, salt=1)
    assert store.put(chat(120), again) > 120 * ROW
    assert store.get(chat(120)) == again


def test_exact_mode_keeps_the_appendix_of_a_window(store):
    exact, data = CacheNamespace({"exact": "cpu"}), slot_file(chat(20), Form(window=8), appendix=9)
    store.put(chat(20), data, namespace=exact)
    assert store.get(chat(20), exact) == data


def test_a_file_with_a_byte_left_over_is_stored_whole(store):
    data = slot_file(chat(50), HYBRID) + b"\0"
    store.put(chat(50), data)
    assert store.get(chat(50)) == data


def test_deleting_a_chat_erases_its_rows_and_leaves_its_forks(store, home):
    fork = chat(130, branch_at=100)
    store.put(chat(100), slot_file(chat(100), HYBRID))
    store.put(chat(150), slot_file(chat(150), HYBRID))
    store.put(fork, slot_file(fork, HYBRID), owner="fork")
    store.release({"a": None})
    own_row = slot_file(chat(101), replace(HYBRID, recurrent=0))[-256:]
    assert own_row in slot_file(chat(150), HYBRID)
    assert not any(own_row in path.read_bytes() for path in home.checkpoints.iterdir())
    assert store.get(fork) == slot_file(fork, HYBRID)


def test_eviction_takes_retry_states_first_then_thins_evenly(home, tmp_path):
    store, form = Store(home, tmp_path, budget=3_000_000), replace(HYBRID, row=64)
    for length in range(20, 801, 20):
        store.put(chat(length - 5), slot_file(chat(length - 5), form), kind=BoundaryKind.RETRY)
        store.put(chat(length), slot_file(chat(length), form))
    kept = [row[0] for row in store.index.rows("SELECT length FROM checkpoints ORDER BY length")]
    assert len(kept) > 12 and sum(length % 20 > 0 for length in kept) <= 2
    assert max(b - a for a, b in pairwise([0, *kept])) <= 2.5 * 800 / len(kept)
    assert store.get(chat(800)) == slot_file(chat(800), form)


@reusing_fixtures
@given(forms, st.integers(2, 30))
def test_a_window_made_reusable_keeps_every_row(tmp_path, form, length):
    (file := tmp_path / "state").write_bytes(before := slot_file(chat(length), form))
    make_window_reusable(file, form.window)
    after, old = file.read_bytes(), parse_slot_file(io.BytesIO(before))
    new = parse_slot_file(io.BytesIO(after)) if form.version == 4 or after == before else None
    if old.window is None or (form.version < 4 and length <= form.window):
        assert after == before
    elif new:
        assert after[: new.end] == before and before[old.window.start :] in after[new.end :]
    else:
        window = parse_slot_file(io.BytesIO(after)).window
        assert [*window.positions] == [*old.window.positions, length - form.window - 1]
        for was, now in zip(old.window.tensors, window.tensors, strict=True):
            size = was.element_bytes or was.row_bytes
            rows = before[was.offset :][: form.window * was.row_bytes]
            columns = range(0, len(rows), form.window * size)
            padded = b"".join(rows[at : at + form.window * size] + bytes(size) for at in columns)
            assert after[now.offset :].startswith(padded)
        assert not form.recurrent or after.endswith(before[-form.recurrent :])


def test_a_fuzzed_file_is_either_unknown_or_split_into_exactly_its_bytes(split):
    chance, parsed = random.Random(7), 0
    seeds = [Form(), Form(2, window=3, transposed=True), Form(extras=3, recurrent=8, streams=2)]
    for _ in range(3000):
        data = bytearray(slot_file(chat(5), chance.choice(seeds), appendix=chance.choice([0, 4])))
        for _ in range(chance.randint(1, 3)):
            at, value = chance.randrange(len(data)), chance.choice([0, 1, 2, 255])
            data[at : at + chance.choice([1, 1, 4, 50])] = [value] * chance.choice([1, 1, 4])
        try:
            first, *pieces = split(data, 64)
        except UnknownLayout:
            continue
        description = structure.decode(first.read(), [piece.length for piece in pieces])
        assert description.size == parse_slot_file(io.BytesIO(data)).end
        parsed += 1
    assert 300 < parsed < 2700


def test_a_fuzzed_description_never_writes_beyond_its_chunks(store, split):
    chance, refused = random.Random(3), 0
    data = slot_file(chat(9), Form(window=4, transposed=True, rotation=2, recurrent=8))
    first, *pieces = split(data, 200)
    for _ in range(80):
        fields = inner = json.loads(first.read()[len(structure.MAGIC) :])
        while isinstance(inner[at := chance.randrange(len(inner))], list) and chance.random() < 0.9:
            inner = inner[at]
        inner[at] = chance.choice([0, 1, 3, -1, 2**40, 2**70, 1.5, None, "x", [], [[]]])
        forged = structure.MAGIC + json.dumps(fields).encode()
        store.clear()
        forged_first = Piece(None, len(forged), lambda forged=forged: forged)
        store.add(NAMESPACE, BoundaryId("a", "", "9"), chat(9), [forged_first, *pieces])
        try:
            assert len(store.get(chat(9))) == len(data)
        except CacheError:
            refused += 1
        store.put(chat(12), slot_file(chat(12), Form(window=4, transposed=True)))
    assert refused > 50
