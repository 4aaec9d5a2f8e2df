"""Guessing which checkpoint a turn will restore, to unpack it before the engine is ready."""

from contextlib import AbstractContextManager

from kvchat.backend.cache_policy import CachePolicy
from kvchat.backend.checkpoints.boundary_index import BoundaryIndex
from kvchat.backend.checkpoints.cache import Cache
from kvchat.backend.checkpoints.records import BoundaryKind, Checkpoint
from kvchat.backend.checkpoints.staging import Staging
from kvchat.backend.engine.spec import known_signature
from kvchat.backend.engine.state import RunFolder, running_engine
from kvchat.backend.engine.target import ServerTarget, Target
from kvchat.backend.home import Home
from kvchat.backend.prompt.history import History
from kvchat.backend.prompt.save_points import boundary_id
from kvchat.backend.slots.pool import resident_contents
from kvchat.backend.tokens import starts_with
from kvchat.backend.turns.engine_notes import known_namespace, with_model_options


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
    if (namespace := known_namespace(index, signature, policy)) is None:
        return None
    history, count = with_model_options(index, signature, history), len(history.messages)
    candidates = (
        boundary_id(policy, history, count, BoundaryKind.RETRY),
        boundary_id(policy, history, count),
        boundary_id(policy, history, history.last_question),
    )
    return next(filter(None, (index.checkpoint_at(namespace, each) for each in candidates)), None)
