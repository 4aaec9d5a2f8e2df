"""How a tool call and its result look: the name, the arguments in plain form, the result below."""

import json
from collections.abc import Iterator, Mapping
from itertools import islice

from kvchat.backend.prompt.tool_messages import parse_arguments
from kvchat.sessions.chat.records import Message, ToolCall
from kvchat.tui.printable import one_line
from kvchat.tui.render.diffs import changed_lines, coloured_lines, is_diff
from kvchat.tui.render.rows import Row, Span, clip, printable_line, wrap
from kvchat.tui.wording import counted

# A folded step shows this many lines of its result, or of a diff.
_FOLDED_LINES = 2
_FOLDED_DIFF_LINES = 12
# Arguments that are nested deeper than this are shown as JSON.
_DEEPEST = 4
_STATES = {
    "streaming": ("running…", "accent"),
    "failed": ("failed", "error"),
    "interrupted": ("outcome unknown", "warning"),
}


def call_rows(call: ToolCall, width: int, unfolded: bool) -> list[Row]:
    name = (f"{'▾' if unfolded else '▸'} {one_line(call.name)}", "bold accent fold")
    # Arguments that are unfinished or broken are shown as the model wrote them.
    arguments = parse_arguments(call.arguments)
    if unfolded:
        lines = argument_lines(arguments) if arguments is not None else [[(call.arguments, "")]]
        rows = [row for line in lines for row in wrap(printable_line(line), width - 2)]
        return [Row(clip([name], width), joint=None), *(row.behind(("  ", "")) for row in rows)]
    brief = [(f"  {one_line(call.arguments[:width])}", "muted")]
    changes: list[Span] = []
    if arguments is not None:
        brief, changes = _brief(arguments, width)
    heading = Row(clip([name, *((text, f"{style} fold") for text, style in brief)], width), 0, None)
    shown = _folded(changes, _FOLDED_DIFF_LINES, width - 4)
    return [heading, *(row.behind(("  │ ", "faint")) for row in shown)]


def call_text(call: ToolCall, width: int) -> str:
    """The name and the arguments as plain text, for a line of about `width` characters."""
    if (arguments := parse_arguments(call.arguments)) is None:
        return f"{call.name} {call.arguments}"
    return call.name + "".join(text for text, _ in _brief(arguments, width)[0])


def result_rows(result: Message, width: int, unfolded: bool) -> list[Row]:
    text = result.text.strip("\r\n")
    lines = list(coloured_lines(text, "muted"))
    rows = []
    if state := _STATES.get(result.status):
        lines = lines or [("", "")]
        reason = " · " + lines.pop(0)[0] if text else ""
        spans = printable_line([state, (reason if unfolded else reason[: width * 3], "muted")])
        rows = wrap(spans, width - 4)
    if unfolded:
        rows += [row for line in lines for row in wrap(printable_line([line]), width - 4)]
    elif is_diff(text):
        rows += _folded(lines, _FOLDED_DIFF_LINES, width - 4)
    else:
        # Blank lines would use up the few rows, so they go to the part that is folded away.
        rows += _folded(
            sorted(lines, key=lambda line: not line[0].strip()), _FOLDED_LINES, width - 4
        )
    first, *rest = rows or [Row((("no text", "muted italic"),), joint=None)]
    return [first.behind(("  └ ", "faint")), *(row.behind(("    ", "")) for row in rest)]


def argument_lines(
    arguments: Mapping[str, object], quoted: bool = False, depth: int = 0
) -> Iterator[list[Span]]:
    """Every argument in full. With `quoted`, a text of one line is shown exactly, in quotes.

    A text of several lines stands behind a bar, so that it cannot pose as another argument.
    """
    indent = ("  " * depth, "")
    bar = ("  " * depth + "  │ ", "faint")
    replacement = _replacement(arguments)
    # The shortest come first, so that a long one does not push the others out of sight.
    for name, value in sorted(arguments.items(), key=lambda item: len(str(item[1]))):
        if replacement and name in replacement:
            continue
        label = (f"{_escaped(name)}:", "muted")
        if isinstance(value, str) and "\n" in value:
            yield [indent, label]
            yield from ([bar, line] for line in coloured_lines(value))
        elif depth < _DEEPEST and (parts := _parts(value)):
            yield [indent, label]
            for part in parts:
                yield from argument_lines(part, quoted, depth + 1)
        else:
            yield [indent, label, (" " + _plain_value(value, quoted), "")]
    if replacement:
        yield [indent, (" → ".join(map(_escaped, replacement)) + ":", "muted")]
        yield from ([bar, line] for line in _changes(arguments, replacement))


def _brief(arguments: Mapping[str, object], width: int) -> tuple[list[Span], list[Span]]:
    """The arguments on one line, and apart from it the lines of any edit that they describe."""
    replacement = _replacement(arguments)
    changes = _changes(arguments, replacement) if replacement else []
    spans: list[Span] = []
    for name, value in sorted(arguments.items(), key=lambda item: len(str(item[1])) > width // 2):
        if isinstance(value, str) and is_diff(value):
            changes += coloured_lines(value)
        elif not (replacement and name in replacement):
            shown = one_line(_plain_value(value)[: width * 2])
            spans += [(f"  {one_line(name)}: ", "muted"), (shown, "")]
    return spans, changes


def _replacement(arguments: Mapping[str, object]) -> tuple[str, str] | None:
    """The names of a text and of what replaces it, such as `old_text` and `new_text`."""
    for old_name, old in arguments.items():
        new_name = "new" + old_name.removeprefix("old")
        new = arguments.get(new_name)
        are_texts = isinstance(old, str) and isinstance(new, str)
        if old_name.startswith("old") and are_texts and old != new:
            return old_name, new_name
    return None


def _changes(arguments: Mapping[str, object], replacement: tuple[str, str]) -> list[Span]:
    # With a newline added to both, a final newline that only one of them has shows as a line.
    old, new = (f"{arguments[name]}\n" for name in replacement)
    return changed_lines(old, new)[1:]


def _parts(value: object) -> list[Mapping[str, object]]:
    """The objects that a value consists of. Empty if it is anything else."""
    items = value if isinstance(value, list) else [value]
    objects: list[Mapping[str, object]] = [
        item for item in items if isinstance(item, dict) and item
    ]
    return objects if len(objects) == len(items) else []


def _plain_value(value: object, quoted: bool = False, depth: int = 0) -> str:
    if not quoted and depth < _DEEPEST and value:
        if isinstance(value, str):
            return value
        if isinstance(value, list):
            return ", ".join(_plain_value(item, depth=depth + 1) for item in value)
        if isinstance(value, dict):
            pairs = (f"{key}: {_plain_value(item, depth=depth + 1)}" for key, item in value.items())
            return f"({', '.join(pairs)})"
    return json.dumps(value, ensure_ascii=False)


def _folded(lines: list[Span], most: int, width: int) -> list[Row]:
    """The first lines, each cut to one row, and how many are left out."""
    # A count of one line would take as much room as the line.
    shown = len(lines) if len(lines) == most + 1 else most
    rows = [
        Row(clip(printable_line([(text[: width * 2], f"{style} fold")]), width), joint=None)
        for text, style in islice(lines, shown)
    ]
    if (more := len(lines) - shown) > 0:
        rows.append(Row(clip([(f"… {counted(more, 'more line')}", "muted fold")], width), 0, None))
    return rows


def _escaped(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)[1:-1]
