"""Whether the reasoning of finished turns takes room in a prompt. Many templates leave it out."""

from kvchat.backend.engine.handle import Engine
from kvchat.backend.prompt.history import History, HistoryMessage
from kvchat.backend.prompt.parts import Reasoning
from kvchat.backend.prompt.rendering import PromptRenderer


def shows_past_reasoning(engine: Engine, history: History) -> bool:
    """Tried with the history's own options, on an engine that renders prompts."""

    def length(reasoning: str) -> int:
        reply = HistoryMessage.of("assistant", "b", Reasoning(reasoning))
        turns = (HistoryMessage.of("user", "a"), reply, HistoryMessage.of("user", "c"))
        return len(PromptRenderer(engine).tokens(history.first(0).then(*turns)))

    return length("one") != length("one, two and three")
