"""Keeps a bracketed paste whole.

Textual's parser replays what follows a raw ESC in a paste as keys, Enter included, so pasting a
coloured log would send half of it. It offers no hook, so its drivers are given this parser.
"""

import sys
from collections.abc import Iterable, Iterator
from importlib import import_module

from textual._xterm_parser import BRACKETED_PASTE_END, BRACKETED_PASTE_START, XTermParser
from textual.events import Paste
from textual.message import Message

_OVERLAP = len(BRACKETED_PASTE_START) - 1


class WholePasteParser(XTermParser):
    """Shows Textual the brackets of each paste but not the text between them."""

    def __init__(self, debug: bool = False) -> None:
        super().__init__(debug)
        self._pasted: list[str] | None = None
        # The end of the last read: a bracket can arrive in two pieces.
        self._recent = ""

    def feed(self, data: str) -> Iterable[Message]:
        if not data:
            yield from super().feed(data)
        while data:
            bracket = BRACKETED_PASTE_START if self._pasted is None else BRACKETED_PASTE_END
            found = (self._recent + data).find(bracket)
            cut = len(data) if found < 0 else found + len(bracket) - len(self._recent)
            piece, data = data[:cut], data[cut:]
            self._recent = (self._recent + piece)[-_OVERLAP:] if found < 0 else ""
            yield from self._take(piece, at_bracket=found >= 0)

    def _take(self, piece: str, at_bracket: bool) -> Iterator[Message]:
        if self._pasted is None:
            self._pasted = [] if at_bracket else None
            yield from super().feed(piece)
            return
        self._pasted.append(piece)
        if at_bracket:
            text, self._pasted = "".join(self._pasted).removesuffix(BRACKETED_PASTE_END), None
            for event in super().feed(BRACKETED_PASTE_END):
                yield Paste(text.replace("\0", "")) if isinstance(event, Paste) else event


def keep_pastes_whole() -> None:
    driver = "win32" if sys.platform == "win32" else "linux_driver"
    vars(import_module(f"textual.drivers.{driver}"))["XTermParser"] = WholePasteParser
