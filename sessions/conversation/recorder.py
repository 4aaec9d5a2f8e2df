"""Keeps a reply in the store as it streams, so that a crash loses at most its last moment."""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from kvchat.backend.cancel import Cancel
from kvchat.backend.errors import Cancelled
from kvchat.backend.events import ignore
from kvchat.backend.waiting import cancellable
from kvchat.sessions.chat.events import Listener, MessageAdded, MessageFinished
from kvchat.sessions.chat.records import Message
from kvchat.sessions.conversation.editing import ChatEditor
from kvchat.sessions.errors import StoreError

_COMMIT_SECONDS = 0.4


class Recorder:
    """Owns one reply's row: added at its first text, updated on a timer, finished once."""

    def __init__(
        self,
        chat: ChatEditor,
        start: Message,
        so_far: Callable[[], Message],
        listener: Listener,
        moves_leaf: bool,
    ) -> None:
        self.has_begun = False
        self._chat = chat
        self._start = replace(start, status="streaming")
        self._so_far = so_far
        self._listener = listener
        self._moves_leaf = moves_leaf
        self._leaf_at_start = chat.chat.active_message_id
        self._stop_committing = Cancel()
        self._committer = threading.Thread(
            target=self._commit_while_streaming, name="kvchat-record", daemon=True
        )

    def begin(self) -> None:
        """Store the reply's row, unless that is done."""
        if not self.has_begun:
            # The user may have moved to another branch while the prompt was being read.
            stayed = self._chat.chat.active_message_id == self._leaf_at_start
            self._chat.add([self._start], activate=self._moves_leaf and stayed)
            self._committer.start()
            self.has_begun = True
            self._listener(MessageAdded(self._start))

    def finish(self, message: Message) -> Message:
        """Store the reply's final form, and return it as stored."""
        # A stop must keep the text so far, so it does not cancel this wait for the database.
        with cancellable(self._listener, Cancel()):
            self.begin()
            self._stop_committing.stop()
            self._committer.join()
            try:
                message = self._chat.finish(message)
            finally:
                self._listener(MessageFinished(message))
            # Flags are remembered only once they have worked, so that a typo does not stick.
            self._chat.store_overrides()
        return message

    def _commit_while_streaming(self) -> None:
        # On a thread of its own, so that text which came just before a stall is committed too.
        committed = self._start
        with suppress(Cancelled), cancellable(ignore, self._stop_committing):
            while True:
                self._stop_committing.sleep(_COMMIT_SECONDS)
                if (message := self._so_far()) != committed:
                    # `finish` reports the failure if it lasts.
                    with suppress(StoreError):
                        self._chat.stream(message)
                        committed = message
