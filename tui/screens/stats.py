"""/stats: how each turn's prompt was read, and how long its first token took."""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.content import Content

from kvchat.backend.units import format_seconds
from kvchat.sessions.chat.records import Message, Run
from kvchat.tui.printable import one_line
from kvchat.tui.render.counts import format_speed
from kvchat.tui.screens import plots
from kvchat.tui.screens.kit import message_text
from kvchat.tui.screens.kit.formatting import count_cell
from kvchat.tui.screens.kit.keys import CLOSE, MOVES, STATS
from kvchat.tui.screens.kit.lines import Pager, RowList
from kvchat.tui.screens.kit.overlay import Heading, KeyStrip, Overlay
from kvchat.tui.wording import counted, describe_speculation

if TYPE_CHECKING:
    from kvchat.sessions.conversation.conversation import Conversation

_LABEL_WIDTH = 17
_SCALE_WIDTH = 9
_COLUMNS = (("reply", 5), ("reused", 9), ("reprocessed", 13), ("new", 9), ("first token", 13))


@dataclass(frozen=True)
class TurnFigures:
    question: Message
    run: Run

    @property
    def seconds(self) -> float | None:
        return None if self.run.ttft_ms is None else self.run.ttft_ms / 1000


@dataclass(frozen=True)
class Series:
    name: str
    style: str
    values: Sequence[float | None]
    total: str
    top: float
    scale: str


def turns_of(path: Iterable[Message]) -> list[TurnFigures]:
    """Each reply with the message or result that it answers. An imported one has no figures."""
    turns, question = [], None
    for message in path:
        if message.role in ("user", "tool"):
            question = message
        elif message.role == "assistant":
            turns.append(TurnFigures(question or message, message.run or Run()))
    return turns


def series_of(turns: Sequence[TurnFigures]) -> list[Series]:
    counts = [turn.run.counts for turn in turns]
    reused = [each.reused_tokens for each in counts]
    reprocessed = [each.reprocessed_tokens for each in counts]
    new = [each.new_tokens for each in counts]
    # Both kinds of token that the user waited for share a scale, so that they can be compared.
    waited_for = max(filter(None, [*reprocessed, *new]), default=0)
    seconds = [turn.seconds for turn in turns]
    known = [each for each in seconds if each is not None]
    median = f"median {format_seconds(statistics.median(known))}" if known else ""
    slowest = max(known, default=0)
    return [
        _tokens("reused", "$success", reused, max(filter(None, reused), default=0)),
        _tokens("reprocessed", "$error", reprocessed, waited_for),
        _tokens("new", "$primary", new, waited_for),
        Series("first token", "$warning", seconds, median, slowest, format_seconds(slowest)),
    ]


def summary_of(turns: Sequence[TurnFigures]) -> str:
    counts = [turn.run.counts for turn in turns]
    known = [each for each in counts if each.reused_tokens is not None and each.prompt_tokens]
    steps = sum(turn.question.role == "tool" for turn in turns)
    parts = [counted(len(turns) - steps, "turn"), *([counted(steps, "step")] if steps else [])]
    if len(known) < len(turns):
        parts.append(f"{len(turns) - len(known):,} without counts")
    if known:
        reused = sum(each.reused_tokens or 0 for each in known)
        parts.append(f"{reused / sum(each.prompt_tokens or 0 for each in known):.1%} reused")
    return " · ".join(parts)


def _tokens(name: str, style: str, values: list[int | None], top: int) -> Series:
    known = [value for value in values if value is not None]
    total = f"{sum(known):,} in all" if known else ""
    return Series(name, style, values, total, top, f"{top:,}")


class StatsScreen(Overlay[None]):
    AUTO_FOCUS = ""
    BINDINGS: ClassVar[list[BindingType]] = [*MOVES, *STATS, CLOSE]

    def __init__(self, conversation: "Conversation") -> None:
        super().__init__()
        self._turns = turns_of(conversation.path())
        series = series_of(self._turns)
        self._misses = [index for index, tokens in enumerate(series[1].values) if tokens]
        # A figure that no turn reports gets neither a chart nor a column.
        self._series = [each for each in series if each.total]
        names = {"reply", *(each.name for each in self._series)}
        self._column_widths = {name: size for name, size in _COLUMNS if name in names}
        self._chat_title = one_line(conversation.chat.title)
        self._heading = Heading()
        self._charts = Pager(self._chart_lines, classes="charts")
        self._columns = Pager(self._column_lines, classes="columns")
        self._rows = RowList(self._draw_row)
        self._details = Pager(self._detail_lines, classes="turn")

    def compose(self) -> ComposeResult:
        yield self._heading
        if self._turns:
            yield from (self._charts, self._columns)
        yield from (self._rows, self._details, KeyStrip())

    def on_mount(self) -> None:
        title = Content.assemble(("Stats", "bold"), "  ", self._chat_title)
        self._heading.show(title, Content.styled(summary_of(self._turns), "dim"))
        self._rows.show(len(self._turns), len(self._turns), empty="This chat has no replies yet.")
        self.on_resize()

    def on_resize(self) -> None:
        self._charts.styles.height = self._chart_height * len(self._series)
        self._charts.redraw()

    def on_row_list_moved(self) -> None:
        self._columns.redraw()
        self._details.redraw()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "next_miss" or bool(self._misses)

    def action_next_miss(self) -> None:
        misses = self._misses
        self._rows.select(next((at for at in misses if at > self._rows.cursor), misses[0]))

    @property
    def _chart_height(self) -> int:
        return max(2, min((self.app.size.height - 8) // 7, 6))

    def _chart_lines(self, width: int) -> Iterator[Content]:
        height = self._chart_height
        for series in self._series:
            labels = [Content.styled(series.name, f"bold {series.style}"), Content(series.total)]
            lines = plots.chart(series.values, series.top, _plot_width(width), height, series.style)
            for level, line in enumerate(lines):
                label = labels[level] if level < len(labels) else Content()
                scale = series.scale if level == 0 and series.top else ""
                axis = f"{scale:>{_SCALE_WIDTH - 2}} {'┤' if scale else '│'}"
                yield Content.assemble(label.truncate(_LABEL_WIDTH, pad=True), (axis, "dim"), line)

    def _column_lines(self, width: int) -> Iterator[Content]:
        """A pointer to the selected turn's column, and the headings of the table."""
        cell = plots.column_of(self._rows.cursor, len(self._turns), _plot_width(width))
        pointer = " " * (_LABEL_WIDTH + _SCALE_WIDTH + cell) + "▲"
        yield Content.styled(pointer if self._series else "", "bold")
        headings = "".join(name.rjust(size) for name, size in self._column_widths.items())
        yield Content.styled(f"  {headings}  message", "bold")

    def _draw_row(self, index: int, width: int) -> Content:
        turn = self._turns[index]
        counts = turn.run.counts
        cells = {
            "reply": (f"{index + 1:,}", "dim"),
            "reused": (count_cell(counts.reused_tokens), ""),
            "reprocessed": (
                count_cell(counts.reprocessed_tokens),
                "$error" if counts.reprocessed_tokens else "",
            ),
            "new": (count_cell(counts.new_tokens), ""),
            "first token": ("" if turn.seconds is None else format_seconds(turn.seconds), ""),
        }
        figures = [
            (cells[name][0].rjust(size), cells[name][1])
            for name, size in self._column_widths.items()
        ]
        return Content.assemble(*figures, "  ", message_text.gist(turn.question, width))

    def _detail_lines(self, width: int) -> list[Content]:
        if not self._turns:
            return []
        run = self._turns[self._rows.cursor].run
        facts = []
        if run.counts.cache_source in ("memory", "disk"):
            facts.append(f"reused from {run.counts.cache_source}")
        if run.completion_tokens is not None:
            facts.append(f"{counted(run.completion_tokens, 'token')} written")
        if run.tokens_per_second:
            facts.append(format_speed(run.tokens_per_second))
        if speculation := describe_speculation(run):
            facts.append(speculation)
        reason = f"Re-read: {one_line(run.counts.miss_reason)}. " if run.counts.miss_reason else ""
        return Content.assemble((reason, "$error"), (" · ".join(facts), "dim")).wrap(width)


def _plot_width(width: int) -> int:
    return max(width - _LABEL_WIDTH - _SCALE_WIDTH, 1)
