"""Differences between lines of text: making them, recognising them, and colouring them."""

import re
from collections.abc import Iterator
from difflib import unified_diff
from itertools import islice

from kvchat.tui.render.rows import Span

_DIFF_START = re.compile(r"^(?:diff --git |--- .*\n\+\+\+ |@@ -\d.* @@)", re.MULTILINE)
_FILE_HEADERS = ("diff ", "index ", "--- ", "+++ ")
_STYLES = {"+": "success", "-": "error", "@": "primary"}
_SEARCHED_CHARACTERS = 4000


def changed_lines(old: str, new: str) -> list[Span]:
    """The hunks of a unified diff, each line with the name of its colour."""
    hunks = islice(unified_diff(_lines(old), _lines(new), lineterm=""), 2, None)
    return [(line, _STYLES.get(line[0], "")) for line in hunks]


def is_diff(text: str) -> bool:
    return bool(_DIFF_START.search(text, 0, _SEARCHED_CHARACTERS))


def starts_as_diff(text: str) -> bool:
    return bool(_DIFF_START.match(text))


def coloured_lines(text: str, style: str = "") -> Iterator[Span]:
    """Each line of `text` in `style`, or in a diff's colours from where a diff begins."""
    start = _DIFF_START.search(text, 0, _SEARCHED_CHARACTERS)
    first = text.count("\n", 0, start.start()) if start else None
    for number, line in enumerate(_lines(text)):
        if first is None or number < first:
            yield line, style
        elif line.startswith(_FILE_HEADERS):
            yield line, f"bold {style}".strip()
        else:
            yield line, _STYLES.get(line[:1], style)


def _lines(text: str) -> list[str]:
    # `splitlines` would also break at form feeds and other characters that a file may hold.
    return text.replace("\r\n", "\n").removesuffix("\n").split("\n") if text else []
