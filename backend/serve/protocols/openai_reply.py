"""The shapes of replies and errors that OpenAI's chat and text completions share."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from dataclasses import asdict

from kvchat.backend.events import Delta
from kvchat.backend.replies.request import Outcome
from kvchat.backend.serve.errors import ApiError
from kvchat.backend.serve.protocols.interface import Json

_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class CompletionWriter(ABC):
    """Wraps a choice in a completion or a chunk. A subclass says what the choice holds."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, model: str, include_usage: bool) -> None:
        name = f"{self.id_prefix}-{secrets.token_hex(12)}"
        self._head: Json = {"id": name, "created": int(time.time()), "model": model}
        self._include_usage = include_usage

    @abstractmethod
    def whole_choice(self, outcome: Outcome) -> Json: ...

    @abstractmethod
    def next_choices(self, delta: Delta) -> list[Json]:
        """One for each chunk that the delta gives."""

    @abstractmethod
    def last_choice(self) -> Json:
        """That of the chunk which carries the finish reason."""

    def whole(self, outcome: Outcome) -> Json:
        choice = self.whole_choice(outcome)
        return self._wrapped(self.whole_object, choice, _finish_reason(outcome)) | _counts(outcome)

    def keep_alive(self) -> str:
        return ": waiting\n\n"

    def more(self, delta: Delta) -> str:
        return _events(*(self._wrapped(self.chunk_object, c) for c in self.next_choices(delta)))

    def ending(self, outcome: Outcome) -> str:
        last = self._wrapped(self.chunk_object, self.last_choice(), _finish_reason(outcome))
        # Clients that did not ask for usage may not expect a chunk without choices.
        *chunks, counted = [last, last | {"choices": []}] if self._include_usage else [last]
        return _events(*chunks, counted | _counts(outcome)) + "data: [DONE]\n\n"

    def failure(self, error: ApiError) -> str:
        return _events(error_body(error))

    def _wrapped(self, kind: str, choice: Json, finish_reason: str | None = None) -> Json:
        choice = {"index": 0, **choice, "logprobs": None, "finish_reason": finish_reason}
        return self._head | {"object": kind, "choices": [choice]}


def error_body(error: ApiError) -> Json:
    general_type = "invalid_request_error" if error.status < 500 else "server_error"
    fields: Json = {
        "message": error.message,
        "type": _ERROR_TYPES.get(error.status, general_type),
        "param": error.param,
        "code": error.code,
    }
    if overflow := error.overflow:
        # These are the fields of llama.cpp's error.
        fields["type"] = "exceed_context_size_error"
        fields["n_prompt_tokens"] = overflow.prompt_tokens
        fields["n_ctx"] = overflow.context_size
    return {"error": fields}


def _events(*values: Json) -> str:
    return "".join(f"data: {json.dumps(value)}\n\n" for value in values)


def _finish_reason(outcome: Outcome) -> str:
    if outcome.finish_reason in ("length", "content_filter"):
        return outcome.finish_reason
    return "tool_calls" if outcome.calls else "stop"


def _counts(outcome: Outcome) -> Json:
    prompt, completion = outcome.counts.prompt_tokens, outcome.completion_tokens
    usage = {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": None if prompt is None or completion is None else prompt + completion,
        "prompt_tokens_details": {"cached_tokens": outcome.counts.reused_tokens},
    }
    return {"usage": usage, "kvchat": kvchat_counts(outcome)}


def kvchat_counts(outcome: Outcome) -> Json:
    """The object that kvchat adds to a reply of any protocol."""
    times = {"ttft_ms": outcome.ttft_ms, "tokens_per_second": outcome.tokens_per_second}
    return asdict(outcome.counts) | {"completion_tokens": outcome.completion_tokens} | times
