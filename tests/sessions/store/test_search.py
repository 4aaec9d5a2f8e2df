from dataclasses import replace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kvchat.sessions.chat.records import Attachment
from tests.support.records import AWKWARD, chain, full_record

TEXTS = (
    "The borrow checker rejects this",
    "Café crème, s'il vous plaît",
    "今日は東京で会議があります",
    "In C++ use List<int> AND not a raw array",
    "Plain C has no templates",
    "checker of the borrow",
    "100% sure 🙂🎉 snake_case",
    "Привет, МИР",
    "नमस्ते दुनिया",
    "한국어를 배워요",
    AWKWARD + " afterwards",
)


@pytest.fixture
def filled(store):
    store.add_chat(chain(*TEXTS, title="Odds and ends"))
    return store


@pytest.mark.parametrize(
    ("words", "expected", "marked"),
    [
        ("borrow checker", [5, 0], ["checker", "borrow"]),
        ("bor", [5, 0], ["bor"]),
        ('"borrow checker"', [0], ["borrow checker"]),
        ('"borrow chec', [5, 0], ["chec", "borrow"]),
        ("rejects?", [0], ["rejects"]),
        ("cafe CREME", [1], ["Café", "crème"]),
        ("s'il", [1], ["s'il"]),
        ("東京", [2], ["東京"]),
        ("京", [2], ["京"]),
        ("京東", [], []),
        ("c++", [3], ["C++"]),
        ("++", [3], ["++"]),
        ("list<int>", [3], ["List<int>"]),
        ("AND", [3], ["AND"]),
        ("borrow OR templates", [], []),
        ("%", [6], ["%"]),
        ("_case", [6], ["_case"]),
        ("🎉", [6], ["🎉"]),
        ("мир", [7], ["МИР"]),
        ("दुनिया", [8], ["दुनिया"]),
        ("국어", [9], ["국어"]),
        ("afterwards", [10], ["afterwards"]),
        ("  ", [], []),
    ],
)
def test_what_is_typed_is_found_and_marked(filled, words, expected, marked):
    hits = filled.search(words)
    assert [hit.message_id for hit in hits] == [f"m{number}" for number in expected]
    assert [hit.snippet[start:end] for hit in hits[:1] for start, end in hit.matches] == marked


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.text() | st.sampled_from([*'"*^():-+{}\\ \0\ud800', "NEAR", "NOT", "c"])))
def test_no_characters_break_a_search(filled, pieces):
    for hit in filled.search("".join(pieces)):
        assert all(0 <= start < end <= len(hit.snippet) for start, end in hit.matches)


def test_every_branch_and_every_part_of_a_message_is_searched(store):
    store.add_chat(full_record())
    for words, expected in [("print", "a3"), ("tables", "q1"), ("should", "a1"), ("root", "y1")]:
        (hit,) = store.search(words)
        assert (hit.message_id, hit.title) == (expected, "Tides")
        assert words in hit.snippet


def test_a_snippet_is_one_line_around_the_match(store):
    store.add_chat(chain("filler\n" * 500 + "needle\n" + "filler " * 500))
    (hit,) = store.search("needle")
    assert hit.snippet.startswith("…filler ") and hit.snippet.endswith("…")
    assert "\n" not in hit.snippet and len(hit.snippet) < 170
    assert [hit.snippet[start:end] for start, end in hit.matches] == ["needle"]


def test_the_index_follows_changes_and_the_limit_holds(store):
    store.add_chat(record := chain(*["same"] * 5))
    store.finish_message("chat", replace(record.messages[1], text="other"))
    store.delete_branch("chat", "m4")
    assert [hit.message_id for hit in store.search("same")] == ["m3", "m2", "m0"]
    assert len(store.search("same", limit=2)) == 2


def test_messages_rank_above_attachments_and_tool_results(store):
    record = chain("the tide", "a tide, with a file", "see the file", "tide table", "and this")
    file = (Attachment("a.txt", "high tide"),)
    changes = [{}, {"attachments": file}, {"attachments": file}, {"role": "tool"}]
    messages = [
        replace(each, **new) for each, new in zip(record.messages, [*changes, {}], strict=True)
    ]
    store.add_chat(replace(record, messages=tuple(messages)))
    ids = [each.id for each in messages]
    assert [hit.message_id for hit in store.search("tide")] == [ids[1], ids[0], ids[3], ids[2]]
    assert [hit.message_id for hit in store.search("tide", limit=1)] == [ids[1]]
