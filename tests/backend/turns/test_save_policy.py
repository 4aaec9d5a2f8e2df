"""The pure decisions of what to save and how to count."""

from hypothesis import given
from hypothesis import strategies as st

from kvchat.backend.checkpoints.records import BoundaryId, BoundaryKind
from kvchat.backend.replies.counting import count_prompt
from kvchat.backend.turns.save_policy import Decision, SaveCosts, decide

MESSAGE = BoundaryId("chat", "", "reply")
seconds = st.floats(0, 100)
costs = st.builds(SaveCosts, seconds, st.none() | seconds, seconds, st.booleans())
spans = st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40)).map(sorted).map(tuple))


@given(costs)
def test_a_persons_message_is_always_saved_or_covered(costs):
    decision = decide(MESSAGE, costs, back_to_back=False)
    assert decision is Decision.SAVE or (
        decision is Decision.SAVE_IN_A_PAUSE and costs.can_cut_back
    )


@given(costs)
def test_back_to_back_a_boundary_is_skipped_only_if_covered_or_cheap_to_read(costs):
    if decide(MESSAGE, costs, back_to_back=True) is not Decision.SAVE:
        assert costs.can_cut_back or costs.reread_seconds < 5 * costs.write_seconds
        assert costs.write_seconds > 0.1 * costs.seconds_since_save


def test_back_to_back_a_slow_write_is_not_spent_on_a_short_exchange():
    assert decide(MESSAGE, SaveCosts(1, 0.2, 3), back_to_back=True) is Decision.SKIP
    assert decide(BoundaryId("chat", "", ""), SaveCosts(1, 0.2, 3), True) is Decision.SAVE


def test_a_retry_state_must_spare_more_than_it_costs():
    retry = BoundaryId("chat", "", "question", BoundaryKind.RETRY)
    assert decide(retry, SaveCosts(1, 0.5), back_to_back=False) is Decision.SKIP
    assert decide(retry, SaveCosts(1, 2), back_to_back=False) is Decision.SAVE


@given(spans, st.integers(0, 30))
def test_each_evaluated_token_of_the_prompt_counts_once(spans, old):
    evaluated = {token for start, end in spans for token in range(start, min(end, 30))}
    counts = count_prompt(30, spans, old, "memory")
    assert counts.reprocessed_tokens == sum(token < old for token in evaluated)
    assert counts.new_tokens == sum(token >= old for token in evaluated)
    assert counts.reused_tokens == 30 - len(evaluated)
