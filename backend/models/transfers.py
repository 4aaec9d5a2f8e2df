"""What every large download needs: its turn, and room on the disk."""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from kvchat.backend.errors import KvchatError
from kvchat.backend.events import Report, Waiting
from kvchat.backend.home import private_folder
from kvchat.backend.locks import try_lock
from kvchat.backend.units import format_bytes

_POLL_SECONDS = 0.2
# A disk filled to the brim would stop chats from being stored.
_SPARE_BYTES = 100_000_000


@contextmanager
def taking_turns(lock_file: Path, report: Report, waits_for: str) -> Iterator[None]:
    """Hold a lock against other processes. `report` hears of the wait, and may end it."""
    status = Waiting.on(waits_for)
    while (lock := try_lock(lock_file)) is None:
        report(status)
        # With an amount, it counts as progress of the same step and is not announced again.
        status = replace(status, done=0)
        time.sleep(_POLL_SECONDS)
    try:
        yield
    finally:
        lock.release()


def require_room(folder: Path, needed: int, what: str, error: type[KvchatError]) -> None:
    free = shutil.disk_usage(private_folder(folder)).free
    if needed and free < needed + _SPARE_BYTES:
        raise error(
            f"{what} needs {format_bytes(needed + _SPARE_BYTES)} of free space, "
            f"and {folder} has {format_bytes(free)}.",
            "Free some space (`kvchat models rm`, `kvchat cache clear`), "
            "or set KVCHAT_HOME to a folder on a larger disk.",
        )
