"""Which projector a local model sees through, checked and hashed once."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kvchat.backend.engine.identity import Model, file_stamp, hash_files
from kvchat.backend.engine.target import LocalTarget
from kvchat.backend.errors import KvchatError, ModelError
from kvchat.backend.events import Notice, Report
from kvchat.backend.home import Home, write_private
from kvchat.backend.models.companions import PROJECTOR
from kvchat.backend.models.projectors import check_projector, projectors_beside
from kvchat.backend.models.resolve import fetch_missing
from kvchat.backend.models.search_paths import expand
from kvchat.backend.tokens import digest_of


@dataclass(frozen=True)
class Projector:
    path: Path
    bytes: int
    # Of its weights and the limit on an image's tokens: all that decides what an image becomes.
    digest: str


def find_projector(
    home: Home, target: LocalTarget, model: Model, report: Report
) -> Projector | None:
    """The one named, or one beside the model. None if the model has none."""
    if target.mmproj:
        return _identify(home, target, model, expand(target.mmproj).absolute(), report)
    if not projectors_beside(model.path):
        fetch_missing(home, model.path, PROJECTOR, report)
    for path in projectors_beside(model.path):
        try:
            return _identify(home, target, model, path, report)
        except ModelError as error:
            report(Notice(f"A projector beside the model is not used. {error.problem}"))
    return None


def _identify(
    home: Home, target: LocalTarget, model: Model, path: Path, report: Report
) -> Projector:
    note = home.cache / "models" / f"{digest_of([str(path), model.weights])}.json"
    weights = None
    with suppress(OSError, ValueError, TypeError):
        stamp, noted = json.loads(note.read_bytes())
        weights = noted if stamp == file_stamp(path) else None
    if weights is None:
        check_projector(path, model.path)
        stamp, weights = file_stamp(path), hash_files([path], report)
        with suppress(OSError, KvchatError):
            write_private(note, json.dumps([stamp, weights]).encode())
    digest = digest_of([weights, target.settings.image_max_tokens])
    return Projector(path, path.stat().st_size, digest)
