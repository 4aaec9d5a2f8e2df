"""Sizes and times in words."""

import re

_PREFIXES = "kMGT"
_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def format_bytes(count: float) -> str:
    if count < 1000:
        return f"{count:.0f} B"
    for prefix in _PREFIXES:
        count /= 1000
        if count < 999.5 or prefix == _PREFIXES[-1]:
            break
    return f"{count:.{1 if count < 99.95 else 0}f} {prefix}B"


def parse_bytes(text: str) -> int:
    """Read "500MB", "1.5 GiB" or a plain number. Raises ValueError for anything else."""
    match = _SIZE.fullmatch(text)
    if match is None:
        raise ValueError(text)
    number, prefix, binary = match.groups()
    power = _PREFIXES.lower().index(prefix.lower()) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def format_seconds(seconds: float) -> str:
    if seconds < 0.095:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 9.95:
        return f"{seconds:.1f} s"
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def format_count(count: int | None) -> str:
    return "unknown" if count is None else f"{count:,}"
