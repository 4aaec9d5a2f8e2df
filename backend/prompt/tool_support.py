"""Whether an engine can take a chat's tools, found by rendering them. Nothing is evaluated."""

from collections.abc import Sequence
from dataclasses import replace

from kvchat.backend.engine.handle import Engine
from kvchat.backend.errors import RequestRefused, ToolsUnsupported
from kvchat.backend.prompt.history import History, HistoryMessage, ToolDefinition
from kvchat.backend.prompt.rendering import PromptRenderer

_QUESTION = HistoryMessage.of("user", "a")


def require_tool_support(engine: Engine) -> None:
    """A template without tools drops them from the prompt, and the engine gives no error."""
    if not engine.dialect.calls_tools:
        raise ToolsUnsupported(
            f"The model {engine.about.model} cannot use tools: its chat template has none.",
            "Choose another model, or chat without tools (/tools off; ask: --tools none).",
        )


def refused_tools(engine: Engine, history: History) -> dict[str, str]:
    """The engine's objection to each tool whose schema would fail every request."""

    def objection(tools: Sequence[ToolDefinition]) -> str | None:
        try:
            PromptRenderer(engine).tokens(_sample(history, tools))
        except RequestRefused as error:
            return error.problem
        return None

    if not engine.dialect.renders_prompts or not objection(history.tools) or objection(()):
        return {}
    return {tool.name: problem for tool in history.tools if (problem := objection([tool]))}


def tool_tokens(engine: Engine, history: History) -> int | None:
    """What the history's tools add to its prompt. None if the server cannot tell."""
    if not engine.dialect.renders_prompts:
        return None
    renderer = PromptRenderer(engine)
    with_tools, without = (renderer.tokens(_sample(history, t)) for t in (history.tools, ()))
    return len(with_tools) - len(without)


def _sample(history: History, tools: Sequence[ToolDefinition]) -> History:
    return replace(history, messages=(_QUESTION,), tools=tuple(tools))
