"""From a model's name to its file."""

from pathlib import Path

from kvchat.backend.events import Report
from kvchat.backend.home import Home
from kvchat.backend.models.container import missing_file


def local_model(home: Home, name: str | None) -> Path | None:
    path = Path(name or "").expanduser()
    return path.absolute() if path.is_file() else None


def resolve_model(home: Home, name: str, report: Report) -> Path:
    if path := local_model(home, name):
        return path
    raise missing_file(Path(name))


def default_model(home: Home, report: Report) -> Path:
    return resolve_model(home, "qwen3.5-2b", report)
