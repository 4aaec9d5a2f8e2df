"""Tables without vertical borders, so that they fit narrow terminals and copy cleanly."""

from collections.abc import Sequence
from itertools import zip_longest

from kvchat.tui.render.rows import BLANK, Row, Span, split_lines, width_of, wrap

Cell = Sequence[Span]
_GAP = 3
_NARROWEST = 8


def table_rows(cells: Sequence[Sequence[Cell]], aligns: Sequence[str], width: int) -> list[Row]:
    """`cells` starts with the header. `aligns` holds "left", "center" or "right" a column."""
    natural = [
        max(2, *(width_of(line) for cell in column for line in split_lines(cell)))
        for column in zip(*cells, strict=True)
    ]
    widths = _fitted(natural, width - _GAP * (len(natural) - 1))
    if widths is None:
        return _records(cells, width)
    header, *body = (_table_row(row, widths, aligns) for row in cells)
    rule = Row((((" " * _GAP).join("─" * each for each in widths), "faint"),), joint=None)
    apart = [rule] if any(len(rows) > 1 for rows in body) else []
    return [*header, rule, *[row for rows in body for row in (*apart, *rows)][len(apart) :]]


def _fitted(natural: list[int], room: int) -> list[int] | None:
    """Narrow columns keep their width; the wide ones share what is left."""
    widths = list(natural)
    for placed, column in enumerate(sorted(range(len(natural)), key=natural.__getitem__)):
        widths[column] = min(natural[column], room // (len(natural) - placed))
        if widths[column] < min(natural[column], _NARROWEST):
            return None
        room -= widths[column]
    return widths


def _table_row(cells: Sequence[Cell], widths: list[int], aligns: Sequence[str]) -> list[Row]:
    wrapped = [wrap(cell, width) for cell, width in zip(cells, widths, strict=True)]
    rows = []
    for parts in zip_longest(*wrapped, fillvalue=BLANK):
        spans: list[Span] = []
        owed = 0
        for part, width, align in zip(parts, widths, aligns, strict=True):
            spare = width - width_of(part.spans)
            before = {"right": spare, "center": spare // 2}.get(align, 0)
            spans += [(" " * (owed + before), ""), *part.spans]
            owed = spare - before + _GAP
        rows.append(Row(tuple(spans)))
    return rows


def _records(cells: Sequence[Sequence[Cell]], width: int) -> list[Row]:
    """Too many columns to set side by side: each row becomes a list of named values."""
    header, *body = cells
    rows = []
    for record in body or [[()] * len(header)]:
        for name, value in zip(header, record, strict=True):
            rows += wrap([*name, (": ", "muted"), *value], width)
        rows.append(BLANK)
    return rows[:-1]
