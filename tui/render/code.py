"""Highlighted code blocks."""

from functools import lru_cache
from typing import TYPE_CHECKING

from kvchat.tui.render.diffs import starts_as_diff
from kvchat.tui.render.rows import Row, Span, split_lines, width_of, wrap

if TYPE_CHECKING:
    from pygments.lexer import Lexer

# Pygments reads about 300 kB a second; past this, the wait would be worse than plain code.
_MOST_HIGHLIGHTED = 60_000
# In the margin of a row that goes on from the one above. A selection leaves margins out.
_WRAPPED = ("↪ ", "code muted")
_STYLES = {
    "Token.Comment.Preproc": "keyword",
    "Token.Comment": "comment",
    "Token.Keyword.Type": "type",
    "Token.Keyword.Constant": "number",
    "Token.Keyword": "keyword",
    "Token.Operator.Word": "keyword",
    "Token.Literal.String": "string",
    "Token.Literal.Number": "number",
    "Token.Name.Function": "function",
    "Token.Name.Decorator": "function",
    "Token.Name.Tag": "function",
    "Token.Name.Class": "type",
    "Token.Name.Builtin": "type",
    "Token.Name.Attribute": "type",
    "Token.Generic.Inserted": "success",
    "Token.Generic.Deleted": "error",
    "Token.Generic.Subheading": "function",
}


def code_title(title: str, width: int) -> list[Row]:
    rows = wrap([(title, "code muted")], width - 2)
    return [_panel(row._replace(joint=None), width) for row in rows]


def code_rows(code: str, language: str, width: int) -> list[Row]:
    lines = split_lines(_highlight(code, language))
    if not lines[-1]:
        lines.pop()
    return [row for line in lines for row in _line_rows(tuple(line), width)]


def ends_cleanly(code: str, language: str) -> bool:
    """Whether what follows `code` can be highlighted alone: no string or comment is open."""
    if not language and starts_as_diff(code):
        # Only its first lines tell that it is a diff.
        return False
    in_comment = code.rfind("/*") > code.rfind("*/") and language not in ("", "sh", "bash")
    return not in_comment and _highlight(code, language)[-1][1] != "code string"


@lru_cache(maxsize=16)
def _highlight(code: str, language: str) -> list[Span]:
    code = code.expandtabs(4)
    if language == "patch" or (not language and starts_as_diff(code)):
        language = "diff"
    lexer = _lexer(language.lower()) if language and len(code) <= _MOST_HIGHLIGHTED else None
    if lexer is None:
        return [(code, "code")]
    spans = [("", "code")]
    for kind, text in lexer.get_tokens(code):
        if (style := _style(kind)) == spans[-1][1]:
            spans[-1] = (spans[-1][0] + text, style)
        elif text:
            spans.append((text, style))
    # A few lexers drop or add text. The code matters more than its colours.
    return spans if "".join(text for text, _ in spans) == code else [(code, "code")]


@lru_cache(maxsize=64)
def _lexer(language: str) -> "Lexer | None":
    from pygments.lexers import get_lexer_by_name
    from pygments.util import ClassNotFound

    try:
        return get_lexer_by_name(language, stripnl=False, ensurenl=False)
    except ClassNotFound:
        return None


@lru_cache(maxsize=256)
def _style(kind: object) -> str:
    name = str(kind)
    return next((f"code {style}" for key, style in _STYLES.items() if name.startswith(key)), "code")


@lru_cache(maxsize=512)
def _line_rows(line: tuple[Span, ...], width: int) -> list[Row]:
    first, *rest = wrap(line, width - 2, words=False)
    if not rest:
        return [_panel(first, width)]
    rest = wrap([span for row in rest for span in row.spans], width - 4, words=False)
    return [_panel(first, width), *(_panel(row.behind(_WRAPPED), width) for row in rest)]


def _panel(row: Row, width: int) -> Row:
    padding = (" " * (width - 1 - width_of(row.spans)), "code padding")
    return Row(((" ", "code"), *row.spans, padding), 1 + row.margin, row.joint)
