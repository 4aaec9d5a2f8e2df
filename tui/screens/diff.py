"""Word-by-word differences between two replies."""

import re
from difflib import SequenceMatcher
from typing import Literal

from textual.content import Content

from kvchat.tui.printable import printable

Kind = Literal["same", "removed", "added"]
Range = tuple[int, int]

# Scripts without spaces are compared a character at a time.
_UNSPACED = "\u3000-\u9fff\uff00-\uffef"
_WORD = re.compile(rf"[{_UNSPACED}]\s*|[^\s{_UNSPACED}]+\s*|\s+")
# Box-drawing characters are borders of tables and quotes, not words.
_BARE_WORD = re.compile(rf"(?!\s)[{_UNSPACED}]|[^\s{_UNSPACED}\u2500-\u259f]+")
# Matching is quadratic at worst. Past this many words, the rest counts as one change.
_MOST_WORDS = 1500
_STYLES = {"same": "", "removed": "strike $error", "added": "underline $success"}


def word_diff(old: str, new: str) -> list[tuple[Kind, str]]:
    """Pieces that give `old` without the added ones, and `new` without the removed ones."""
    before, after = _WORD.findall(old), _WORD.findall(new)
    shared = _shared_start(before, after)
    pieces: list[tuple[Kind, str]] = [("same", "".join(before[:shared]))]
    before, after = before[shared:], after[shared:]
    matcher = SequenceMatcher(None, before[:_MOST_WORDS], after[:_MOST_WORDS])
    old_at = new_at = 0
    for old_start, new_start, size in matcher.get_matching_blocks():
        # A single matching word inside rewritten text is chance: keep the change in one piece.
        rewritten = old_start - old_at > 2 and new_start - new_at > 2
        if size > (1 if rewritten else 0):
            pieces.append(("removed", "".join(before[old_at:old_start])))
            pieces.append(("added", "".join(after[new_at:new_start])))
            old_at, new_at = old_start + size, new_start + size
            pieces.append(("same", "".join(before[old_start:old_at])))
    pieces += [("removed", "".join(before[old_at:])), ("added", "".join(after[new_at:]))]
    return [piece for piece in pieces if piece[1]]


def differing_spans(left: str, right: str) -> tuple[list[Range], list[Range]]:
    """Where each text has words that the other lacks. How they are spaced or wrapped is ignored."""
    words = [list(_BARE_WORD.finditer(text)) for text in (left, right)]
    old, new = ("".join(f"{word[0]} " for word in side) for side in words)
    spans: tuple[list[Range], list[Range]] = ([], [])
    done = [0, 0]
    for kind, text in word_diff(old, new):
        count = len(text.split())
        for side in {"same": (0, 1), "removed": (0,), "added": (1,)}[kind]:
            if kind != "same":
                first, last = words[side][done[side]], words[side][done[side] + count - 1]
                spans[side].append((first.start(), last.end()))
            done[side] += count
    return spans


def are_mostly_alike(left: str, right: str) -> bool:
    """Whether most of the words that are compared in each text are in the other too, in order."""
    words = [_BARE_WORD.findall(text)[:_MOST_WORDS] for text in (left, right)]
    old, new = ("".join(f"{word} " for word in side) for side in words)
    shared = sum(len(text.split()) for kind, text in word_diff(old, new) if kind == "same")
    return 2 * shared > max(map(len, words))


def diff_content(old: str, new: str) -> Content:
    """One text, with removed words struck out and added ones underlined."""
    parts: list[Content] = []
    for kind, text in word_diff(old, new):
        if kind == "added" and parts and not parts[-1].plain[-1].isspace():
            parts.append(Content(" "))
        parts.append(Content.styled(printable(text).expandtabs(4), _STYLES[kind]))
    return Content().join(parts)


def _shared_start(before: list[str], after: list[str]) -> int:
    pairs = enumerate(zip(before, after, strict=False))
    return next((at for at, (old, new) in pairs if old != new), min(len(before), len(after)))
