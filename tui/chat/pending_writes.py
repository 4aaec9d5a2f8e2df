"""Actions that found the database held by another process, and are made again once it is free."""

from collections.abc import Callable
from functools import partial

from kvchat.sessions.errors import DatabaseBusy
from kvchat.tui.jobs import JobRunner

Action = Callable[[], None]


class PendingWrites:
    """Owns the actions that wait, in order. Only a background thread waits for the database.

    An action is repeated from its start, so it must write before it changes anything else.
    """

    def __init__(self, jobs: JobRunner, wait_until_writable: Callable[[], None]) -> None:
        self._jobs = jobs
        self._wait_until_writable = wait_until_writable
        self._actions: list[Action] = []

    @property
    def is_waiting(self) -> bool:
        return bool(self._actions)

    def attempt(self, action: Action) -> None:
        """Act now if the database allows it, and otherwise later."""
        try:
            action()
        except DatabaseBusy:
            self.defer(action)

    def in_turn(self, action: Action) -> None:
        """As `attempt`, but never ahead of an action that waits."""
        if self._actions:
            self.defer(action)
        else:
            self.attempt(action)

    def defer(self, action: Action) -> None:
        if not self._actions:
            # If the wait fails, repeating the actions either waits again or shows the cause.
            self._jobs.run(self._wait_until_writable, self._repeat, self._repeat)
        if action not in self._actions:
            self._actions.append(action)

    def _repeat(self, outcome: object) -> None:
        actions, self._actions = self._actions, []
        for action in actions:
            self._jobs.deliver(partial(self.in_turn, action), urgent=True)
