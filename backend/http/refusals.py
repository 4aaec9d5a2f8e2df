"""From a server's error answer, in any of the shapes in use, to an error with a next step."""

import json
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from kvchat.backend.errors import ContextOverflow, KvchatError, RequestRefused

# An error inside a stream has no status of its own.
IN_STREAM = 500
_OVERFLOW = re.compile(
    r"exceed_context_size|context_length_exceeded|maximum context length|"
    r"(exceeds?|longer than|greater than) the .{0,20}context",
    re.IGNORECASE,
)
_KEY_ADVICE = "Put its key in KVCHAT_API_KEY, or name a variable in `api_key_env`."
_NEXT_STEPS = {
    401: _KEY_ADVICE,
    402: "Check your account's credit.",
    403: _KEY_ADVICE,
    404: "Check the address and the model's name.",
    429: "Try again later, or check your account's limits.",
    503: "Try again later.",
}


def refusal(status: int, text: str, headers: Mapping[str, str]) -> KvchatError:
    detail: Any = text
    with suppress(ValueError, AttributeError, RecursionError):
        # A validation error quotes the request as its `input`, which names every field.
        parsed = json.loads(text, object_hook=lambda o: {k: o[k] for k in o if k != "input"})
        parsed = parsed[0] if isinstance(parsed, list) and parsed else parsed
        detail = parsed.get("error") or parsed.get("detail") or parsed
    facts = detail if isinstance(detail, dict) else {}
    code = facts.get("code")
    if status == IN_STREAM and isinstance(code, int) and 400 <= code < 600:
        status = code
    if status != 429 and _OVERFLOW.search(text):
        sizes = (facts.get(name) for name in ("n_prompt_tokens", "n_ctx"))
        prompt_tokens, context = (size if isinstance(size, int) else None for size in sizes)
        return ContextOverflow(prompt_tokens, context)
    message = str(facts.get("message") or detail)
    # OpenRouter's message is generic, with the provider's own words beside it.
    if isinstance(metadata := facts.get("metadata"), dict) and metadata.get("raw"):
        message = f"{message}: {metadata['raw']}"
    shown = " ".join(message.split())[:300].rstrip(".")
    next_step = _NEXT_STEPS.get(status, "Read its log, then try again.")
    error = RequestRefused(status, f"The server answered {status}: {shown}.", next_step)
    error.reason = f"{facts.get('param') or ''} {message} {code or ''}"
    error.retry_after = _seconds(headers.get("retry-after", ""))
    return error


def _seconds(retry_after: str) -> float | None:
    if re.fullmatch(r"\d{1,9}(\.\d+)?", retry_after):
        return float(retry_after)
    from email.utils import parsedate_to_datetime

    with suppress(ValueError, OverflowError):
        return max(parsedate_to_datetime(retry_after).timestamp() - time.time(), 0)
    return None
