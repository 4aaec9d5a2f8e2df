"""Long pastes, which the editor shows as markers."""

import re
from collections.abc import Iterator, Sequence

from kvchat.tui.printable import printable

_MARKER = re.compile(r"\[paste \d+: [\d,]+ (?:lines|characters)\]")
# Lines and characters. Text that comes back to be edited is left open for longer than a paste.
_LONG_PASTE = (10, 1000)
_LONG_TEXT = (40, 4000)
_LONGEST_QUESTION = 500
# Past this, every key would wait for the editor to wrap the text again.
_MOST_UNFOLDED = 100_000


class Pastes:
    def __init__(self) -> None:
        self._texts: dict[str, str] = {}

    def take(self, pasted: str) -> str:
        """What the editor shows for a paste: the text itself, or a marker."""
        text = pasted.replace("\r\n", "\n").replace("\r", "\n")
        return self._fold(text) if _needs_folding(text, _LONG_PASTE) else text

    def shorten(self, text: str) -> str:
        """What the editor shows for a draft or an old message. A closing question stays open."""
        if not _needs_folding(text, _LONG_TEXT):
            return text
        body, newline, last = text.rpartition("\n")
        if body and len(last) <= _LONGEST_QUESTION and printable(last) == last:
            return self._fold(body + newline) + last
        return self._fold(text)

    def expand(self, shown: str) -> str:
        return _MARKER.sub(lambda marker: self._texts.get(marker[0], marker[0]), shown)

    def remove_from(self, expanded: str) -> str:
        """`expanded` without the text of any folded paste, which leaves what the user typed."""
        for pasted in sorted(self._texts.values(), key=len, reverse=True):
            expanded = expanded.replace(pasted, " ")
        return expanded

    def folds(self, shown: str) -> tuple[tuple[int, int], ...]:
        """The start and end of each folded paste in the expanded text."""
        folds, growth = [], 0
        for start, end in self.markers(shown):
            length = len(self._texts[shown[start:end]])
            folds.append((start + growth, start + growth + length))
            growth += length - (end - start)
        return tuple(folds)

    def refold(self, text: str, folds: Sequence[tuple[int, int]] | None) -> str:
        """What the editor showed, given the expanded text and its `folds`."""
        if folds is None:
            return self.shorten(text)
        shown, done = "", 0
        for start, end in folds:
            shown += text[done:start] + self._fold(text[start:end])
            done = end
        return shown + text[done:]

    def fold_again(self, text: str, shown: str) -> str:
        """What the editor shows for `text`, which is `shown` after an edit in another program.

        Only the pastes are folded, since an @path inside a fold would no longer attach its file.
        """
        folds, done = [], 0
        for start, end in self.markers(shown):
            pasted = self._texts[shown[start:end]].rstrip("\n")
            if pasted and (at := text.find(pasted, done)) >= 0:
                done = at + len(pasted)
                folds.append((at, done))
        folded = self.refold(text, folds)
        return folded if _is_safe_to_show(folded) else self.shorten(text)

    def unfold(self, shown: str) -> str:
        """Like `expand`, but only for pastes that the editor can safely hold."""

        def opened(marker: re.Match[str]) -> str:
            text = self._texts.get(marker[0], marker[0])
            return text if _is_safe_to_show(text) else marker[0]

        return _MARKER.sub(opened, shown)

    def markers(self, shown: str) -> Iterator[tuple[int, int]]:
        return (found.span() for found in _MARKER.finditer(shown) if found[0] in self._texts)

    def _fold(self, text: str) -> str:
        lines = text.rstrip("\n").count("\n") + 1
        size = f"{lines:,} lines" if lines > 1 else f"{len(text):,} characters"
        marker = f"[paste {len(self._texts) + 1}: {size}]"
        self._texts[marker] = text
        return marker


def _is_safe_to_show(text: str) -> bool:
    return len(text) <= _MOST_UNFOLDED and printable(text) == text


def _needs_folding(text: str, limits: tuple[int, int]) -> bool:
    # Folding also keeps control characters off the screen without changing them.
    return text.count("\n") >= limits[0] or len(text) > limits[1] or printable(text) != text
