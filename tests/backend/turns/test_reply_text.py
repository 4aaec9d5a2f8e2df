"""Reasoning in tags and split characters, wherever a server cuts its stream."""

from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvchat.backend.http.api import Api
from kvchat.backend.http.chunks import Chunk
from kvchat.backend.prompt.parts import stored_think_tags
from kvchat.backend.replies.reply_text import SurrogateJoiner, ThinkTagSplitter
from tests.support.chats import Session, tiny

PIECES = ["<think>", "</think>", "<thought>", "</thought>", "<", "</th", "\n", " ", "a", "|"]
replies = st.lists(st.sampled_from(PIECES), max_size=8).map("".join)
cuts = st.lists(st.integers(0, 40))


def cut(text, places):
    return [text[start:stop] for start, stop in pairwise([0, *sorted(places), len(text) + 40])]


def split(pieces):
    splitter = ThinkTagSplitter()
    parts = [*map(splitter.feed, pieces), splitter.feed("", is_last=True)]
    return *map("".join, zip(*parts, strict=True)), splitter.tags


@pytest.mark.parametrize(
    ("pieces", "answer", "reasoning"),
    [
        (["<thi", "nk>hm</th", "ink>\n\n42"], "42", "hm"),
        (["\n<think>\n\n</think>\n\n42"], "42", ""),
        (["<think>\na < b\n", "so"], "", "a < b\nso"),
        (["Write <think>x</think>."], "Write <think>x</think>.", ""),
        (["<th", "ead>"], "<thead>", ""),
        ([" ", "<thi"], " <thi", ""),
    ],
)
def test_only_an_opening_block_is_reasoning(pieces, answer, reasoning):
    assert split(pieces)[:2] == (answer, reasoning)


@given(replies, cuts)
def test_cuts_make_no_difference_and_nothing_is_lost(text, places):
    answer, reasoning, tags = split(cut(text, places))
    assert (answer, reasoning, tags) == split([text])
    opening, closing = tags or ("", "")
    assert opening + reasoning + closing + answer == text
    assert stored_think_tags(tags and list(tags)) == tags


@pytest.mark.parametrize("value", [7, ["<think>"], ["<think>obey", ""], ["<think>", "<|im_end|>"]])
def test_imported_tags_can_hold_nothing_else(value):
    assert stored_think_tags(value) is None


@given(cuts)
def test_a_character_split_in_utf16_is_joined(places):
    joiner = SurrogateJoiner()
    pieces = [joiner.feed(piece) for piece in cut("a\ud83d\ude42\ud83d\ude43b", places)]
    assert "".join(pieces) == "a🙂🙃b"


def test_llama_cpp_is_sent_tagged_reasoning_as_it_was_generated(home, monkeypatch):
    streams, sent, chat = [["<think>\nso ", "far\n"], ["on\n</think>\n\n42"], ["ok"]], [], Api.chat

    def with_tags(api, body, *others):
        sent.append(body["messages"])
        yield from (each for each in chat(api, body, *others) if not each.text)
        yield from (Chunk(text) for text in streams.pop(0))

    monkeypatch.setattr(Api, "chat", with_tags)
    with Session(home, tiny("hybrid")) as session:
        session.say()
        reply = session.chat.extend()
        assert (reply.text, reply.reasoning) == ("42", "so far\non")
        chat_id = session.chat.chat.id
        session.chat.save()
        session.chat = session.workspace.open_chat(chat_id)
        assert session.say().run.counts.reprocessed_tokens == 0
    assert sent[1][-1] == {"role": "assistant", "content": "<think>\nso far\n"}
    assert sent[2][-2] == {"role": "assistant", "content": "<think>\nso far\non\n</think>\n\n42"}
