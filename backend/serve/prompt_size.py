"""Counting a request's tokens. The engine renders and tokenises even while it is busy."""

from contextlib import suppress
from dataclasses import replace

from kvchat.backend.cancel import Cancel
from kvchat.backend.engine.handle import Engine
from kvchat.backend.engine.target import Target
from kvchat.backend.errors import ConnectionLost, ContextOverflow, EngineError
from kvchat.backend.events import ignore
from kvchat.backend.prompt.history import History
from kvchat.backend.prompt.parts import Picture
from kvchat.backend.prompt.rendering import PromptRenderer
from kvchat.backend.prompt.tool_support import require_tool_support
from kvchat.backend.replies.model_defaults import thinking_facts, with_thinking
from kvchat.backend.serve.errors import ApiError
from kvchat.backend.serve.tags import tagged
from kvchat.backend.service import Backend

# No token is shorter than a byte. This leaves as much again for what the template adds.
_MOST_TOKENS_PER_BYTE = 2


class PromptSizes:
    """Any thread may call it."""

    def __init__(self, backend: Backend, target: Target) -> None:
        self._backend = backend
        self._target = target

    def count(self, history: History) -> int:
        """Waits for a turn at the engine only if it has stopped, or must load its projector."""
        engine = self._backend.last_engine(self._target)
        if engine and not engine.dialect.renders_prompts:
            raise ApiError(400, "Counting needs llama.cpp, and this model is on another server.")
        if engine and (engine.vision or not history.images):
            with suppress(ConnectionLost):
                return _count(engine, history)
        engine = self._backend.engine(self._target, ignore, Cancel(), bool(history.images))
        return _count(engine, history)

    def refuse_overflow(self, history: History, request_bytes: int) -> None:
        """Raises ContextOverflow now, where the reply would raise it after waiting for its turn."""
        engine = self._backend.last_engine(self._target)
        limit = engine.about.largest_context if engine else None
        if not (engine and limit and engine.dialect.renders_prompts):
            return
        if (request_bytes + len(history.system)) * _MOST_TOKENS_PER_BYTE < limit:
            return
        try:
            # Measuring an image would wait for the engine, so this is the least that it needs.
            tokens = self.count(_without_images(history))
        except EngineError:
            # The reply meets the same fault, and knows how to mend or explain it.
            return
        if tokens + 1 >= limit:
            raise ContextOverflow(tokens, limit)


def _count(engine: Engine, history: History) -> int:
    if history.tools:
        require_tool_support(engine)
    if history.images and not engine.vision:
        raise ApiError(400, f"The model {engine.about.model} cannot see images.")
    history = with_thinking(tagged(history), thinking_facts(engine))
    return len(PromptRenderer(engine).tokens(history))


def _without_images(history: History) -> History:
    return replace(history, messages=tuple(each.replacing(Picture) for each in history.messages))
