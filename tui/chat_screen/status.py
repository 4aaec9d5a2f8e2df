"""What the rule above the editor and the tray below it say, for each state of the chat."""

from kvchat.sessions.chat.records import describe_attachments
from kvchat.sessions.store.wait_limit import DATABASE_IN_USE
from kvchat.tui.chat.controller import ChatController
from kvchat.tui.keys import Keymap
from kvchat.tui.printable import one_line
from kvchat.tui.render.rows import Span, clip

# For each state, the ids of its keys and what they do, the most useful first.
_HINTS = {
    "idle": [
        ("chat.help", "help"),
        ("chat.tree", "tree"),
        ("chat.resume", "chats"),
        ("chat.messages", "messages"),
        ("editor.newline", "new line"),
    ],
    "busy": [("chat.stop", "stop"), ("editor.send", "queue")],
    "reasoning": [("chat.stop", "stop"), ("chat.answer", "answer now"), ("editor.send", "queue")],
    "editing": [("editor.send", "branch"), ("chat.stop", "cancel"), ("editor.newline", "new line")],
    "menu": [
        ("editor.complete", "complete"),
        ("editor.previous editor.next", "move"),
        ("chat.stop", "close"),
    ],
    "messages": [
        ("message.leave", "back"),
        ("message.previous_sibling message.next_sibling", "sibling"),
        ("message.edit", "edit"),
        ("message.retry", "retry"),
        ("message.copy", "copy"),
        ("message.fold", "fold"),
        ("message.copy_code", "code"),
        ("message.source", "source"),
        ("message.label", "label"),
        ("message.fork", "fork"),
        ("message.continue", "continue"),
    ],
}
_PREVIEW_CHARACTERS = 300
_LONGEST_TITLE = 24


def hints(
    controller: ChatController | None, keymap: Keymap, in_messages: bool, in_menu: bool
) -> list[tuple[str, str]]:
    state = "idle"
    if in_messages or in_menu:
        state = "messages" if in_messages else "menu"
    elif controller and _is_reasoning(controller):
        state = "reasoning"
    elif controller and (controller.chat.busy or controller.chat.draft.editing):
        state = "busy" if controller.chat.busy else "editing"
    keys = _HINTS[state]
    if state in ("idle", "editing") and controller and controller.composer.has_attachments:
        keys = [*keys[:2], ("chat.detach", "detach"), *keys[2:]]
    return [("".join(map(keymap.name, ids.split())), meaning) for ids, meaning in keys]


def _is_reasoning(controller: ChatController) -> bool:
    reply = controller.chat.partial_reply and controller.chat.partial_reply.message()
    return bool(reply and reply.reasoning and not (reply.text or reply.tool_calls))


def notice(
    controller: ChatController | None, keymap: Keymap, flash: str, is_scrolled: bool
) -> list[Span]:
    """The most pressing thing to say."""
    if controller and controller.writes.is_waiting:
        return [(f"waiting for {DATABASE_IN_USE}", "warning")]
    if controller and controller.composer.shell_command is not None:
        return [("runs in your shell, and attaches the output", "warning")]
    if flash:
        return [(flash, "success")]
    if is_scrolled:
        return [(f"↓ {keymap.name('chat.latest')} to the end", "accent")]
    if controller and (editing := controller.chat.draft.editing):
        return [("editing your message" if editing.role == "user" else "editing a reply", "accent")]
    elsewhere = controller.busy_elsewhere() if controller else []
    if asking := next((chat for chat in elsewhere if chat.permission), None):
        title = clip([(one_line(asking.conversation.chat.title), "warning")], _LONGEST_TITLE)
        return [("a tool waits for permission in ", "warning"), *title]
    return [("replying elsewhere", "muted")] if elsewhere else []


def tray_lines(controller: ChatController) -> list[list[Span]]:
    chat = controller.chat
    kept = controller.composer.kept_attachments
    names = [describe_attachments(kept)] if len(kept) > 2 else [each.name for each in kept]
    return [
        *(queued_line(each.draft.shown) for each in chat.queue),
        *controller.composer.changed_files_lines(controller.keymap.name("chat.changes")),
        *([(f"+ {one_line(name)}", "primary"), (" · as first sent", "muted")] for name in names),
        *controller.composer.tray_lines(),
    ]


def queued_line(shown: str) -> list[Span]:
    return [("queued ", "accent"), (one_line(shown[:_PREVIEW_CHARACTERS]), "muted")]
