"""Whole copies of the database, in a folder beside it. Writers hold the maintenance lock."""

import os
import time
from contextlib import closing
from pathlib import Path

from kvchat.sessions.store.failures import DamagedDatabase
from kvchat.sessions.store.files import connect, create_private

INTERVAL_SECONDS = 24 * 3600
DAILY_COPIES = 2


class Backups:
    def __init__(self, database: Path) -> None:
        self._database = database
        self.folder = database.parent / "backups"

    def newest_first(self) -> list[Path]:
        # Names start with the time, which a copy to another disk does not change.
        return sorted(self.folder.glob("*.db"), reverse=True)

    def due(self) -> bool:
        copies = self.newest_first()
        return not copies or abs(time.time() - copies[0].stat().st_mtime) >= INTERVAL_SECONDS

    def take(self, reason: str = "daily") -> Path:
        """Add a checked copy. A damaged database yields none, so it displaces no good one."""
        partial = self.folder / "partial"
        self._discard_partial()
        create_private(partial)
        try:
            self._copy_to(partial)
            now = time.time()
            stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime(now))
            copy = partial.replace(self.folder / f"{stamp}.{int(now % 1 * 1e3):03}-{reason}.db")
        finally:
            self._discard_partial()
        daily = [path for path in self.newest_first() if path.stem.endswith("-daily")]
        for old in [path for path in daily if path != copy][DAILY_COPIES - 1 :]:
            old.unlink()
        return copy

    def replace_all(self) -> None:
        """Leave only what the database holds now."""
        self._discard_partial()
        if old := self.newest_first():
            fresh = self.take()
            for path in set(old) - {fresh}:
                path.unlink(missing_ok=True)

    def _copy_to(self, path: Path) -> None:
        with closing(connect(self._database, timeout=30)) as source:
            source.execute("VACUUM INTO ?", (str(path),))
        if (verdict := check(path, "quick_check")) != "ok":
            raise DamagedDatabase(self._database, verdict)
        with path.open("rb+") as file:
            os.fsync(file.fileno())

    def _discard_partial(self) -> None:
        for path in self.folder.glob("partial*"):
            path.unlink()


def check(path: Path, pragma: str = "integrity_check") -> str:
    """SQLite's first complaint about a file, or "ok"."""
    with closing(connect(path, timeout=30)) as connection:
        return str(connection.execute(f"PRAGMA {pragma}(1)").fetchone()[0])
