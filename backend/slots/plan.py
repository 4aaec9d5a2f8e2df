"""How to begin reading a prompt: from the slot, from a checkpoint, or from nothing."""

from dataclasses import dataclass
from enum import Enum, auto

from kvchat.backend.checkpoints.records import Checkpoint
from kvchat.backend.slots.contents import SlotContents
from kvchat.backend.tokens import NEGLIGIBLE, Tokens, common_length

# From this length a message is worth a state of its own, for retries.
LONG_MESSAGE = 64
# Room for what closes a reply and opens the next message.
FRAMING_TOKENS = 32
# The engine keeps a way back to this many tokens before the end of each request.
ENGINE_REWIND = 4
_RESTORED_BYTES_PER_SECOND = 1e9
_STEP_SECONDS = 1.0


class Action(Enum):
    KEEP = auto()
    # The engine goes back by itself, when the next request parts from what the slot holds.
    STEP_BACK = auto()
    # The same, in a request of its own that ends at the position.
    REWIND = auto()
    RESTORE = auto()
    COLD = auto()


@dataclass(frozen=True)
class Start:
    action: Action
    # How many tokens are in place after the action.
    position: int
    # Tokens of a reply past the position, which the engine reuses if one request spans them.
    reply_ahead: int = 0
    # What RESTORE restores.
    checkpoint: Checkpoint | None = None


COLD = Start(Action.COLD, 0)


def from_slot(
    held: SlotContents | None,
    key: str,
    target: Tokens,
    can_cut_back: bool,
    ends_in_reply: bool = False,
) -> Start:
    """What the slot alone can give towards holding exactly `target`."""
    if held is None or held.user.namespace_key != key:
        return COLD
    common = common_length(held.tokens, target)
    reply_ahead = held.reply_length if common == len(held.tokens) else 0
    if held.reply_from is None and common == len(held.tokens):
        return Start(Action.KEEP, common)
    if can_cut_back:
        return Start(Action.KEEP, common, reply_ahead) if common > NEGLIGIBLE else COLD
    # Any other state goes back only within its last request, by the engine's own means.
    if held.reply_from is None or common < max(held.reply_from, 1):
        return COLD
    # A target that ends in a reply could equal the slot, which aborts older engines. So rewind.
    if common < len(target) and not (ends_in_reply and common == len(held.tokens)):
        return Start(Action.STEP_BACK, common, reply_ahead)
    # Older engines also abort when they land on a point of their own with nothing left to read.
    common = min(common, len(held.tokens) - 1)
    if common <= held.reply_from or common == len(held.tokens) - ENGINE_REWIND:
        return COLD
    return Start(Action.REWIND, common)


def answering_again(held: SlotContents | None, key: str, prompt: Tokens, drafted: int) -> Start:
    """What the slot gives for another reply to the very prompt that it has just answered.

    The engine steps back to just before the prompt's end, and can do so any number of times.
    """
    if held is None or held.user.namespace_key != key or held.reply_from is None:
        return COLD
    position = len(prompt) - ENGINE_REWIND
    # A reply's last token is never read, and a prompt that equals the slot aborts older engines.
    holds_more = held.reply_length - drafted > 1
    can_step_back = holds_more and held.reply_from <= position and held.tokens == prompt
    return Start(Action.STEP_BACK, position) if can_step_back else COLD


def choose(slot: Start, checkpoint: Checkpoint | None, boundary: int) -> Start:
    """Restore if that spares reading old history, or much of the message after `boundary`."""
    if checkpoint is None:
        return slot
    gain = checkpoint.shared - slot.position
    if slot == COLD:
        worthwhile = checkpoint.shared == checkpoint.length or gain > NEGLIGIBLE
    else:
        worthwhile = gain > (NEGLIGIBLE if slot.position < boundary else LONG_MESSAGE // 2)
    return Start(Action.RESTORE, checkpoint.shared, 0, checkpoint) if worthwhile else slot


def is_worth_cutting(
    checkpoint: Checkpoint, instead: int, old: int, tokens_per_second: float | None
) -> bool:
    """Whether to restore a long state for its start, when `instead` tokens can be had cheaply.

    Every chat's state opens like every other's for a few tokens, which is no reason to load it.
    """
    gain = checkpoint.shared - instead
    if min(checkpoint.shared, old) - instead > NEGLIGIBLE:
        return True
    restore_seconds = checkpoint.size / _RESTORED_BYTES_PER_SECOND
    return gain > NEGLIGIBLE and gain / (tokens_per_second or 1) > restore_seconds


def retry_points(prompt: Tokens, next_boundary: Tokens, slides: bool) -> list[int]:
    """How much of an answered prompt to save, for retries and for the boundary to build on."""
    common = min(common_length(prompt, next_boundary), len(prompt) - 1)
    if common == len(prompt) - ENGINE_REWIND:
        common -= 1
    # After restoring a sliding window, newer engines go back a little further by themselves.
    near = NEGLIGIBLE - ENGINE_REWIND - 1 if slides else NEGLIGIBLE
    return [common] if len(prompt) - common <= near else [common, len(prompt) - 1]


def step_size(tokens_per_second: float | None) -> int:
    """Tokens for one request. Between requests the slot is known, so work can stop there."""
    if tokens_per_second is None:
        return 64
    return min(max(int(tokens_per_second * _STEP_SECONDS) // 32 * 32, 32), 8192)
