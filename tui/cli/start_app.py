"""Starts the app, and sees that nothing is lost however it ends."""

import gc
import os
import signal
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING

from kvchat.backend.errors import ConfigError
from kvchat.backend.home import Home, write_private
from kvchat.sessions.settings.chat_settings import ChatSettings
from kvchat.sessions.settings.config import Config, load_config

if TYPE_CHECKING:
    from kvchat.sessions.chat.records import ChatRecord
    from kvchat.sessions.workspace import Workspace
    from kvchat.tui.app import ChatApp, Opened

# How long the app may take to leave after a signal. Writing to a closed terminal can block it.
_GRACE_SECONDS = 3.0
_SWITCH_SECONDS = 0.001


class _Loader:
    """Opens the workspace and the chat once, for the app or, if that quit early, for shutdown."""

    def __init__(
        self,
        home: Home,
        config: Config,
        flags: ChatSettings,
        latest: bool,
        chat_id: str | None,
        tool_sets: tuple[str, ...] | None,
    ) -> None:
        self.workspace: Workspace | None = None
        self._home, self._config, self._flags = home, config, flags
        self._latest, self._chat_id, self._tool_sets = latest, chat_id, tool_sets
        self._lock = threading.Lock()
        self._opened: Opened | None = None

    def __call__(self) -> "Opened":
        with self._lock:
            try:
                self._opened = self._opened or self._open()
            finally:
                gc.freeze()
                gc.enable()
            return self._opened

    def preview(self) -> "ChatRecord | None":
        if not (self._latest or self._chat_id):
            return None
        from kvchat.sessions.store.preview import preview_chat

        import_module("kvchat.tui.render.markdown")
        return preview_chat(self._home.database, self._chat_id)

    def _open(self) -> "Opened":
        from kvchat.sessions.workspace import Workspace

        self.workspace = workspace = Workspace(self._home, self._config)
        workspace.new_chat_tools = self._tool_sets or ()
        if chat_id := workspace.store.latest() if self._latest else self._chat_id:
            conversation = workspace.open_chat(chat_id, self._flags)
            if self._tool_sets is not None:
                conversation.tools.want(*self._tool_sets)
            return workspace, conversation
        return workspace, workspace.new_chat(self._flags)


def start_app(
    settings: ChatSettings,
    latest: bool = False,
    resume: str | None = None,
    tool_sets: tuple[str, ...] | None = None,
    allow: tuple[str, ...] = (),
) -> None:
    """`resume` is a chat's id, or "" to choose from a list. Raises KvchatError."""
    home = Home.locate()
    config = load_config(home)
    config = replace(config, tools=replace(config.tools, allow=config.tools.allow + allow))
    loader = _Loader(home, config, settings, latest, resume, tool_sets)
    # Start-up makes many objects and little garbage. The loader turns collection back on.
    gc.disable()
    # Python's default would make each step of a keypress wait 5 ms for a thread that is importing.
    sys.setswitchinterval(_SWITCH_SECONDS)
    try:
        app = _build(home, config, loader, settings, pick=resume == "")
        shutdown = _Shutdown(app, loader)
        try:
            shutdown.watch_signals()
            app.run()
        finally:
            shutdown.finish()
    finally:
        gc.enable()
    if app.failure:
        raise app.failure
    if app.return_code:
        sys.exit(app.return_code)


def _build(home: Home, config: Config, load: _Loader, flags: ChatSettings, pick: bool) -> "ChatApp":
    from kvchat.tui.app import ChatApp
    from kvchat.tui.keys import Keymap
    from kvchat.tui.terminal_input import install_parser

    try:
        keymap = Keymap(config.keys)
    except ConfigError as error:
        raise ConfigError(f"{home.config_file}: {error.problem}", error.next_step) from error
    install_parser()
    return ChatApp(load, flags, keymap, config.ui.theme, pick, load.preview, config.ui.counts)


class _Shutdown:
    """Owns the end of a run, whether by quitting, a failure or a signal. It happens once."""

    def __init__(self, app: "ChatApp", loader: _Loader) -> None:
        self._app = app
        self._loader = loader
        self._lock = threading.Lock()
        self._finished = False
        self._is_terminal_gone = False

    def watch_signals(self) -> None:
        for name in ("SIGHUP", "SIGTERM"):
            if hasattr(signal, name):
                signal.signal(getattr(signal, name), self._on_signal)

    def finish(self) -> None:
        """Keep the draft, let replies and saves end, and say how to come back."""
        from kvchat.backend.cancel import Cancel
        from kvchat.backend.waiting import cancellable
        from kvchat.tui.cli.output import Progress, say

        with self._lock:
            if self._finished:
                return
            self._finished = True
            try:
                with Progress() as progress, cancellable(progress, Cancel()):
                    self._keep_text()
            finally:
                if self._loader.workspace:
                    with Progress() as progress:
                        self._loader.workspace.close(progress)
            controller = self._app.chat_screen.controller
            if (
                controller
                and controller.conversation.stored
                and not controller.chat.deleted_elsewhere
            ):
                say(f"Resume this chat with: kvchat -r {controller.conversation.chat.id}")

    def _keep_text(self) -> None:
        """Unsent text goes into the draft, or failing that onto the terminal, or into a file."""
        from kvchat.sessions.chat.drafts import StoredDraft
        from kvchat.tui.cli.output import note

        screen = self._app.chat_screen
        for command in screen.waiting_commands.values():
            note(f"This command was not run, because the database was in use: {command}")
        typed = screen.editor.pastes.expand(
            "\n".join([*screen.sent_early, screen.editor.text])
        ).strip()
        try:
            if screen.controller:
                typed = screen.controller.unsent_text()
                screen.controller.save_drafts_now()
                # If the chat has just been deleted elsewhere, this keeps its draft.
                screen.controller.take_in_changes()
            elif typed and not self._app.failure:
                workspace, conversation = self._loader()
                key = conversation.chat.id if conversation.stored else None
                workspace.store.save_drafts(key, [StoredDraft(typed)])
            elif typed:
                note(f"You had typed:\n{typed}")
        except BaseException:
            note(f"\nYour draft could not be stored:\n{typed}")
            if self._is_terminal_gone and typed:
                path = Home.locate().database.with_name(f"unsent-{os.getpid()}.txt")
                write_private(path, typed.encode(errors="replace"))
            raise

    def _on_signal(self, number: int, frame: object) -> None:
        if number != signal.SIGTERM:
            # The terminal is gone, and each write to it would fail.
            self._is_terminal_gone = True
            nowhere = os.open(os.devnull, os.O_WRONLY)
            os.dup2(nowhere, 1)
            os.dup2(nowhere, 2)
        status = 128 + number
        watchdog = threading.Timer(_GRACE_SECONDS, self._force_exit, (status,))
        watchdog.daemon = True
        watchdog.start()
        # Posted from another thread, the request also wakes the event loop.
        threading.Thread(target=self._ask_app_to_exit, args=(status,), daemon=True).start()

    def _ask_app_to_exit(self, status: int) -> None:
        with suppress(RuntimeError):
            self._app.call_later(self._app.exit, return_code=status)

    def _force_exit(self, status: int) -> None:
        try:
            self.finish()
        finally:
            os._exit(status)
