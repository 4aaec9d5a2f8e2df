"""What a model does where its chat sets nothing, and what it makes of a reasoning effort."""

from dataclasses import dataclass, field, replace

from kvchat.backend.engine.handle import Engine
from kvchat.backend.events import Notice
from kvchat.backend.prompt.chat_defaults import THINKING_WORDS, UNDECIDED, ChatDefaults
from kvchat.backend.prompt.history import History
from kvchat.backend.prompt.thinking import OFF, effort_words, thinking_control
from kvchat.backend.replies.request import Request


@dataclass(frozen=True)
class ThinkingFacts:
    """What decides a prompt's thinking arguments. It is kept for when no engine runs."""

    model: str = ""
    default: bool | None = None
    efforts: dict[str, str] = field(default_factory=dict)
    # False if a server or the engine's own arguments decide whether the model thinks.
    has_default: bool = True


def thinking_facts(engine: Engine) -> ThinkingFacts:
    return ThinkingFacts(
        model=engine.about.model,
        default=engine.defaults.thinking,
        efforts=effort_words(engine.template),
        has_default=engine.defaults.decides_thinking,
    )


def with_thinking(history: History, facts: ThinkingFacts) -> History:
    """The history with the defaults that its chat has stored for this model, or the catalogue's."""
    options = history.options
    defaults = options.defaults
    if defaults.model != facts.model:
        defaults = ChatDefaults(facts.model)
    default = None
    if facts.has_default:
        if defaults.thinking == UNDECIDED:
            defaults = replace(defaults, thinking=THINKING_WORDS[facts.default])
        default = {word: value for value, word in THINKING_WORDS.items()}[defaults.thinking]
    effort = options.effort
    if options.thinking is False and (defaults.off_lowers_effort or effort):
        effort = OFF
    return history.with_options(
        defaults=defaults,
        # Asking for an effort is asking for thought.
        default_thinking=True if options.effort and default is False else default,
        template_effort=facts.efforts.get(effort or ""),
    )


def default_settings(engine: Engine, history: History) -> dict[str, float]:
    """The model's own values for this history, by the names of a chat's settings."""
    history, defaults = with_thinking(history, thinking_facts(engine)), engine.defaults
    if not history.options.defaults.catalogue_sampling:
        return {}
    samplers = defaults.thinking_samplers if history.options.thinks else defaults.samplers
    others = {"max_tokens": defaults.max_tokens, "thinking": history.options.default_thinking}
    return {**samplers, **{name: value for name, value in others.items() if value is not None}}


def with_defaults(request: Request, engine: Engine) -> Request:
    """The request with its gaps filled. The outcome records the samplers that filled them."""
    defaults, sampling = default_settings(engine, request.history), request.sampling
    defaults.pop("thinking", None)
    limit = int(defaults.pop("max_tokens", 0))
    left = max(limit - (request.outcome.completion_tokens or 0), 1) if limit else None
    request.outcome.default_samplers = defaults
    samplers = {**defaults, **sampling.samplers}
    return replace(
        request,
        history=with_thinking(request.history, thinking_facts(engine)),
        sampling=replace(sampling, samplers=samplers, max_tokens=sampling.max_tokens or left),
    )


def thinking_notice(engine: Engine, request: Request) -> Notice | None:
    """What to say if a finished reply shows that the model did not think as it was asked to."""
    if request.reply_tag is None or request.continues:
        return None
    history, model = request.history, engine.about.model
    has_reasoned = any(request.outcome.reasoning)
    control = thinking_control(engine.template) if engine.template else None
    if history.options.thinking is False:
        return Notice(f"{model} thinks even with thinking off.") if has_reasoned else None
    if not (history.options.thinking or history.options.effort):
        return None
    if not has_reasoned and control == "never":
        return Notice(f"{model} cannot think: its chat template has no reasoning.")
    if not has_reasoned and control is None:
        return Notice(f"{model} sent no reasoning: it cannot think, or its server hides that.")
    if history.options.effort and control and not effort_words(engine.template):
        return Notice(f"{model} takes no reasoning effort, so the setting does nothing.")
    return None
