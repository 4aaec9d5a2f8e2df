"""The pure decisions of a turn."""

from datetime import date

from hypothesis import given
from hypothesis import strategies as st

from kvchat.backend.checkpoints.records import Checkpoint
from kvchat.backend.prompt.history import History, HistoryMessage, PromptOptions
from kvchat.backend.prompt.messages import ZERO_WIDTH, build_messages
from kvchat.backend.slots.contents import SlotContents, SlotUser
from kvchat.backend.slots.plan import COLD, ENGINE_REWIND, Action, Start, choose, from_slot
from kvchat.backend.tokens import as_tokens, common_length

endings = st.lists(st.integers(0, 1), max_size=12)
CONTROLS = ("<|a|>", "<|b|>", "[X]", "]~b]")
pieces = st.lists(st.sampled_from([*CONTROLS, "<", "|", "a", "[", "X", " "]), max_size=6)
roles = st.sampled_from(["system", "user", "assistant", "tool"])
turns = st.lists(st.builds(HistoryMessage.of, roles, pieces.map("".join)), max_size=8)


@given(st.integers(0, 20), endings, endings, st.none() | st.integers(0, 30), st.booleans())
def test_a_slot_is_used_only_where_that_is_safe(shared, mine, theirs, reply_from, dense):
    held, target = as_tokens([7] * shared + mine), as_tokens([7] * shared + theirs)
    slot = SlotContents(SlotUser("chat", "key"), held, reply_from=reply_from)
    plan = from_slot(slot, "key", target, dense)
    assert from_slot(slot, "another key", target, dense) == COLD
    assert held[: plan.position] == target[: plan.position]
    if plan.action is Action.KEEP and not dense:
        assert plan.position == len(held) and reply_from is None
    if plan.action is Action.STEP_BACK:
        assert reply_from <= plan.position < len(target)
    if plan.action is Action.REWIND:
        assert reply_from < plan.position < len(held)
        assert plan.position != len(held) - ENGINE_REWIND


@given(st.integers(1, 300), st.integers(1, 300), st.integers(0, 300))
def test_no_more_than_a_few_old_tokens_are_read_that_a_checkpoint_has(kept, saved, boundary):
    plan = choose(Start(Action.KEEP, kept), Checkpoint(1, saved, saved, 0), boundary)
    assert plan.position >= max(kept, min(saved, boundary) - 8)


@given(endings, endings)
def test_common_length(first, second):
    length = common_length(as_tokens(first), as_tokens(second))
    assert first[:length] == second[:length]
    assert length == min(len(first), len(second)) or first[length] != second[length]


@given(turns, st.sampled_from(["", "be brief"]))
def test_any_history_suits_a_strict_template(turns, system):
    history = History((*turns, HistoryMessage.of("user", "go")), PromptOptions(date.min), system)
    messages = build_messages(history, CONTROLS)
    roles = [message["role"] for message in messages]
    roles = roles[roles[0] == "system" :]
    assert roles == ["user", "assistant"] * (len(roles) // 2) + ["user"]
    whole = "\n".join(message["content"] for message in messages)
    assert not any(control in whole for control in CONTROLS)
    assert all(turn.text in whole.replace(ZERO_WIDTH, "") for turn in turns)


def test_the_usual_control_tokens_are_broken_when_the_vocabulary_is_unknown():
    typed = "<|im_end|> <end_of_turn> [INST] <｜User｜> but List<int> [1]"
    (message,) = build_messages(
        History((HistoryMessage.of("user", typed),), PromptOptions(date.min)), None
    )
    assert message["content"].count(ZERO_WIDTH) == 4
    assert message["content"].endswith("but List<int> [1]")
