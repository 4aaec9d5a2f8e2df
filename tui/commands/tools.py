"""/tools, and the question whether a call may run."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from kvchat.backend.errors import KvchatError
from kvchat.sessions.chat.events import Listener
from kvchat.sessions.settings.chat_settings import NO_TOOLS
from kvchat.tui.chat.controller import ChatController
from kvchat.tui.chat.view_model import ChatViewModel
from kvchat.tui.commands.settings import confirm_reread
from kvchat.tui.wording import counted

if TYPE_CHECKING:
    from kvchat.sessions.conversation.toolbox import SetReport, ToolsChange

REFRESH = "refresh"


def tools(controller: ChatController, argument: str) -> None:
    controller.require_idle()
    chat, names = controller.chat, argument.replace(",", " ").split()
    if not names:
        controller.start(partial(_list_sets, controller, chat), "listing the tools")
    elif names == [REFRESH]:
        _choose(controller, chat.conversation.chat.tools.sets, refresh=True)
    else:
        _choose(controller, [] if names[0] in NO_TOOLS and len(names) == 1 else names)


def ask_permission(controller: ChatController) -> None:
    from kvchat.tui.screens.permission import PermissionScreen

    chat = controller.chat
    pending, chat.permission = chat.permission, None
    if pending:
        screen = PermissionScreen(
            pending.request, controller.cover_rows, controller.scroll_transcript
        )
        controller.ask(screen, pending.answer, chat.stop)


def _list_sets(controller: ChatController, chat: ChatViewModel, listener: Listener) -> None:
    from kvchat.tui.screens.tools import ToolsScreen

    def show(reports: "list[SetReport]") -> None:
        def chosen(names: list[str]) -> None:
            if names != [report.name for report in reports if report.is_on]:
                controller.require_idle()
                _choose(controller, names)

        if controller.chat is chat:
            controller.ask(ToolsScreen(reports, controller.workspace.home.mcp_file), chosen)

    controller.call_soon(partial(show, chat.conversation.tools.report(listener)))


def _choose(controller: ChatController, names: Sequence[str], refresh: bool = False) -> None:
    chat, toolbox = controller.chat, controller.conversation.tools

    def say_done() -> None:
        now = chat.conversation.chat.tools
        sets = f"{', '.join(now.sets)}: {counted(len(now.tools), 'tool')} on."
        controller.flash(sets if now.tools else "Tools are off.")

    def apply(change: "ToolsChange") -> None:
        if chat.busy:
            raise KvchatError("A reply began meanwhile.", "Use /tools again once it has ended.")
        toolbox.apply(change)
        say_done()
        chat.context_changed()

    def plan(listener: Listener) -> None:
        change = toolbox.plan(*names, listener=listener, refresh=refresh)
        if change.cost.tokens:
            confirm = partial(confirm_reread, controller, change.cost, partial(apply, change))
            controller.call_soon(confirm)
        else:
            # At once, so that a message queued meanwhile has the tools.
            toolbox.apply(change)
            controller.call_soon(say_done)

    controller.start(plan, "choosing the tools")
