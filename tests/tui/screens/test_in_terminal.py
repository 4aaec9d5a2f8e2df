"""The screens' control keys in a real terminal, which claims several of them by default."""

from tests.support.screens import HOSTILE, messages_from, stored
from tests.support.scripted import ScriptedServer
from tests.support.terminal import KVCHAT, Terminal, needs_tmux

CHAT = messages_from(f"""
    q1 -  you Pick a colour {HOSTILE}
    a1 q1 ai  Vermilion
    a2 q1 ai  Ultramarine
""")


@needs_tmux
def test_the_tree_takes_its_keys_and_hands_back_a_branch(workspace):
    chat_id = stored(workspace, CHAT, title="Colours")
    with ScriptedServer() as server, Terminal([*KVCHAT, "-c", "--url", server.url]) as terminal:
        terminal.wait_for("Ultramarine")
        steps = [
            (["C-t"], "3 messages"),
            (["C-s"], "Branch 1 of 2"),
            (["Escape"], "type to search"),
            (["C-y", "C-e", "Tab", "C-x"], "Deleted 1 message."),
            (["C-z"], "Brought back 1 message."),
            (["C-l"], "Label (empty for none)"),
            (["bext", "BSpace", "BSpace", "st", "Enter"], "Vermilion [best]"),
            (["C-f", "C-f"], "1 of 3 messages"),
            (["C-f", "verm", "Enter"], "‹ 1/2 ›"),
        ]
        for keys, text in steps:
            terminal.press(*keys)
            terminal.wait_for(text)
        assert terminal.title() != "title"
        terminal.press("C-q")
        assert terminal.wait_for_exit() == 0
    assert workspace.store.chat(chat_id).active_message_id == "a1"
