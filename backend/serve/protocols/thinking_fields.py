"""The many ways in which a request asks for more or less reasoning."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field

from kvchat.backend.serve.fields import ClosedFields, Fields, Unsupported, refusal
from kvchat.backend.serve.parsing import Defaults, ServedModel

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max", "auto", "default", ""]
# The most tokens of reasoning. -1 asks for no limit.
_Budget = Annotated[int, Field(ge=-1, lt=2**31)]
# Templates know three levels.
_LEVELS: dict[Effort | None, str] = {
    "minimal": "low",
    "low": "low",
    "medium": "medium",
    "high": "high",
    "xhigh": "high",
    "max": "high",
}


class Reasoning(ClosedFields):
    """OpenRouter's form."""

    effort: Effort | None = None
    enabled: bool | None = None
    exclude: bool | None = None
    max_tokens: _Budget | None = None
    # The whole reasoning is given, so no summary is needed.
    summary: str | None = None


class Thinking(ClosedFields):
    """The form of Anthropic and DeepSeek."""

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: _Budget | None = None


class TemplateArguments(Fields):
    """Any others are passed to the template as they are."""

    enable_thinking: bool | None = None
    reasoning_effort: Effort | None = None


class ThinkingFields(Fields):
    unsupported: ClassVar[Unsupported] = {
        "reasoning_budget_message": (),
        "reasoning_budget*": (-1,),
        "thinking_*budget*": (-1,),
        "reasoning_format": ("auto", "deepseek"),
    }

    reasoning_effort: Effort | None = None
    reasoning: Reasoning | None = None
    thinking: Thinking | bool | None = None
    enable_thinking: bool | None = None
    # Ollama's form.
    think: bool | Effort | None = None
    include_reasoning: bool | None = None
    chat_template_kwargs: TemplateArguments | None = None
    # The first two are llama.cpp's names, and the third is vLLM's.
    thinking_budget_tokens: _Budget | None = None
    reasoning_budget_tokens: _Budget | None = None
    thinking_token_budget: _Budget | None = None

    @property
    def shows_reasoning(self) -> bool:
        is_excluded = self.reasoning and self.reasoning.exclude
        return self.include_reasoning is not False and not is_excluded

    @property
    def asked_thinking(self) -> bool | None:
        """None if the request does not say. A switch beats an effort."""
        if (switch := self._switch) is not None:
            return switch
        return False if self._effort == "none" else (self._effort in _LEVELS or None)

    def wants_thinking(self, defaults: Defaults) -> bool | None:
        if self._switch is None and self._effort in _LEVELS and defaults.thinking is None:
            # The effort alone makes the model think, and the prompt needs no switch.
            return None
        return defaults.thinking if self.asked_thinking is None else self.asked_thinking

    def wanted_effort(self, defaults: Defaults) -> str | None:
        return _LEVELS.get(self._effort, defaults.reasoning_effort)

    def wanted_budget(self, defaults: Defaults, model: ServedModel) -> int | None:
        """The most tokens of reasoning. Raises ApiError if the model cannot be held to that."""
        thinking = self.thinking if isinstance(self.thinking, Thinking) else None
        budgets = {
            "thinking.budget_tokens": thinking.budget_tokens if thinking else None,
            "reasoning.max_tokens": self.reasoning.max_tokens if self.reasoning else None,
            "thinking_budget_tokens": self.thinking_budget_tokens,
            "reasoning_budget_tokens": self.reasoning_budget_tokens,
            "thinking_token_budget": self.thinking_token_budget,
        }
        for field, budget in budgets.items():
            if budget is not None and budget >= 0:
                if not model.ends_reasoning:
                    raise refusal(field, "needs llama.cpp, and this model is on another server.")
                return budget
        return defaults.thinking_budget

    @property
    def _switch(self) -> bool | None:
        thinking = self.thinking
        switches = (
            self.chat_template_kwargs.enable_thinking if self.chat_template_kwargs else None,
            self.enable_thinking,
            self.reasoning.enabled if self.reasoning else None,
            thinking.type != "disabled" if isinstance(thinking, Thinking) else thinking,
            self.think,
        )
        return next((each for each in switches if isinstance(each, bool)), None)

    @property
    def _effort(self) -> Effort | None:
        efforts = (
            self.chat_template_kwargs.reasoning_effort if self.chat_template_kwargs else None,
            self.reasoning_effort,
            self.reasoning.effort if self.reasoning else None,
            self.think if isinstance(self.think, str) else None,
        )
        return next(filter(None, efforts), None)
