"""Making room in a full context. Turns are left out only when the user chooses to."""

from functools import partial
from typing import TYPE_CHECKING, cast

from kvchat.backend.errors import ContextOverflow, KvchatError
from kvchat.sessions.errors import InputError
from kvchat.tui.chat.controller import ChatController
from kvchat.tui.commands.oversize import take_files_off
from kvchat.tui.wording import describe_shortening

if TYPE_CHECKING:
    from kvchat.sessions.conversation.conversation import Conversation
    from kvchat.sessions.conversation.costs import ShorteningCost
    from kvchat.sessions.conversation.excess import Excess
    from kvchat.sessions.conversation.model_chat import Recovery

_OPTIONS = [
    ("compact", "Summarise the older turns"),
    ("latest", "Keep only the latest turns"),
    ("edit", "Edit my message"),
]
_KEPT = "Either way, every message stays in /tree."
_TAKE_OFF = ("files", "Take files off my message")
_FILES_ADVICE = "/retry offers the choices again. /edit can also take files off."


def compact(controller: ChatController, instructions: str) -> None:
    controller.require_stored()
    controller.require_idle()
    conversation = controller.conversation
    costs = _costs(conversation, controller.chat.meter.context_size, steered=bool(instructions))
    summarise = partial(conversation.compact, instructions=instructions)

    def chosen(way: str) -> None:
        if way != "leave":
            controller.start(
                summarise if way == "compact" else conversation.keep_latest, "making room"
            )

    if costs and costs["compact"].is_long:
        options = [*_with_costs(_OPTIONS[:-1], costs), ("leave", "Leave the chat as it is")]
        default = "leave" if costs["latest"].is_long else "latest"
        controller.choose("Summarising will be slow", _KEPT, options, chosen, default=default)
    else:
        chosen("compact")


def offer_to_shorten(controller: ChatController) -> None:
    """Ask how to fit a chat that has outgrown the context."""
    from kvchat.sessions.conversation.excess import excess_of

    chat, leaf = controller.chat, controller.conversation.leaf
    overflow, chat.overflow = chat.overflow, None
    if overflow is None:
        return

    def counted(excess: "Excess | None") -> None:
        if controller.chat is chat and not chat.busy and chat.conversation.leaf == leaf:
            _offer(controller, overflow, excess)

    if leaf and leaf.attachments:
        controller.look_up(partial(excess_of, chat.conversation, overflow), counted)
    else:
        _offer(controller, overflow, None)


def _offer(controller: ChatController, overflow: ContextOverflow, excess: "Excess | None") -> None:
    """Only the ways that can work. `excess` is None if the last message has no attachments."""
    from kvchat.sessions.conversation.costs import suggested_way

    chat, conversation = controller.chat, controller.conversation

    def chosen(way: str) -> None:
        if excess and way == "files":
            take_files_off(controller, excess)
        elif way == "edit":
            chat.clear_errors()
            controller.composer.edit(controller.target("user"))
        else:
            resume = partial(conversation.resume_after_overflow, overflow, cast("Recovery", way))
            controller.start(resume, "making room")

    grow = []
    if larger := overflow.larger:
        cost = f"slower, with {larger.moved} off the GPU"
        grow = [("grow", f"Grow to {larger.tokens:,} tokens · {cost}")]
    if excess and not excess.shortening_can_help:
        chat.show_error(KvchatError(overflow.problem, _FILES_ADVICE))
        if grow or excess.room == 0:
            options = [*grow, _TAKE_OFF, *_OPTIONS[-1:]]
            controller.choose("The context is full", overflow.problem, options, chosen)
        else:
            take_files_off(controller, excess)
        return
    if len(conversation.context_path()) <= 1:
        controller.choose("The context is full", overflow.problem, [*grow, *_OPTIONS[-1:]], chosen)
        return
    size = overflow.context_size or chat.meter.context_size
    costs = _costs(conversation, size, overflow.prompt_tokens)
    body = f"{overflow.problem} Make room, and the reply follows. {_KEPT}"
    options, default = _with_costs(_OPTIONS, costs), suggested_way(costs) or "edit"
    options += [_TAKE_OFF] if excess else []
    controller.choose("The context is full", body, [*grow, *options], chosen, default=default)


def _costs(
    conversation: "Conversation",
    context_size: int | None,
    prompt_tokens: int | None = None,
    steered: bool = False,
) -> "dict[str, ShorteningCost]":
    try:
        return conversation.shortening_costs(context_size, prompt_tokens, steered)
    except InputError:
        # By estimate it cannot be done. The engine's own counts decide, if the user tries.
        return {}


def _with_costs(
    options: list[tuple[str, str]], costs: "dict[str, ShorteningCost]"
) -> list[tuple[str, str]]:
    return [
        (way, f"{text} · {describe_shortening(*costs[way])}" if way in costs else text)
        for way, text in options
    ]
