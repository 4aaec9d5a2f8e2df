"""The backend as `sessions` and `serve` see it.

To follow a message, start at `TurnRunner.reply` in `turns/runner.py`.
"""

import threading
import zipfile
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from kvchat.backend.cache_policy import CachePolicy
from kvchat.backend.cancel import Cancel
from kvchat.backend.checkpoints.bundle_states import (
    UNREADABLE,
    StatesManifest,
    read_states,
    write_states,
)
from kvchat.backend.checkpoints.cache import Cache
from kvchat.backend.checkpoints.erasure import Deletions
from kvchat.backend.checkpoints.records import CacheError
from kvchat.backend.checkpoints.staging import client_name, sweep
from kvchat.backend.checkpoints.stats import CacheStats
from kvchat.backend.engine.handle import Engine
from kvchat.backend.engine.server import server_models, server_signature
from kvchat.backend.engine.spec import known_signature
from kvchat.backend.engine.state import RunFolder
from kvchat.backend.engine.target import ServerTarget, Target
from kvchat.backend.errors import EngineError, KvchatError
from kvchat.backend.events import Report, ignore
from kvchat.backend.home import Home
from kvchat.backend.images import Image
from kvchat.backend.locks import Presence, present
from kvchat.backend.models.projectors import projectors_beside
from kvchat.backend.prompt.history import History
from kvchat.backend.prompt.past_reasoning import shows_past_reasoning
from kvchat.backend.prompt.thinking import ThinkingControl, thinking_control
from kvchat.backend.replies.model_defaults import default_settings
from kvchat.backend.settings import CacheSettings
from kvchat.backend.slots.checkpoints import namespace_of, save_unsaved
from kvchat.backend.slots.connector import Connector
from kvchat.backend.slots.pool import forget_owners, idle_slots
from kvchat.backend.turns.coverage import Coverage, coverage
from kvchat.backend.turns.runner import TurnRunner
from kvchat.backend.waiting import cancellable

# With the plain types that its calls take, return and raise.
__all__ = ["UNREADABLE", "Backend", "CacheError", "CacheStats", "StatesManifest"]


class Backend:
    """Hands out turn runners, and is the only door to engines, slots and checkpoints.

    Calls block, and report on the caller's thread.
    """

    def __init__(self, home: Home, settings: CacheSettings) -> None:
        self._home = home
        self._run = RunFolder(home.run)
        self._presence = Presence(self._run.clients, client_name(self._run.clients))
        self._cache = Cache(home, settings, self._presence.name)
        self._connector = Connector(home, self._cache)
        # A runner lives as long as a caller uses it, or as it has a save to be waited for.
        self._runners: WeakValueDictionary[str, TurnRunner] = WeakValueDictionary()
        self._saving: set[TurnRunner] = set()
        self._guard = threading.Lock()

    def runner(self, owner: str) -> TurnRunner:
        """The one runner of this owner's replies and background work."""
        with self._guard:
            fresh = TurnRunner(self._home, self._cache, self._connector, self._saving)
            return self._runners.setdefault(owner, fresh)

    # Engines

    def engine(
        self, target: Target, report: Report, cancel: Cancel, images: bool = False
    ) -> Engine:
        """The target's engine, started if need be. With `images`, it has the model's projector."""
        with self._connector.queue_head(target, report, cancel, images) as head:
            return head.engine

    def restart(self, target: Target, report: Report, cancel: Cancel) -> None:
        """Make the engine forget all that it holds, once no reply is in progress."""
        with self._connector.queue_head(target, report, cancel) as head:
            head.reset_engine()

    def server_models(self, target: Target) -> list[str]:
        """The names that a server lists. Empty for kvchat's own engine."""
        return server_models(target, Cancel()) if isinstance(target, ServerTarget) else []

    def last_engine(self, target: Target) -> Engine | None:
        """The engine that last served the target. It may have stopped since."""
        return self._connector.last_engine(target)

    def model_defaults(self, target: Target, history: History) -> dict[str, float]:
        """What the model's defaults set for this history. Empty until its engine has been seen."""
        engine = self.last_engine(target)
        return default_settings(engine, history) if engine else {}

    def thinking_control(self, target: Target) -> ThinkingControl | None:
        """None if the model's template is not known."""
        engine = self.last_engine(target)
        return thinking_control(engine.template) if engine and engine.template else None

    def count_tokens(self, target: Target, text: str) -> int | None:
        """None if no engine is at hand that can tell."""
        with suppress(KvchatError):
            if engine := self._connector.answering_engine(target):
                return len(engine.api.tokenize(text.encode(errors="replace").decode()))
        return None

    def read_seconds(self, target: Target, tokens: int) -> float | None:
        """How long the target's engine takes to read so many tokens. None if it was never timed."""
        if (engine := self.last_engine(target)) is None:
            return None
        speed = self._cache.boundary_index.speed(namespace_of(engine, None, exact=False))
        return speed.read_seconds(tokens)

    def may_see(self, target: Target) -> bool:
        """Whether the model may take images. No projector is loaded or downloaded to find out."""
        if (engine := self.last_engine(target)) is None:
            return False
        if isinstance(target, ServerTarget) or engine.model_path is None:
            return engine.may_see
        return bool(target.mmproj or projectors_beside(Path(engine.model_path)))

    def count_image_tokens(self, target: Target, image: Image) -> int | None:
        """None if no engine is at hand that has the model's projector and can tell."""
        with suppress(KvchatError):
            engine = self._connector.answering_engine(target)
            if engine and engine.vision and engine.projector_token:
                return engine.vision.count(engine.api, image)
        return None

    def shows_past_reasoning(self, target: Target, history: History) -> bool:
        """Whether earlier replies' reasoning is in the prompt. True if no engine can tell."""
        with suppress(KvchatError):
            engine = self._connector.answering_engine(target)
            if engine and engine.dialect.renders_prompts:
                return shows_past_reasoning(engine, history)
        return True

    def sampler_defaults(self, target: Target) -> dict[str, float]:
        """The numbers that the engine samples with unless told otherwise, if it is at hand."""
        with suppress(KvchatError, LookupError, TypeError, AttributeError):
            if engine := self._connector.answering_engine(target):
                values = engine.api.props()["default_generation_settings"]["params"]
                return {k: v for k, v in values.items() if isinstance(v, int | float)}
        return {}

    # Checkpoints. These calls need no engine.

    def coverage(self, target: Target, history: History, policy: CachePolicy) -> Coverage | None:
        """None for a server that keeps no checkpoints, or has not been seen."""
        index = self._cache.boundary_index
        if isinstance(target, ServerTarget):
            return coverage(index, server_signature(target), history, policy)
        return coverage(index, known_signature(self._home, target), history, policy) or Coverage({})

    def tags(self, owner: str) -> set[str]:
        """The tags of the messages at which an owner keeps a boundary."""
        return self._cache.boundary_index.tags(owner)

    def pin(self, owner: str, tags: Collection[str]) -> None:
        """Name the owner's boundaries that eviction should keep longest."""
        self._cache.boundary_index.pin(owner, tags)

    def share(self, owner: str, new_owner: str, tags: Collection[str]) -> None:
        self._cache.boundary_index.share(owner, new_owner, tags)

    def forget(self, deletions: Deletions) -> None:
        """Erase owners' tokens from the cache: all (None), or those at the messages with some tags.

        Raises CacheError. Any later call finishes what a failed one left, even with no deletions.
        """
        for owner, tags in deletions.items():
            if tags is None:
                self.runner(owner).abandon_save(wait=True)
        try:
            if deletions:
                self._cache.finish()
                sweep(self._run.staging, self._run.clients)
                forget_owners(self._run.path, deletions)
        except OSError as error:
            raise CacheError(f"a slot's record could not be written ({error.strerror})") from error
        finally:
            self._cache.store.release(deletions)

    def forget_all_but(self, owners: Callable[[], Collection[str]], group: str = "") -> None:
        """Erase the group's other owners, unless another process is alive and may need them."""
        if present(self._run.clients) == [self._presence.name]:
            unknown = self._cache.boundary_index.owners(group).difference(owners())
            self._cache.store.release(dict.fromkeys(unknown), thorough=False)

    def owners_by_tag(self, group: str, tag_starts: Collection[str]) -> dict[str, str]:
        """Who in the group keeps each boundary whose tag, up to its dot, is among `tag_starts`."""
        return self._cache.boundary_index.owners_by_tag(group, tag_starts)

    def retire(self, group: str, keep: int) -> None:
        """Let eviction spare the ends of only this many of the group's owners, the latest."""
        self._cache.boundary_index.retire(group, keep)

    def remember(self, table: str, key: str, value: object, keep: int) -> None:
        """Keep a JSON value until the cache is cleared, or `table` has `keep` newer ones."""
        self._cache.boundary_index.remember_recent(table, key, value, keep)

    def recall(self, table: str, key: str) -> Any:
        """What `remember` has kept, or None."""
        return self._cache.boundary_index.recall_recent(table, key)

    def write_bundle(
        self, owner: str, tags: Collection[str], bundle: zipfile.ZipFile
    ) -> StatesManifest:
        """Add the states with these tags to a zip. Raises CacheError."""
        return write_states(self._cache.store, owner, tags, bundle)

    def read_bundle(
        self, path: Path, manifest: StatesManifest, owner: str, scope: str, report: Report
    ) -> None:
        """Verify a bundle's states, and store them for `owner` alone. Raises CacheError."""
        with cancellable(report, Cancel()):
            read_states(self._cache.store, path, manifest, owner, scope, report)

    def cache_stats(self) -> CacheStats:
        return self._cache.store.stats()

    def clear_cache(self) -> None:
        self.finish_saves()
        self._cache.store.clear()

    # Ending

    def finish_saves(self, report: Report = ignore) -> None:
        """Wait until the last turn of every chat is on disk."""
        with cancellable(report, Cancel()):
            for runner in list(self._saving):
                runner.finish(report)
            self._cache.finish()

    def save_stopped_reads(self, target: Target) -> None:
        """Save what stopped requests had read. Otherwise that waits for the slot's next user."""
        if engine := self._connector.answering_engine(target):
            with suppress(EngineError), idle_slots(engine) as slots:
                for slot in slots:
                    save_unsaved(self._cache, slot)

    def close(self) -> None:
        """Give up whatever `finish_saves` has not finished."""
        for runner in list(self._saving):
            runner.abandon_save()
        self._cache.packer.abandon()
        self._presence.close()
