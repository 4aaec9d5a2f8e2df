import pytest
from textual.events import Key, Paste

from kvchat.tui.terminal_input import WholePasteParser

LOG = "\x1b[31merror\x1b[0m\rsecond line that is longer than any escape sequence\r\x1b\x1b[2"


@pytest.mark.parametrize("size", [1, 2, 3, 5, 7, 4096])
def test_a_paste_with_escapes_arrives_whole_however_it_is_read(size):
    data = f"a\x1b[200~{LOG}\x1b[201~b\x1b[200~again\x1b[201~\r"
    parser = WholePasteParser()
    events = [e for i in range(0, len(data), size) for e in parser.feed(data[i : i + size])]
    assert [type(event) for event in events] == [Key, Paste, Key, Paste, Key]
    assert [event.text for event in events[1::2]] == [LOG, "again"]
    assert [event.key for event in events[::2]] == ["a", "b", "enter"]
