"""The one place that asks the backend for a reply."""

import time
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from kvchat.backend import events
from kvchat.backend.cache_policy import CachePolicy
from kvchat.backend.cancel import Cancel
from kvchat.backend.engine.target import Target
from kvchat.backend.errors import Cancelled, KvchatError
from kvchat.backend.prompt.history import History
from kvchat.backend.replies.request import Outcome, Request, Sampling
from kvchat.sessions.chat.events import Listener
from kvchat.sessions.chat.records import Message, MessageStatus, Run
from kvchat.sessions.conversation.editing import ChatEditor
from kvchat.sessions.conversation.recorder import Recorder
from kvchat.sessions.settings.chat_settings import SAMPLERS, ChatSettings

if TYPE_CHECKING:
    from kvchat.backend.service import Backend

# The settings that a run keeps, so that a replay can ask in the same way.
_RECORDED = (
    *(*SAMPLERS, "system", "date", "max_tokens", "exact"),
    *("thinking", "reasoning_effort", "thinking_budget"),
)


@dataclass(frozen=True)
class ReplyRequest:
    target: Target
    history: History
    policy: CachePolicy
    settings: ChatSettings
    # The reply before its first token: its id, its parent, and any text that it continues.
    start: Message
    logprobs: bool = False
    # Whether the chat goes on from this reply, so that the state after it is worth saving.
    save_state: bool = False
    schema: dict[str, object] | None = None
    # Whether another model than the chat's writes this one reply.
    borrows_model: bool = False
    # Whether the history has been answered before, so that none of it is new.
    is_retry: bool = False
    # False for a reply that is stored beside the active branch.
    moves_leaf: bool = True
    may_call_tools: bool = True
    # Whether nobody waits for it. It then ends, with Cancelled, as soon as it is in the way.
    is_background: bool = False


def generate(
    backend: "Backend",
    request: ReplyRequest,
    listener: Listener,
    cancel: Cancel,
    store_in: ChatEditor | None = None,
) -> Message:
    """Stream one reply, and return it with its run.

    With `store_in` the reply is stored as it streams. A stop after its first text then returns it
    as interrupted, and a failure stores it so before raising. Otherwise a stop raises Cancelled.
    """
    reply = _StreamedReply(request)
    recorder = store_in and Recorder(
        store_in, request.start, reply.so_far, listener, request.moves_leaf
    )

    def report(event: events.Event) -> None:
        if isinstance(event, events.Delta):
            reply.note_timing(event)
            if recorder:
                recorder.begin()
        listener(event)

    history = request.history
    # A schema's grammar leaves no room for a call, and some templates refuse the two together.
    if history.tools and (request.schema is not None or not request.may_call_tools):
        # The tools stay in the prompt, so that its tokens do not change.
        history = history.with_options(tool_options=(("tool_choice", "none"),))
    tag = request.start.id if request.save_state else None
    try:
        asked = Request(
            history,
            request.policy,
            reply.sampling,
            report,
            cancel,
            tag,
            reply.outcome,
            old_messages=len(history.messages) if request.is_retry else None,
            is_background=request.is_background,
        )
        backend.runner(request.policy.owner).reply(request.target, asked)
    except BaseException as error:
        if not (recorder and recorder.has_begun):
            raise
        problem = error.problem if isinstance(error, KvchatError) else None
        message = recorder.finish(reply.ended("interrupted", problem))
        if not isinstance(error, Cancelled):
            raise
        return message
    message = reply.ended("done")
    if recorder:
        message = recorder.finish(message)
        if request.schema is not None and not message.tool_calls:
            from kvchat.sessions.conversation.schemas import check_reply

            check_reply(message, request.schema)
    return message


class _StreamedReply:
    """Owns the outcome that the backend fills in, and turns it into a message."""

    def __init__(self, request: ReplyRequest) -> None:
        self.sampling = _sampling(request)
        self.outcome = Outcome()
        self._request = request
        self._reasoning_began: float | None = None
        self._reasoning_ms: float | None = None

    def note_timing(self, delta: events.Delta) -> None:
        if delta.reasoning:
            now = time.monotonic()
            self._reasoning_began = self._reasoning_began or now
            self._reasoning_ms = (now - self._reasoning_began) * 1000

    def so_far(self) -> Message:
        """Safe to call from another thread while the reply streams."""
        start = self._request.start
        return replace(
            start,
            text=start.text + "".join(self.outcome.text[:]),
            reasoning=start.reasoning + "".join(self.outcome.reasoning[:]),
            tool_calls=self.outcome.calls,
            status="streaming",
        )

    def ended(self, status: MessageStatus, error: str | None = None) -> Message:
        outcome, chosen = self.outcome, self._request.settings.chosen()
        settings = {name: value for name, value in chosen.items() if name in _RECORDED}
        settings = outcome.default_samplers | settings
        settings |= _stop_strings(self._request.settings)
        facts: dict[str, object] = {
            # A chat with no model chosen goes on with the last file that its runs name.
            "model": None if self._request.borrows_model else outcome.model_path,
            "schema": self._request.schema,
            "template_arguments": outcome.template_arguments,
        }
        facts["think_tags"] = outcome.think_tags and list(outcome.think_tags)
        run = Run(
            model=outcome.model,
            seed=self.sampling.seed,
            settings=settings | {name: value for name, value in facts.items() if value},
            conditions=outcome.conditions,
            counts=outcome.counts,
            completion_tokens=outcome.completion_tokens,
            finish_reason=outcome.finish_reason,
            ttft_ms=outcome.ttft_ms,
            tokens_per_second=outcome.tokens_per_second,
            reasoning_ms=self._reasoning_ms,
            drafted_tokens=outcome.drafted_tokens,
            accepted_tokens=outcome.accepted_tokens,
            logprobs=tuple(outcome.logprobs) if self.sampling.logprobs else None,
            error=error,
        )
        return replace(self.so_far(), status=status, run=run)


def _sampling(request: ReplyRequest) -> Sampling:
    import secrets

    settings = request.settings
    chosen = settings.chosen()
    samplers = {name: chosen[name] for name in SAMPLERS if name in chosen} | _stop_strings(settings)
    seed = secrets.randbelow(2**31) if settings.seed is None else settings.seed
    return Sampling(
        seed,
        settings.max_tokens,
        samplers,
        request.logprobs,
        request.schema,
        settings.thinking_budget,
    )


def _stop_strings(settings: ChatSettings) -> dict[str, list[str]]:
    return {"stop": list(settings.stop)} if settings.stop else {}
