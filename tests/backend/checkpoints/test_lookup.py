"""Finding states among all chats', and what the index keeps about them."""

import random
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from kvchat.backend.checkpoints import ledger
from kvchat.backend.checkpoints.chunks import Piece
from kvchat.backend.checkpoints.eviction import next_victims
from kvchat.backend.checkpoints.index import _is_damaged
from kvchat.backend.checkpoints.lookup import ANYONE, Keepers
from kvchat.backend.checkpoints.records import BoundaryId, BoundaryKind, Match
from kvchat.backend.tokens import as_tokens, common_length
from tests.backend.checkpoints.test_structure import NAMESPACE, Store, chat
from tests.support.slotfiles import Form, slot_file

DENSE = replace(NAMESPACE, can_cut_back=True)


@pytest.fixture
def store(home, tmp_path):
    return Store(home, tmp_path)


def add(store, tokens, owner="a", kind=BoundaryKind.MESSAGE, group="", namespace=NAMESPACE):
    is_one_of_many = kind in (BoundaryKind.PROGRESS, BoundaryKind.DIVERGENCE)
    tag, position = ("m", len(tokens)) if is_one_of_many else (str(list(tokens)), 0)
    boundary = BoundaryId(owner, "", tag, kind, group=group, position=position)
    store.add(namespace, boundary, tokens, [Piece(None, 4, lambda: b"rows")])


def eviction_order(store):
    order = []
    with store.index.transaction() as db:
        while held := ledger.held(db):
            victim = next_victims(held)[0].id
            order.append(len(ledger.tokens_of(db, victim)))
            ledger.drop(db, victim, None)
    return order


def test_the_lookup_equals_a_comparison_with_every_state(store):
    chance, states = random.Random(1), {}

    def near_a_state():
        start = list(chance.choice([(), *states]))[: chance.randrange(60)]
        return as_tokens(start + chance.choices((1, 2), k=chance.randrange(1, 25)))

    for number in range(60):
        tokens, group = near_a_state(), chance.choice(("", "served"))
        add(store, tokens, f"{group}{number}", group=group)
        states.setdefault(tuple(tokens), set()).add(group)
    for _ in range(200):
        prompt, longest = near_a_state(), chance.choice((None, 30))
        namespace, group = chance.choice((NAMESPACE, DENSE)), chance.choice(("", "served"))
        agreed, usable = 0, [(0, 0)]
        for state, groups in states.items():
            shared = common_length(as_tokens(state), prompt)
            is_whole, is_visible = shared == len(state), not group or group in groups
            if is_whole or is_visible:
                agreed = max(agreed, shared)
            fits = len(state) <= (longest or len(state))
            if is_whole or (is_visible and namespace.can_cut_back and fits):
                usable.append((shared, -len(state)))
        match = store.lookup(namespace, prompt, Keepers(group), longest)
        found = (match.checkpoint.shared, -match.checkpoint.length) if match.checkpoint else (0, 0)
        assert (found, match.agreed) == (max(usable), agreed)


def test_an_exact_state_is_never_cut_back(store):
    exact = replace(DENSE, fingerprint={"exact": "cpu"})
    add(store, chat(50), namespace=exact)
    assert store.lookup(exact, chat(40), ANYONE) == Match(None, 40)


def test_a_lookup_reads_few_states_whole(store, monkeypatch):
    for owner in range(10):
        for length in range(40, 100, 10):
            add(store, chat(30) + as_tokens([owner] * (length - 30)), str(owner))
    read, tokens_of = [], ledger.tokens_of
    monkeypatch.setattr(ledger, "tokens_of", lambda *row: read.append(row) or tokens_of(*row))
    assert store.lookup(DENSE, chat(30) + as_tokens([7] * 15 + [99])).checkpoint.shared == 45
    assert len(read) <= 6


def test_progress_stays_and_goes_first_and_a_divergence_goes_last(store):
    kinds = ("MESSAGE", "DIVERGENCE", "RETRY", "PROGRESS", "PROGRESS", "MESSAGE")
    for number, kind in enumerate(kinds, 1):
        add(store, chat(10 * number), kind=BoundaryKind[kind])
    order = eviction_order(store)
    assert sorted(order[:2]) == [40, 50] and order[2] == 30 and order[-1] == 20


@pytest.mark.parametrize(("owner", "is_covered"), [("a", True), ("b", False)])
def test_only_a_chats_own_longer_state_covers_it(store, owner, is_covered):
    for length, each in ((10, "a"), (20, "a"), (30, owner)):
        add(store, chat(length), each, namespace=DENSE)
    with store.index.transaction() as db:
        assert [each.covered for each in ledger.held(db)] == [False, is_covered, False]


def test_chats_that_part_in_mid_text_share_their_rows(home, tmp_path):
    store, form = Store(home, tmp_path, budget=2_000_000), Form(row=256)
    whole = store.put(chat(500), slot_file(chat(500), form))
    other = chat(500, branch_at=450)
    assert store.put(other, slot_file(other, form), owner="b") < whole / 4
    store.release({"a": None})
    assert store.get(other) == slot_file(other, form) and store.pack_bytes() < 1.01 * whole


def test_a_cache_written_by_0_2_0_keeps_every_checkpoint_and_its_kind(store, home):
    shutil.unpack_archive(Path(__file__).with_name("cache-0.2.0.zip"), home.checkpoints)
    index = store.boundary_index
    for length, boundary in {
        10: BoundaryId("a", "", ""),
        20: BoundaryId("a", "", "m1", BoundaryKind.ATTACHMENTS),
        25: BoundaryId("a", "", "m1", BoundaryKind.RETRY_BASE),
        30: BoundaryId("a", "", "m1", BoundaryKind.RETRY),
        35: BoundaryId("a", "", "m2", BoundaryKind.CONTINUE),
        40: BoundaryId("a", "", "s/m2"),
        50: BoundaryId("serve:2026-12-01:x", "", "anchor.chain", BoundaryKind.STEP),
        60: BoundaryId("a", "", "m4", BoundaryKind.PROGRESS, position=60),
    }.items():
        assert index.checkpoint_at(NAMESPACE, boundary).length == length
        assert store.get(chat(length)) == slot_file(chat(length), Form(recurrent=500))
    assert index.owners() == {"a"} and index.owners("served") == {"serve:2026-12-01:x"}
    assert not _is_damaged(store.index.path)
    order = eviction_order(store)
    assert order[0] == 60 and set(order[-4:-2]) == {10, 20} and set(order[-2:]) == {40, 50}
