"""A message whose attachments cannot fit the context: the user takes files off, and it is sent."""

from functools import partial
from typing import TYPE_CHECKING

from kvchat.sessions.chat.records import Message
from kvchat.tui.chat.controller import ChatController
from kvchat.tui.chat.draft import Draft, Outgoing

if TYPE_CHECKING:
    from kvchat.sessions.conversation.excess import Excess, FileSize


def take_files_off(controller: ChatController, excess: "Excess") -> None:
    """Count each file's tokens, which can take a moment, and then show the list."""
    from kvchat.sessions.conversation.excess import file_sizes
    from kvchat.tui.screens.oversize import OversizeScreen

    chat, message = controller.chat, excess.message

    def show(files: list["FileSize"]) -> None:
        if controller.chat is chat and not chat.busy and chat.conversation.leaf == message:
            screen = OversizeScreen(files, excess.room)
            controller.ask(screen, partial(_send_without, controller, message))

    controller.look_up(partial(file_sizes, chat.conversation, message.attachments), show)


def _send_without(controller: ChatController, message: Message, names: frozenset[str]) -> None:
    """It goes as an edit, so the message with all its files stays in the tree."""
    kept = tuple(each for each in message.attachments if each.name not in names)
    if not (kept or message.text):
        controller.chat.clear_errors()
        controller.composer.edit(message)
        controller.composer.detach(None)
        return
    detached = frozenset(at for at, each in enumerate(message.attachments) if each.name in names)
    draft = Draft(message.text, editing=message, detached=detached)
    controller.chat.send(Outgoing(message.text, kept, draft))
    controller.show_latest()
