"""Commands that change a chat's settings. One that forces a noticeable re-read asks first."""

import json
from collections.abc import Callable, Mapping
from dataclasses import fields, replace

from rich.cells import cell_len, set_cell_size

from kvchat.backend.errors import KvchatError
from kvchat.backend.prompt.thinking import EFFORTS
from kvchat.sessions.chat.records import BranchCost
from kvchat.sessions.settings.chat_settings import LOCAL_SETTINGS, SAMPLERS, ChatSettings
from kvchat.sessions.settings.config import remember
from kvchat.sessions.settings.targets import set_by_user
from kvchat.sessions.settings.validation import build, unknown_name
from kvchat.tui.chat.controller import ChatController

_NAMES = [field.name for field in fields(ChatSettings)]
_LONGEST_VALUE = 44
# What being unset means, where that is not simply "none".
_UNSET = {
    "model": "the default",
    "ctx_size": "grows with the chat",
    "date": "the day that the chat began",
    "follow_date": "off",
    "exact": "off",
    "thinking_budget": "no limit",
    "thinking": "the model's choice",
    "reasoning_effort": "the model's choice",
    "seed": "new for each reply",
    "max_tokens": "no limit",
}
# A shorter re-read is not worth a question. Tokens decide while the engine's speed is unknown.
_NOTICEABLE_SECONDS, _NOTICEABLE_TOKENS = 3.0, 500


def change(
    controller: ChatController,
    changes: Mapping[str, object],
    then: Callable[[], None] | None = None,
) -> None:
    """Apply `changes`, asking first before a noticeable re-read. None clears a setting."""
    chat = controller.chat
    build(ChatSettings, {name: value for name, value in changes.items() if value is not None})

    def apply() -> None:
        chat.conversation.configure(**changes)
        if changes.keys() & LOCAL_SETTINGS:
            chat.engine = None
        if then:
            then()
        else:
            now = chat.conversation.settings
            controller.flash(
                ", ".join(f"{name} {describe_value(getattr(now, name))}" for name in changes)
            )
        chat.context_changed()

    cost = chat.conversation.cost_of(**changes)
    if not _is_noticeable(cost):
        apply()
        return
    confirm_reread(controller, cost, apply)


def confirm_reread(controller: ChatController, cost: BranchCost, apply: Callable[[], None]) -> None:
    from kvchat.sessions.conversation.costs import describe_cost

    controller.choose(
        "The chat will be read again",
        f"After this change the model must re-read {describe_cost(cost)}.",
        [("change", "Change it"), ("keep", "Leave it as it is")],
        lambda answer: apply() if answer == "change" else None,
    )


def _is_noticeable(cost: BranchCost) -> bool:
    if cost.seconds is None:
        return cost.tokens >= _NOTICEABLE_TOKENS
    return cost.seconds >= _NOTICEABLE_SECONDS


def describe_value(value: object) -> str:
    if value is None:
        return "(default)"
    if isinstance(value, bool):
        return "= on" if value else "= off"
    if isinstance(value, tuple):
        text = " ".join(json.dumps(each, ensure_ascii=False) for each in value)
    else:
        text = " ".join(str(value).split())
    if not text:
        return "(none)"
    return "= " + (text if len(text) <= _LONGEST_VALUE else text[: _LONGEST_VALUE - 1] + "…")


def describe_preset(preset: ChatSettings) -> str:
    return ", ".join(f"{name} {describe_value(value)}" for name, value in preset.chosen().items())


def system(controller: ChatController, text: str) -> None:
    current = controller.conversation.settings.system or ""

    def apply(prompt: str) -> None:
        if prompt.strip() != current.strip():
            change(controller, {"system": prompt.strip()})

    if text:
        apply(text)
    else:
        controller.ask_text("System prompt (empty removes it)", current, apply, multiline=True)


def set_value(controller: ChatController, argument: str) -> None:
    name, _, value = argument.partition(" ")
    name, equals, attached = name.partition("=")
    value = f"{attached} {value}".strip() if equals else value.strip().removeprefix("=").strip()
    name = name.lower().replace("-", "_")
    if not name:
        _show_in_force(controller, [], "/set NAME explains one, and /set NAME VALUE changes it.")
    elif name not in _NAMES:
        raise unknown_name(name, _NAMES)
    elif not value:
        doc = fields(ChatSettings)[_NAMES.index(name)].metadata["doc"].replace("`", "")
        _show_in_force(controller, [name], doc)
    else:
        change(controller, {name: None if value == "default" else value})


def _show_in_force(controller: ChatController, names: list[str], detail: str) -> None:
    """Show these settings, or all that bear on the chat, with where each value comes from."""
    chat, config = controller.chat, controller.workspace.config
    settings, record = chat.conversation.settings, chat.conversation.chat
    own = set_by_user(record.settings, record.created_at, config).chosen()
    configured, chosen = config.chat.chosen(), settings.chosen()
    names = names or [n for n in _NAMES if n in chosen or n == "model" or n not in LOCAL_SETTINGS]
    history = chat.conversation.history(record.active_message_id)
    model_defaults = controller.workspace.backend.model_defaults(
        chat.conversation.target(), history
    )

    def show(samplers: Mapping[str, float]) -> None:
        reported: dict[str, object] = {name: round(value, 4) for name, value in samplers.items()}
        if chat.engine:
            reported |= {"model": chat.engine.model, "ctx_size": chat.engine.context_size}
        rows = []
        for name in names:
            if (value := chosen.get(name)) not in (None, "", ()):
                is_configured = value == configured.get(name)
                source = "config" if is_configured else "this chat" if name in own else "default"
            elif (value := model_defaults.get(name)) is not None:
                source = "model"
            elif (value := reported.get(name)) is not None:
                source = "engine"
            else:
                unset = "the engine's choice" if name in SAMPLERS else "none"
                value, source = _UNSET.get(name, unset), "default"
            if name == "model" and chat.engine:
                value = chat.engine.model
            rows.append((name, describe_value(value).removeprefix("= "), source))
        chat.show_note(_table(rows), detail)
        controller.show_latest()

    controller.look_up(chat.conversation.sampler_defaults, show)


def _table(rows: list[tuple[str, str, str]]) -> str:
    first, second = (max(cell_len(row[column]) for row in rows) + 2 for column in (0, 1))
    return "\n".join(
        f"{name:{first}}{set_cell_size(value, second)}{source}" for name, value, source in rows
    )


def think(controller: ChatController, argument: str) -> None:
    conversation, argument = controller.conversation, argument.lower()
    settings = conversation.settings
    if argument not in ("", "on", "off", *EFFORTS):
        raise KvchatError(f"{argument!r} is no way to think.", "Give on, off, low, medium or high.")
    control = controller.workspace.backend.thinking_control(conversation.target())
    changes: dict[str, object] = {"thinking": True, "reasoning_effort": argument}
    if argument not in EFFORTS:
        changes = {"thinking": _switch(argument, _thinks_now(controller))}
        if control == "effort" and not changes["thinking"]:
            changes["reasoning_effort"] = "low"
        elif control == "effort" and settings.reasoning_effort == "low":
            changes["reasoning_effort"] = None
    has_reasoned = any(message.reasoning for message in conversation.path())
    if control == "never" and changes["thinking"] and not has_reasoned:
        controller.show_note("This model cannot think.", "Its chat template has no reasoning.")
    elif control == "always" and not changes["thinking"]:
        controller.show_note("This model has no switch for thinking, and may think anyway.")
    elif control == "effort" and not changes["thinking"]:
        controller.show_note("This model cannot stop thinking. Off asks it to think little.")
    change(controller, changes)


def _thinks_now(controller: ChatController) -> bool:
    conversation = controller.conversation
    if (thinking := conversation.settings.thinking) is not None:
        return thinking
    history = conversation.history(conversation.chat.active_message_id)
    defaults = controller.workspace.backend.model_defaults(conversation.target(), history)
    # With no default, the model's template decides. The last reply shows what it decided.
    replies = [each for each in conversation.path() if each.role == "assistant"]
    return bool(defaults.get("thinking", any(reply.reasoning for reply in replies[-1:])))


def background(controller: ChatController, argument: str) -> None:
    workspace = controller.workspace
    wanted = _switch(argument, workspace.config.cache.background)
    remember(workspace.home, "background", wanted, ("cache",))
    cache = replace(workspace.config.cache, background=wanted)
    workspace.config = replace(workspace.config, cache=cache)
    controller.flash(f"Background work is {'on' if wanted else 'off'}.")
    controller.chat.prepare()


def counts(controller: ChatController, argument: str) -> None:
    workspace = controller.workspace
    wanted = _switch(argument, workspace.config.ui.counts)
    remember(workspace.home, "counts", wanted, ("ui",))
    workspace.config = replace(workspace.config, ui=replace(workspace.config.ui, counts=wanted))
    controller.flash(f"The counts under replies are {'shown' if wanted else 'hidden'}.")


def preset(controller: ChatController, argument: str) -> None:
    presets = controller.workspace.config.presets
    verb, _, name = argument.partition(" ")
    if argument in presets:
        change(
            controller,
            presets[argument].chosen(),
            lambda: controller.flash(f"Using preset {argument}."),
        )
    elif verb == "save" and name.strip():
        _save_preset(controller, name.strip())
    elif not presets or verb == "save":
        problem = "A preset needs a name." if verb == "save" else "There are no presets yet."
        raise KvchatError(problem, "/preset save NAME keeps this chat's settings as one.")
    elif argument:
        raise unknown_name(argument, presets, "preset")
    else:
        options = [(name, f"{name}: {describe_preset(each)}") for name, each in presets.items()]
        controller.choose("Presets", "", options, lambda chosen: preset(controller, chosen))


def _save_preset(controller: ChatController, name: str) -> None:
    workspace = controller.workspace
    chat = controller.conversation.chat
    chosen = set_by_user(chat.settings, chat.created_at, workspace.config).chosen()
    values = {key: value for key, value in chosen.items() if key not in LOCAL_SETTINGS}
    if not values:
        raise KvchatError("There is nothing to save.", "Use /system or /set first.")
    remember(workspace.home, name, values, ("presets",))
    presets = {**workspace.config.presets, name: ChatSettings(**values)}
    workspace.config = replace(workspace.config, presets=presets)
    controller.flash(f"Saved preset {name}.")


def _switch(argument: str, current: bool) -> bool:
    if argument.lower() not in ("", "on", "off"):
        raise KvchatError(f"{argument!r} is neither on nor off.", "With neither, it flips.")
    return argument.lower() == "on" if argument else not current
