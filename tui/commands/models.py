"""Switching model."""

from dataclasses import replace
from functools import partial

from kvchat.sessions.settings.chat_settings import ChatSettings
from kvchat.sessions.settings.targets import with_model_path
from kvchat.tui.chat.controller import ChatController
from kvchat.tui.chat.mentions import unquoted
from kvchat.tui.chat.view_model import UntriedModel
from kvchat.tui.commands.settings import change

_SERVER_SETTINGS = ("server", "url", "slot_dir")
_MODEL_SETTINGS = ("model", *_SERVER_SETTINGS)


def model(controller: ChatController, name: str) -> None:
    controller.require_idle()
    if name:
        try_model(controller, name)
        return
    from kvchat.tui.screens.models import ModelsScreen

    workspace, settings = controller.workspace, controller.conversation.settings
    current, list_server = settings.model, None
    if settings.url or settings.server:
        engine = controller.chat.engine
        current = current or (engine.model if engine else None)
        list_server = partial(workspace.backend.server_models, controller.conversation.target())
    screen = ModelsScreen(workspace, first_run=False, current=current, list_server=list_server)

    def chosen(name: str) -> None:
        if screen.chose_server_model:
            # Naming the server too keeps a name that ends in .gguf from being taken for a file.
            place = {field: getattr(settings, field) for field in _SERVER_SETTINGS}
            _switch_model(controller, name, place)
        else:
            place = dict.fromkeys(_SERVER_SETTINGS if list_server else ())
            _switch_model(controller, model_name(name, ChatSettings()), place)

    # The screen may have installed a GPU engine, which the next start picks up.
    controller.ask(screen, chosen, controller.chat.prepare)


def model_name(typed: str, settings: ChatSettings) -> str:
    """The name that a chat with these settings remembers for a model."""
    return with_model_path(ChatSettings(model=unquoted(typed)), settings).model or typed


def try_model(controller: ChatController, typed: str) -> None:
    conversation = controller.conversation
    name = model_name(typed, conversation.settings)

    def switch(_: None) -> None:
        if controller.conversation is conversation:
            controller.attempt(partial(_switch_model, controller, name, {}))

    if conversation.settings.url or conversation.settings.server:
        controller.look_up(partial(conversation.check_model, name), switch)
    else:
        _switch_model(controller, name, {})


def _switch_model(controller: ChatController, name: str, place: dict[str, object]) -> None:
    """Switch to a model. It becomes the default once it has started, and is dropped if it fails."""
    chat = controller.chat
    conversation = chat.conversation
    before = {field: getattr(conversation.settings, field) for field in _MODEL_SETTINGS}

    def on_started() -> None:
        now = conversation.settings
        controller.flags = replace(
            controller.flags, **{field: getattr(now, field) for field in _MODEL_SETTINGS}
        )
        if not (now.url or now.server):
            controller.workspace.choose_model(name)
            chat.show_note(f"This chat and new chats now use {name}.")

    def on_failed() -> None:
        conversation.configure(**before)
        chat.show_note(
            f"Going on with {'the model from before' if before['model'] else 'the default'}."
        )

    def begin() -> None:
        chat.untried_model = UntriedModel(on_started, on_failed)

    change(controller, {"model": name, **place}, begin)
