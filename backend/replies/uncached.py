"""A reply from a server whose state kvchat cannot save. It reports what the server tells."""

from dataclasses import replace

from kvchat.backend.engine.handle import Engine
from kvchat.backend.errors import ContextOverflow, EngineError, RequestRefused
from kvchat.backend.events import Counts, Notice, Reading
from kvchat.backend.http.chunks import Chunk
from kvchat.backend.prompt.image_parts import without_images
from kvchat.backend.prompt.rendering import PromptRenderer
from kvchat.backend.replies.counting import count_prompt
from kvchat.backend.replies.cut_prompts import check_whole_prompt_was_read, fewest_tokens
from kvchat.backend.replies.image_support import NOT_SAVED, after_refusal
from kvchat.backend.replies.miss_reasons import changed, conditions_of
from kvchat.backend.replies.request import Request
from kvchat.backend.replies.stream import request_body, stream_reply
from kvchat.backend.tokens import NEGLIGIBLE

_NO_SAVING = "the server no longer had the chat in memory, and cannot save it"


def reply_uncached(engine: Engine, request: Request) -> None:
    """Stream into the request's outcome. Raises PromptCut, after the reply, if text was dropped."""
    try:
        _reply(engine, request)
    except RequestRefused as error:
        if not engine.dialect.may_take_images or request.outcome.has_output:
            raise
        _reply(engine, after_refusal(engine, request, error))


def _reply(engine: Engine, request: Request) -> None:
    history, outcome = request.history, request.outcome
    outcome.conditions = conditions_of(engine, history, request.policy)
    fewest = 0
    if not engine.dialect.refuses_long_prompts:
        fewest = fewest_tokens(PromptRenderer(engine).messages(without_images(history)))
    if (context := engine.about.context_size) and fewest >= context:
        raise ContextOverflow(None, context)
    old = _old_tokens(engine, request)
    if engine.pool:
        request.report(Notice(f"A restart reads this chat again: {NOT_SAVED}. Newer builds can."))
    reason = changed(request.policy.conditions, outcome.conditions) or _NO_SAVING
    if history.tools and reason == _NO_SAVING:
        reason = "the server had not read the tool calls as it shows them, and cannot read ahead"

    read: int | None = None

    def observe(chunk: Chunk) -> None:
        nonlocal read
        if chunk.prompt_tokens:
            read = chunk.prompt_tokens + chunk.uncounted_tokens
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
    if read is not None:
        check_whole_prompt_was_read(read, fewest)


def _old_tokens(engine: Engine, request: Request) -> int | None:
    """How much of the prompt was there before this message, if that can be known."""
    history, renderer = request.history, PromptRenderer(engine)
    if history.is_text:
        return None
    if request.is_first:
        return 0
    if not engine.dialect.renders_prompts or history.images:
        return None
    if step := history.last_step:
        return len(renderer.step_boundary(history.first(step)))
    return len(renderer.boundary(history.first(history.last_question)))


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
