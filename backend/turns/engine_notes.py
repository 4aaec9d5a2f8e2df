"""What the cache remembers of an engine, so that its states can be found while it is stopped."""

from dataclasses import asdict

from kvchat.backend.cache_policy import CachePolicy
from kvchat.backend.checkpoints.boundary_index import BoundaryIndex
from kvchat.backend.checkpoints.records import SHARED, CacheNamespace
from kvchat.backend.engine.handle import Engine
from kvchat.backend.prompt.history import History
from kvchat.backend.prompt.rendering import PromptRenderer
from kvchat.backend.replies.model_defaults import ThinkingFacts, thinking_facts, with_thinking
from kvchat.backend.slots.checkpoints import namespace_of


def note_engine(index: BoundaryIndex, engine: Engine) -> None:
    """Remember what this engine's states look like, to tell costs while it is not running."""
    known = index.recall(f"engine {engine.signature}") or {}
    if known.get("instance") != engine.instance or "thinking" not in known:
        facts = {
            "instance": engine.instance,
            "spaces": [asdict(namespace_of(engine, None, exact)) for exact in (False, True)],
            "thinking_matters": PromptRenderer(engine).thinking_matters(),
            "thinking": asdict(thinking_facts(engine)),
        }
        index.remember(f"engine {engine.signature}", facts)


def with_model_options(index: BoundaryIndex, signature: str | None, history: History) -> History:
    """The history with the options that follow from the engine's model and template."""
    known = index.recall(f"engine {signature}") or {}
    history = with_thinking(history, ThinkingFacts(**known.get("thinking", {})))
    if history.options.thinks is None:
        return history
    return history.with_options(thinking_matters=known.get("thinking_matters", True))


def known_namespace(
    index: BoundaryIndex, signature: str | None, policy: CachePolicy
) -> CacheNamespace | None:
    """None if no engine with this signature has been noted."""
    if not (known := index.recall(f"engine {signature}")):
        return None
    return CacheNamespace(**known["spaces"][policy.exact] | {"scope": policy.scope or SHARED})
