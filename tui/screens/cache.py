"""/cache: what the checkpoints take, and what they have saved."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.content import Content

from kvchat.backend.units import format_bytes, format_seconds
from kvchat.tui.printable import one_line
from kvchat.tui.screens.kit.choice import ChoiceScreen
from kvchat.tui.screens.kit.formatting import bar, beside, wrap
from kvchat.tui.screens.kit.keys import CACHE, CLOSE, MOVES
from kvchat.tui.screens.kit.lines import Pager
from kvchat.tui.screens.kit.overlay import Heading, KeyStrip, Overlay
from kvchat.tui.wording import counted

if TYPE_CHECKING:
    from kvchat.backend.checkpoints.stats import CacheStats
    from kvchat.sessions.workspace import Workspace

_LABEL_WIDTH = 15
_SHARE_WIDTH = 12
# The dialog's border, heading and keys.
_FRAME_ROWS = 6
_WARNING = "Your chats are kept. Each one is read again, once, the next time that you open it."


class CacheScreen(Overlay[None]):
    DEFAULT_CLASSES = "-dialog"
    AUTO_FOCUS = ""
    BINDINGS: ClassVar[list[BindingType]] = [*MOVES, *CACHE, CLOSE]

    def __init__(self, workspace: "Workspace") -> None:
        super().__init__()
        self._workspace = workspace
        self._stats: CacheStats | None = None
        self._figures = Pager(classes="figures -main")
        self._titles: dict[str, str] = {}
        self._has_more_lines = False

    def compose(self) -> ComposeResult:
        with Vertical(classes="frame"):
            yield Heading("Cache")
            yield self._figures
            yield KeyStrip()

    def on_mount(self) -> None:
        def load() -> "CacheStats":
            self._titles = {chat.id: chat.title for chat in self._workspace.store.list_chats()}
            return self._workspace.cache_stats()

        self.jobs.run(load, self._show, group="stats")

    def on_resize(self) -> None:
        if self._stats:
            self._show(self._stats)

    def hint_for(self, binding: Binding) -> str:
        if binding in MOVES:
            return "scroll" if binding.tooltip and self._has_more_lines else ""
        return binding.tooltip

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return action != "clear" or bool(self._stats and self._stats.checkpoints)

    def action_clear(self) -> None:
        def clear() -> "CacheStats":
            self._workspace.clear_cache()
            return self._workspace.cache_stats()

        def answered(answer: str | None) -> None:
            if answer == "clear":
                self.show_note("Clearing…")
                self.jobs.run(clear, self._cleared, group="stats")

        options = [("clear", "Clear it"), ("keep", "Keep it")]
        self.app.push_screen(ChoiceScreen("Clear the cache?", _WARNING, options), answered)

    def _cleared(self, stats: "CacheStats") -> None:
        self._show(stats)
        self.show_note("The cache is empty.")

    def _show(self, stats: "CacheStats") -> None:
        self._stats = stats

        def lines(width: int) -> list[Content]:
            return [*cache_lines(stats, width), *usage_lines(stats, self._titles, width)]

        needed = len(lines(self._figures.line_width))
        room = max(self.size.height - _FRAME_ROWS - 1, 1)
        self._has_more_lines = needed > room
        self._figures.styles.height = min(needed, room)
        self._figures.show(lines)


def usage_lines(stats: "CacheStats", titles: Mapping[str, str], width: int) -> Iterator[Content]:
    """Each chat's part of the cache, the largest first. What is no chat is summed by its kind."""
    sizes: Counter[str] = Counter()
    names = {
        "served": "Clients of kvchat serve",
        "pile": "Files of kvchat ask --each",
        "": "Not in any chat",
    }
    for each in stats.usage:
        sizes[each.owner if each.owner in titles else each.group] += each.bytes
    if not (largest := max(sizes.values(), default=0)):
        return
    yield Content()
    yield Content.assemble(("By chat", "bold"), ("  what chats share is split among them", "dim"))
    for key, size in sizes.most_common():
        if key in titles:
            name = Content(one_line(titles[key]) or "Untitled")
        else:
            name = Content.styled(names.get(key, key), "italic")
        share = f"{format_bytes(size):>9}  " + bar(size / largest, _SHARE_WIDTH)
        yield beside(name, share, width)


def cache_lines(stats: "CacheStats", width: int) -> Iterator[Content]:
    yield bar(stats.bytes / stats.budget if stats.budget else 0, width)
    yield Content()
    shared = max(stats.state_bytes - stats.bytes, 0)
    figures = {
        "On disk": (format_bytes(stats.bytes), f" of a budget of {format_bytes(stats.budget)}"),
        "Checkpoints": (f"{stats.checkpoints:,}", ": places to resume or branch from at once"),
        "Deduplication": (
            f"saves {format_bytes(shared)}",
            f": as whole files they would take {format_bytes(stats.state_bytes)}" if shared else "",
        ),
        "Saved so far": (
            counted(stats.tokens_saved, "token"),
            f" not read again, about {format_seconds(stats.seconds_saved)} of waiting"
            if stats.seconds_saved
            else "",
        ),
    }
    for label, (figure, rest) in figures.items():
        yield Content.assemble((label.ljust(_LABEL_WIDTH), "dim"), (figure, "bold"), rest)
    for number, line in enumerate(wrap(str(stats.path), width - _LABEL_WIDTH)):
        yield Content.assemble((("" if number else "Folder").ljust(_LABEL_WIDTH), "dim"), line)
