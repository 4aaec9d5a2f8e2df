"""What a reader gives for a page, a chapter or a whole file."""

from collections.abc import Mapping
from typing import NamedTuple


class Piece(NamedTuple):
    text: str
    # How many things of each kind the text lacks. A key is a noun with "(s)" where its plural
    # has an s, such as "hidden row(s)".
    left_out: Mapping[str, int]
    encoding: str = ""


PICTURES = "picture(s)"
MISSING_RESULTS = "formula result(s) that the file does not hold"


def comment_mark(author: str | None, text: str) -> str:
    return f"[Comment{f' by {author}' if author else ''}: {' '.join(text.split())}]"
