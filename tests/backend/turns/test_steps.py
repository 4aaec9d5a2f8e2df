"""Properties of the plan, for every kind of model, goal and policy. No engine is needed."""

from hypothesis import given, settings
from hypothesis import strategies as st

from kvchat.backend.cache_policy import CachePolicy, Keep
from kvchat.backend.checkpoints.records import BoundaryId, BoundaryKind
from kvchat.backend.prompt.save_points import SavePoint
from kvchat.backend.slots.plan import COLD, Action, Start
from kvchat.backend.tokens import as_tokens
from kvchat.backend.turns.plan import (
    Begin,
    Costs,
    Generate,
    Goal,
    Prefill,
    Purpose,
    Save,
    SaveInAPause,
    plan,
)

LENGTH = 30_000
TOKENS = as_tokens([7] * LENGTH)
CHAT = CachePolicy("chat")
ALONG = [BoundaryKind[name] for name in "MESSAGE ATTACHMENTS STEP PROGRESS DIVERGENCE".split()]  # noqa: SIM905


def point(position, kind=BoundaryKind.MESSAGE):
    return SavePoint(position, BoundaryId("chat", "", f"m{position}", kind))


def costs(speed=1000.0, seconds_a_token=0.0, dense=False):
    return Costs(speed, lambda length: length * seconds_a_token, lambda _: False, 0, dense, 0)


def goal_of(purpose):
    has_end = purpose in (Purpose.HOLD, Purpose.SAVE)
    return Goal(purpose, TOKENS, LENGTH, end=point(LENGTH) if has_end else None)


positions = st.integers(1, LENGTH - 1)
points = st.lists(st.builds(point, positions, st.sampled_from(ALONG)), max_size=12).map(
    lambda found: sorted(found, key=lambda each: each.position)
)
starts = st.just(COLD) | st.builds(
    Start, st.sampled_from([Action.KEEP, Action.STEP_BACK, Action.RESTORE]), positions
)
any_costs = st.builds(costs, st.none() | st.floats(10, 1e4), st.floats(0, 1e-4), st.booleans())
policies = st.builds(CachePolicy, st.just("chat"), keep=st.sampled_from(Keep))


@settings(max_examples=300)
@given(st.sampled_from(Purpose), starts, points, st.integers(0, LENGTH), any_costs, policies)
def test_reading_only_goes_forward_and_saves_what_was_read(
    purpose, start, points, saved, costs, policy
):
    steps = plan(goal_of(purpose), start, points, saved, costs, policy)
    position, is_held = start.position, start.action is not Action.STEP_BACK
    assert sum(isinstance(step, Begin) for step in steps[1:]) == 0
    for step in steps:
        if isinstance(step, Prefill):
            # A request that ends where a slot has still to step back to aborts older engines.
            assert step.length > position or (step.length == position and is_held)
            position, is_held = step.length, True
        elif isinstance(step, Save | SaveInAPause):
            assert step.point.position == position > saved
            is_before_question = step.point.kind.name in ("MESSAGE", "ATTACHMENTS", "DIVERGENCE")
            is_piles = policy.keep is Keep.ATTACHMENTS and is_before_question
            assert policy.keep is Keep.CHECKPOINTS or purpose is Purpose.HOLD or is_piles
    assert (steps[-1] == Generate()) == (purpose is Purpose.REPLY)
    assert position < LENGTH or purpose is not Purpose.REPLY


@given(starts, st.sets(positions), st.integers(0, LENGTH), any_costs, st.sampled_from(Keep))
def test_an_exact_chat_is_split_at_every_message_whatever_is_saved(start, at, saved, costs, keep):
    ahead = [each for each in sorted(at) if each > start.position]
    policy = CachePolicy("chat", exact=True, keep=keep)
    steps = plan(goal_of(Purpose.REPLY), start, list(map(point, ahead)), saved, costs, policy)
    assert [step.length for step in steps if isinstance(step, Prefill)] == ahead
    assert [step.point.position for step in steps if isinstance(step, Save)] == ahead


def progress_saves(costs):
    choices = [point(at, BoundaryKind.PROGRESS) for at in range(256, LENGTH - 256, 256)]
    steps = plan(goal_of(Purpose.REPLY), COLD, choices, 0, costs, CHAT)
    return [step.point.position for step in steps if isinstance(step, Save)]


@given(st.floats(10, 1e4), st.floats(0, 1e-4), st.booleans())
def test_saves_within_long_text_add_at_most_a_tenth(speed, seconds_a_token, dense):
    saves = progress_saves(costs(speed, seconds_a_token, dense))
    assert sum(saves) * seconds_a_token <= 0.1 * LENGTH / speed


def test_long_text_gets_evenly_spaced_states_unless_it_can_be_cut_back():
    assert progress_saves(costs(speed=5000)) == [3840 * number for number in range(1, 8)]
    assert progress_saves(costs(speed=5000, dense=True)) == []
