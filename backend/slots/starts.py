"""Gathering what the slot and the cache have of some tokens, for `plan.py` to choose from."""

from kvchat.backend.checkpoints.records import Checkpoint
from kvchat.backend.images import ends_in_image
from kvchat.backend.slots.checkpoints import SlotCheckpoints
from kvchat.backend.slots.contents import SlotContents
from kvchat.backend.slots.plan import (
    COLD,
    Action,
    Start,
    answering_again,
    choose,
    from_slot,
    is_worth_cutting,
)
from kvchat.backend.slots.slot import Slot
from kvchat.backend.tokens import NEGLIGIBLE, Tokens, starts_with

# With no more than this left to read, no checkpoint is worth looking for.
_NEARLY_THERE = 4 * NEGLIGIBLE


def find_start(
    checkpoints: SlotCheckpoints,
    slot: Slot,
    tokens: Tokens,
    old: int,
    is_prompt: bool,
    ends_in_reply: bool,
) -> tuple[Start, int]:
    """The best way to begin on `tokens`, and how many of them any stored state shares.

    The first `old` tokens are older history. `is_prompt` means that a reply is to follow.
    """
    namespace, target = checkpoints.namespace, tokens
    if is_prompt:
        # The engine needs a token to evaluate, and an exact chat reads its message whole.
        target = tokens[: old if checkpoints.exact else -1]
    old = min(old, len(target))
    held = _usable_contents(checkpoints, slot, target)
    kept = COLD
    if is_prompt and not (namespace.can_cut_back or checkpoints.exact):
        kept = answering_again(held, namespace.key, tokens, slot.engine.draft_tokens)
    if kept == COLD:
        kept = from_slot(held, namespace.key, target, namespace.can_cut_back, ends_in_reply)
    if kept.action is Action.REWIND and ends_in_image(target[: kept.position]):
        # A request could end only before the image, and the engine has no way back to there.
        kept = Start(Action.STEP_BACK, kept.position)
    if kept.position >= old - NEGLIGIBLE // 2 and len(target) - kept.position <= _NEARLY_THERE:
        return kept, kept.position
    checkpoints.wait_for_packing(target, kept.position)
    longest = slot.cells if slot.engine.slots > 1 else None
    match = checkpoints.lookup(target, longest)
    checkpoint = match.checkpoint
    if checkpoint and checkpoint.shared < min(checkpoint.length, len(target)):
        checkpoint = _cheapest(checkpoints, checkpoint, target, old, kept)
    if checkpoints.exact and checkpoint and checkpoint.shared > kept.position:
        kept = COLD
    return choose(kept, checkpoint, old), match.agreed


def _usable_contents(
    checkpoints: SlotCheckpoints, slot: Slot, target: Tokens
) -> SlotContents | None:
    held, group = slot.contents, checkpoints.policy.group
    if held is None or (checkpoints.exact and not held.loaded):
        return None
    if group and held.user.group != group:
        # Reusing part of another group's text would show in the counts how much was guessed right.
        return held if held.reply_from is None and starts_with(target, held.tokens) else None
    return held


def _cheapest(
    checkpoints: SlotCheckpoints, longer: Checkpoint, target: Tokens, old: int, kept: Start
) -> Checkpoint | None:
    """Choose between `longer`, which has to be cut back, and a shorter state that loads sooner."""
    shorter = checkpoints.lookup(target[:old], longer.length).checkpoint if old else None
    whole = checkpoints.lookup(target, longer.shared).checkpoint
    other = max(filter(None, (whole, shorter)), key=lambda each: each.shared, default=None)
    instead = max(kept.position, other.shared if other else 0)
    speed = checkpoints.speed.tokens_per_second
    return longer if is_worth_cutting(longer, instead, old, speed) else other
