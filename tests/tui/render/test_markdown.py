import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len

from kvchat.tui.render import markdown
from kvchat.tui.render.markdown import MarkdownStream, code_blocks, markdown_rows
from kvchat.tui.render.rows import plain

SAMPLE = """\
# Title

Use `Vec<T>` or List<int>, **not** <think> [this](https://example.org).

1. first item, long enough that it has to wrap
   - nested
2. second

> quoted

| Name | Size |
|---|---:|
| 日本 | 12 |
| b | 3,000 |

```python
def f():
    return "x"
```
"""
FRAGMENTS = [
    *("word ", "**bold** ", "`code`", "\n", "\n\n", "\r\n", "\t", "日本語。", "👩‍🔬", "שלום "),
    *("- ", "\n- item", "\n  - inner", "\n1. one", "\n2", ". two", "\n    indented", "\n> quote"),
    *("\n```\n", "\n~~~\n", "line\n" * 9, "\n# head", "\n---", "\n===", "\n| a | b |", "\n|-|-|"),
    *("\x1b[31m", "&#13;", "\u2028", "[a](b)", "x" * 50),
]
documents = st.lists(st.sampled_from(FRAGMENTS), max_size=25).map("".join)


def lines(rows):
    return [row.text.rstrip() for row in rows]


def test_a_document_looks_like_this():
    assert lines(markdown_rows(SAMPLE, 40)) == [
        "Title",
        "",
        "Use Vec<T> or List<int>, not <think>",
        "this (https://example.org).",
        "",
        "1. first item, long enough that it has",
        "   to wrap",
        "   ◦ nested",
        "2. second",
        "",
        "▎ quoted",
        "",
        "Name    Size",
        "────   ─────",
        "日本      12",
        "b      3,000",
        "",
        " python",
        " def f():",
        '     return "x"',
    ]


def test_code_is_highlighted():
    spans = [span for row in markdown_rows(SAMPLE, 40) for span in row.spans]
    assert ("def", "code keyword") in spans
    assert ('"x"', "code string") in spans


def test_a_table_too_wide_for_columns_keeps_every_value():
    table = "|" + "|".join(f"heading{n}" for n in range(8)) + "|\n" + "|-" * 8 + "|\n"
    table += "|" + "|".join(f"value{n}" for n in range(8)) + "|"
    assert lines(markdown_rows(table, 30)) == [f"heading{n}: value{n}" for n in range(8)]


@pytest.mark.parametrize("prefix", ["> ", "- "])
def test_text_survives_any_depth_of_nesting(prefix):
    assert "bottom" in "".join(lines(markdown_rows(prefix * 200 + "bottom", 120)))


def test_code_blocks_are_copied_as_written():
    assert code_blocks("a\n```c\n\tint x;\n```\n- b\n  ```\n  y\n  ```") == ["\tint x;", "y"]


@settings(max_examples=250)
@given(documents, st.integers(1, 12))
def test_streaming_draws_what_rendering_the_whole_would(text, step):
    stream = MarkdownStream(30)
    for end in range(0, len(text), step):
        stream.rows(text[:end])
    assert lines(stream.rows(text)) == lines(markdown_rows(text, 30))


@given(documents)
def test_rows_fit_and_hold_no_control_characters(text):
    for row in [*markdown_rows(text, 40), *plain(text, 40)]:
        assert cell_len(row.text) <= 40
        assert not re.search("[\x00-\x1f\x7f-\x9f]", row.text)


@given(st.text("ab 日本。é\n", max_size=80), st.integers(4, 20))
def test_wrapping_loses_nothing_but_outer_spaces(text, width):
    rejoined = "".join(row.text + row.joint for row in plain(text, width))[:-1]
    assert [line.strip() for line in rejoined.split("\n")] == [
        line.strip() for line in text.split("\n")
    ]


@pytest.mark.parametrize(
    "text",
    [
        "A paragraph of some words.\n\n" * 300,
        "".join(f"{n}. an item of some words\n" for n in range(300)),
        "```python\n" + "total = add(total, 1)\n" * 300,
    ],
    ids=["prose", "list", "fence"],
)
def test_a_stream_parses_only_its_tail(text, monkeypatch):
    parsed, parse = [], markdown._parse
    monkeypatch.setattr(markdown, "_parse", lambda tail: parsed.append(len(tail)) or parse(tail))
    stream = MarkdownStream(80)
    for end in range(0, len(text), 50):
        stream.rows(text[:end])
    assert max(parsed) < 400


def test_a_string_that_spans_many_lines_keeps_its_colour_while_streaming():
    text = '```python\n"""\n' + "import this\n" * 30 + '"""\nimport that\n'
    stream = MarkdownStream(40)
    for end in range(len(text)):
        stream.rows(text[:end])
    assert stream.rows(text) == markdown_rows(text, 40)
