"""Branches that cost almost nothing: a side question, and more replies to choose from."""

from functools import partial

from kvchat.backend.errors import ContextOverflow, KvchatError
from kvchat.sessions.attachments.sources import source_name
from kvchat.sessions.chat.events import Listener
from kvchat.sessions.chat.tree import last_finished_turn
from kvchat.tui.chat.controller import ChatController
from kvchat.tui.chat.view_model import ChatViewModel

_DEFAULT_ALTERNATIVES = 3


def btw(controller: ChatController, question: str) -> None:
    controller.require_idle()
    conversation = controller.conversation
    if last_finished_turn(conversation.path()) is None:
        # Raised here, the error leaves the question in the editor.
        raise KvchatError("This chat has no reply to ask about yet.", "Send it as a message.")
    if sources := controller.composer.sources_named_in(question):
        raise KvchatError(
            f"A side question cannot attach {source_name(sources[0])}.",
            "Leave out the @, or send the question as a message.",
        )
    controller.start(partial(conversation.ask_aside, question))


def alternatives(controller: ChatController, argument: str) -> None:
    controller.require_idle()
    if argument and not (argument.isdecimal() and len(argument) < 10):
        raise KvchatError("/alternatives takes a number.", "For example: /alternatives 3.")
    chat, message = controller.chat, controller.target()
    count = int(argument) if argument else _DEFAULT_ALTERNATIVES

    def write(listener: Listener) -> None:
        try:
            replies = chat.conversation.alternatives(count, message.id, listener)
        except ContextOverflow as error:
            # The usual offer would shorten the chat after its last reply, and write no other.
            raise KvchatError(error.problem, "/retry offers ways to make room.") from error
        if replies and not chat.stopping:
            controller.call_soon(partial(_offer, controller, chat, replies[0].id))

    controller.start(write)


def _offer(controller: ChatController, chat: ChatViewModel, first_id: str) -> None:
    """Show the replies side by side, unless the user has turned to something else meanwhile."""
    from kvchat.tui.screens.compare import CompareScreen

    tree, active_id = chat.conversation.tree, chat.conversation.chat.active_message_id
    if len(tree.branches(first_id)) < 2:
        return
    if controller.chat is not chat or controller.is_covered or chat.queue or chat.draft.shown:
        chat.show_note("The alternatives are written.", "/tree shows them, also side by side.")
        return

    def chosen(message_id: str) -> None:
        controller.when_stopped(partial(controller.go_to, message_id))

    controller.ask(CompareScreen(tree, first_id, active_id), chosen, chat.context_changed)
