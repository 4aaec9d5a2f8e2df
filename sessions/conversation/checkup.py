"""A real save, restart and restore, to tell whether resuming works with a model and server."""

from dataclasses import dataclass, replace

from kvchat.backend.cancel import Cancel
from kvchat.backend.engine.handle import Engine
from kvchat.backend.prompt.history import History, HistoryMessage
from kvchat.backend.tokens import NEGLIGIBLE
from kvchat.backend.turns.jobs import Resume
from kvchat.sessions.chat.events import Listener
from kvchat.sessions.chat.records import Message, Run
from kvchat.sessions.conversation.conversation import Conversation
from kvchat.sessions.conversation.editing import new_message
from kvchat.sessions.conversation.generate import ReplyRequest, generate
from kvchat.sessions.conversation.histories import history_message
from kvchat.sessions.settings.chat_settings import ChatSettings

# It takes the chat's id, so that no checkpoint of an earlier checkup can match.
_QUESTION = "The key to shed {} is under the blue pot, beside the second step. Where is it?"
_SAMPLING = ChatSettings(seed=1, max_tokens=8)


@dataclass(frozen=True)
class Checkup:
    engine: Engine
    resumes: bool
    detail: str


def check_resuming(empty_chat: Conversation, listener: Listener) -> Checkup:
    """Nothing is stored in the chat, so its checkpoints go when the workspace closes."""
    backend, target, cancel = empty_chat.workspace.backend, empty_chat.target(), Cancel()
    policy = empty_chat.cache_policy(None)

    def answer(history: History, save_state: bool) -> Message:
        start = new_message(None, "assistant", "")
        request = ReplyRequest(target, history, policy, _SAMPLING, start, save_state=save_state)
        return generate(backend, request, listener, cancel)

    question = HistoryMessage.of("user", _QUESTION.format(empty_chat.chat.id), tag="first")
    history = empty_chat.history(None).then(question)
    first = answer(history, save_state=True)
    history = history.then(history_message(first))
    saved = backend.runner(policy.owner).prepare(target, Resume(history, policy), listener, cancel)
    engine = backend.engine(target, listener, cancel)
    if saved.problem:
        return Checkup(engine, False, f"nothing was saved: {saved.problem}")

    backend.restart(target, listener, cancel)
    policy = replace(policy, conditions=(first.run or Run()).conditions)
    history = history.then(HistoryMessage.of("user", "And the step?", tag="second"))
    counts = (answer(history, save_state=False).run or Run()).counts
    resumes = counts.cache_source == "disk" and (counts.reprocessed_tokens or 0) <= NEGLIGIBLE
    step = "restarted the engine" if engine.is_own else "emptied the server's slot"
    detail = f"saved {saved.tokens:,} tokens, {step}, reused {counts.reused_tokens}"
    detail += f", reprocessed {counts.reprocessed_tokens}"
    return Checkup(
        engine, resumes, f"{detail} ({counts.miss_reason})" if counts.miss_reason else detail
    )
