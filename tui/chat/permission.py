"""A question about a tool call, passed from the reply's thread to the interface's."""

import threading

from kvchat.backend.waiting import POLL_SECONDS, current_cancel
from kvchat.sessions.chat.tools import Permission, PermissionRequest, Refusal


class PendingPermission:
    def __init__(self, request: PermissionRequest) -> None:
        self.request = request
        self._answer: Permission | Refusal = Permission.NO
        self._answered = threading.Event()

    def answer(self, permission: Permission | Refusal) -> None:
        self._answer = permission
        self._answered.set()

    def wait(self) -> Permission | Refusal:
        """On the reply's thread. Raises Cancelled if the turn is stopped."""
        while not self._answered.wait(POLL_SECONDS * 5):
            current_cancel().check()
        return self._answer
