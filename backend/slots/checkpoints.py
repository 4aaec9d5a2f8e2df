"""Moving states between an engine's slot and the checkpoint store."""

import socket
import time
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path

from kvchat.backend.cache_policy import CachePolicy, Keep
from kvchat.backend.checkpoints.cache import Cache
from kvchat.backend.checkpoints.chunks import chunk_size
from kvchat.backend.checkpoints.lookup import Keepers
from kvchat.backend.checkpoints.packer import PendingSave
from kvchat.backend.checkpoints.records import (
    EVICTED,
    SHARED,
    BoundaryId,
    BoundaryRecord,
    CacheError,
    CacheNamespace,
    Checkpoint,
    Match,
)
from kvchat.backend.checkpoints.remote import add_remote, forget_remote
from kvchat.backend.checkpoints.slotfile import UnknownLayout, holds
from kvchat.backend.checkpoints.staging import Staging, discard
from kvchat.backend.checkpoints.windows import drop_shared_rows, make_window_reusable
from kvchat.backend.engine.handle import Engine
from kvchat.backend.engine.image_prompts import ImagePrompts
from kvchat.backend.slots.contents import SlotUser
from kvchat.backend.slots.partial_restore import PartialRestoreProbe, is_worth_trying
from kvchat.backend.slots.slot import REFUSED, Slot
from kvchat.backend.tokens import Tokens, digest_of

# Below this a save is over before anyone could notice it.
_TRIFLING_BYTES = 64 * 2**20


def namespace_of(engine: Engine, scope: str | None, exact: bool) -> CacheNamespace:
    if exact:
        return CacheNamespace(engine.fingerprint | {"exact": engine.arithmetic}, scope or SHARED)
    facts = (engine.can_cut_back, engine.projector_token)
    return CacheNamespace(engine.fingerprint, scope or SHARED, *facts)


def save_unsaved(cache: Cache, slot: Slot) -> None:
    """Save what the slot's last user left unsaved, whoever's chat that was."""
    if (contents := slot.contents) and contents.unsaved:
        user = contents.user
        policy = CachePolicy(user.owner, contents.unsaved.group, user.scope)
        checkpoints = SlotCheckpoints(cache, slot.engine, policy)
        checkpoints.save(slot, contents.unsaved)
        checkpoints.store_speed()


def _ended(problem: str | None) -> PendingSave:
    done: PendingSave = Future()
    done.set_result(problem)
    return done


class SlotCheckpoints:
    """The checkpoints that one chat may use on one engine. Owns saving and restoring them."""

    def __init__(self, cache: Cache, engine: Engine, policy: CachePolicy) -> None:
        self.cache = cache
        self.engine = engine
        self.policy = policy
        self.exact = policy.exact
        self.read_only = policy.keep not in (Keep.CHECKPOINTS, Keep.ATTACHMENTS)
        self.image_prompts = ImagePrompts(engine.api, engine.vision)
        self.namespace = namespace_of(engine, policy.scope, policy.exact)
        self.user = SlotUser(policy.owner, self.namespace.key, policy.scope, policy.group)
        self.speed = self._stored_speed = cache.boundary_index.speed(self.namespace)
        self._window_size = engine.header.window if engine.header else None
        folder = engine.slot_dir
        self._staging = Staging(folder, cache.client, engine.is_own) if folder else None

    # What there is

    def lookup(self, tokens: Tokens, longest: int | None = None) -> Match:
        """What any chat's states offer for `tokens`, cut back from at most `longest` tokens.

        A group such as serve's cuts back, and is compared with, only its own states. Otherwise its
        counts would tell it, token by token, how a private chat begins.
        """
        return self._lookup(tokens, Keepers(self.policy.group), longest)

    def wait_for_packing(self, tokens: Tokens, held: int) -> None:
        """Wait until `lookup` sees the saves under way that give more than `held` of `tokens`."""
        self.cache.packer.wait_for(self.namespace, Keepers(self.policy.group), tokens, held)

    def covers(self, tokens: Tokens) -> bool:
        """Whether a stored state gives all of `tokens`, so that this chat needs no save there."""
        return self._stored_for_good(tokens) == len(tokens)

    def unsaved_tokens(self, tokens: Tokens) -> int:
        """How many of these a restart would read again, once the saves under way are stored."""
        # The packer first: a state moves from there to the store, and so cannot be missed.
        packing = self.cache.packer.covered(self.namespace, Keepers(owner=self.user.owner), tokens)
        return len(tokens) - max(packing, self._stored_for_good(tokens))

    def _stored_for_good(self, tokens: Tokens) -> int:
        """Another chat's longer state does not count: it goes when that chat is deleted."""
        checkpoint = self._lookup(tokens, Keepers(owner=self.user.owner)).checkpoint
        return checkpoint.shared if checkpoint else 0

    def _lookup(self, tokens: Tokens, keepers: Keepers, longest: int | None = None) -> Match:
        longest = longest or self.engine.about.context_size
        return self.cache.store.lookup(self.namespace, tokens, keepers, longest)

    def find_boundary(self, boundary_id: BoundaryId) -> BoundaryRecord | None:
        return self.cache.boundary_index.get(self.namespace, boundary_id)

    def record_boundary(
        self, boundary_id: BoundaryId, tokens: Tokens, unsaved_for: str | None = None
    ) -> None:
        """Remember a boundary, and why it has no checkpoint if it has none."""
        if self.read_only:
            return
        self.cache.boundary_index.put(self.namespace, boundary_id, tokens)
        if unsaved_for:
            self.cache.boundary_index.explain(self.namespace, tokens, unsaved_for)

    # What it costs

    def write_seconds(self, tokens: int) -> float:
        size = self._state_bytes(tokens)
        return 0.0 if size < _TRIFLING_BYTES else self.speed.write_seconds(size)

    def wears_disk(self, tokens: int) -> bool:
        """Whether saving this state would pass a large file through the disk."""
        size = self._state_bytes(tokens)
        return size >= _TRIFLING_BYTES and not (self._staging and self._staging.fits_in_ram(size))

    def store_speed(self) -> None:
        if self.speed != self._stored_speed:
            self.cache.boundary_index.set_speed(self.namespace, self.speed)
            self._stored_speed = self.speed

    # Saving and restoring

    def save(self, slot: Slot, boundary_id: BoundaryId) -> PendingSave:
        """Have the engine write the slot. Storing that file goes on in the background."""
        assert slot.contents is not None
        tokens, problem = slot.contents.tokens, None
        slot.set_unsaved(None)
        if slot.contents.has_surplus_rows:
            # The state was just restored, and its file would now hold another branch's rows too.
            problem = None if self.covers(tokens) else EVICTED
            self.record_boundary(boundary_id, tokens, problem)
            return _ended(problem)
        try:
            if self._staging:
                return self._save_through(self._staging, slot, boundary_id, tokens)
            if not self.read_only:
                self._save_on_server(slot, boundary_id, tokens)
        except CacheError as error:
            problem = error.problem
            self.record_boundary(boundary_id, tokens, problem)
        return _ended(problem)

    def restore(self, slot: Slot, checkpoint: Checkpoint) -> None:
        """Raises CacheError, saying why, if the state cannot be used."""
        if self._staging is None:
            self._restore_on_server(slot, checkpoint)
        elif not self._restore_partly(self._staging, slot, checkpoint):
            self._restore_whole(self._staging, slot, checkpoint)

    def _restore_whole(self, staging: Staging, slot: Slot, checkpoint: Checkpoint) -> None:
        with self.cache.unpacker.unpacked(checkpoint, staging) as (file, tokens):
            # Exact mode must give the bits that the engine's own file gives.
            if not self.exact and not self.engine.can_cut_back:
                try:
                    make_window_reusable(file, self._window_size)
                except OSError as error:
                    raise CacheError(f"the checkpoint could not be unpacked ({error})") from error
            try:
                slot.restore(self.user, file.name, tokens)
            except CacheError:
                # One refusal stands for both "invalid" and "no room", so the state is kept.
                self.cache.store.refused.add(checkpoint.id)
                raise

    def _restore_partly(self, staging: Staging, slot: Slot, checkpoint: Checkpoint) -> bool:
        """Restore only the recurrent state or the window, if the slot holds the rest."""
        if self.exact or slot.contents is None or not is_worth_trying(self.engine, checkpoint):
            return False
        probe = PartialRestoreProbe(self.cache.boundary_index, self.engine)
        verdict = probe.verdict
        if verdict is False:
            return False
        if not slot.holds_rows_of(self.user, self.cache.store.tokens_of(checkpoint)):
            return False
        if verdict:
            self.cache.unpacker.give_up(checkpoint)
        with self.cache.unpacker.unpacked(checkpoint, staging, shared_rows=False) as (file, tokens):
            try:
                drop_shared_rows(file, self._window_size)
            except (UnknownLayout, OSError):
                return False
            restore = partial(slot.restore_partly, self.user, file.name, tokens)
            if verdict is None:
                self._restore_whole(staging, slot, checkpoint)
                if not probe.run(slot, restore):
                    return False
            with suppress(CacheError):
                restore()
                return True
        return False

    def _restore_on_server(self, slot: Slot, checkpoint: Checkpoint) -> None:
        tokens = self.cache.store.tokens_of(checkpoint)
        try:
            slot.restore(self.user, checkpoint.remote_name or "", tokens)
        except CacheError:
            with suppress(CacheError):
                forget_remote(self.cache.store, checkpoint.id, REFUSED)
            raise

    def _save_through(
        self, staging: Staging, slot: Slot, boundary_id: BoundaryId, tokens: Tokens
    ) -> PendingSave:
        # RAM may have had less room than the estimate said.
        for in_ram in (True, False):
            file = staging.create(self._state_bytes(len(tokens)), in_ram)
            try:
                is_whole = self._write_checked(slot, file, tokens)
                if is_whole and self.exact:
                    slot.reload(file.name)
            except BaseException:
                discard(file)
                raise
            if is_whole and self.read_only:
                # An exact chat goes on only from a state that was written and loaded again.
                discard(file)
                return _ended(None)
            if is_whole:
                header = self.engine.header
                size = chunk_size(2 * header.kv_row_values if header else None)
                return self.cache.packer.submit(self.namespace, boundary_id, tokens, file, size)
            discard(file)
        slot.invalidate()
        raise CacheError("the engine could not write its state; the disk may be full")

    def _write_checked(self, slot: Slot, file: Path, tokens: Tokens) -> bool:
        with suppress(CacheError, OSError):
            size = self._write(slot, file.name, tokens)
            return file.stat().st_size == size and holds(file, tokens)
        return False

    def _write(self, slot: Slot, name: str, tokens: Tokens) -> int:
        started = time.monotonic()
        size = slot.save(name)
        self.speed = self.speed.after_saving(len(tokens), size, time.monotonic() - started)
        return size

    def _save_on_server(self, slot: Slot, boundary_id: BoundaryId, tokens: Tokens) -> None:
        def write(name: str) -> int:
            size = self._write(slot, name, tokens)
            if self.exact:
                slot.reload(name)
            return size

        # The names must differ between the homes that share a server, and stay the same for one.
        store, url = self.cache.store, self.engine.api.transport.url
        prefix = f"kvchat-{digest_of([socket.gethostname(), store.index.folder, url])[:16]}"
        add_remote(store, prefix, self.namespace, boundary_id, tokens, write)

    def _state_bytes(self, tokens: int) -> int:
        token_bytes = self.engine.token_bytes if self.engine.header else None
        return self.speed.state_bytes(tokens, token_bytes)
