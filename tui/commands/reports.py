"""Commands that report on the cache."""

from kvchat.sessions.settings.chat_settings import ChatSettings
from kvchat.tui.chat.controller import ChatController
from kvchat.tui.commands.models import model_name


def stats(controller: ChatController, argument: str) -> None:
    from kvchat.tui.screens.stats import StatsScreen

    controller.ask(StatsScreen(controller.conversation))


def cache(controller: ChatController, argument: str) -> None:
    from kvchat.tui.screens.cache import CacheScreen

    # If the cache was cleared there, the meter must stop saying "saved".
    controller.ask(CacheScreen(controller.workspace), cancelled=controller.chat.prepare)


def replay(controller: ChatController, model: str) -> None:
    from kvchat.tui.screens.replay import ReplayScreen

    controller.require_stored()
    controller.require_idle()
    settings = None
    if model:
        settings = ChatSettings(model=model_name(model, controller.conversation.settings))
    controller.ask(
        ReplayScreen(controller.conversation, settings), cancelled=controller.chat.context_changed
    )
