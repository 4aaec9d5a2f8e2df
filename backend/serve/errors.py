"""Failures as a client is told them. Each protocol puts them in its own shape."""

from dataclasses import dataclass

from kvchat.backend.errors import (
    Cancelled,
    ConnectionLost,
    ContextOverflow,
    KvchatError,
    ModelError,
    RequestRefused,
    ToolsUnsupported,
)


@dataclass(eq=False)
class ApiError(Exception):
    status: int
    message: str
    # The request's field that is at fault.
    param: str | None = None
    code: str | None = None
    overflow: ContextOverflow | None = None

    def __str__(self) -> str:
        return self.message


def api_error(error: Exception) -> ApiError | None:
    """None for an error that kvchat did not foresee."""
    match error:
        case ApiError():
            return error
        case ContextOverflow(prompt_tokens=tokens, context_size=size):
            # These are llama.cpp's words. Clients match them, and then shorten the chat.
            request = f"request ({tokens} tokens)" if tokens else "the request"
            context = f"context size ({size} tokens)" if size else "context size"
            return ApiError(
                400,
                f"{request} exceeds the available {context}, try increasing it",
                code="context_length_exceeded",
                overflow=error,
            )
        case Cancelled():
            return ApiError(503, "kvchat serve is stopping.")
        case RequestRefused(status=status):
            # The client's key was good: a 401 from further on is not its to fix.
            return ApiError(400 if status in (400, 422) else 502, error.problem)
        case ToolsUnsupported():
            advice = "Send no tools, or serve another model."
            return ApiError(400, f"{error.problem} {advice}", param="tools")
        case ConnectionLost():
            return ApiError(502, error.problem)
        case ModelError():
            return ApiError(400, str(error))
        case KvchatError():
            return ApiError(500, str(error))
    return None
