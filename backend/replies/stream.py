"""Asking for a reply, and turning its stream into events."""

import re
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing

from kvchat.backend.engine.handle import Engine
from kvchat.backend.errors import EngineError, RequestRefused
from kvchat.backend.events import Delta, Notice
from kvchat.backend.http.call_pieces import CallJoiner, CallPiece
from kvchat.backend.http.chunks import Chunk
from kvchat.backend.http.dialects.base import ReplySpec
from kvchat.backend.prompt.rendering import PromptRenderer
from kvchat.backend.replies.reasoning_end import ReasoningEnd
from kvchat.backend.replies.reply_text import SurrogateJoiner, ThinkTagSplitter
from kvchat.backend.replies.request import Outcome, Request

# Shorter than this, a repeat of the old text could be chance.
_ECHO_LENGTH = 12
_BLOCKED_SECONDS = 0.001
_NAP_SECONDS = 0.04
# How llama.cpp fails a reply whose call it cannot read. Newer builds drop the call instead.
_PARSE_FAILURE = re.compile("Failed to parse input|does not match the expected|Invalid diff")
_LOST_CALL = (
    "The model wrote something that the engine could not read, most likely a call to a tool "
    "that does not exist. Nothing was run."
)


def request_body(engine: Engine, request: Request) -> dict[str, object]:
    """The request in the engine's own dialect, for `Api.chat`."""
    renderer, dialect = PromptRenderer(engine), engine.dialect
    history, sampling = request.history, request.sampling
    logprobs = sampling.logprobs
    if logprobs and history.tools and not dialect.gives_logprobs_with_tools:
        request.report(Notice("This engine gives no log-probabilities in a chat with tools."))
        logprobs = False
    may_call = history.tools and ("tool_choice", "none") not in history.options.tool_options
    if sampling.schema is not None and may_call and not dialect.calls_tools_under_schema:
        request.report(Notice("A reply that is held to a schema cannot call tools on this engine."))
    request.outcome.template_arguments = renderer.arguments(history)
    replies = (message for message in history.messages if message.role == "assistant")
    spec = ReplySpec(
        seed=sampling.seed,
        messages=() if history.is_text else renderer.messages(history),
        text=history.text if history.is_text else None,
        continues=request.continues,
        tools=renderer.tools(history),
        tool_options=dict(history.options.tool_options),
        calls=[call for reply in replies for call in reply.calls],
        samplers=sampling.samplers,
        max_tokens=sampling.max_tokens,
        schema=sampling.schema,
        logprobs=logprobs,
        thinking=history.options.thinking,
        effort=history.options.effort,
        thinking_budget=sampling.thinking_budget,
        template_arguments=request.outcome.template_arguments,
    )
    return dialect.request_body(spec)


def stream_reply(
    engine: Engine,
    request: Request,
    chunks: Generator[Chunk, None, None],
    observe: Callable[[Chunk], None],
) -> None:
    """Stream into the request's outcome, showing `observe` every chunk first."""
    outcome, earlier = request.outcome, request.outcome.completion_tokens or 0
    writer, has_failed_to_parse = _ReplyWriter(engine, request), False
    reasoning_end = ReasoningEnd(engine, request)
    try:
        with closing(chunks):
            for chunk in _in_bursts(chunks):
                observe(chunk)
                _record(outcome, chunk, earlier)
                writer.write(chunk.text, chunk.reasoning)
                writer.write_calls(chunk.calls)
                reasoning_end.after(chunk)
    except RequestRefused as error:
        if not (request.history.tools and _PARSE_FAILURE.search(error.problem)):
            raise
        outcome.finish_reason, outcome.calls, has_failed_to_parse = "stop", (), True
    finally:
        writer.write("", "", is_last=True)
    _fill_in_times(request)
    if has_failed_to_parse or (request.history.tools and _has_lost_its_output(outcome)):
        request.report(Notice(_LOST_CALL))
    if outcome.finish_reason == "error":
        raise EngineError("The server ended the reply with an error.", "Try again.")


class _ReplyWriter:
    """Adds one stream's text and reasoning to the outcome, and reports them."""

    def __init__(self, engine: Engine, request: Request) -> None:
        self._request = request
        self._text, self._reasoning = SurrogateJoiner(), SurrogateJoiner()
        self._calls = CallJoiner()
        self._echo, self._splitter = "", ThinkTagSplitter()
        if request.history.is_text:
            self._splitter = ThinkTagSplitter(has_answer=True)
        elif request.continues:
            start = request.history.messages[-1]
            self._echo = PromptRenderer(engine).messages(request.history)[-1]["content"]
            # A server that is not sent the open tag begins its reasoning anew.
            tags = start.think_tags if engine.dialect.keeps_reasoning_tags or start.text else None
            self._splitter = ThinkTagSplitter(tags, bool(start.reasoning), bool(start.text))

    def write(self, text: str, reasoning: str, is_last: bool = False) -> None:
        outcome = self._request.outcome
        if self._echo and text:
            # Some servers open a continuation with the text that is already there.
            if len(self._echo) >= _ECHO_LENGTH or self._splitter.tags:
                text = text.removeprefix(self._echo)
            self._echo = ""
        text, tagged = self._splitter.feed(self._text.feed(text, is_last), is_last)
        reasoning = self._reasoning.feed(reasoning, is_last) + tagged
        outcome.think_tags = self._splitter.tags
        if text or reasoning:
            outcome.text.append(text)
            outcome.reasoning.append(reasoning)
            if reasoning:
                outcome.reasoning_tokens = outcome.completion_tokens or 0
            self._report(text, reasoning)

    def write_calls(self, pieces: Sequence[CallPiece]) -> None:
        if pieces:
            self._request.outcome.calls = self._calls.add(pieces)
            self._report("", "")

    def _report(self, text: str, reasoning: str) -> None:
        request, outcome = self._request, self._request.outcome
        if outcome.ttft_ms is None:
            outcome.ttft_ms = (time.monotonic() - request.started) * 1000
        speed = outcome.tokens_per_second
        request.report(Delta(text, reasoning, outcome.completion_tokens, speed, outcome.calls))


def _has_lost_its_output(outcome: Outcome) -> bool:
    is_empty = not (outcome.calls or "".join(outcome.text).strip())
    return is_empty and outcome.finish_reason == "stop" and (outcome.completion_tokens or 0) > 2


def _in_bursts(chunks: Iterator[Chunk]) -> Iterator[Chunk]:
    """Read a quick stream in bursts: each time this thread wakes, a CPU engine loses a core."""
    asked = time.monotonic()
    for chunk in chunks:
        waited = time.monotonic() - asked
        yield chunk
        has_output = chunk.text or chunk.reasoning or chunk.calls
        if has_output and _BLOCKED_SECONDS < waited < _NAP_SECONDS:
            time.sleep(_NAP_SECONDS)
        asked = time.monotonic()


def _record(outcome: Outcome, chunk: Chunk, earlier: int) -> None:
    outcome.logprobs += chunk.logprobs
    outcome.stopped_at = chunk.stopped_at or outcome.stopped_at
    if chunk.is_refusal:
        outcome.finish_reason = "refusal"
    elif chunk.finish_reason != "stop" or outcome.finish_reason != "refusal":
        outcome.finish_reason = chunk.finish_reason or outcome.finish_reason
    if chunk.generated:
        outcome.completion_tokens = earlier + chunk.generated
        # The first token is timed with the prompt, so one token has no speed.
        if chunk.generated > 1 and chunk.tokens_per_second:
            outcome.tokens_per_second = chunk.tokens_per_second
    if chunk.drafted is not None:
        outcome.drafted_tokens, outcome.accepted_tokens = chunk.drafted, chunk.accepted


def _fill_in_times(request: Request) -> None:
    outcome, elapsed = request.outcome, time.monotonic() - request.started
    if outcome.ttft_ms is None:
        outcome.ttft_ms = elapsed * 1000
    elif outcome.tokens_per_second is None and (outcome.completion_tokens or 0) > 1:
        generating = max(elapsed - outcome.ttft_ms / 1000, 1e-6)
        outcome.tokens_per_second = ((outcome.completion_tokens or 0) - 1) / generating
