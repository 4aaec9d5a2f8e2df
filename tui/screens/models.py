"""The first run and /model: choose a model, and set up the GPU."""

import os
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, ClassVar

from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container
from textual.content import Content

from kvchat.backend.errors import KvchatError
from kvchat.backend.gpu.automatic import decline, is_declined
from kvchat.backend.models.catalogue import default_entry
from kvchat.backend.units import format_bytes
from kvchat.tui.printable import one_line
from kvchat.tui.screens import model_rows
from kvchat.tui.screens.install import InstallScreen
from kvchat.tui.screens.kit.choice import ChoiceScreen
from kvchat.tui.screens.kit.fields import LineField
from kvchat.tui.screens.kit.formatting import marked, wrap
from kvchat.tui.screens.kit.keys import CHOOSE, CLOSE, MODELS, MOVES
from kvchat.tui.screens.kit.lines import Pager, RowList
from kvchat.tui.screens.kit.overlay import Heading, KeyStrip, paragraph
from kvchat.tui.screens.kit.searching import SearchOverlay
from kvchat.tui.screens.model_rows import ModelOptions, ModelRow

if TYPE_CHECKING:
    from kvchat.sessions.workspace import Workspace

_WELCOME = (
    "A model is the file that does the answering. It runs on this computer, so your chats stay "
    "here. Larger ones know more and are slower. Not sure? Press Enter; /model changes it later."
)
_TAG_STYLES = {"in use": "bold $primary", "recommended": "bold $success", "too large": "$warning"}
_MOST_COMPLETIONS = 12


class ModelsScreen(SearchOverlay[str]):
    """Returns a name for `resolve_model`.

    On the first run the default model comes back as None, like no choice at all: only then may
    kvchat fall back on the starter where the default cannot be downloaded.
    """

    BINDINGS: ClassVar[list[BindingType]] = [*MOVES, CHOOSE, *MODELS, CLOSE]

    def __init__(
        self,
        workspace: "Workspace",
        first_run: bool,
        current: str | None,
        list_server: Callable[[], list[str]] | None = None,
        llama_server: str | None = None,
    ) -> None:
        super().__init__("type to search, or give a path or a Hugging Face name", kind=LineField)
        self._workspace = workspace
        self._first_run = first_run
        self._current = current
        self._list_server = list_server
        self._llama_server = llama_server or workspace.config.chat.llama_server
        self._server_models: list[str] | None = None
        self._local_options: ModelOptions | None = None
        self.chose_server_model = False
        self._options: ModelOptions | None = None
        self._shown: list[ModelRow] = []
        self._chosen_early = False
        self._title_width = 0
        self._heading = Heading("Welcome to kvchat" if first_run else "Choose a model")
        self._rows = RowList(self._draw_row)
        self._details = Pager(classes="-preview")

    def compose(self) -> ComposeResult:
        yield self._heading
        if self._first_run:
            yield paragraph(_WELCOME, classes="welcome")
        yield self.field
        yield self._rows
        yield Container(self._details, classes="details")
        yield KeyStrip()

    def on_mount(self) -> None:
        self._rows.show(0, empty="Looking for models on this computer…")
        self._find_models()
        if self._list_server:
            self.jobs.run(self._list_server, self._show_server_models, self._listing_failed)

    async def take_key(self, event: events.Key) -> None:
        if self._first_run and event.key == "ctrl+c":
            # On the first run, closing this screen downloads the default model. Ctrl+C must not.
            event.stop()
            await self.app.run_action("quit")
        else:
            await super().take_key(event)

    def hint_for(self, binding: Binding) -> str:
        if binding.id == CLOSE.id and self._first_run and not self.searched:
            return "use the default"
        return super().hint_for(binding)

    def search_changed(self) -> None:
        if self._options is None:
            return
        self._shown = model_rows.filtered(self._options.rows, self.searched)
        models = [row for row in self._shown if row.bytes is not None]
        self._title_width = max((Content(row.title).cell_length for row in models), default=0)
        names = [row.name for row in self._shown]
        suggested = not self.searched and self._options.suggested in names
        self._rows.show(
            len(self._shown),
            names.index(self._options.suggested) if suggested else 0,
            captions=(at for at, row in enumerate(self._shown) if row.kind == "caption"),
        )

    def on_row_list_moved(self) -> None:
        text = self._shown[self._rows.cursor].details if self._shown else ""
        self._details.show(partial(wrap, text))

    def on_row_list_chosen(self) -> None:
        self.action_choose()

    def action_choose(self) -> None:
        if not self._shown:
            self._chosen_early = self._options is None
            return
        row = self._shown[self._rows.cursor]
        if row.kind == "gpu":
            self.app.push_screen(InstallScreen(self._workspace), lambda _: self._find_models())
        elif row.kind == "server":
            self.chose_server_model = True
            self.finish(row.name)
        elif row.kind == "download":
            automatic = self._first_run and row.name == default_entry().name
            self._choose(None if automatic else row.name)
        else:
            check = partial(model_rows.checked_name, self._workspace.home, row.name)
            self.jobs.run(check, self._choose, group="check")

    def action_complete(self) -> None:
        found = model_rows.completions(self.searched) if self.searched else []
        if not found:
            return
        self.field.value = one_line(os.path.commonprefix(found))  # noqa: RUF071
        self.field.action_end()
        self.apply_typed_text()
        if len(found) > 1:
            names = [path.rstrip(os.sep).rpartition(os.sep)[2] for path in found]
            more = " …" if len(names) > _MOST_COMPLETIONS else ""
            self.show_note("  ".join(names[:_MOST_COMPLETIONS]) + more, "dim")

    def _find_models(self) -> None:
        home, folders = self._workspace.home, self._workspace.config.models.folders
        find = partial(model_rows.find_options, home, folders, self._current)
        self.jobs.run(find, self._show_options, self._search_failed, group="options")

    def _show_server_models(self, names: list[str]) -> None:
        self._server_models = names
        if self._local_options:
            self._show_options(self._local_options)

    def _listing_failed(self, error: KvchatError) -> None:
        self._show_server_models([])
        self.show_error(error)

    def _show_options(self, options: ModelOptions) -> None:
        self._local_options = options
        if self._server_models:
            options = model_rows.with_server_models(options, self._server_models, self._current)
        self._options = options
        self._heading.show(right=Content.styled(one_line(options.hardware), "dim"))
        self.search_changed()
        if self._chosen_early and not (self._list_server and self._server_models is None):
            self._chosen_early = False
            self.action_choose()

    def _search_failed(self, error: KvchatError) -> None:
        """A typed path or name still works."""
        self._show_options(ModelOptions([], "", "", None))
        self.show_error(error)

    def _choose(self, name: str | None) -> None:
        gpu = self._options.gpu_to_set_up if self._options and self._first_run else None
        if gpu is None or self._has_ruled_out_gpu():
            self.finish(name)
            return

        def answered(answer: str | None) -> None:
            if answer == "install":
                self.app.push_screen(InstallScreen(self._workspace), installed)
            elif answer == "later":
                decline(self._workspace.home)
                self.finish(name)

        def installed(done: bool | None) -> None:
            if done:
                self.finish(name)

        options = [("install", "Yes, set it up"), ("later", "Not now (/model offers it again)")]
        question = ChoiceScreen("Use your GPU?", model_rows.gpu_offer(gpu), options)
        self.app.push_screen(question, answered)

    def _has_ruled_out_gpu(self) -> bool:
        has_chosen = self._llama_server or self._workspace.config.engine.gpu_layers == 0
        return bool(has_chosen) or is_declined(self._workspace.home)

    def _draw_row(self, index: int, width: int) -> Content:
        row = self._shown[index]
        title = one_line(row.title)
        if row.kind == "caption":
            return Content.styled(title, "bold")
        if row.bytes is None:
            tag = (f"  {row.tag}", _TAG_STYLES.get(row.tag, ""))
            return Content.assemble("  ", marked(title, self.words), tag)
        column = min(self._title_width, max(width - 36, width // 2))
        return Content.assemble(
            "  ",
            marked(title, self.words).truncate(column, ellipsis=True, pad=True),
            f"{format_bytes(row.bytes):>9}  ",
            (row.tag.ljust(13), _TAG_STYLES.get(row.tag, "")),
            (one_line(row.remark), "dim"),
        )
