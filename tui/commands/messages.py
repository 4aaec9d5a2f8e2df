"""Commands on a message: the one under the cursor, or else the last."""

from functools import partial
from typing import TYPE_CHECKING

from kvchat.backend.errors import ContextOverflow, KvchatError
from kvchat.sessions.chat.events import Listener
from kvchat.sessions.chat.records import Message
from kvchat.tui.chat.controller import ChatController
from kvchat.tui.chat.view_model import Job
from kvchat.tui.commands.code_blocks import choose_block, numbered_blocks
from kvchat.tui.commands.models import model_name

if TYPE_CHECKING:
    from kvchat.sessions.conversation.conversation import Conversation
    from kvchat.tui.screens.tree import TreeChoice


def tree(controller: ChatController, argument: str) -> None:
    from kvchat.tui.screens.tree import TreeScreen

    chat, leaf = controller.chat, controller.conversation.leaf

    def closed() -> None:
        # Labels and deletions happen inside the tree.
        chat.revision += 1
        editing = chat.draft.editing
        if chat.conversation.leaf != leaf or (editing and editing.id not in chat.conversation.tree):
            chat.context_changed()

    def chosen(choice: "TreeChoice") -> None:
        closed()
        controller.when_stopped(partial(_follow, controller, choice))

    controller.ask(TreeScreen(controller.conversation), chosen, closed)


def _follow(controller: ChatController, choice: "TreeChoice") -> None:
    if choice.action == "fork":
        controller.show_fork(choice.message_id)
    elif choice.action == "edit":
        controller.composer.edit(controller.conversation.tree[choice.message_id])
    else:
        controller.go_to(choice.message_id)
    controller.show_latest()


def step_sibling(controller: ChatController, message: Message, step: int) -> None:
    siblings = [each.id for each in controller.conversation.tree.branches(message.id)]
    if not 0 <= (index := siblings.index(message.id) + step) < len(siblings):
        return
    controller.require_idle()
    browsing = controller.selected_message is not None
    controller.go_to(controller.conversation.tree.leaf_under(siblings[index]).id)
    controller.hold_view()
    if browsing:
        controller.point_at(siblings[index])


def retry(controller: ChatController, model: str) -> None:
    chat, message = controller.chat, controller.selected_message
    if message is None:
        controller.target("user")
    job: Job = partial(chat.conversation.retry, message.id if message else None)
    if model:
        model = model_name(model, chat.conversation.settings)
        job = partial(_retry_with, chat.conversation, message, model)
    controller.when_stopped(partial(controller.start, job))


def _retry_with(
    conversation: "Conversation", message: Message | None, model: str, listener: Listener
) -> None:
    try:
        conversation.retry(message.id if message else None, listener, model=model)
    except ContextOverflow as error:
        # The chat may well fit its own model, so shortening it is not offered.
        raise KvchatError(error.problem, "Choose a model with a longer context.") from error


def extend(controller: ChatController, argument: str) -> None:
    controller.require_idle()
    message = controller.target()
    if message.role == "assistant" or controller.conversation.is_mid_turn(message.id):
        controller.start(partial(controller.conversation.extend, message.id))
    else:
        controller.start(partial(controller.conversation.retry, message.id))


def answer(controller: ChatController, argument: str) -> None:
    chat = controller.chat
    if not chat.busy:
        raise KvchatError("No reply is under way.", "/set thinking_budget N limits all reasoning.")
    if chat.partial_reply and chat.partial_reply.message().text:
        controller.flash("The answer has begun.")
    else:
        chat.conversation.end_reasoning()


def edit(controller: ChatController, argument: str) -> None:
    if argument not in ("", "reply"):
        raise KvchatError("/edit takes only the word reply.", "It then opens the text to change.")
    message = controller.target("assistant" if argument else "user")
    if message.role not in ("user", "assistant"):
        raise KvchatError("Only your messages and replies can be edited.", "Choose one of those.")

    def begin() -> None:
        # A reply that was just stopped has more text than when it was chosen.
        controller.composer.edit(controller.conversation.tree[message.id])
        controller.show_latest()

    controller.when_stopped(begin)


def copy(controller: ChatController, argument: str) -> None:
    message = controller.shown_reply()
    if not argument:
        controller.copy(message.text, "the message")
        return
    blocks = numbered_blocks(message.text)

    def copy_block(number: str) -> None:
        what = f"code block {number}" if len(blocks) > 1 else "the code"
        controller.copy(blocks[number].code.removesuffix("\n"), what)

    number = "" if argument == "code" else argument
    choose_block(controller, blocks, number, "Copy which code block?", copy_block)


def label(controller: ChatController, argument: str) -> None:
    chat, message = controller.chat, controller.target()

    def apply(text: str) -> None:
        chat.conversation.set_label(message.id, " ".join(text.split()) or None)
        chat.revision += 1

    if argument:
        apply(argument)
    else:
        controller.ask_text("Label (empty removes it)", message.label or "", apply)
