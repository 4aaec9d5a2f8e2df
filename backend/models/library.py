"""The models that kvchat downloaded, in `models/OWNER/REPOSITORY/` under the data folder.

A download begins by writing the receipt `FILE.kvchat`, so that files which came there some other
way are never deleted. Whatever is unfinished is named `FILE.SOMETHING.part`.
"""

import glob
import shutil
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from kvchat.backend.events import Report
from kvchat.backend.home import Home, write_private
from kvchat.backend.models.naming import HubName, is_mtp_head_file, is_projector_file, split_parts

_RECEIPT = ".kvchat"


@dataclass(frozen=True)
class Download:
    """One model, finished or not. `file` is the name of its first part within the repository."""

    home: Home
    repository: str
    file: str
    # The catalogue's file that this one replaces, because that had gone from the repository.
    stands_for: str = field(default="", compare=False)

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
        write_private(self._receipt, f"{self.name}\n{self.stands_for}".encode())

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
    return [each for each in _with_receipts(home) if not _is_companion(each)]


def substitute_for(home: Home, name: HubName) -> Download | None:
    """The download that took the place of a catalogue's file."""
    found = (each for each in list_downloads(home) if each.repository == name.repository)
    return next((each for each in found if each.stands_for == name.file), None)


def unused_companions(removed: Download) -> list[Download]:
    """The projectors and heads of a repository, once none of its models is left."""
    kept = [each for each in _with_receipts(removed.home) if each.folder == removed.folder]
    return kept if all(map(_is_companion, kept)) else []


def _is_companion(download: Download) -> bool:
    return is_projector_file(download.file) or is_mtp_head_file(download.file)


def _with_receipts(home: Home) -> list[Download]:
    root, downloads = models_folder(home), []
    for receipt in sorted(root.glob(f"*/*/**/*{_RECEIPT}")):
        name = receipt.relative_to(root).as_posix().removesuffix(_RECEIPT)
        owner, repository, file = name.split("/", 2)
        with suppress(FileNotFoundError):
            stands_for = receipt.read_text("utf-8", "replace").partition("\n")[2]
            downloads.append(Download(home, f"{owner}/{repository}", file, stands_for))
    return downloads


def draft_of(path: Path, tag: str) -> Path:
    return path.with_name(f"{path.name}.{tag}.part")


def unfinished(path: Path) -> list[Path]:
    return list(path.parent.glob(f"{glob.escape(path.name)}.*.part"))


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
