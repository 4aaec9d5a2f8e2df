"""Reads what Textual's parser gets wrong: pastes, input methods and non-Latin layouts.

Textual replays what follows a raw ESC in a paste as keys, Enter included, and takes a paste
without brackets for typing. It types out a long key code, and crashes on one with an alternate
key. It offers no hook, so its drivers are given this parser.
"""

import re
import sys
import time
from collections.abc import Iterable, Iterator
from importlib import import_module

from textual import _xterm_parser
from textual._xterm_parser import BRACKETED_PASTE_END, BRACKETED_PASTE_START, XTermParser
from textual.events import Key, Paste
from textual.keys import Keys
from textual.message import Message

from kvchat.tui.keyboard_layouts import latin_key

_OVERLAP = len(BRACKETED_PASTE_START) - 1
# Text, with the colour codes that a log may hold, but no other key.
_TEXT = re.compile(r"(?:[^\x00-\x08\x0b\x0c\x0e-\x1f\x7f]++|\x1b\[[\d;]*m)*+")
# Nobody types a line, Enter and more between two reads. A tab beside a line feed is indentation.
_SEVERAL_LINES = re.compile(r"[^\r\n]\n*\r[\r\n]*+.|\n\t|\r[^\r\n]+\r", re.DOTALL)
_ESCAPE_SEQUENCE = re.compile(r"\x1b(?:\[[0-?]*[@-~]|O.)")
# A long paste comes in several reads, with less than this between them.
_PASTE_GAP_SECONDS = 0.05
# Kitty's protocol: key, shifted key and key on a US layout; modifiers and event; text.
_KEY_CODE = re.compile(
    r"\x1b\[(\d*)(?::\d*(?::(\d*))?)?(?:;(\d*)(?::(\d*))?(?:;([\d:]*))?)?([u~A-FHPQRS])"
)
_ANY_KEY_CODE = re.compile(r"\x1b\[[\d:;]*[u~A-FHPQRS]")
_RELEASE = "3"
_REPORT_ALTERNATE_KEYS = 0b100
# An input method sends a whole sentence as one code.
_LONGEST_CODE = 4096
_SHIFT_AND_LOCKS = 0b11000001


class BurstKey(Key):
    """An Enter or a line feed that came together with text, and so may be the end of a paste."""


# Textual names a message's handler after its class, and this one is handled as any other key.
BurstKey.handler_name = Key.handler_name


class InputParser(XTermParser):
    """Shows Textual the brackets of each paste but not the text between them."""

    def __init__(self, debug: bool = False) -> None:
        super().__init__(debug)
        self._pasted: list[str] | None = None
        # The end of the last read: a bracket can arrive in two pieces.
        self._recent = ""
        self._unbracketed: list[str] = []
        self._unbracketed_at = 0.0

    def feed(self, data: str) -> Iterable[Message]:
        if not data:
            yield from self._end_unbracketed()
            yield from super().feed(data)
        while data:
            bracket = BRACKETED_PASTE_START if self._pasted is None else BRACKETED_PASTE_END
            found = (self._recent + data).find(bracket)
            cut = len(data) if found < 0 else found + len(bracket) - len(self._recent)
            piece, data = data[:cut], data[cut:]
            self._recent = (self._recent + piece)[-_OVERLAP:] if found < 0 else ""
            yield from self._take(piece, at_bracket=found >= 0)

    def tick(self) -> Iterable[Message]:
        if time.monotonic() - self._unbracketed_at > _PASTE_GAP_SECONDS:
            yield from self._end_unbracketed()
        yield from super().tick()

    def _take(self, piece: str, at_bracket: bool) -> Iterator[Message]:
        if self._pasted is None:
            if not at_bracket and self._is_unbracketed(piece):
                self._unbracketed.append(piece)
                self._unbracketed_at = time.monotonic()
                return
            yield from self._end_unbracketed()
            self._pasted = [] if at_bracket else None
            is_burst = sum(map(str.isprintable, _ESCAPE_SEQUENCE.sub("", piece))) > 1
            for event in super().feed(piece):
                if is_burst and isinstance(event, Key) and event.character in ("\r", "\n"):
                    yield BurstKey(event.key, event.character)
                else:
                    yield event
            return
        self._pasted.append(piece)
        if at_bracket:
            text, self._pasted = "".join(self._pasted).removesuffix(BRACKETED_PASTE_END), None
            for event in super().feed(BRACKETED_PASTE_END):
                yield Paste(text.replace("\0", "")) if isinstance(event, Paste) else event

    def _is_unbracketed(self, piece: str) -> bool:
        """Whether a read starts or continues a paste. Enter in a read of its own is a key."""
        pasting = piece != "\r" if self._unbracketed else _SEVERAL_LINES.search(piece)
        return bool(pasting and _TEXT.fullmatch(piece))

    def _end_unbracketed(self) -> Iterator[Message]:
        if pieces := self._unbracketed:
            self._unbracketed = []
            yield Paste("".join(pieces))

    def _sequence_to_key_events(self, sequence: str, alt: bool = False) -> Iterable[Key]:
        """A letter of another alphabet types itself, and works the bindings of its key."""
        if len(sequence) == 1 and (latin := latin_key(sequence)):
            if alt:
                return super()._sequence_to_key_events(latin, alt)
            return [Key(latin, sequence)]
        if code := _KEY_CODE.fullmatch(sequence):
            return self._coded_keys(*code.groups(default=""))
        if _ANY_KEY_CODE.fullmatch(sequence):
            return [Key(Keys.Ignore, None)]
        # Textual's own pattern for key codes takes cubic time.
        return [] if len(sequence) > 32 else super()._sequence_to_key_events(sequence, alt)

    def _coded_keys(
        self, number: str, us_number: str, modifiers: str, event: str, text: str, ending: str
    ) -> Iterable[Key]:
        key, us_key, *typed = (_character(each) for each in (number, us_number, *text.split(":")))
        if event == _RELEASE or (number and not key and not any(typed)):
            return [Key(Keys.Ignore, None)]
        plain = super()._sequence_to_key_events
        held = (int(modifiers or 1) - 1) & ~_SHIFT_AND_LOCKS
        if any(typed) and ending == "u" and (len(typed) > 1 or not typed[0].isascii()):
            return [each for letter in typed for each in self._sequence_to_key_events(letter)]
        if held and ending == "u" and not key.isascii() and (latin := us_key or latin_key(key)):
            number = str(ord(latin))
        fields = [number, modifiers, str(ord(typed[0])) if typed[0] else ""]
        return plain(f"\x1b[{';'.join(fields).rstrip(';')}{ending}")


def _character(number: str) -> str:
    """Empty for a number that is none."""
    code = int(number or -1)
    return chr(code) if 0 <= code <= sys.maxunicode and not 0xD800 <= code < 0xE000 else ""


def install_parser() -> None:
    name = "win32" if sys.platform == "win32" else "linux_driver"
    driver = vars(import_module(f"textual.drivers.{name}"))
    driver["XTermParser"] = InputParser
    vars(_xterm_parser)["_MAX_SEQUENCE_SEARCH_THRESHOLD"] = _LONGEST_CODE
    # With this flag the terminal names each key as on a US layout too, whatever the layout is.
    if "KITTY_REPORT_ALL_KEYS" in driver:
        driver["KITTY_REPORT_ALL_KEYS"] |= _REPORT_ALTERNATE_KEYS
