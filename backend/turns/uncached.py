"""A reply from a server whose state kvchat cannot save. It reports what the server tells."""

import re
from dataclasses import replace

from kvchat.backend.engine.handle import Engine
from kvchat.backend.errors import ContextOverflow, EngineError, RequestRefused
from kvchat.backend.events import Counts, Notice, Reading, SaveState
from kvchat.backend.http.chunks import Chunk
from kvchat.backend.prompt.image_parts import without_images
from kvchat.backend.prompt.rendering import PromptRenderer
from kvchat.backend.slots.connector import QueueHead
from kvchat.backend.tokens import NEGLIGIBLE
from kvchat.backend.turns.counting import count_prompt
from kvchat.backend.turns.image_support import NOT_SAVED, after_refusal
from kvchat.backend.turns.jobs import JobRun
from kvchat.backend.turns.miss_reasons import changed, conditions_of
from kvchat.backend.turns.request import Request
from kvchat.backend.turns.stream import request_body, stream_reply

_NO_SAVING = "the server no longer had the chat in memory, and cannot save it"
# Scripts without spaces: Thai, Lao, Tibetan, Myanmar, Khmer and kana; then Chinese characters.
_UNSPACED, _HAN = "\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff", "\u3400-\u9fff"
_AT_LEAST_A_TOKEN = re.compile(
    rf"[{_UNSPACED}]{{1,6}}|[{_HAN}]{{1,3}}|[^\s,;:/=\"{_UNSPACED}{_HAN}\u3000-\u303f\uff00-\uff20]+"
)


class UncachedResponder:
    """Has no slot to take and nothing to save, so any number can be at work at once."""

    def __init__(self, head: QueueHead) -> None:
        self.head = head
        # With no slot to lock, only its place in the queue keeps kvchat's engine from replacement.
        if not head.engine.is_own:
            head.leave()

    def reply(self, request: Request) -> bool:
        engine = self.head.engine
        try:
            _reply(engine, request)
        except RequestRefused as error:
            if engine.is_llama or request.outcome.has_output:
                raise
            _reply(engine, after_refusal(engine, request, error))
        return True

    def save_turn(self, run: JobRun) -> bool:
        self.prepare(run)
        return True

    def prepare(self, run: JobRun) -> None:
        problem = "this server cannot save its state"
        run.result.problem = NOT_SAVED if self.head.engine.pool else problem
        run.report(SaveState("unavailable", reason=run.result.problem))

    def release(self) -> None:
        pass


def _reply(engine: Engine, request: Request) -> None:
    history, outcome = request.history, request.outcome
    outcome.conditions = conditions_of(engine, history)
    messages = PromptRenderer(engine).messages(without_images(history))
    fewest = sum(_fewest_tokens(message["content"]) for message in messages)
    context = engine.about.context_size
    if context and not engine.is_llama and fewest >= context:
        raise ContextOverflow(None, context)
    old = _old_tokens(engine, request)
    if engine.pool:
        request.report(Notice(f"A restart reads this chat again: {NOT_SAVED}. Newer builds can."))
    reason = changed(history.policy.conditions, outcome.conditions) or _NO_SAVING
    if history.tools and reason == _NO_SAVING:
        reason = "the server had not read the tool calls as it shows them, and cannot read ahead"

    def observe(chunk: Chunk) -> None:
        if chunk.prompt_tokens:
            outcome.counts = _counts(chunk.prompt_tokens, chunk.cached_tokens, old, reason)
        if chunk.position is not None:
            request.report(Reading(outcome.counts, chunk.position, _seconds_left(chunk)))

    chunks = engine.api.chat(request_body(engine, request), request.cancel)
    stream_reply(engine, request, chunks, observe)
    if not outcome.has_output and outcome.finish_reason is None:
        raise EngineError(
            "The server sent an empty answer.",
            "The chat may be longer than its context: raise that, or use /compact.",
        )
    if (read := outcome.counts.prompt_tokens) is not None and read < 0.9 * fewest:
        request.report(
            Notice(
                f"The server read only {read:,} tokens of a chat of at least {fewest:,}, so it "
                "dropped some. Raise its context length, or use /compact."
            )
        )


def _old_tokens(engine: Engine, request: Request) -> int | None:
    """How much of the prompt was there before this message, if that can be known."""
    history, renderer = request.history, PromptRenderer(engine)
    if history.is_text:
        return None
    if request.is_first:
        return 0
    if not engine.is_llama or history.images:
        return None
    if step := history.last_step:
        return len(renderer.step_boundary(history.first(step)))
    return len(renderer.boundary(history.first(history.last_question)))


def _fewest_tokens(text: str) -> int:
    """No tokeniser makes fewer tokens than there are words, or word-sized runs of characters."""
    return len(_AT_LEAST_A_TOKEN.findall(text))


def _counts(prompt: int, cached: int | None, old: int | None, reason: str) -> Counts:
    if cached is None:
        return Counts(prompt)
    if old is None:
        return Counts(prompt, cached, cache_source="memory" if cached else "none")
    counts = count_prompt(prompt, [(cached, prompt)], old, "memory")
    missed = (counts.reprocessed_tokens or 0) > NEGLIGIBLE
    return replace(counts, miss_reason=reason if missed else None)


def _seconds_left(chunk: Chunk) -> float | None:
    position = chunk.position or 0
    read = position - (chunk.cached_tokens or 0)
    if read <= 0 or not chunk.seconds or not chunk.prompt_tokens:
        return None
    return (chunk.prompt_tokens - position) * chunk.seconds / read
