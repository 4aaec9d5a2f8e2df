"""Markdown to rows. While a reply streams, only its unsettled tail is parsed again."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from textwrap import indent

from markdown_it.token import Token

from kvchat.sessions.markup.formulas import formula_text, stands_alone
from kvchat.sessions.markup.parser import reply_parser
from kvchat.tui.printable import printable
from kvchat.tui.render.code import code_rows, code_title, ends_cleanly
from kvchat.tui.render.rows import BLANK, Row, Span, wrap
from kvchat.tui.render.tables import table_rows

_INLINE_SYNTAX = re.compile(r"[*_`~\[<$\\\n\t]")
_LINE_BREAK = re.compile(r"<br ?/?>")
_MARKS = {"strong": "bold", "em": "italic", "s": "strike", "link": "link"}
# An open fence is settled in pieces of about this many lines.
_FENCE_STEP = 8
_FORMULA_INDENT = "  "


@dataclass(slots=True)
class _Block:
    token: Token
    children: list["_Block"] = field(default_factory=list)

    @property
    def line(self) -> int:
        return self.token.map[0] if self.token.map else 0

    @property
    def language(self) -> str:
        return printable("".join(self.token.info.split()[:1]))

    @property
    def title(self) -> str:
        """All that follows a fence's backticks: it may name a file, or be the code itself."""
        return " ".join(self.token.info.split())

    @property
    def is_item(self) -> bool:
        return self.token.type == "list_item_open"


def markdown_rows(text: str, width: int) -> list[Row]:
    source = printable(text)
    layout = _Layout(source.split("\n"))
    return layout.stack(_parse(source), width)


class MarkdownStream:
    """Renders a text that only grows, at a cost that does not grow with it."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._restart()

    def _restart(self) -> None:
        self._settled: list[Row] = []
        self._tail = ""
        self._source = ""
        # The tail starts with a copy of an open fence's first line, and this many rows of its
        # title are settled.
        self._title_rows = 0

    def rows(self, text: str) -> list[Row]:
        if not text.startswith(self._source):
            self._restart()
        # A CR may be the first half of a CRLF.
        fresh = text[len(self._source) :].removesuffix("\r")
        self._source += fresh
        self._tail += printable(fresh)
        self._settle()
        layout = _Layout(self._tail.split("\n"))
        return self._settled + layout.stack(_parse(self._tail), self._width)[self._title_rows :]

    def _settle(self) -> None:
        """Move all that later text cannot change out of the tail. Only whole lines count."""
        lines = self._tail.split("\n")
        blocks = _parse(self._tail[: len(self._tail) - len(lines[-1])])
        if len(blocks) > 1:
            layout = _Layout(lines)
            self._settled += layout.stack(blocks[:-1], self._width)[self._title_rows :]
            self._settled += layout.gap(blocks[-2], blocks[-1], nested=False)
            self._tail, self._title_rows = "\n".join(lines[blocks[-1].line :]), 0
        if blocks and blocks[-1].token.type == "fence":
            self._settle_code(blocks[-1], lines[blocks[-1].line :])

    def _settle_code(self, fence: _Block, lines: list[str]) -> None:
        code = fence.token.content
        count = code.count("\n")
        if count < _FENCE_STEP or not ends_cleanly(code, fence.language):
            return
        title = code_title(fence.title, self._width)
        self._settled += title[self._title_rows :]
        self._settled += code_rows(code, fence.language, self._width)
        self._tail, self._title_rows = "\n".join([lines[0], *lines[1 + count :]]), len(title)


@lru_cache(maxsize=4)
def _parse(source: str) -> list[_Block]:
    """Blocks, with each list replaced by its items so that a long one settles item by item."""
    tokens: list[Token] = []
    reply_parser().block.parse(source, reply_parser(), {}, tokens)
    stack: list[list[_Block]] = [[]]
    for token in tokens:
        if token.tag in ("ul", "ol", "thead", "tbody"):
            continue
        if token.nesting < 0:
            stack.pop()
            continue
        stack[-1].append(block := _Block(token))
        if token.nesting > 0:
            stack.append(block.children)
    return stack[0]


class _Layout:
    def __init__(self, lines: list[str]) -> None:
        self._lines = lines

    def stack(self, blocks: list[_Block], width: int, nested: bool = False) -> list[Row]:
        rows: list[Row] = []
        for index, block in enumerate(blocks):
            if index:
                rows += self.gap(blocks[index - 1], block, nested)
            rows += self._rows(block, width, nested)
        return rows

    def gap(self, above: _Block, below: _Block, nested: bool) -> list[Row]:
        """Lists keep the spacing that they were written with; other blocks stand apart."""
        tight = nested or (above.is_item and below.is_item)
        return [] if tight and self._lines[below.line - 1].strip("> \t") else [BLANK]

    def _rows(self, block: _Block, width: int, nested: bool) -> list[Row]:
        token = block.token
        match token.type:
            case "paragraph_open":
                return _text_rows(block.children[0].token.content, "", width)
            case "heading_open":
                style = "heading" if token.tag in ("h1", "h2") else "bold"
                return _text_rows(block.children[0].token.content, style, width)
            case "fence" | "code_block":
                code = code_rows(token.content, block.language, width)
                return [*code_title(block.title, width), *code]
            case "blockquote_open":
                quoted = self.stack(block.children, width - 2, nested=True) or [BLANK]
                return [row.behind(("▎ ", "faint")) for row in quoted]
            case "list_item_open":
                return self._item(block, width, nested)
            case "table_open":
                return _table(block, width)
        return [Row((("─" * width, "faint"),), joint=None)]

    def _item(self, item: _Block, width: int, nested: bool) -> list[Row]:
        token = item.token
        # A plus may belong to a sum or a diff, and a sign with nothing after it is no bullet.
        as_written = token.info or token.markup == "+" or not item.children
        marker = f"{token.info}{token.markup} " if as_written else "◦ " if nested else "• "
        inner = self.stack(item.children, width - len(marker), nested=True) or [BLANK]
        rows = [inner[0].behind((marker, "marker"), border=False)]
        hanging = (" " * len(marker), "")
        for above, row in pairwise(inner):
            rows.append(row.behind(hanging, border=above.joint != "\n"))
        return rows


def _table(table: _Block, width: int) -> list[Row]:
    header = table.children[0].children
    aligns = [str(cell.token.attrGet("style")).removeprefix("text-align:") for cell in header]
    cells = [[_cell(cell) for cell in row.children] for row in table.children]
    return table_rows(cells, aligns, width)


def _cell(cell: _Block) -> list[Span]:
    spans = _inline(cell.children[0].token.content, "bold" if cell.token.tag == "th" else "")
    # A cell has no other way to break a line.
    return [(t if "literal" in style else _LINE_BREAK.sub("\n", t), style) for t, style in spans]


@lru_cache(maxsize=256)
def _text_rows(source: str, style: str, width: int) -> list[Row]:
    return wrap(_inline(source, style, width), width)


@lru_cache(maxsize=512)
def _inline(source: str, style: str, width: int | None = None) -> list[Span]:
    """With a `width`, a formula that has its lines to itself may be set on several."""
    if not _INLINE_SYNTAX.search(source):
        return [(source, style)]
    spans = _spans(reply_parser().parseInline(source)[0].children or [], [style], width)
    return [(text.expandtabs(4), names) for text, names in spans]


def _spans(tokens: list[Token], styles: list[str], width: int | None) -> Iterator[Span]:
    address = ""
    for index, token in enumerate(tokens):
        if token.nesting > 0:
            styles.append(_MARKS[token.type.removesuffix("_open")])
            if token.type == "link_open" and token.markup != "autolink":
                address = _address(token, "href")
        elif token.nesting < 0:
            if styles.pop() == "link" and address:
                yield f" ({address})", "muted"
                address = ""
        elif token.type == "image":
            yield f"[image: {token.content}] ({_address(token, 'src')})", "muted"
        elif token.type == "formula":
            yield _formula(tokens, index, width), " ".join(styles)
        elif token.type == "code_inline":
            yield token.content, " ".join([*styles, "literal"])
        else:
            yield "\n" if token.type.endswith("break") else token.content, " ".join(styles)


def _address(token: Token, attribute: str) -> str:
    title = token.attrGet("title")
    return f'{token.attrGet(attribute)} "{title}"' if title else str(token.attrGet(attribute))


def _formula(tokens: list[Token], index: int, width: int | None) -> str:
    token = tokens[index]
    if width is None or not stands_alone(tokens, index):
        return formula_text(token.content)
    text = formula_text(token.content, width - len(_FORMULA_INDENT))
    return text if text == token.content else indent(text, _FORMULA_INDENT)
