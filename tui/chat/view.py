"""What the controller needs of the screen that draws the chat."""

from typing import Protocol

from textual.app import App

from kvchat.tui.jobs import JobRunner
from kvchat.tui.keys import Keymap
from kvchat.tui.widgets.editor import Editor
from kvchat.tui.widgets.transcript import Transcript


class ChatView(Protocol):
    """`ChatScreen` is the one implementation. It imports the controller, so not the reverse."""

    keymap: Keymap
    jobs: JobRunner
    editor: Editor
    transcript: Transcript

    @property
    def app(self) -> App[object]: ...

    @property
    def is_active(self) -> bool:
        """False while another screen covers the chat."""

    def is_command(self, shown: str) -> bool:
        """Whether Enter would run this text as a built-in slash command."""

    def redraw(self) -> None: ...

    def flash(self, text: str) -> None:
        """Show a brief notice above the editor, for a few seconds."""

    def point_at(self, message_id: str | None) -> None:
        """Move the focus to the transcript, with its cursor on a message or on the last one."""

    def cover_rows(self, rows: int) -> None:
        """Keep the transcript above this many rows at the foot of the screen."""

    def focus_editor(self) -> None: ...
