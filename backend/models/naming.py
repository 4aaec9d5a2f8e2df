"""How models and their files are named. Nothing here touches the disk or the network."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

_PART = re.compile(r"(.+)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)
_SEGMENT = r"\w(?:[\w.-]*\w)?"
_HUB_NAME = re.compile(
    r"(?:(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/)?"
    rf"(?P<repository>{_SEGMENT}/{_SEGMENT})"
    r"(?::(?P<quant>[\w.-]+)|/(?:(?:blob|resolve)/main/)?(?P<file>.+\.gguf)(?:\?.*)?"
    r"|/tree/main/?|/?)",
    re.IGNORECASE | re.ASCII,
)
_QUANT = re.compile(
    r"(?<![a-z0-9])((?:UD-)?"
    r"(?:[IT]?Q\d(?:_[a-z0-9]{1,3})*|B?F16|FP16|F32|(?:MX|NV)FP4(?:_MOE)?))(?![a-z0-9])",
    re.IGNORECASE,
)
# Files that sit beside a model and cannot chat by themselves: projectors, drafters and the like.
_COMPANION = re.compile(
    r"mmproj|(?:^|[-_.])imatrix(?:_\w+)?\.gguf$|^(?:mtp|dflash|dspark|eagle3|ggml-vocab)-",
    re.IGNORECASE,
)
_PREFERRED_QUANTS = (
    "Q4_K_M",
    "UD-Q4_K_M",
    "UD-Q4_K_XL",
    "MXFP4",
    "Q4_K_S",
    "Q4_0",
    "Q5_K_M",
    "Q6_K",
    "Q8_0",
)


@dataclass(frozen=True)
class HubName:
    """A repository on the hub, and perhaps which of its models is meant."""

    repository: str
    quant: str | None = None
    file: str | None = None

    def __str__(self) -> str:
        if self.file:
            return f"{self.repository}/{self.file}"
        return f"{self.repository}:{self.quant}" if self.quant else self.repository


def parse_hub_name(text: str) -> HubName | None:
    """Read `owner/repo`, `owner/repo:quant`, `owner/repo/file.gguf` or the address of one."""
    match = _HUB_NAME.fullmatch(text)
    if match is None or match["repository"].lower().endswith(".gguf"):
        return None
    if match["file"] and not is_plain_path(match["file"]):
        return None
    return HubName(match["repository"], match["quant"], match["file"])


def is_plain_path(file: str) -> bool:
    """Whether `file` stays inside the folder that it is joined to, on every platform."""
    if re.search(r"[\\:\x00-\x1f]", file):
        return False
    return all(part.strip(". ") for part in file.split("/"))


def split_parts(file: str) -> list[str]:
    """The names of all parts of the model that `file` belongs to."""
    match = _PART.fullmatch(file)
    if match is None or not 1 <= int(match[2]) <= int(match[3]):
        return [file]
    stem, _, count, suffix = match.groups()
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]


def is_model_file(file: str) -> bool:
    """Whether an engine can be pointed at this file: not a later part, and not a companion."""
    name = file.rpartition("/")[2]
    if not name.lower().endswith(".gguf") or name.startswith(".") or _COMPANION.search(name):
        return False
    return split_parts(name)[0] == name and not is_mtp_head_file(file)


def is_projector_file(file: str) -> bool:
    name = file.rpartition("/")[2].lower()
    return "mmproj" in name and name.endswith(".gguf") and not name.startswith(".")


def is_mtp_head_file(file: str) -> bool:
    """Whether it is only the layer with which a model drafts several tokens at once."""
    folder, _, name = file.lower().rpartition("/")
    return name.endswith(".gguf") and (name.startswith("mtp-") or folder == "mtp")


def base_name(file: str) -> str:
    """A file's name without its quantisation, part number, kind or punctuation."""
    name = file.rpartition("/")[2].lower().removesuffix(".gguf")
    name = name.replace((quant_of(name) or "").lower(), "")
    return re.sub(r"mmproj|(?<![a-z])mtp(?![a-z])|-\d{5}-of-\d{5}|[\W_]", "", name)


def quant_of(file: str) -> str | None:
    found = _QUANT.findall(file)
    return found[-1].upper() if found else None


def choose_file(name: HubName, files: Iterable[str]) -> str | None:
    """The first file of the model that `name` means, among a repository's `files`."""
    if name.file:
        first = split_parts(name.file)[0]
        return first if first in files else None
    models = sorted(filter(is_model_file, files), key=lambda file: (len(file), file))
    if not name.quant or name.quant.lower() == "latest":
        return min(models, key=_preference, default=None)
    exact = (file for file in models if quant_of(file) == name.quant.upper())
    word = re.compile(rf"(?:^|[-_./]){re.escape(name.quant)}[-./]", re.IGNORECASE)
    return next(exact, None) or next(filter(word.search, models), None)


def nearest_file(missing: str, files: Iterable[str]) -> str | None:
    """Of the same model, the quantisation that is most like that of a file which has gone."""
    wanted = (quant_of(missing) or "").removeprefix("UD-")

    def distance(file: str) -> tuple[bool, int, tuple[int, int], str]:
        quant = (quant_of(file) or "").removeprefix("UD-")
        return quant != wanted, abs(_bits(quant) - _bits(wanted)), _preference(file), file

    same = (f for f in files if is_model_file(f) and base_name(f) == base_name(missing))
    return min(same, key=distance, default=None)


def _bits(quant: str) -> int:
    """About how many bits a weight takes. A name that does not say sorts last."""
    number = re.search(r"\d+", quant)
    return int(number[0]) if number else 99


def _preference(file: str) -> tuple[int, int]:
    quant = quant_of(file) or ""
    if quant in _PREFERRED_QUANTS:
        return 0, _PREFERRED_QUANTS.index(quant)
    return 1, abs(2 * _bits(quant) - 9)
