"""Telling which of the files around a model belong to it, by their names alone."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from kvchat.backend.models.naming import (
    base_name,
    is_model_file,
    is_mtp_head_file,
    is_projector_file,
    quant_of,
)


@dataclass(frozen=True)
class CompanionKind:
    description: str
    matches: Callable[[str], bool]
    # The best first.
    quants: tuple[str, ...]


# An encoder is small and sensitive, so half precision is the usual choice.
PROJECTOR = CompanionKind("image projector", is_projector_file, ("F16", "Q8_0", "BF16", "F32"))
# The model checks every draft, so a small head costs no quality.
MTP_HEAD = CompanionKind("MTP head", is_mtp_head_file, ("Q4_0", "Q8_0", "F16", "BF16"))


def beside(model: Path, kind: CompanionKind) -> list[Path]:
    """The files of this kind that lie with a model and are named for it, best first."""
    # A repository may keep each quantisation in a folder of its own, below the companions.
    in_own_folder = model.parent.name.upper() == quant_of(model.parent.name)
    root = model.parents[1] if in_own_folder else model.parent
    paths = (path for folder in {root, model.parent, root / "MTP"} for path in _entries(folder))
    files = [path.relative_to(root).as_posix() for path in paths]
    return [root / file for file in named_for(model.relative_to(root).as_posix(), files, kind)]


def named_for(model: str, files: Iterable[str], kind: CompanionKind) -> list[str]:
    """The files of this kind that belong to `model`, best first.

    Another model's projector may load and then see nonsense. So a file with a bare name, such as
    `mmproj-F16.gguf`, counts only where all the models are quantisations of the same.
    """
    files, own = list(files), base_name(model)
    is_alone = all(base_name(file) == own for file in files if is_model_file(file))

    def belongs(file: str) -> bool:
        name = base_name(file)
        return is_alone if name in ("", "model") else own.startswith(name)

    def preference(file: str) -> tuple[int, int, str]:
        quant = quant_of(PurePosixPath(file).name)
        rank = kind.quants.index(quant) if quant in kind.quants else len(kind.quants)
        return -len(base_name(file)), rank, file

    return sorted(filter(belongs, filter(kind.matches, files)), key=preference)


def _entries(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except OSError:
        return []
