"""The models that kvchat downloaded, in `models/OWNER/REPOSITORY/` under the data folder.

A download begins by writing the receipt `FILE.kvchat`, so that files which came there some other
way are never deleted. Whatever is unfinished is named `FILE.SOMETHING.part`.
"""

import glob
import shutil
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path

from kvchat.backend.events import Report
from kvchat.backend.home import Home, write_private
from kvchat.backend.models.naming import HubName, is_projector_file, split_parts

_RECEIPT = ".kvchat"


@dataclass(frozen=True)
class Download:
    """One model, finished or not. `file` is the name of its first part within the repository."""

    home: Home
    repository: str
    file: str

    @property
    def name(self) -> HubName:
        return HubName(self.repository, file=self.file)

    @property
    def folder(self) -> Path:
        return models_folder(self.home) / self.repository

    @property
    def path(self) -> Path:
        return self.folder / self.file

    @property
    def parts(self) -> list[Path]:
        return [self.folder / part for part in split_parts(self.file)]

    @property
    def finished(self) -> bool:
        return all(part.is_file() for part in self.parts)

    def bytes_on_disk(self) -> int:
        files = (file for path in self._contents() for file in (path, *path.rglob("*")))
        return sum(file.stat().st_size for file in files if file.is_file())

    def turn(self, report: Report) -> AbstractContextManager[None]:
        """Keep other processes off this repository's files."""
        from kvchat.backend.models.transfers import taking_turns

        lock = models_folder(self.home) / ".locks" / self.repository.replace("/", "--").lower()
        waits_for = f"another kvchat to download {self.repository}"
        return taking_turns(lock, report, waits_for)

    def begin(self) -> None:
        write_private(self._receipt, f"{self.name}\n".encode())

    def delete(self) -> None:
        for path in (*self._contents(), self._receipt):
            remove(path)
        # Only empty folders give way.
        with suppress(OSError):
            for folder in Path(self.repository, self.file).parents[:-1]:
                (models_folder(self.home) / folder).rmdir()

    @property
    def _receipt(self) -> Path:
        return self.path.with_name(self.path.name + _RECEIPT)

    def _contents(self) -> list[Path]:
        return [path for part in self.parts for path in (part, *unfinished(part))]


def models_folder(home: Home) -> Path:
    return home.data / "models"


def list_downloads(home: Home) -> list[Download]:
    return [each for each in _with_receipts(home) if not is_projector_file(each.file)]


def unused_projectors(removed: Download) -> list[Download]:
    """The projectors that were downloaded for a repository, once none of its models is left."""
    kept = [each for each in _with_receipts(removed.home) if each.folder == removed.folder]
    return kept if all(is_projector_file(each.file) for each in kept) else []


def _with_receipts(home: Home) -> list[Download]:
    root = models_folder(home)
    names = (receipt.relative_to(root).as_posix() for receipt in root.glob(f"*/*/**/*{_RECEIPT}"))
    places = (name.removesuffix(_RECEIPT).split("/", 2) for name in sorted(names))
    return [Download(home, f"{owner}/{repository}", file) for owner, repository, file in places]


def draft_of(path: Path, tag: str) -> Path:
    return path.with_name(f"{path.name}.{tag}.part")


def unfinished(path: Path) -> list[Path]:
    return list(path.parent.glob(f"{glob.escape(path.name)}.*.part"))


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
