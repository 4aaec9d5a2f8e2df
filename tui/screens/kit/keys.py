"""Every key of the screens that open over the chat, declared apart from them.

Help, the docs and the check of `[keys]` read this without loading any screen. Letters go to the
search, so actions use control keys: only those that tmux and macOS Terminal pass on.
"""

from textual.binding import Binding

from kvchat.tui.screens.kit.bindings import bind

CLOSE = bind("escape,ctrl+c", "close", "screen.close", "Clear the search, or close", "close")
CHOOSE = bind("enter", "choose", "list.choose", "Choose the selected row", "choose")
MOVES = [
    bind("up", "move('up')", "list.up", "Move up", "move"),
    bind("down", "move('down')", "list.down", "Move down", "move"),
    bind("pageup", "move('page_up')", "list.page_up", "Move up a page"),
    bind("pagedown", "move('page_down')", "list.page_down", "Move down a page"),
    bind("home", "move('first')", "list.first", "Go to the top"),
    bind("end", "move('last')", "list.last", "Go to the end"),
]
PREVIEW = [
    bind("ctrl+y,shift+up", "preview(-1)", "preview.up", "Scroll the preview up"),
    bind("ctrl+e,shift+down", "preview(1)", "preview.down", "Scroll the preview down"),
]
TREE = [
    bind("enter", "choose", "tree.choose", "Edit your message, or go on from any other", "go"),
    bind("left", "fold", "tree.fold", "Fold the branch; on the trunk, all side branches", "fold"),
    bind("right", "unfold", "tree.unfold", "Unfold the branch, or all inside it", "fold"),
    bind("tab", "jump(1)", "tree.next_fork", "Jump to the next branch", "jump"),
    bind("shift+tab", "jump(-1)", "tree.previous_fork", "Jump to the previous branch"),
    bind("ctrl+s", "compare", "tree.compare", "Show sibling branches side by side", "side by side"),
    bind("ctrl+f", "filter", "tree.filter", "Show all, your or labelled messages", "filter"),
    bind("ctrl+l", "label", "tree.label", "Label the message", "label"),
    bind("ctrl+n", "fork", "tree.fork", "Fork into a new chat", "new chat"),
    bind("ctrl+x", "delete", "tree.delete", "Delete the message and all below it", "delete"),
    bind("ctrl+z", "undo", "tree.undo", "Bring back the deleted branch", "undo"),
]
COMPARE = [
    bind("left", "side(0)", "compare.left", "Select the left branch", "side"),
    bind("right", "side(1)", "compare.right", "Select the right branch", "side"),
    bind("tab", "cycle(1)", "compare.next", "Show the next sibling on that side", "next"),
    bind("shift+tab", "cycle(-1)", "compare.previous", "Show the previous one there", "previous"),
    bind("enter", "choose", "compare.choose", "Go on from the end of that branch", "use this one"),
]
CHATS = [
    bind("tab", "next_source", "chats.source", "Show only the next source's chats", "source"),
    bind("ctrl+r", "rename", "chats.rename", "Rename the chat", "rename"),
    bind("ctrl+t", "pin", "chats.pin", "Pin the chat to the top, or unpin it", "pin"),
    bind("ctrl+x", "delete", "chats.delete", "Delete the chat", "delete"),
    bind("ctrl+z", "undo", "chats.undo", "Bring back the deleted chat", "undo"),
]
MODELS = [bind("tab", "complete", "models.complete", "Complete a typed path")]
TOOLS = [
    bind("space", "toggle_set", "tools.toggle", "Turn the set on or off", "on/off"),
    bind("enter", "choose", "tools.choose", "Give the chat the ticked sets", "apply"),
]
OVERSIZE = [
    bind("space", "toggle_row", "files.toggle", "Take the file or folder off, or back", "on/off"),
    bind("ctrl+a", "toggle_all", "files.toggle_all", "Take all off, or back", "all"),
    bind("ctrl+f", "fit", "files.fit", "Take off the largest until the rest fit", "drop largest"),
    bind("enter", "choose", "files.choose", "Send the message with the ticked files", "send"),
]
STATS = [bind("tab", "next_miss", "stats.next_miss", "Jump to a turn that re-read", "next re-read")]
CACHE = [bind("ctrl+x", "clear", "cache.clear", "Delete every checkpoint", "clear the cache")]
TEXT = [
    bind("enter", "save", "text.save", "Save the text", "save"),
    bind("ctrl+j,shift+enter", "newline", "text.newline", "Break the line", "new line"),
]


def screen_bindings() -> list[tuple[str, Binding]]:
    """Each binding once, with the title of the screen that has it."""
    screens = {
        "Lists": [*MOVES, CHOOSE, *PREVIEW, CLOSE],
        "/tree": TREE,
        "Side by side": COMPARE,
        "/resume": CHATS,
        "/model": MODELS,
        "/tools": TOOLS,
        "Files that do not fit": OVERSIZE,
        "/stats": STATS,
        "/cache": CACHE,
        "Text boxes": TEXT,
    }
    return [(title, binding) for title, bindings in screens.items() for binding in bindings]
