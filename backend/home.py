"""Where kvchat keeps its files."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

from kvchat.backend.errors import KvchatError

_REPLACE_ATTEMPTS = 20


@dataclass(frozen=True)
class Home:
    """The folders of one installation. None exists until `private_folder` makes it."""

    config: Path
    data: Path
    cache: Path
    logs: Path
    run: Path

    @classmethod
    def under(cls, root: Path) -> "Home":
        root = root.expanduser().absolute()
        return cls(root / "config", root / "data", root / "cache", root / "logs", root / "run")

    @classmethod
    def locate(cls) -> "Home":
        """Everything under `KVCHAT_HOME` if it is set, or else the platform's usual folders."""
        if root := os.environ.get("KVCHAT_HOME"):
            return cls.under(Path(root))
        from platformdirs import PlatformDirs

        folders = PlatformDirs("kvchat", appauthor=False)
        return cls(
            config=folders.user_config_path,
            data=folders.user_data_path,
            cache=folders.user_cache_path,
            logs=folders.user_log_path,
            run=folders.user_state_path / "run",
        )

    @property
    def config_file(self) -> Path:
        return self.config / "config.toml"

    @property
    def mcp_file(self) -> Path:
        return self.config / "mcp.json"

    @property
    def database(self) -> Path:
        return self.data / "chats.db"

    @property
    def checkpoints(self) -> Path:
        return self.cache / "checkpoints"

    @property
    def pending_erasure(self) -> Path:
        """Exists while the checkpoints of something deleted are still to be erased."""
        return self.checkpoints / "erasure.pending"

    @property
    def engine_log(self) -> Path:
        return self.logs / "engine.log"

    @property
    def error_log(self) -> Path:
        return self.logs / "errors.log"


def private_folder(path: Path) -> Path:
    """Make `path` and any missing parents, open to this user alone."""
    try:
        if not path.parent.exists():
            private_folder(path.parent)
        path.mkdir(mode=0o700, exist_ok=True)
    except OSError as error:
        raise KvchatError(
            f"Cannot create {path}: {error.strerror}.",
            "Fix the folder, or set KVCHAT_HOME to one that you can write to.",
        ) from error
    return path


def private_opener(path: str, flags: int) -> int:
    """An `opener` for `open` that creates files open to this user alone."""
    return os.open(path, flags, 0o600)


def write_private(path: Path, content: bytes) -> None:
    """Replace `path` in one step, so that a reader never sees half of it."""
    private_folder(path.parent)
    draft = path.with_name(f"{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        with open(draft, "wb", opener=private_opener) as file:
            file.write(content)
        for attempts_left in reversed(range(_REPLACE_ATTEMPTS)):
            try:
                draft.replace(path)
                break
            except PermissionError:
                # Windows refuses while another process is reading the file.
                if not attempts_left:
                    raise
                time.sleep(0.01)
    finally:
        draft.unlink(missing_ok=True)
