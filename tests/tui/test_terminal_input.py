import pytest
from hypothesis import given
from hypothesis import strategies as st
from textual.events import Key, Paste

from kvchat.tui import terminal_input
from kvchat.tui.terminal_input import InputParser, install_parser

LOG = "\x1b[31merror\x1b[0m\rsecond line that is longer than any escape sequence\r\x1b\x1b[2"


@pytest.mark.parametrize("size", [1, 2, 3, 5, 7, 4096])
def test_a_paste_with_escapes_arrives_whole_however_it_is_read(size):
    data = f"a\x1b[200~{LOG}\x1b[201~b\x1b[200~again\x1b[201~\r"
    parser = InputParser()
    events = [e for i in range(0, len(data), size) for e in parser.feed(data[i : i + size])]
    assert [type(event) for event in events] == [Key, Paste, Key, Paste, Key]
    assert [event.text for event in events[1::2]] == [LOG, "again"]
    assert [event.key for event in events[::2]] == ["a", "b", "enter"]


def read(*reads):
    """Each key as (name, character) and each paste as its text, once the input has paused."""
    install_parser()
    parser = InputParser()
    events = [event for data in reads for event in parser.feed(data)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(terminal_input, "_PASTE_GAP_SECONDS", -1)
        events += parser.tick()
    return [e.text if isinstance(e, Paste) else (e.key, e.character) for e in events]


@pytest.mark.parametrize("text", ["今天天气好", "あ" * 200, "👩‍🔬　ok", "é", "да"])
@pytest.mark.parametrize("key", [0, 32])
def test_an_input_method_types_its_text_however_it_is_read(text, key):
    code = f"\x1b[{key};;{':'.join(str(ord(each)) for each in text)}u"
    for reads in ([code], code):
        assert "".join(character for _, character in read(*reads)) == text


@pytest.mark.parametrize(
    ("code", "key"),
    [
        ("\x1b[1089;5u", ("ctrl+c", None)),
        ("\x1b[1089::99;5u", ("ctrl+c", None)),
        ("\x1b[1089;133u", ("ctrl+c", None)),
        ("\x1b[968;5u", ("ctrl+c", None)),
        ("\x1b[3649::99;5u", ("ctrl+c", None)),
        ("\x1b[1077:1045:116;6u", ("ctrl+shift+t", None)),
        # On Dvorak, the letter counts and not where it is.
        ("\x1b[99::105;5u", ("ctrl+c", None)),
        ("\x1b[97:65;2;65u", ("A", "A")),
        ("\x1b[1089::99;;1089u", ("c", "с")),
        ("П", ("G", "П")),
        ("\x1b[13;2u", ("shift+enter", None)),
        ("\x1b[13u", ("enter", "\r")),
        ("\x1b[1;5:1A", ("ctrl+up", None)),
        ("\x1b[A", ("up", None)),
        ("\x1b[5~", ("pageup", None)),
    ],
)
def test_a_key_is_the_same_on_any_layout(code, key):
    assert read(code) == [key]


@given(st.lists(st.sampled_from([":", ";", "0", "1", "5", "99", "1089", "55357", "9" * 9])))
def test_no_key_code_crashes_the_parser(parts):
    assert read(f"\x1b[{''.join(parts)}u", "\x1b[A")[-1] == ("up", None)


@pytest.mark.parametrize(
    "reads",
    [
        ["one\rtwo\rthree"],
        ["one\r\ntwo\r\n"],
        ["one\rtw", "o\r", "three\r"],
        ["\r!touch x\r"],
        ["if x:\n\ty"],
        ["\x1b[31mred\x1b[0m\rnext"],
    ],
)
def test_lines_that_come_at_once_are_a_paste(reads):
    assert read(*reads) == ["".join(reads)]


@pytest.mark.parametrize("reads", [["hi\r"], ["a\nb\r"], ["a\r", "b\r"], ["a\rb", "\r"], ["a\r\r"]])
def test_enter_after_fast_typing_or_a_paste_is_still_enter(reads):
    assert read(*reads)[-1] == ("enter", "\r")
