"""The first steps once the chats have loaded."""

from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING

from kvchat.backend.events import ignore
from kvchat.sessions.settings.chat_settings import ChatSettings
from kvchat.tui.chat.controller import ChatController
from kvchat.tui.chat_screen.screen import ChatScreen
from kvchat.tui.commands.chats import pick_chat
from kvchat.tui.commands.models import try_model

if TYPE_CHECKING:
    from kvchat.sessions.conversation.conversation import Conversation
    from kvchat.sessions.workspace import Workspace


def show_first_chat(
    screen: ChatScreen,
    workspace: "Workspace",
    conversation: "Conversation",
    flags: ChatSettings,
    pick: bool,
) -> None:
    typed = screen.editor.text
    controller = ChatController(screen, workspace, conversation, flags)
    # Someone who has already begun to type gets the default model, not a screen in their way.
    setup = not (typed or screen.sent_early or pick) and workspace.needs_setup(
        conversation.settings
    )
    screen.begin(controller)
    # Otherwise the first token of the first reply would wait for this import.
    screen.jobs.run(partial(import_module, "kvchat.tui.render.markdown"), ignore)
    if setup:
        _choose_first_model(controller)
    elif pick:
        pick_chat(controller, "", cancelled=controller.chat.prepare)
    else:
        # Importing the engine's code would slow the frame that shows the chat.
        screen.call_after_refresh(controller.chat.prepare)


def _choose_first_model(controller: ChatController) -> None:
    from kvchat.tui.screens.models import ModelsScreen

    engine = controller.conversation.settings.llama_server
    screen = ModelsScreen(controller.workspace, first_run=True, current=None, llama_server=engine)
    controller.ask(screen, partial(try_model, controller), cancelled=controller.chat.prepare)
