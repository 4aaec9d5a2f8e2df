import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len

from kvchat.sessions.markup.code_blocks import find_code_blocks
from kvchat.tui.render import markdown
from kvchat.tui.render.markdown import MarkdownStream, markdown_rows
from kvchat.tui.render.rows import plain
from kvchat.tui.widgets.selection import Selection
from tests.support.markup import as_written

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
    *("$$", "\n$$\n", "\n\\[", "\\]", "$x^2$", "\n=", "*", "```" + "title " * 7, "\n+", "\n>"),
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


def shown(text, width=500):
    return "\n".join(lines(markdown_rows(text, width)))


@settings(max_examples=150)
@given(as_written)
def test_what_only_looks_like_markup_is_shown_as_written(text):
    assert shown(text) == text


@given(as_written.filter(lambda text: "\n" not in text))
def test_it_is_also_kept_among_real_markup(text):
    assert shown(f"- **Note:** {text} is *so*") == f"• Note: {text} is so"


@pytest.mark.parametrize(
    "text",
    [
        *("a\n=\nb", "a\n-\nb", ">= 5", ">>> x", "#", "*", "+ 30", "make \\\n  all", "[a]: b.c"),
        *("if x:\n    y", "int *a, char* b", "2 *3* 4", "$$ and $$", "$5 (US$)", "$$\nx\n=\n- b"),
        *(r"$\unknown{a*b*c}$", r"\(\frac{1}\)", r"$x^$", "$$\n\\underbrace{a}_b\n- c\n$$"),
    ],
)
def test_these_are_shown_as_written(text):
    assert shown(text) == text


def test_a_stream_shows_every_character_so_far():
    text = "So 2*3*4 and __init__ in C:\\a\\.b cost $5 or $6:\n\n$$\nf(x)\n=\na*b*c\n- d\n$"
    stream = MarkdownStream(80)
    for end in range(1, len(text) + 1):
        assert "".join(lines(stream.rows(text[:end]))).replace(" ", "") == "".join(
            text[:end].split()
        )


@pytest.mark.parametrize(
    ("text", "styled", "style"),
    [
        ("a **b c**: d", "b c", "bold"),
        ("(*b*)", "b", "italic"),
        ("_b_.", "b", "italic"),
        ("__b c__", "b c", "bold"),
        ("**2*3*4**", "2*3*4", "bold"),
        ("**GPU**s", "GPU", "bold"),
        ("这是**注意：**内容", "注意：", "bold"),
        ("~~b~~", "b", "strike"),
        ("**$x^2$**", "x²", "bold"),
        ("[b](docs/a.md)", "b", "link"),
        (r"snake\_case \*b\* \$5", "snake_case *b* $5", ""),
    ],
)
def test_ordinary_markup_is_rendered(text, styled, style):
    (row,) = markdown_rows(text, 80)
    assert (styled, style) in [(part, names.strip()) for part, names in row.spans]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"$a*b*c$, \(x_1\), $\{1,2\}\,dx$", "a*b*c, x₁, {1,2} dx"),
        (r"$\frac{-b\pm\sqrt{b^2-4ac}}{2a}$", "(-b ± √(b²-4ac))/(2a)"),
        (r"$\frac12 x + 2\frac{1}{2} = \frac{a}{b}^2$", "(1/2) x + 2(1/2) = (a/b)²"),
        (r"$\sqrt{2}x + e^{i\pi} + x_by + x_\text{max}$", "(√2)x + e^(iπ) + x_b y + xₘₐₓ"),
        (r"\( \sum_{i=1}^n \sin x_i \in \mathbb{R} \)", "∑ᵢ₌₁ⁿ sin xᵢ ∈ ℝ"),
        (r"$\frac{\partial f}{\partial x} = 5% + {1, 2}$", "∂f/∂x = 5% + {1, 2}"),
        ("It is\n$$\nf(x)\n=\na\n- b\n$$", "It is\n\n  f(x) = a - b"),
        (r"\[\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix}\]", "  ⎛ 1  2 ⎞\n  ⎝ 3  4 ⎠"),
        (r"so $\begin{bmatrix} 1 & 2 \\ 3 & 4 \end{bmatrix}$", "so [1, 2; 3, 4]"),
        ("\\begin{align}\nab &= c \\\\\n&= d\n\\end{align}", "  ab = c\n     = d"),
    ],
)
def test_maths_is_typeset(text, expected):
    assert shown(text) == expected


LATEX = [
    *(r"\frac", r"\sqrt", r"\text", r"\hat", r"\left", r"\binom", r"\mathrm", r"\not", r"\nope"),
    *(r"\begin{cases}", r"\end{cases}", r"\begin{array}", r"\end{array}", r"\\", r"\sin", "\\"),
    *"{}{}[]^_&% +",
    *("7", "7", "{7}", "{7+7}"),
]


@settings(max_examples=150)
@given(st.lists(st.sampled_from(LATEX), max_size=10).map("".join))
def test_a_formula_never_loses_a_number(latex):
    assert len(re.findall("[7⁷₇]", shown(f"$$x={latex} $$"))) == latex.count("7")


def test_a_row_with_too_many_pipes_keeps_them():
    table = "| a | b |\n|-|-|\n| `x|y` | $|z|$ |\n| 1 | 2 | 3 |"
    assert lines(markdown_rows(table, 40))[2:] == ["x|y   |z|", "1     2 | 3"]


@given(st.lists(st.lists(st.integers(1, 30), min_size=1, max_size=6), min_size=2, max_size=5))
def test_a_table_breaks_no_word(columns):
    cells = [" ".join("w" * length for length in column) for column in columns]
    table = f"|{'h|' * len(cells)}\n|{'-|' * len(cells)}\n|{'|'.join(cells)}|"
    text = shown(table, 75)
    assert sorted(re.findall("w+", text)) == sorted(" ".join(cells).split())
    assert max(map(len, text.split("\n"))) <= 75


def test_wrapped_code_is_marked_and_copies_as_written():
    code = "    total = first_value + second_value  + 日本語 * third\nnext"
    rows = markdown_rows(f"```\n{code}\n```", 24)
    assert [row.text[1] == "↪" for row in rows[1:]] == [False, True, True, False]
    placed = [((0, number), row) for number, row in enumerate(rows)]
    assert Selection(((0, 0), 0), (placed[-1][0], 24)).text(placed) == code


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
    blocks = find_code_blocks("a\n```c\n\tint x;\n```\n- b\n  ```\n  y\n  ```")
    assert [block.code for block in blocks] == ["\tint x;\n", "y\n"]


@pytest.mark.parametrize("end", ["```python", "```python\n", "```\n\n"])
def test_a_fence_at_which_the_reply_was_cut_off_is_no_code_block(end):
    blocks = find_code_blocks(f"```\n```\n```c\nint x;\n```\nUse it so:\n{end}")
    assert [block.code for block in blocks] == ["", "int x;\n"]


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
