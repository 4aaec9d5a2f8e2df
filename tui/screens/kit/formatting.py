"""Untrusted text made ready to draw: never markup, never control characters."""

import re
import time
from collections.abc import Iterator, Sequence

from textual.content import Content

from kvchat.tui.printable import one_line, printable
from kvchat.tui.render import rows

MATCH = "bold underline $warning"

# Text is wrapped a piece at a time, so that a megabyte without a line break opens at once.
_PIECE = re.compile(r"[^\n]{0,2000}(?:\n|\Z)|[^\n]{1,2000} |[^\n]{2000}")
_SPAN_STYLES = {
    "muted": "dim",
    "faint": "dim",
    "bold": "bold",
    **{name: f"${name}" for name in ("success", "error", "primary")},
}
_AGES = ((60, 1, "s"), (3600, 60, "min"), (86400, 3600, "h"), (7 * 86400, 86400, "d"))


def marked(text: str, words: Sequence[str], style: str = "") -> Content:
    """Printable `text` with each of the search's words picked out."""
    content = Content.styled(text, style) if style else Content(text)
    if not words:
        return content
    longest_first = sorted(words, key=len, reverse=True)
    pattern = re.compile("|".join(map(re.escape, longest_first)), re.IGNORECASE)
    return content.highlight_regex(pattern, style=MATCH)


def wrap(
    text: str, width: int, style: str = "", words: Sequence[str] = (), start: int = 0
) -> Iterator[Content]:
    """The lines of `text` from offset `start`, worked out as they are asked for."""
    for piece in _PIECE.finditer(text, start):
        if piece.group():
            line = printable(piece.group()).removesuffix("\n").expandtabs(4)
            yield from marked(line, words, style).wrap(max(width, 2)) if line else [Content()]


def wrap_spans(spans: Sequence[rows.Span], width: int) -> Iterator[Content]:
    """One line of a transcript's spans, broken at `width` with every space kept."""
    first, *rest = rows.wrap(rows.printable_line(spans), width, words=False)
    # Each continued row starts with a mark, so that it is not taken for a new line.
    if rest:
        rest = rows.wrap([span for row in rest for span in row.spans], width - 2, words=False)
    for row in (first, *(row.behind(("↪ ", "muted")) for row in rest)):
        yield Content.assemble(*((text, _SPAN_STYLES.get(name, "")) for text, name in row.spans))


def first_match(text: str, words: Sequence[str]) -> int:
    """Where the first of the search's words stands in `text`, or 0."""
    found = re.search("|".join(map(re.escape, words)), text, re.IGNORECASE) if words else None
    return found.start() if found else 0


def excerpt(text: str, width: int, words: Sequence[str] = ()) -> str:
    """The start of `text` on one line, or the part around the first match if that lies further."""
    start = first_match(text, words)
    if start > width * 2 // 3:
        start -= width // 4
        return "…" + one_line(text[start : start + width * 8])
    return one_line(text.lstrip()[: width * 8])


def beside(left: Content, right: Content, width: int) -> Content:
    """`right` at the right edge, and `left` cut to what remains."""
    room = max(width - right.cell_length - 2, 0) if right else width
    return left.truncate(room, ellipsis=True, pad=True) + ("  " + right if right else right)


def count_cell(count: int | None) -> str:
    """A count for a table. The cell stays empty if the server did not report it."""
    return "" if count is None else f"{count:,}"


def age(moment: float, now: float | None = None) -> str:
    """How long ago, in a few characters; a date once that is more than a week."""
    seconds = (time.time() if now is None else now) - moment
    for limit, unit, name in _AGES:
        if -60 < seconds < limit:
            return "just now" if unit == 1 else f"{seconds // unit:.0f} {name} ago"
    try:
        return time.strftime("%Y-%m-%d", time.localtime(moment))
    except (OverflowError, OSError, ValueError):
        return ""


def bar(share: float, width: int, style: str = "$primary") -> Content:
    filled = max(round(min(share, 1.0) * width), 1) if share > 0 else 0
    return Content.assemble(("█" * filled, style), ("░" * (width - filled), "dim"))
