"""Side questions and alternative replies: branches that start from a state that is already there.

No state is saved after their replies, so the checkpoints of the active branch keep their rank in
eviction. If the user goes on from such a reply, it is read and saved then.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count, islice

from kvchat.backend.cancel import Cancel
from kvchat.backend.errors import Cancelled, ContextOverflow
from kvchat.backend.events import SaveState, ignore
from kvchat.backend.turns.jobs import EnsureSaved
from kvchat.sessions.arguments import check_type
from kvchat.sessions.chat.events import Event, Listener, MessageAdded
from kvchat.sessions.chat.records import Message
from kvchat.sessions.chat.tree import SIDE_QUESTION, last_finished_turn
from kvchat.sessions.conversation.editing import ACTIVE, new_message
from kvchat.sessions.conversation.generate import ReplyRequest, generate
from kvchat.sessions.conversation.model_chat import ModelChat
from kvchat.sessions.errors import InputError

MAX_ALTERNATIVES = 20
_SEEDS = 2**31


def ask_aside(chat: ModelChat, text: str, listener: Listener) -> Message:
    """Answer a question after the last finished turn, and store both beside the active branch."""
    check_type("text", text, str)
    if not text.strip():
        raise InputError("The question is empty.", "Type something to ask.")
    if (end := last_finished_turn(chat.path())) is None:
        raise InputError("This chat has no reply to ask about yet.", "Send it as a message.")
    target, settings = chat.target(), chat.settings
    with chat.replying(end.id, target, listener) as cancel:
        question = replace(
            new_message(end.id, "user", text), label=SIDE_QUESTION, day=chat.day_after(end.id)
        )
        chat.add([question], activate=False)
        listener(MessageAdded(question))
        save_before_leaving(chat, end.id, listener, cancel)
        history = chat.history(question.id)
        start = new_message(question.id, "assistant", "")
        policy = chat.cache_policy(question.id)
        request = ReplyRequest(
            target, history, policy, settings, start, moves_leaf=False, may_call_tools=False
        )
        try:
            with chat.answering(question.id):
                return generate(chat.workspace.backend, request, listener, cancel, store_in=chat)
        except ContextOverflow as overflow:
            # Recovery from an overflow would change the active branch.
            raise InputError(overflow.problem, "Make room with /compact, and ask again.") from None


def write_alternatives(
    chat: ModelChat, wanted: int, message_id: str | None, listener: Listener
) -> list[Message]:
    """More replies in place of the last one at or before a message. A stop gives those so far.

    After a tool turn they are other answers to the same results: no tool is run.
    """
    check_type("count", wanted, int)
    if not 1 <= wanted <= MAX_ALTERNATIVES:
        raise InputError(
            f"The number of alternatives cannot be {wanted}.", f"Give 1 to {MAX_ALTERNATIVES}."
        )
    end = _what_is_answered(chat.tree.path(chat.resolve(message_id or ACTIVE)))
    target, settings, leaf = chat.target(), chat.settings, chat.resolve(ACTIVE)
    if settings.temperature == 0 or settings.top_k == 1:
        name = "temperature" if settings.temperature == 0 else "top_k"
        raise InputError(
            f"With {name} at {getattr(settings, name):g}, every reply would be the same.",
            f"Raise it, or clear it with /set {name} default.",
        )
    replies: list[Message] = []
    with suppress(Cancelled), chat.replying(end, target, listener) as cancel:
        chat.workspace.backend.runner(chat.chat.id).wait_for_save(ignore, cancel)
        history, policy = chat.history(end), chat.cache_policy(end)
        try:
            for seed in islice(_unused_seeds(settings.seed, chat.tree.children(end)), wanted):
                cancel.check()
                start = new_message(end, "assistant", "")
                is_retry = chat.tree.has_reply(end)
                seeded = replace(settings, seed=seed)
                request = ReplyRequest(target, history, policy, seeded, start, is_retry=is_retry)
                replies.append(generate(chat.workspace.backend, request, listener, cancel, chat))
        finally:
            # Each reply was the leaf while it streamed, so that the user could watch it.
            if leaf != end and leaf in chat.tree:
                chat.select(leaf)
    return replies


def save_before_leaving(chat: ModelChat, end: str, listener: Listener, cancel: Cancel) -> None:
    """Put the state after message `end` on disk, because other text is about to take its slot."""

    def report(event: Event) -> None:
        if not isinstance(event, SaveState):
            listener(event)

    if not chat.is_temporary:
        runner = chat.workspace.backend.runner(chat.chat.id)
        runner.wait_for_save(report, cancel)
        job = EnsureSaved(chat.history(end), chat.cache_policy(end), end == chat.resolve(ACTIVE))
        runner.prepare(chat.target(), job, report, cancel)


def _what_is_answered(path: Sequence[Message]) -> str:
    last = next((each for each in reversed(path) if each.role in ("user", "assistant")), None)
    if last is not None and last.role == "user":
        return last.id
    if last is None or last.parent_id is None:
        raise InputError("There is no message to answer again.", "Send one first.")
    return last.parent_id


def _unused_seeds(chosen: int | None, replies: Sequence[Message]) -> Iterator[int | None]:
    """The chosen seed would repeat one reply, so count up from it. None draws a random seed."""
    used = {each.run.seed for each in replies if each.run}
    for step in count():
        seed = None if chosen is None else (chosen + step) % _SEEDS
        if seed is None or seed not in used:
            yield seed
