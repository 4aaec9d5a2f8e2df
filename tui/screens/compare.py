"""Two sibling branches side by side, message against message."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, pairwise, zip_longest
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.content import Content
from textual.style import Style

from kvchat.backend.units import format_seconds
from kvchat.sessions.chat.records import Message, Run
from kvchat.sessions.chat.steps import is_step
from kvchat.sessions.chat.tree import Tree
from kvchat.tui.printable import one_line
from kvchat.tui.render.chrome import short_model_name
from kvchat.tui.render.counts import format_speed
from kvchat.tui.render.markdown import markdown_rows
from kvchat.tui.render.rows import Row, plain
from kvchat.tui.screens.diff import Range, are_mostly_alike, differing_spans
from kvchat.tui.screens.kit import message_text
from kvchat.tui.screens.kit.keys import CLOSE, COMPARE, MOVES
from kvchat.tui.screens.kit.lines import Pager
from kvchat.tui.screens.kit.overlay import Heading, KeyStrip, Overlay
from kvchat.tui.screens.tree_steps import describe_steps
from kvchat.tui.themes import style_for
from kvchat.tui.wording import counted

_DIVIDER = Content.styled(" │ ", "dim")
_MARK = "chosen"
# The heading explains the marks if any of this many first messages has some.
_LEGEND_MESSAGES = 6


def nearest_fork(tree: Tree, message_id: str) -> Message | None:
    """The closest message with siblings at or above this one, or else right below it."""
    for message in reversed(tree.path(message_id)):
        if len(_comparable(tree, message.id)) > 1:
            return message
    children = [each for each in tree.children(message_id) if not tree.is_aside(each)]
    return children[0] if len(children) > 1 else None


def _comparable(tree: Tree, message_id: str) -> list[Message]:
    """Asides are compared only when one is picked, and then with all that stand beside it."""
    is_aside = tree.is_aside(tree[message_id])
    return tree.siblings(message_id) if is_aside else tree.branches(message_id)


def branch_from(tree: Tree, head_id: str, active_id: str | None) -> list[Message]:
    """A message and what follows it: down the active path if it is on that, or else the newest."""
    path = tree.path(active_id)
    if all(message.id != head_id for message in path):
        path = tree.path(tree.leaf_under(head_id).id)
    return path[[message.id for message in path].index(head_id) :]


class CompareScreen(Overlay[str]):
    """Returns the id of the last message of the branch chosen."""

    AUTO_FOCUS = ""
    BINDINGS: ClassVar[list[BindingType]] = [*MOVES, *COMPARE, CLOSE]

    def __init__(self, tree: Tree, head_id: str, active_id: str | None) -> None:
        super().__init__()
        self._messages = tree
        self._active_id = active_id
        self._heads = [message.id for message in _comparable(tree, head_id)]
        on_path = {message.id for message in tree.path(active_id)}
        others = [head for head in self._heads if head != head_id]
        other = next((head for head in others if head in on_path), others[-1])
        self._pair = sorted([head_id, other], key=self._heads.index)
        self._side = self._pair.index(head_id)
        self._branches: list[list[Message]] = []
        self._titles = Pager(classes="titles")
        self._pager = Pager()

    def compose(self) -> ComposeResult:
        heading = Heading("Side by side")
        if parent_id := self._messages[self._pair[0]].parent_id:
            after = message_text.gist(self._messages[parent_id], 200)
            heading.show(Content.assemble(("Side by side", "bold"), ("  after: ", "dim"), after))
        yield heading
        yield self._titles
        yield self._pager
        yield KeyStrip()

    def on_mount(self) -> None:
        self._show()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "cycle" or len(self._heads) > 2

    def hint_for(self, binding: Binding) -> str:
        return "scroll" if binding.tooltip == "move" else binding.tooltip

    def action_side(self, side: int) -> None:
        self._side = side
        self._titles.redraw()

    def action_cycle(self, step: int) -> None:
        free = [head for head in self._heads if head != self._pair[1 - self._side]]
        self._pair[self._side] = free[(free.index(self._pair[self._side]) + step) % len(free)]
        self._show()

    def action_choose(self) -> None:
        self.finish(self._branches[self._side][-1].id)

    def _show(self) -> None:
        self._branches = [branch_from(self._messages, head, self._active_id) for head in self._pair]
        first_pairs = islice(
            zip(*map(_with_steps_folded, self._branches), strict=False), _LEGEND_MESSAGES
        )
        has_marks = any(_is_marked(left, right) for (_, left), (_, right) in first_pairs)
        legend = _styled(" differing words ", _MARK, self.app.theme)
        self.query_one(Heading).show(right=legend if has_marks else Content())
        self._titles.show(self._title_lines)
        self._pager.show(self._lines)

    def _title_lines(self, width: int) -> Iterator[Content]:
        column = _column(width)
        titles, rules = [], []
        for side, branch in enumerate(self._branches):
            name = f"Branch {self._heads.index(branch[0].id) + 1} of {len(self._heads)}"
            details = counted(len(branch), "message")
            details += " · active" if branch[-1].id == self._active_id else ""
            chosen = side == self._side
            style = "bold $primary" if chosen else "dim"
            titles.append(Content.assemble((name, style), (f" · {details}", "dim")))
            rules.append(Content.styled(("━" if chosen else "─") * column, style))
        yield _side_by_side(titles[0], titles[1], column)
        yield _side_by_side(rules[0], rules[1], column)

    def _lines(self, width: int) -> Iterator[Content]:
        column = _column(width)
        sides = map(_with_steps_folded, self._branches)
        for pair in zip_longest(*sides, fillvalue=((), None)):
            steps, messages = zip(*pair, strict=True)
            if any(steps):
                yield _side_by_side(_steps_line(steps[0]), _steps_line(steps[1]), column)
            rows = [_text_rows(message, column) for message in messages]
            texts = ["\n".join(row.text for row in side) for side in rows]
            marks = differing_spans(*texts) if _is_marked(*messages) else ([], [])
            left, right = (
                _message_lines(message, _marked(side, spans, self.app.theme), column)
                for message, side, spans in zip(messages, rows, marks, strict=True)
            )
            for one, other in zip_longest(left, right, fillvalue=Content()):
                yield _side_by_side(one, other, column)


def _with_steps_folded(branch: list[Message]) -> Iterator[tuple[list[Message], Message]]:
    """Each message with the tool steps that led to it, so that answers stand side by side."""
    steps: list[Message] = []
    for message in branch:
        if is_step(message) and message is not branch[-1]:
            steps.append(message)
        else:
            yield steps, message
            steps = []


def _is_marked(left: Message | None, right: Message | None) -> bool:
    """Marks help to find a few changes. Between unlike texts they would cover nearly every word."""
    return left is not None and right is not None and are_mostly_alike(left.text, right.text)


def _steps_line(steps: list[Message]) -> Content:
    return Content.styled(f"▸ {one_line(describe_steps(steps))}" if steps else "", "dim")


def _column(width: int) -> int:
    return max((width - _DIVIDER.cell_length) // 2, 2)


def _side_by_side(left: Content, right: Content, column: int) -> Content:
    return left.truncate(column, ellipsis=True, pad=True) + _DIVIDER + right


def _text_rows(message: Message | None, width: int) -> list[Row]:
    if message is None or not message.text.strip():
        return []
    return (markdown_rows if message.role == "assistant" else plain)(message.text, width)


def _styled(text: str, names: str, theme: str) -> Content:
    return Content(text).stylize(Style.from_rich_style(style_for(theme, names)))


def _marked(rows: list[Row], marks: list[Range], theme: str) -> Iterator[Content]:
    """The rows as drawn. `marks` are places in their texts, joined by newlines."""
    start = 0
    for row in rows:
        # A mark that runs over several rows leaves their indents alone.
        first, end = start + len(row.text) - len(row.text.lstrip()), start + len(row.text.rstrip())
        inside = [(max(a, first), min(b, end)) for a, b in marks if a < end and b > first]
        parts = []
        for text, names in row.spans:
            cuts = {min(max(at - start, 0), len(text)) for mark in inside for at in mark}
            for a, b in pairwise(sorted({0, len(text), *cuts})):
                is_marked = any(low <= start + a < high for low, high in inside)
                parts.append(_styled(text[a:b], f"{names} {_MARK}" if is_marked else names, theme))
            start += len(text)
        start += 1
        yield Content().join(parts)


def _message_lines(
    message: Message | None, text: Iterator[Content], width: int
) -> Iterator[Content]:
    if message is None:
        return
    # The model comes before the badges: a narrow column cuts the end of the line.
    model = short_model_name(message.run.model if message.run else None)
    role = message_text.role_tag(message.role).rstrip()
    yield Content.assemble(role, (model and f" · {model}", "dim"), message_text.badges(message))
    if message.role == "assistant":
        yield Content.styled(_speed(message), "dim")
    yield from text
    # What it holds beside its text: files, calls, an error, reasoning.
    yield from filter(None, message_text.body_lines(replace(message, text=""), width))
    yield Content()


def _speed(reply: Message) -> str:
    run, facts = reply.run or Run(), []
    if run.tokens_per_second:
        facts.append(format_speed(run.tokens_per_second))
    if run.ttft_ms is not None:
        facts.append(f"{format_seconds(run.ttft_ms / 1000)} wait")
    if run.completion_tokens:
        facts.append(counted(run.completion_tokens, "token"))
    return " · ".join(facts) or "speed not measured"
