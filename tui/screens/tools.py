"""/tools: each set's state and cost, and which are on in this chat."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Container
from textual.content import Content

from kvchat.tui.printable import one_line
from kvchat.tui.screens.kit.formatting import beside, wrap
from kvchat.tui.screens.kit.keys import CLOSE, MOVES, PREVIEW, TOOLS
from kvchat.tui.screens.kit.lines import Pager, RowList
from kvchat.tui.screens.kit.overlay import Heading, KeyStrip, Overlay
from kvchat.tui.wording import counted, describe_tokens, describe_tool_set

if TYPE_CHECKING:
    from kvchat.sessions.conversation.toolbox import SetReport

_CHANGED = "It now offers other tools than this chat has. /tools refresh takes them in."


class ToolsScreen(Overlay[list[str]]):
    """Returns the names of the sets that are ticked."""

    AUTO_FOCUS = ""
    BINDINGS: ClassVar[list[BindingType]] = [*MOVES, *TOOLS, *PREVIEW, CLOSE]

    def __init__(self, reports: Sequence["SetReport"], mcp_file: Path) -> None:
        super().__init__()
        self._reports = reports
        self._mcp_file = mcp_file
        self._ticked = {report.name for report in reports if report.is_on}
        self._heading = Heading("Tools")
        self._rows = RowList(self._draw_row)
        self._preview = Pager(classes="-preview")

    def compose(self) -> ComposeResult:
        yield self._heading
        with Container(classes="panes"):
            yield self._rows
            yield Container(self._preview, classes="preview")
        yield KeyStrip()

    def on_mount(self) -> None:
        self._rows.show(len(self._reports))
        self._show_total()
        self.show_note(f"Add MCP servers in {self._mcp_file}.", "dim")

    def on_row_list_moved(self) -> None:
        self._preview.show(partial(_details, self._reports[self._rows.cursor]))

    def on_row_list_chosen(self) -> None:
        self.action_toggle_set()

    def action_toggle_set(self) -> None:
        report = self._reports[self._rows.cursor]
        if not report.tools:
            self.show_note(f"{one_line(report.name)} has no tools to turn on.", "$error")
            return
        self._ticked ^= {report.name}
        self._rows.redraw()
        self._show_total()

    def action_choose(self) -> None:
        self.finish([report.name for report in self._chosen])

    @property
    def _chosen(self) -> list["SetReport"]:
        return [report for report in self._reports if report.name in self._ticked]

    def _show_total(self) -> None:
        count = counted(sum(len(report.tools) for report in self._chosen), "tool")
        tokens = sum(report.tokens for report in self._chosen)
        # Sets share the template's instructions, which each one's count includes.
        is_exact = len(self._chosen) == 1 and not self._chosen[0].is_estimate
        total = f"{count} · {describe_tokens(tokens, not is_exact)} in every prompt"
        self._heading.show(right=Content.styled(total if tokens else "none in this chat", "dim"))

    def _draw_row(self, row: int, width: int) -> Content:
        report = self._reports[row]
        tick = ("[x] ", "bold $success") if report.name in self._ticked else ("[ ] ", "dim")
        state = (" failed", "$error") if report.problem else ""
        left = Content.assemble(tick, one_line(report.name), state)
        return beside(left, Content.styled(describe_tool_set(report), "dim"), width)


def _details(report: "SetReport", width: int) -> Iterator[Content]:
    if report.problem:
        yield from wrap(report.problem, width, "$error")
    if report.has_changed:
        yield from wrap(_CHANGED, width, "$warning")
    for tool in report.tools:
        name, description = one_line(tool.name), one_line(tool.description)
        yield from Content.assemble((name, "bold"), "  ", (description, "dim")).wrap(width)
