"""What is known of a chat's checkpoints without an engine."""

from dataclasses import dataclass, field

from kvchat.backend.cache_policy import CachePolicy
from kvchat.backend.checkpoints.boundary_index import BoundaryIndex
from kvchat.backend.checkpoints.records import BoundaryKind, BoundaryRecord, EngineSpeed
from kvchat.backend.prompt.history import History
from kvchat.backend.turns.engine_notes import known_namespace, with_model_options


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


def coverage(
    index: BoundaryIndex, signature: str | None, history: History, policy: CachePolicy
) -> Coverage | None:
    """None if no engine with this signature has saved here."""
    if (namespace := known_namespace(index, signature, policy)) is None:
        return None
    prompt_digest = with_model_options(index, signature, history).prompt_digest
    found = index.of_owner(namespace, policy.owner, prompt_digest)
    retries = index.of_owner(namespace, policy.owner, prompt_digest, BoundaryKind.RETRY)
    attachments = index.of_owner(namespace, policy.owner, prompt_digest, BoundaryKind.ATTACHMENTS)
    return Coverage(found, namespace.can_cut_back, index.speed(namespace), retries, attachments)
