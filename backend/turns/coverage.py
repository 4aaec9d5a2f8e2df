"""What is known of a chat's checkpoints without an engine."""

from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field

from kvchat.backend.cache_policy import CachePolicy
from kvchat.backend.checkpoints.boundary_index import BoundaryIndex
from kvchat.backend.checkpoints.cache import Cache
from kvchat.backend.checkpoints.records import (
    SHARED,
    BoundaryKind,
    BoundaryRecord,
    CacheNamespace,
    Checkpoint,
    EngineSpeed,
)
from kvchat.backend.checkpoints.staging import Staging
from kvchat.backend.engine.handle import Engine
from kvchat.backend.engine.spec import known_signature
from kvchat.backend.engine.state import RunFolder, running_engine
from kvchat.backend.engine.target import ServerTarget, Target
from kvchat.backend.home import Home
from kvchat.backend.prompt.history import History
from kvchat.backend.prompt.rendering import PromptRenderer
from kvchat.backend.prompt.save_points import boundary_id
from kvchat.backend.replies.model_defaults import ThinkingFacts, thinking_facts, with_thinking
from kvchat.backend.slots.checkpoints import namespace_of
from kvchat.backend.slots.pool import resident_contents
from kvchat.backend.tokens import starts_with


@dataclass(frozen=True)
class Coverage:
    """The boundaries of one chat that have been seen, by tag."""

    boundaries: dict[str, BoundaryRecord]
    can_cut_back: bool = False
    speed: EngineSpeed = field(default_factory=EngineSpeed)
    # The states for retrying a message, by that message's tag.
    retries: dict[str, BoundaryRecord] = field(default_factory=dict)
    # The states at the end of a message's attachments, by that message's tag.
    attachments: dict[str, BoundaryRecord] = field(default_factory=dict)

    def has_retry_state(self, message_tag: str) -> bool:
        record = self.retries.get(message_tag)
        return record is not None and record.saved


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


def adapted(index: BoundaryIndex, signature: str | None, history: History) -> History:
    """The history, with what is known of this engine's template."""
    known = index.recall(f"engine {signature}") or {}
    history = with_thinking(history, ThinkingFacts(**known.get("thinking", {})))
    if history.options.thinks is None:
        return history
    return history.with_options(thinking_matters=known.get("thinking_matters", True))


def coverage(
    index: BoundaryIndex, signature: str | None, history: History, policy: CachePolicy
) -> Coverage | None:
    """None if no engine with this signature has saved here."""
    if (namespace := _known_namespace(index, signature, policy)) is None:
        return None
    prompt_digest = adapted(index, signature, history).prompt_digest
    found = index.of_owner(namespace, policy.owner, prompt_digest)
    retries = index.of_owner(namespace, policy.owner, prompt_digest, BoundaryKind.RETRY)
    attachments = index.of_owner(namespace, policy.owner, prompt_digest, BoundaryKind.ATTACHMENTS)
    return Coverage(found, namespace.can_cut_back, index.speed(namespace), retries, attachments)


def unpacking_ahead(
    home: Home, cache: Cache, target: Target, history: History | None, policy: CachePolicy
) -> AbstractContextManager[None]:
    """Unpack the likely checkpoint while the model loads and the prompt is tokenised."""
    run, checkpoint = RunFolder(home.run), None
    if history and not isinstance(target, ServerTarget):
        state = running_engine(home)
        resident = resident_contents(run.slots, state.instance) if state else []
        if not any(each.user.owner == policy.owner for each in resident):
            signature = known_signature(home, target)
            checkpoint = _likely_checkpoint(cache.boundary_index, signature, history, policy)
        if checkpoint and resident:
            # A slot that holds the state's tokens, as for a new fork, needs no whole restore.
            tokens = cache.store.tokens_of(checkpoint)
            if any(starts_with(each.tokens, tokens) for each in resident):
                checkpoint = None
    return cache.unpacker.ahead(checkpoint, Staging(run.staging, cache.client, own=True))


def _likely_checkpoint(
    index: BoundaryIndex, signature: str | None, history: History, policy: CachePolicy
) -> Checkpoint | None:
    """The checkpoint that work on this history will probably begin from."""
    if (namespace := _known_namespace(index, signature, policy)) is None:
        return None
    history, count = adapted(index, signature, history), len(history.messages)
    candidates = (
        boundary_id(policy, history, count, BoundaryKind.RETRY),
        boundary_id(policy, history, count),
        boundary_id(policy, history, history.last_question),
    )
    return next(filter(None, (index.checkpoint_at(namespace, each) for each in candidates)), None)


def _known_namespace(
    index: BoundaryIndex, signature: str | None, policy: CachePolicy
) -> CacheNamespace | None:
    if not (known := index.recall(f"engine {signature}")):
        return None
    return CacheNamespace(**known["spaces"][policy.exact] | {"scope": policy.scope or SHARED})
