"""Installs the GPU engine, with progress."""

import threading
from typing import TYPE_CHECKING, ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.content import Content

from kvchat.backend.errors import Cancelled, KvchatError
from kvchat.backend.events import Event, Notice, Status
from kvchat.backend.gpu import install
from kvchat.backend.gpu.automatic import decline
from kvchat.backend.units import format_bytes
from kvchat.tui.printable import one_line
from kvchat.tui.screens.kit.formatting import bar, beside
from kvchat.tui.screens.kit.keys import CHOOSE, CLOSE
from kvchat.tui.screens.kit.lines import Pager
from kvchat.tui.screens.kit.overlay import Heading, KeyStrip, Overlay

if TYPE_CHECKING:
    from kvchat.sessions.workspace import Workspace

_REDRAW_SECONDS = 0.1


class InstallScreen(Overlay[bool]):
    """Returns True to go on, with the engine or, after a failure that was read, without it."""

    DEFAULT_CLASSES = "-dialog"
    AUTO_FOCUS = ""
    BINDINGS: ClassVar[list[BindingType]] = [CHOOSE, CLOSE]
    NOTES_STAY = True

    def __init__(self, workspace: "Workspace") -> None:
        super().__init__()
        self._workspace = workspace
        self._status = Status("starting")
        self._notices: list[str] = []
        self._cancelled = threading.Event()
        self._ended = False
        self._progress = Pager(self._progress_lines, classes="progress")

    def compose(self) -> ComposeResult:
        with Vertical(classes="frame"):
            yield Heading("Setting up the GPU")
            yield self._progress
            yield KeyStrip()

    def on_mount(self) -> None:
        self.jobs.run(self._install, self._installed, self._failed)
        self.set_interval(_REDRAW_SECONDS, self._progress.redraw)

    def on_unmount(self) -> None:
        self._cancelled.set()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "choose" or self._ended

    def hint_for(self, binding: Binding) -> str:
        if binding.id == CLOSE.id:
            return "back" if self._ended else "cancel"
        return "go on"

    def action_choose(self) -> None:
        self.finish(True)

    def _install(self) -> None:
        install.install_engine(self._workspace.home, report=self._listen)
        self._workspace.stop_engine()

    def _listen(self, event: Event) -> None:
        if self._cancelled.is_set():
            raise Cancelled
        if isinstance(event, Status):
            self._status = event
        elif isinstance(event, Notice):
            self._notices.append(event.text)

    def _installed(self, outcome: None) -> None:
        self._ended = True
        self._status = Status("installed", 1, 1)
        if self._notices:
            self.show_note(" ".join(self._notices), "$warning")
        else:
            self.finish(True)

    def _failed(self, error: KvchatError) -> None:
        self._ended = True
        decline(self._workspace.home)
        self._status = Status("not installed: kvchat goes on with the processor")
        self.show_error(error)

    def _progress_lines(self, width: int) -> list[Content]:
        status = self._status
        text, done, total = one_line(status.text), status.done or 0, status.total or 0
        amounts = f"{format_bytes(done)} of {format_bytes(total)}" if total > 1 else ""
        heading = Content(text[:1].upper() + text[1:])
        return [
            beside(heading, Content.styled(amounts, "dim"), width),
            bar(done / total if total else 0, width),
        ]
