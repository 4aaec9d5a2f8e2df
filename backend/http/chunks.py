"""One shape for the stream events of every server."""

import math
import os
from dataclasses import dataclass, field
from typing import Any

from kvchat.backend.errors import ProtocolError
from kvchat.backend.http.call_pieces import CallPiece, parse_pieces
from kvchat.backend.http.sse import DONE

# Other servers' words for OpenAI's finish reasons.
_FINISH_REASONS = {
    **dict.fromkeys(("max_tokens", "model_length", "model_context_window_exceeded"), "length"),
    **dict.fromkeys(("safety", "recitation", "prohibited_content", "sensitive"), "content_filter"),
    **dict.fromkeys(("abort", "network_error", "insufficient_system_resource"), "error"),
}


@dataclass(frozen=True, slots=True)
class Chunk:
    """None means that this event does not say."""

    text: str = ""
    reasoning: str = ""
    # The server's name for the field that held the reasoning.
    reasoning_field: str | None = None
    calls: tuple[CallPiece, ...] = ()
    # OpenRouter's signed form of the reasoning, which it wants back after a call.
    reasoning_details: tuple[dict[str, Any], ...] = ()
    logprobs: tuple[float, ...] = ()
    finish_reason: str | None = None
    # The stop text that ended the reply.
    stopped_at: str | None = None
    is_refusal: bool = False
    done: bool = False
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    # Cached tokens that the server reports beside `prompt_tokens`, and may have left out of it.
    uncounted_tokens: int = 0
    # How far the prompt has been read, cached tokens included.
    position: int | None = None
    seconds: float | None = None
    generated: int | None = None
    tokens_per_second: float | None = None
    drafted: int | None = None
    accepted: int | None = None
    # The server's name for the reply. It is no output, so `is_empty` ignores it.
    reply_id: str = field(default="", compare=False)

    @property
    def is_empty(self) -> bool:
        return self == _NOTHING


_NOTHING = Chunk()


def parse_chunk(event: dict[str, Any]) -> Chunk:
    if DONE in event:
        return Chunk(done=True)
    if progress := _part(event, "prompt_progress"):
        return Chunk(
            prompt_tokens=_count(progress, "total"),
            cached_tokens=_count(progress, "cache"),
            position=_count(progress, "processed"),
            seconds=(_number(progress, "time_ms") or 0) / 1000,
        )
    choices = event.get("choices") or [{}]
    if not isinstance(choices, list) or not isinstance(choice := choices[0], dict):
        raise ProtocolError(event)
    # A server that ignores `stream` sends the whole message.
    delta = _part(choice, "delta") or _part(choice, "message")
    usage, timings = _part(event, "usage"), _part(event, "timings")
    text, thought = _content(delta.get("content"))
    key = next((name for name in ("reasoning_content", "reasoning") if _text(delta, name)), None)
    prompt, cached = _prompt_counts(usage, timings)
    refusal, finish = _text(delta, "refusal"), _text(choice, "finish_reason").lower()
    return Chunk(
        text=(text or _text(choice, "text")) + refusal,
        reasoning=_text(delta, key) if key else thought,
        reasoning_field=key,
        calls=parse_pieces(delta.get("tool_calls")),
        reasoning_details=_objects(delta.get("reasoning_details")),
        logprobs=_logprobs(_part(choice, "logprobs").get("content")),
        finish_reason=_FINISH_REASONS.get(finish, finish) or None,
        stopped_at=_text(_part(event, "__verbose"), "stopping_word") or None,
        is_refusal=bool(refusal),
        done=event.get("stop") is True,
        prompt_tokens=prompt,
        cached_tokens=cached,
        uncounted_tokens=_uncounted_tokens(usage),
        generated=_count(usage, "completion_tokens") or _count(timings, "predicted_n"),
        tokens_per_second=_number(timings, "predicted_per_second"),
        drafted=_count(timings, "draft_n"),
        accepted=_count(timings, "draft_n_accepted"),
        reply_id=str(event.get("id", "")),
    )


def parse_ollama_chunk(event: dict[str, Any]) -> Chunk:
    """One line of an answer from /api/chat or /api/generate."""
    message = _part(event, "message")
    generated, nanoseconds = _count(event, "eval_count"), _number(event, "eval_duration")
    prompt, cached = _count(event, "prompt_eval_count"), _count(event, "prompt_eval_cached_count")
    # Each call comes whole, and old versions give them all the same number and no id.
    calls = parse_pieces(message.get("tool_calls"))
    return Chunk(
        text=_text(message, "content") or _text(event, "response"),
        reasoning=_text(message, "thinking"),
        calls=tuple(call._replace(id=call.id or os.urandom(6).hex()) for call in calls),
        logprobs=_logprobs(event.get("logprobs")),
        finish_reason=_text(event, "done_reason") or None,
        done=event.get("done") is True,
        prompt_tokens=prompt,
        cached_tokens=cached if (cached or 0) <= (prompt or 0) else None,
        generated=generated,
        tokens_per_second=generated * 1e9 / nanoseconds if generated and nanoseconds else None,
    )


def _content(content: object) -> tuple[str, str]:
    """The text and the reasoning. Mistral sends both as a list of parts."""
    if not isinstance(content, list):
        return _text({"content": content}, "content"), ""
    text, reasoning = "", ""
    for part in content:
        if not isinstance(part, dict):
            raise ProtocolError({"content": content})
        if part.get("type") in ("thinking", "reasoning"):
            reasoning += "".join(_content(part.get(part["type"]) or part.get("text")))
        else:
            text += _text(part, "text") or _text(part, "refusal")
    return text, reasoning


def _prompt_counts(usage: dict[str, Any], timings: dict[str, Any]) -> tuple[int | None, int | None]:
    cached, evaluated = _count(timings, "cache_n"), _count(timings, "prompt_n")
    if cached is not None and evaluated is not None:
        return cached + evaluated, cached
    prompt = _count(usage, "prompt_tokens")
    cached = _count(_part(usage, "prompt_tokens_details"), "cached_tokens")
    # SGLang has reported more cached tokens than the prompt has, which tells nothing.
    return prompt, None if prompt is None or (cached or 0) > prompt else cached


def _uncounted_tokens(usage: dict[str, Any]) -> int:
    """Some gateways pass on Anthropic's count, which is only of the tokens that were not cached."""
    cached = _count(_part(usage, "prompt_tokens_details"), "cached_tokens") or 0
    names = ("cache_read_input_tokens", "cache_creation_input_tokens")
    beside = sum(_count(usage, name) or 0 for name in names)
    return max(beside, cached if cached > (_count(usage, "prompt_tokens") or 0) else 0)


def _part(parent: dict[str, Any], name: str) -> dict[str, Any]:
    value = parent.get(name)
    return value if isinstance(value, dict) else {}


def _objects(value: object) -> tuple[dict[str, Any], ...]:
    entries = value if isinstance(value, list) else ()
    return tuple(entry for entry in entries if isinstance(entry, dict))


def _text(parent: dict[str, Any], name: str) -> str:
    value = parent.get(name)
    if value is not None and not isinstance(value, str):
        raise ProtocolError({name: value})
    return value or ""


def _number(parent: dict[str, Any], name: str) -> float | None:
    value = parent.get(name)
    return value if isinstance(value, int | float) and 0 <= value < 2**53 else None


def _count(parent: dict[str, Any], name: str) -> int | None:
    number = _number(parent, name)
    return None if number is None else int(number)


def _logprobs(entries: object) -> tuple[float, ...]:
    if not isinstance(entries, list):
        return ()
    values = (entry.get("logprob") for entry in entries if isinstance(entry, dict))
    return tuple(v for v in values if isinstance(v, int | float) and -math.inf < v < math.inf)
