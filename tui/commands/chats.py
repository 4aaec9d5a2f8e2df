"""Commands on whole chats."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from kvchat.backend.errors import KvchatError
from kvchat.sessions.chat.events import Listener
from kvchat.sessions.chat.records import UndoneImport
from kvchat.tui.chat.controller import ChatController
from kvchat.tui.commands.write import undo_write
from kvchat.tui.wording import describe_import, describe_undone

if TYPE_CHECKING:
    from kvchat.tui.screens.chats import ChatChoice


def new(controller: ChatController, argument: str) -> None:
    controller.start_new()


def pick_chat(
    controller: ChatController, words: str, cancelled: Callable[[], None] | None = None
) -> None:
    from kvchat.tui.screens.chats import ChatsScreen

    def closed() -> None:
        controller.drop_deleted()
        if cancelled:
            cancelled()

    def chosen(choice: "ChatChoice") -> None:
        controller.forget_deleted()
        controller.open(choice.chat_id)
        if choice.message_id and choice.message_id in controller.conversation.tree:
            _open_at(controller, choice.message_id)

    controller.save_drafts()
    current = controller.conversation.chat.id if controller.conversation.stored else None
    controller.ask(ChatsScreen(controller.workspace, current, words), chosen, closed)


def _open_at(controller: ChatController, message_id: str) -> None:
    conversation = controller.conversation
    if all(message.id != message_id for message in conversation.path()):
        controller.require_idle()
        controller.go_to(conversation.tree.leaf_under(message_id).id)
    controller.point_at(message_id)


def fork(controller: ChatController, argument: str) -> None:
    message = controller.target()
    if message.status == "streaming":
        controller.require_idle()
    controller.show_fork(message.id)


def rename(controller: ChatController, title: str) -> None:
    conversation = controller.conversation

    def apply(text: str) -> None:
        if words := " ".join(text.split()):
            conversation.rename(words)

    if title:
        apply(title)
    else:
        controller.ask_text("Rename the chat", conversation.chat.title, apply)


def pin(controller: ChatController, argument: str) -> None:
    pinned = not controller.conversation.chat.pinned
    controller.conversation.set_pinned(pinned)
    controller.flash("Pinned." if pinned else "Unpinned.")


def delete(controller: ChatController, argument: str) -> None:
    from kvchat.tui.undo import DeletedChats

    chat_id, title = controller.require_stored(), controller.conversation.chat.title

    def remove() -> None:
        DeletedChats(controller.workspace).delete(chat_id)
        controller.drop_deleted()
        controller.chat.show_note(f"Deleted “{title}”.", "/undo brings it back, until you quit.")

    controller.when_stopped(remove)


def undo(controller: ChatController, argument: str) -> None:
    from kvchat.tui.undo import DeletedBranches, DeletedChats, WrittenFiles

    branches = DeletedBranches(controller.conversation)
    chats = DeletedChats(controller.workspace)
    last_deletion = max(branches.latest_number, chats.latest_number)
    if argument.lower() == "import":
        _choose_import_to_undo(controller)
    elif argument:
        raise KvchatError(f"Cannot undo {argument!r}.", "Type /undo or /undo import.")
    elif WrittenFiles(controller.workspace).latest_number > last_deletion:
        undo_write(controller)
    elif branches.latest_number > chats.latest_number:
        controller.require_idle()
        branches.undo()
        controller.chat.context_changed()
        controller.flash("The branch is back.")
    elif chats:
        controller.open(chats.undo().chat.id)
        controller.flash("The chat is back.")
    else:
        raise KvchatError(
            "There is nothing to undo.",
            "/undo takes back a /write or a deletion, and /undo import takes back an import.",
        )


def _choose_import_to_undo(controller: ChatController) -> None:
    controller.require_idle()
    store = controller.workspace.store
    options = [(each.id, describe_import(each)) for each in store.list_imports() if each.chats]
    if not options:
        raise KvchatError("There is no import to undo.", "/resume can delete any chat.")
    body = "What it added is deleted for good. Chats that you have changed since then stay."
    controller.choose("Undo which import?", body, options, partial(_undo_import, controller))


def _undo_import(controller: ChatController, import_id: str) -> None:
    def finished(undone: UndoneImport) -> None:
        with controller.guard():
            controller.drop_deleted()
            controller.chat.context_changed()
            controller.show_note(describe_undone(undone))

    def job(listener: Listener) -> None:
        controller.call_soon(partial(finished, controller.workspace.undo_import(import_id)))

    # A chat with a draft is kept, so the store has to know of it.
    controller.save_drafts_now()
    controller.start(job, "undoing the import")
