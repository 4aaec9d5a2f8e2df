"""The chat screen: lays out the widgets, routes keys to commands, and draws the chat's state."""

import time
from functools import partial

from textual.app import ComposeResult
from textual.containers import Horizontal
from textual.events import Paste
from textual.screen import Screen
from textual.timer import Timer

from kvchat.backend.errors import KvchatError
from kvchat.backend.events import Status
from kvchat.sessions.chat.records import Chat, ChatRecord
from kvchat.sessions.errors import DatabaseBusy
from kvchat.sessions.settings.chat_settings import ChatSettings
from kvchat.sessions.settings.targets import active_preset
from kvchat.tui.chat.controller import ChatController
from kvchat.tui.chat_screen import status
from kvchat.tui.chat_screen.transcript_updater import TranscriptUpdater
from kvchat.tui.commands import registry
from kvchat.tui.commands.compact import offer_to_shorten
from kvchat.tui.commands.completion import suggest
from kvchat.tui.commands.messages import step_sibling
from kvchat.tui.commands.prompts import send_prompt
from kvchat.tui.commands.tools import ask_permission
from kvchat.tui.failures import explain
from kvchat.tui.jobs import JobRunner
from kvchat.tui.keys import CHAT_KEYS, Keymap
from kvchat.tui.printable import one_line
from kvchat.tui.render.chrome import header_rows, rule_rows, tray_rows
from kvchat.tui.render.meter import BarStyle, MeterState, meter_rows
from kvchat.tui.render.rows import Row
from kvchat.tui.widgets.editor import Editor
from kvchat.tui.widgets.lines import Panel
from kvchat.tui.widgets.transcript import Transcript

_FLASH_SECONDS = 4.0
_PAUSE_SECONDS = 0.4
_SECOND_PRESS_SECONDS = 2.0
# Other processes' changes are looked for this often, or in a huge chat after a pause of this many
# times what the last look took.
WATCH_SECONDS = 1.0
_WATCH_REST_FACTOR = 50


class ChatScreen(Screen[None], inherit_bindings=False):
    """Owns the widgets, and draws in them the chat that the controller has on screen.

    It is drawn, and takes typing, before the chats have loaded and there is a `controller`.
    """

    BINDINGS = CHAT_KEYS
    AUTO_FOCUS = "Editor"

    def __init__(self, keymap: Keymap) -> None:
        super().__init__()
        self.keymap = keymap
        self.controller: ChatController | None = None
        self.jobs = JobRunner(self, self.redraw, self.show_error)
        self.transcript = Transcript()
        self.editor = Editor(
            self._send_unless_pasted, lambda before: suggest(self.controller, before)
        )
        self.editor.as_mentions = _dropped_files
        # What was sent before the chat had loaded.
        self.sent_early: list[str] = []
        # The text of each typed command that waits for the database, to be printed on quitting.
        self.waiting_commands: dict[object, str] = {}
        self._panels = {name: Panel(name) for name in ("header", "rule", "tray", "meter")}
        self._previewed: Chat | None = None
        self._updater = TranscriptUpdater(self.transcript, keymap)
        self._flash = ""
        self._shows_shell = False
        self._flash_timer: Timer | None = None
        self._pause_timer: Timer | None = None
        self._interrupted_at = float("-inf")
        self._watch_failed = False

    def compose(self) -> ComposeResult:
        yield self._panels["header"]
        yield self.transcript
        yield self._panels["rule"]
        yield self._panels["tray"]
        with Horizontal(id="input"):
            yield (prompt := Panel("prompt"))
            yield self.editor
        yield self._panels["meter"]
        prompt.show(lambda width: [Row(((" ›", "bold primary"),))])

    def on_mount(self) -> None:
        self.redraw()

    def show_preview(self, record: ChatRecord, counts: bool) -> None:
        """Let a chat be read and scrolled before there is a `controller` for it."""
        self._previewed = record.chat
        self._updater.show_preview(record, counts)

    def begin(self, controller: ChatController) -> None:
        """The chat has loaded. Send what was entered meanwhile, and keep what is being typed."""
        self.controller = controller
        self.editor.earlier = controller.workspace.store.recent_inputs
        if self.sent_early:
            with controller.composer.draft_set_aside():
                left = []
                for shown in self.sent_early:
                    self.editor.put(shown)
                    self._submit()
                    left.append(self.editor.text)
                self.editor.put("\n".join(filter(None, left)))
            self.sent_early.clear()
        self.redraw()
        self.set_timer(WATCH_SECONDS, partial(self._watch_store, controller))

    def flash(self, text: str) -> None:
        """Show a brief notice above the editor, for a few seconds."""
        if self._flash_timer:
            self._flash_timer.stop()
        self._flash = one_line(text)
        self._flash_timer = (
            self.set_timer(_FLASH_SECONDS, partial(self.flash, "")) if text else None
        )
        self._draw_input()

    def is_command(self, shown: str) -> bool:
        if self.controller and _is_edited_message(self.controller, shown):
            return False
        typed = registry.parse(shown)
        return typed is not None and registry.is_built_in(typed[0])

    def show_error(self, error: KvchatError) -> None:
        if self.controller:
            self.controller.chat.show_error(error)

    def redraw(self) -> None:
        style = BarStyle(solid=not self.app.native_ansi_color, shapes=self.app.no_color)
        if (controller := self.controller) is None:
            header = partial(header_rows, self._previewed, ChatSettings(), None)
            meter = MeterState(activity=Status("opening"))
        else:
            chat, conversation = controller.chat, controller.conversation
            settings = conversation.settings
            preset = active_preset(settings, controller.workspace.config.presets)
            header = partial(header_rows, conversation.chat, settings, chat.engine, preset=preset)
            meter = chat.meter
            controller.composer.sync()
            self._updater.update(chat)
            if chat.overflow and self.is_active:
                with controller.guard():
                    offer_to_shorten(controller)
            if chat.permission and self.is_active:
                ask_permission(controller)
        self._panels["header"].show(header)
        self._panels["meter"].show(partial(meter_rows, meter, style=style))
        self._draw_input()

    def action_command(self, name: str, argument: str = "") -> None:
        if self.controller is None:
            self.sent_early.append(f"/{name} {argument}".strip())
            return
        with self.controller.guard():
            self.controller.attempt(partial(registry.find(name).run, self.controller, argument))

    def ask_argument(self, command: registry.Command) -> None:
        if self.controller:
            self.controller.ask_text(command.usage, "", partial(self.action_command, command.name))

    def action_back(self) -> None:
        if self.editor.menu:
            self.editor.close_menu()
        elif controller := self.controller:
            with controller.guard():
                if controller.chat.draft.editing and not controller.chat.busy:
                    controller.composer.drop_edit()
                    controller.chat.context_changed()
                elif (
                    controller.chat.busy or controller.chat.queue or controller.chat.meter.activity
                ):
                    controller.chat.stop()
                else:
                    controller.chat.clear_errors()

    def action_interrupt(self) -> None:
        if self.controller and self.controller.chat.busy:
            self.controller.chat.stop()
        elif self.editor.text:
            self.editor.put("", undoable=True)
            self.flash("Cleared. ^Z brings it back.")
        elif time.monotonic() - self._interrupted_at < _SECOND_PRESS_SECONDS:
            self.app.exit()
        else:
            self._interrupted_at = time.monotonic()
            self.flash(f"Press {self.keymap.name('chat.interrupt')} again to quit.")

    def action_browse(self) -> None:
        if self.transcript.current:
            self.transcript.action_move(-1)
        else:
            self.point_at(None)

    def point_at(self, message_id: str | None) -> None:
        self.redraw()
        self.transcript.point_at(message_id)
        if self.transcript.current:
            self.set_focus(self.transcript)
            self._draw_input()

    def focus_editor(self) -> None:
        self.set_focus(self.editor)
        self.transcript.drop_cursor()
        self._draw_input()

    def cover_rows(self, rows: int) -> None:
        # The editor and the meter give way to a gap of the dialog's height.
        for widget in self.query("#rule, #tray, #input, #meter"):
            widget.display = not rows
        self.transcript.styles.margin = (0, 0, rows or 1, 0)
        if not rows and self.focused is None:
            self.focus_editor()

    def action_write(self, text: str = "") -> None:
        self.focus_editor()
        if text:
            self.editor.type(text)

    def action_sibling(self, step: int) -> None:
        if message := self.transcript.current:
            self.on_transcript_stepped(Transcript.Stepped(message, step))

    def action_page(self, direction: int) -> None:
        self.transcript.scroll_lines(direction * max(self.transcript.size.height - 2, 1))

    def action_latest(self) -> None:
        self.focus_editor()
        self.transcript.follow()

    def on_paste(self, event: Paste) -> None:
        self.focus_editor()
        self.editor.take_paste(event.text)

    def on_transcript_stepped(self, event: Transcript.Stepped) -> None:
        if self.controller:
            with self.controller.guard():
                step = partial(step_sibling, self.controller, event.message, event.step)
                self.controller.attempt(step)

    def on_transcript_selected(self, event: Transcript.Selected) -> None:
        self.app.copy_to_clipboard(event.text)
        self.flash("Copied the selection.")

    def on_transcript_scrolled(self) -> None:
        self._draw_input()

    def on_editor_menu_changed(self) -> None:
        self.on_text_area_changed()
        self._draw_input()

    def on_descendant_focus(self) -> None:
        if self.focused is self.editor and self.transcript.current:
            self.focus_editor()

    def on_screen_resume(self) -> None:
        self.redraw()

    def on_text_area_changed(self) -> None:
        if self._shows_shell or self.editor.opens_with_own_bang:
            self._shows_shell = self.editor.opens_with_own_bang
            self._draw_input()
        # Not restarted by later keys: steady typing must not keep the draft from being stored.
        if self._pause_timer is None:
            self._pause_timer = self.set_timer(_PAUSE_SECONDS, self._keep_draft)

    def _watch_store(self, controller: ChatController) -> None:
        # On this thread, so that a chat never changes in the middle of drawing it.
        started = time.thread_time()
        try:
            if controller.take_in_changes() or controller.chat.time_silence():
                self.redraw()
            controller.composer.look_for_changes()
            # A queued message is stored as a draft, and must leave it once it has been sent.
            controller.save_drafts()
            self._watch_failed = False
        except Exception as error:
            # Said once: a lasting failure would otherwise fill the log and replace other errors.
            if not self._watch_failed:
                self.show_error(explain(error))
                self.redraw()
            self._watch_failed = True
        pause = max(WATCH_SECONDS, (time.thread_time() - started) * _WATCH_REST_FACTOR)
        self.set_timer(pause, partial(self._watch_store, controller))

    def _keep_draft(self) -> None:
        self._pause_timer = None
        if controller := self.controller:
            with controller.guard():
                controller.composer.read_ahead()
                controller.save_drafts()

    def _send_unless_pasted(self) -> None:
        """Send the editor's text, unless it is a command and its Enter may have been pasted."""
        if self.editor.may_be_pasting:
            if self.controller and self.controller.composer.shell_command is not None:
                return
            typed = registry.parse(self.editor.text, registry.prompt_names(self.controller))
            if typed and not registry.is_harmless(*typed):
                self.flash(f"This may be a paste. {self.keymap.name('editor.send')} runs it.")
                return
        self._submit()

    def _submit(self) -> None:
        shown, controller = self.editor.text, self.controller
        if controller is None and self.editor.opens_with_own_bang:
            return
        if controller is None:
            self.sent_early += filter(str.strip, [shown])
            self.editor.put("")
            self._draw_input()
            return
        with controller.guard():
            prompts = registry.prompt_names(controller)
            is_edit = _is_edited_message(controller, shown)
            typed = None if is_edit else registry.parse(shown, prompts)
            if (command := controller.composer.shell_command) is not None:
                controller.composer.run_command(command)
            elif typed and typed[0] not in prompts:
                self._run_typed(controller, shown, *typed)
            else:
                if typed:
                    send_prompt(controller, *typed, self.editor.pastes)
                else:
                    controller.composer.send()
                self.transcript.follow()
                controller.save_drafts()

    def _run_typed(self, controller: ChatController, shown: str, name: str, argument: str) -> None:
        command = registry.find(name, registry.prompt_names(controller))
        self.editor.put("")
        controller.composer.sync()
        controller.chat.clear_errors()
        typed = self.editor.pastes.expand(shown)

        def run() -> None:
            self.waiting_commands.pop(run, None)
            try:
                command.run(controller, self.editor.pastes.expand(argument))
            except DatabaseBusy:
                self.waiting_commands[run] = typed
                raise

        try:
            controller.attempt(run)
        except Exception:
            if argument:
                self.editor.put(shown)
            raise

    def _draw_input(self) -> None:
        controller, menu = self.controller, self.editor.menu
        in_messages = self.transcript.current is not None
        is_scrolled = not (self.transcript.following or in_messages)
        notice = status.notice(controller, self.keymap, self._flash, is_scrolled)
        hints = status.hints(controller, self.keymap, in_messages, bool(menu))
        self._panels["rule"].show(partial(rule_rows, notice, hints))
        if menu:
            self._panels["tray"].show(menu.rows)
        else:
            early = [status.queued_line(shown) for shown in self.sent_early]
            lines = status.tray_lines(controller) if controller else early
            self._panels["tray"].show(partial(tray_rows, lines))


def _is_edited_message(controller: ChatController, shown: str) -> bool:
    """Whether this is an edit of a message that starts with a slash, and so not a command."""
    editing = controller.chat.draft.editing
    return editing is not None and editing.text.split()[:1] == shown.split()[:1]


def _dropped_files(pasted: str, before: str) -> str | None:
    # The code that tells files apart is left out of the app's start.
    from kvchat.tui.chat.drops import as_mentions

    return as_mentions(pasted, before)
