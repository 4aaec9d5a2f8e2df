"""One slot of an engine, and the record of what it holds."""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from kvchat.backend.cancel import Cancel
from kvchat.backend.checkpoints.records import BoundaryId, CacheError
from kvchat.backend.engine.fingerprint import arguments_digest
from kvchat.backend.engine.handle import Engine
from kvchat.backend.engine.image_prompts import ImagePrompts
from kvchat.backend.errors import Cancelled, EngineError, RequestRefused
from kvchat.backend.http.chunks import Chunk
from kvchat.backend.images import has_images
from kvchat.backend.slots.contents import (
    SlotContents,
    SlotRecord,
    SlotUser,
    read_record,
    remove_owners,
    take_forget_notes,
    write_record,
)
from kvchat.backend.tokens import Tokens, as_tokens, starts_with

REFUSED = "the engine refused the saved state"
# By the path of its record: what a slot holds of a temporary chat, which must not reach the disk.
_hidden: dict[Path, SlotRecord] = {}


def record_path(pool: Path, number: int) -> Path:
    return pool / "records" / str(number)


class Slot:
    """The sole use of a slot. Owns `contents`: no other code changes it, or the engine's slot.

    The engine cannot be asked what a slot holds, and would answer from a wrong state without an
    error. So `contents` is None during each call that changes the slot, and is set only from the
    engine's answer. On disk it is None from `reserve` to `release`, in case of a kill.
    """

    def __init__(self, engine: Engine, number: int, unlock: Callable[[], None]) -> None:
        assert engine.pool is not None
        self.engine = engine
        self.number = number
        # Lets go of a slot that was only looked at. One that was reserved needs `release`.
        self.unlock = unlock
        self._path = record_path(engine.pool, number)
        record = read_record(self._path, engine.instance)
        self.cells, self.used_at, self.saved_at = record.cells, record.used_at, record.saved_at
        self._contents, self._task = record.contents, record.task
        self._found, self._is_hidden = record, False

    @property
    def contents(self) -> SlotContents | None:
        """None if the slot is empty or nobody knows."""
        return self._contents

    def belongs_to(self, owner: str) -> bool:
        return self._contents is not None and self._contents.user.owner == owner

    def holds(self, tokens: Tokens) -> bool:
        contents = self._contents
        return contents is not None and contents.reply_from is None and contents.tokens == tokens

    def holds_rows_of(self, user: SlotUser, tokens: Tokens) -> bool:
        """Whether the slot is certain to hold the attention rows of all these tokens.

        The engine checks nothing when a restore relies on that, so any doubt means no.
        """
        contents, engine = self._contents, self.engine
        if contents is None or contents.user.namespace_key != user.namespace_key:
            return False
        if not (tokens and starts_with(contents.tokens, tokens)):
            return False
        # Other clients take no locks, a draft model needs an empty slot, and no probe has images.
        if not engine.is_own or engine.draft_tokens or has_images(contents.tokens):
            return False
        if (held := engine.api.held_tokens(self.number)) is None:
            # Older builds do not say, and an extra argument can make them empty idle slots.
            return engine.fingerprint.get("arguments") == arguments_digest([])
        if contents.reply_from is None:
            return held == len(contents.tokens)
        return held >= len(contents.tokens)

    # Taking and leaving

    def reserve(self, cells: int) -> None:
        """Begin to use the slot, with this many tokens of the shared context."""
        self.cells = cells
        write_record(self._path, SlotRecord(self.engine.instance, cells))
        self._check_for_other_clients()

    def hide(self) -> None:
        """Have `release` leave the contents in this process's memory, and not in the record."""
        self._is_hidden = True

    def hidden_contents(self, owner: str) -> SlotContents | None:
        """What `hide` kept for this owner, if nobody has used the slot since."""
        kept = _hidden.get(self._path, SlotRecord())
        is_untouched = replace(kept, contents=None) == self._found
        is_owners = kept.contents is not None and kept.contents.user.owner == owner
        return kept.contents if is_untouched and is_owners else None

    def reveal(self, owner: str) -> None:
        """Take back the owner's hidden contents. Any others are about to be overwritten."""
        contents = self.hidden_contents(owner)
        _hidden.pop(self._path, None)
        if contents:
            self._contents = contents
            self._check_for_other_clients()

    def _check_for_other_clients(self) -> None:
        """Those of someone else's server take no lock, so ask it whether any was there."""
        if self._contents and not self.engine.is_own:
            task = self.engine.api.last_task()
            if task is None or task != self._task:
                self.invalidate()

    def release(self) -> None:
        contents, cells = self._contents, self.cells
        if contents and contents.reply_from is None and not contents.has_surplus_rows:
            cells = len(contents.tokens)
        try:
            with suppress(EngineError, Cancelled):
                is_shared = contents is not None and not self.engine.is_own
                task = self.engine.api.last_task() if is_shared else None
                facts = (self.engine.instance, cells, time.time(), self.saved_at, task)
                if self._is_hidden:
                    _hidden[self._path], contents = SlotRecord(*facts, contents), None
                write_record(self._path, SlotRecord(*facts, contents))
                # After the write: a deletion either left its note before this, or sees the record.
                if deleted := take_forget_notes(self._path):
                    remove_owners(self._path, deleted)
        finally:
            self.unlock()

    # Changing the record alone

    def invalidate(self) -> None:
        self._contents, self.saved_at = None, time.time()

    def hand_to(self, user: SlotUser, tokens: Tokens) -> None:
        """Make the contents this user's, who begins from them on the way to `tokens`."""
        if held := self._contents:
            may_be_others = held.is_borrowed or held.restored or held.user.owner != user.owner
            is_borrowed = may_be_others and not starts_with(tokens, held.tokens)
            self._contents = replace(held, user=user, is_borrowed=is_borrowed)

    def set_unsaved(self, boundary_id: BoundaryId | None) -> None:
        if self._contents:
            self._contents = replace(self._contents, unsaved=boundary_id)

    # Changing the engine's slot

    def erase(self) -> None:
        self.invalidate()
        self.engine.api.erase(self.number)

    def prefill(
        self, user: SlotUser, tokens: Tokens, cancel: Cancel, images: ImagePrompts
    ) -> Generator[Chunk, None, None]:
        """Read `tokens`, yielding progress. At the end the slot holds exactly those."""
        prompt = images.request(tokens) if has_images(tokens) else tokens.tolist()
        assert prompt is not None
        stream = self.engine.api.prefill(self.number, prompt, self._contents is not None, cancel)
        with self._request(user, tokens, stream) as chunks:
            yield from chunks
            self._contents = SlotContents(user, tokens)

    def generate(
        self, user: SlotUser, prompt: Tokens, start: int, body: dict[str, object], cancel: Cancel
    ) -> Generator[Chunk, None, None]:
        """Stream a reply to `body`, whose tokens are `prompt`. The slot holds `start` of them."""
        body = body | {"id_slot": self.number, "cache_prompt": self._contents is not None}
        with self._request(user, prompt, self.engine.api.chat(body, cancel)) as chunks:
            for chunk in chunks:
                if chunk.generated:
                    length = chunk.generated + self.engine.draft_tokens
                    self._contents = SlotContents(
                        user, prompt, reply_from=start, reply_length=length
                    )
                yield chunk

    def save(self, name: str) -> int:
        """Have the engine write the slot to a file. Returns its size, or raises CacheError."""
        assert self._contents is not None and self._contents.reply_from is None
        try:
            saved, size = self.engine.api.save(self.number, name)
        except RequestRefused as error:
            raise CacheError("the engine could not write its state") from error
        if saved != len(self._contents.tokens) or not size:
            raise CacheError("another client used the server before the state was saved")
        self.saved_at = time.time()
        return size

    def restore(self, user: SlotUser, name: str, tokens: Tokens) -> None:
        """Load the file that holds `tokens`. Raises CacheError if the engine refuses it."""
        self._load(name, SlotContents(user, tokens, restored=True, loaded=True))

    def restore_partly(self, user: SlotUser, name: str, tokens: Tokens) -> None:
        """Load a file that lacks the rows of `tokens`, over those that the slot holds."""
        if not self.holds_rows_of(user, tokens):
            raise CacheError("the slot no longer holds the start of this state")
        self.invalidate()
        self._read_file(name, SlotContents(user, tokens, restored=True, has_surplus_rows=True))

    def read_one_more(self, token: int) -> list[float]:
        """Read one token, and return the log-probabilities of the likeliest ones after it."""
        assert self._contents is not None and self._contents.reply_from is None
        user, tokens = self._contents.user, self._contents.tokens + as_tokens([token])
        self.invalidate()
        reused, logprobs = self.engine.api.next_logprobs(self.number, tokens)
        if reused != len(tokens) - 1:
            raise CacheError("the engine did not reuse the restored state")
        self._contents = SlotContents(user, tokens)
        return logprobs

    def reload(self, name: str) -> None:
        """Load the file that was just saved. That reorders a sliding window as a restore does."""
        if self._contents:
            with suppress(CacheError):
                self._load(name, replace(self._contents, loaded=True))

    def _load(self, name: str, contents: SlotContents) -> None:
        self.invalidate()
        if not (self.engine.can_cut_back or self.engine.erases_own_checkpoints):
            self.engine.api.clear(self.number)
        # A draft model's state is not in the file, and fails the next request unless it is empty.
        self.engine.api.erase(self.number)
        self._read_file(name, contents)

    def _read_file(self, name: str, contents: SlotContents) -> None:
        try:
            restored = self.engine.api.restore(self.number, name)
        except RequestRefused as error:
            raise CacheError(REFUSED) from error
        if restored != len(contents.tokens):
            raise CacheError(REFUSED)
        self._contents = contents

    @contextmanager
    def _request(
        self, user: SlotUser, tokens: Tokens, stream: Generator[Chunk, None, None]
    ) -> Iterator[Iterator[Chunk]]:
        self._contents, read = None, 0

        def chunks() -> Iterator[Chunk]:
            nonlocal read
            for chunk in stream:
                read = chunk.position or read
                yield chunk

        try:
            with closing(stream):
                yield chunks()
        except EngineError:
            self.invalidate()
            raise
        except BaseException:
            # What a dense slot had read before it was cancelled stays good.
            if self._contents is None and self.engine.can_cut_back and read:
                self._contents = SlotContents(user, tokens[:read], reply_from=read)
            raise
