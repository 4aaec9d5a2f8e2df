"""What commands act on: the open chats, the one on screen, and ways to answer the user."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from textual.screen import Screen

from kvchat.backend.errors import KvchatError
from kvchat.sessions.chat.records import Message, Role
from kvchat.sessions.settings.chat_settings import ChatSettings
from kvchat.tui.chat.composer import Composer
from kvchat.tui.chat.draft_storage import DraftStorage
from kvchat.tui.chat.pending_writes import PendingWrites
from kvchat.tui.chat.side_questions import shown_side_questions
from kvchat.tui.chat.view_model import STARTING, ChatViewModel, Job
from kvchat.tui.failures import explain

if TYPE_CHECKING:
    from kvchat.sessions.conversation.conversation import Conversation
    from kvchat.sessions.workspace import Workspace
    from kvchat.tui.chat.view import ChatView

T = TypeVar("T")


class ChatController:
    """Owns the chats that this window has opened, and which of them is on screen.

    It is all that a command gets: commands never touch the chat screen or its widgets.
    """

    def __init__(
        self,
        view: "ChatView",
        workspace: "Workspace",
        conversation: "Conversation",
        flags: ChatSettings,
    ) -> None:
        self._view = view
        self.keymap = view.keymap
        self.workspace = workspace
        # Settings from the command line. They apply to every chat that this window opens.
        self.flags = flags
        self.writes = PendingWrites(view.jobs, workspace.store.wait_until_writable)
        # While an action runs that may have waited: the message under the cursor when it was asked.
        self._selected_then: list[Message | None] = []
        self.chat = ChatViewModel(conversation, view.jobs, self.writes)
        self.composer = Composer(view.editor, view.jobs, self.chat, view.is_command)
        self._drafts = DraftStorage(workspace.store, view.editor.pastes)
        self._chats = {conversation.chat.id: self.chat}
        self._drafts.load(self.chat)
        self.composer.sync()

    @property
    def conversation(self) -> "Conversation":
        return self.chat.conversation

    # Chats

    def open(self, chat_id: str) -> None:
        if (known := self._chats.get(chat_id)) is None:
            self.show(self.workspace.open_chat(chat_id, self.flags))
            return
        if not known.busy:
            known.conversation.refresh()
            known.deleted_elsewhere = False
        self.show(known.conversation)

    def show(self, conversation: "Conversation") -> None:
        """Put a chat on screen. A reply in the one that it replaces goes on."""
        # Commands that wait for the database are meant for the chat that is on screen now.
        self.writes.in_turn(partial(self._show, conversation))

    def _show(self, conversation: "Conversation") -> None:
        self.save_drafts_now()
        leaving, chat = self.chat, self._chats.get(conversation.chat.id)
        if leaving.deleted_elsewhere or not leaving.conversation.stored:
            # Its draft stays in the store, where the next new chat finds it.
            self._chats.pop(leaving.conversation.chat.id, None)
            self._drafts.forget(leaving)
        if chat is None:
            chat = ChatViewModel(conversation, self._view.jobs, self.writes)
            self._drafts.load(chat)
        self.chat = self._chats[conversation.chat.id] = chat
        self.composer.switch(chat)
        chat.context_changed()
        self._view.focus_editor()

    def start_new(self) -> None:
        self.show(self.workspace.new_chat(self.flags))

    def show_fork(self, message_id: str) -> None:
        self.show(self.conversation.fork(message_id))
        self.flash("Forked into a new chat.")

    def go_to(self, message_id: str) -> None:
        self.conversation.select(message_id)
        self.composer.drop_edit()
        self.chat.context_changed()

    def start(self, job: Job, doing: str = STARTING) -> None:
        """Run something that the user waits for, and show it."""
        self.composer.drop_edit()
        self.chat.start(job, doing)
        self.show_latest()

    def take_in_changes(self) -> bool:
        """Follow what other processes did to the chat on screen. Returns whether to draw again."""
        changed = self.chat.take_in_changes()
        if changed and self.chat.deleted_elsewhere:
            # The stored draft went with the chat. Stored again, it becomes the new chat's.
            self._drafts.store_again(self.chat)
            self.save_drafts()
        return changed

    def forget_deleted(self) -> None:
        stored = self.workspace.store.chat_ids()
        for chat_id, chat in list(self._chats.items()):
            if chat_id in stored:
                # A chat that was deleted and then restored has a new Conversation.
                chat.conversation = self.workspace.open_chat(chat_id)
            elif len(chat.conversation.tree) and not chat.deleted_elsewhere:
                del self._chats[chat_id]

    def drop_deleted(self) -> None:
        """If the chat on screen was deleted, start a new one."""
        self.forget_deleted()
        if self.conversation.chat.id not in self._chats:
            self.start_new()

    def save_drafts(self) -> None:
        self.writes.in_turn(self.save_drafts_now)

    def save_drafts_now(self) -> None:
        self.composer.sync()
        self._drafts.save(self._chats.values())

    def unsent_text(self) -> str:
        self.composer.sync()
        return self._drafts.unsent_text(self._chats.values())

    def busy_elsewhere(self) -> list[ChatViewModel]:
        return [chat for chat in self._chats.values() if chat.busy and chat is not self.chat]

    def target(self, role: Role | None = None) -> Message:
        """The message under the cursor, or else the last one that has this role."""
        if message := self.selected_message:
            return message
        for message in reversed(self.conversation.path()):
            if role in (None, message.role):
                return message
        missing = {"assistant": "reply", "user": "message of yours"}.get(role or "", "message")
        raise KvchatError(f"This chat has no {missing} yet.", "Send a message first.")

    def shown_reply(self) -> Message:
        """As `target("assistant")`, but a side answer that is shown below the chat comes last."""
        conversation = self.conversation
        asides = shown_side_questions(conversation.tree, conversation.path())
        answers = [each for each in asides if each.role == "assistant"]
        return answers[-1] if answers and not self.selected_message else self.target("assistant")

    def require_idle(self) -> None:
        if self.chat.busy:
            stop = self.keymap.name("chat.stop")
            raise KvchatError("A reply is still running.", f"Wait for it, or stop it with {stop}.")

    def require_stored(self) -> str:
        if not self.conversation.stored:
            raise KvchatError("This chat is empty.", "Send a message first.")
        return self.conversation.chat.id

    def attempt(self, act: Callable[[], None]) -> None:
        """Act now or, if another process holds the database, once it is free."""
        selected = self.selected_message

        def act_as_asked() -> None:
            self._selected_then.append(selected)
            try:
                act()
            finally:
                self._selected_then.pop()

        self.writes.attempt(act_as_asked)

    def when_stopped(self, act: Callable[[], None]) -> None:
        """Stop any reply on screen, keeping its text, and then act."""

        def guarded() -> None:
            with self.guard():
                self.attempt(act)

        self.chat.stop(afterwards=guarded)

    # Asking and telling the user

    def ask(
        self,
        screen: Screen[T | None],
        answered: Callable[[T], None] | None = None,
        cancelled: Callable[[], None] | None = None,
    ) -> None:
        """Open a screen, and act on how it ends."""

        def finish(result: T | None) -> None:
            with self.guard():
                if result is None and cancelled:
                    cancelled()
                elif result is not None and answered:
                    self.attempt(partial(answered, result))

        self._view.app.push_screen(screen, finish)

    def choose(
        self,
        title: str,
        body: str,
        options: Sequence[tuple[str, str]],
        answered: Callable[[str], None],
        cancelled: Callable[[], None] | None = None,
        default: str = "",
    ) -> None:
        """Ask a question. Each option is the id that `answered` gets, and its text."""
        from kvchat.tui.screens.kit.choice import ChoiceScreen

        self.ask(ChoiceScreen(title, body, options, default), answered, cancelled)

    def ask_text(
        self, title: str, text: str, answered: Callable[[str], None], multiline: bool = False
    ) -> None:
        from kvchat.tui.screens.kit.text import TextScreen

        self.ask(TextScreen(title, text, multiline), answered)

    def show_note(self, text: str, detail: str = "") -> None:
        """Say something in the transcript, where it stays."""
        self.chat.show_note(text, detail)
        self._view.transcript.follow()

    def flash(self, text: str) -> None:
        self._view.flash(text)

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Show a failure in the transcript rather than end the app, and draw what changed."""
        try:
            yield
        except Exception as error:
            self.chat.show_error(explain(error))
            self._view.transcript.follow()
        self._view.redraw()

    def look_up(self, work: Callable[[], T], done: Callable[[T], None]) -> None:
        """Run `work` off the interface's thread, beside whatever the chat is doing."""
        self._view.jobs.run(work, done)

    def call_soon(self, call: Callable[[], None]) -> None:
        """From a job's thread: make `call` on the interface's."""
        self._view.jobs.deliver(call)

    # The view

    @property
    def selected_message(self) -> Message | None:
        """The message under the transcript's cursor. None while the user is in the editor."""
        return self._selected_then[-1] if self._selected_then else self._view.transcript.current

    @property
    def is_covered(self) -> bool:
        """Whether another screen is open over the chat."""
        return not self._view.is_active

    def point_at(self, message_id: str) -> None:
        self._view.point_at(message_id)

    def show_latest(self) -> None:
        """Return to the editor, and to the end of the chat."""
        self._view.focus_editor()
        self._view.transcript.follow()

    def hold_view(self) -> None:
        """Keep the transcript where it is scrolled to when its messages next change."""
        self._view.transcript.hold()

    def cover_rows(self, rows: int) -> None:
        """Keep the transcript above a dialog that takes this many rows at the screen's foot."""
        self._view.cover_rows(rows)

    def scroll_transcript(self, lines: int) -> None:
        self._view.transcript.scroll_lines(lines)

    def replace_typed_text(self, text: str) -> None:
        """Put `text` in the editor. Undo brings back what was there."""
        editor = self._view.editor
        editor.put(editor.pastes.fold_again(text, editor.text), undoable=True)
        self._view.focus_editor()

    # The terminal

    @property
    def no_color(self) -> bool:
        return self._view.app.no_color

    def set_theme(self, name: str) -> None:
        self._view.app.theme = name

    def copy(self, text: str, what: str) -> None:
        """Put `text` on the clipboard, and tell the user that `what` was copied."""
        self._view.app.copy_to_clipboard(text)
        self.flash(f"Copied {what}.")

    def suspend(self) -> AbstractContextManager[None]:
        """Lend the terminal to another program. Raises Textual's SuspendNotSupported."""
        return self._view.app.suspend()

    def quit(self) -> None:
        self._view.app.exit()
