"""The keys of the chat screen. `[keys]` in config.toml remaps each by its id."""

from collections.abc import Mapping
from dataclasses import replace

from textual.binding import Binding, BindingType
from textual.keys import Keys, format_key

from kvchat.backend.errors import ConfigError
from kvchat.sessions.settings.validation import unknown_name
from kvchat.tui.screens.kit.bindings import bind, key_name
from kvchat.tui.screens.kit.keys import screen_bindings

_MODIFIERS = {"ctrl", "shift", "alt", "meta", "super", "hyper"}


def _with_priority(binding: Binding) -> Binding:
    """For keys that move the focus: those typed just after them must arrive at the new place."""
    return replace(binding, priority=True)


def _on_message(keys: str, command: str, description: str) -> Binding:
    return bind(keys, f"screen.command('{command}')", f"message.{command}", description)


_EDITOR = [
    bind("enter", "send", "editor.send", "Send, or queue while a reply streams"),
    bind("ctrl+j,shift+enter", "newline", "editor.newline", "Break the line"),
    bind("tab", "complete", "editor.complete", "Complete a command, its argument or an @path"),
    bind("up", "step(-1)", "editor.previous", "Up a line; from the first, an earlier message"),
    bind("down", "step(1)", "editor.next", "Down a line; from the last, a later message"),
    bind("ctrl+o", "unfold", "editor.unfold", "Unfold the pastes"),
    bind("ctrl+v", "screen.command('paste')", "editor.paste", "Attach the clipboard's image"),
    bind("ctrl+g", "screen.command('editor')", "editor.external", "Write in $EDITOR"),
]
_CHAT = [
    bind("escape", "back", "chat.stop", "Close the menu, stop the reply, or cancel an edit"),
    bind("ctrl+c", "interrupt", "chat.interrupt", "Stop the reply, clear the editor, or quit"),
    _with_priority(
        bind("shift+tab,ctrl+up", "browse", "chat.messages", "Move through the messages")
    ),
    bind("f4", "command('answer')", "chat.answer", "End the reasoning, and get the answer"),
    bind("pageup", "page(-1)", "chat.page_up", "Scroll up"),
    bind("pagedown", "page(1)", "chat.page_down", "Scroll down"),
    bind("ctrl+l,ctrl+end", "latest", "chat.latest", "Return to the end"),
    bind("ctrl+t", "command('tree')", "chat.tree", "Open the tree"),
    bind("ctrl+r", "command('resume')", "chat.resume", "Choose or search chats"),
    bind("ctrl+n", "command('new')", "chat.new", "Start a new chat"),
    bind("f8", "command('detach')", "chat.detach", "Take an attachment off the message"),
    bind("f9", "command('changes')", "chat.changes", "Leave changed files out of the message"),
    bind("ctrl+p", "app.command_palette", "chat.palette", "Open the command palette"),
    bind("ctrl+d", "command('quit')", "chat.leave", "Quit, if the editor is empty"),
    bind("f1", "command('help')", "chat.help", "List the commands and keys"),
]
_APP = [_with_priority(bind("ctrl+q", "quit", "chat.quit", "Quit"))]
_MESSAGES = [
    bind("up,k", "move(-1)", "message.previous", "Previous message"),
    bind("down,j", "move(1)", "message.next", "Next message"),
    bind("home,g", "first", "message.first", "First message"),
    bind("end,G", "last", "message.last", "Last message"),
    bind("left", "screen.sibling(-1)", "message.previous_sibling", "Previous sibling, in place"),
    bind("right", "screen.sibling(1)", "message.next_sibling", "Next sibling, in place"),
    bind("space,enter", "fold", "message.fold", "Unfold or fold reasoning and long text"),
    bind("s", "source", "message.source", "Show its source, or render it again"),
    _on_message("e", "edit", "Edit it, as a new branch"),
    _on_message("r", "retry", "Ask for another reply"),
    _on_message("m", "continue", "Continue a reply that was cut off"),
    _on_message("c", "copy", "Copy it"),
    bind("b", "screen.command('copy', 'code')", "message.copy_code", "Copy a code block"),
    _on_message("l", "label", "Label it"),
    _on_message("f", "fork", "Fork the chat up to it into a new one"),
    bind("slash", "screen.write('/')", "message.command", "Type a command"),
    bind("escape,tab,i", "screen.write", "message.leave", "Back to the editor"),
]

EDITOR_KEYS: list[BindingType] = [*_EDITOR]
CHAT_KEYS: list[BindingType] = [*_CHAT]
APP_KEYS: list[BindingType] = [*_APP]
MESSAGE_KEYS: list[BindingType] = [_with_priority(binding) for binding in _MESSAGES]


def key_sections() -> dict[str, list[Binding]]:
    """Every remappable key of the app, by where it works."""
    sections = {"Chat": [*_CHAT, *_APP], "Editor": [*_EDITOR], "Messages": [*_MESSAGES]}
    for title, binding in screen_bindings():
        sections.setdefault(title, []).append(binding)
    return sections


class Keymap:
    """The keys in force. Textual ignores a wrong id or key in silence, so both are checked here."""

    def __init__(self, remapped: Mapping[str, str]) -> None:
        bindings = (binding for section in key_sections().values() for binding in section)
        self._keys = {binding.id or "": binding.key for binding in bindings}
        self.remapped = {name: keys.replace(" ", "") for name, keys in remapped.items()}
        for name, keys in self.remapped.items():
            if name not in self._keys:
                raise unknown_name(name, self._keys, "key id")
            if not all(_is_key(key) for key in keys.split(",")):
                example = 'Write keys such as "ctrl+b", "f2" or "ctrl+b,f2".'
                raise ConfigError(f"{name} cannot be {keys!r}.", example)
        self._keys |= self.remapped

    def names(self, binding_id: str) -> list[str]:
        return [key_name(key) for key in self._keys[binding_id].split(",")]

    def name(self, binding_id: str) -> str:
        return self.names(binding_id)[0]


def _is_key(key: str) -> bool:
    *modifiers, last = key.split("+") if len(key) > 1 else [key]
    # Textual also calls punctuation by its Unicode name, such as `slash`.
    punctuation = len(sign := format_key(last)) == 1 and sign.isascii()
    named = len(last) == 1 or punctuation or last in {each.value for each in Keys}
    return named and set(modifiers) <= _MODIFIERS
