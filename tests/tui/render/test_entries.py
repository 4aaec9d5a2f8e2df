from dataclasses import replace

from kvchat.backend.events import Counts
from kvchat.sessions.chat.records import Attachment, Message, Run, ToolCall
from kvchat.tui.render.entries import EntryRenderer, MessageEntry, with_calls_at_results
from kvchat.tui.widgets.selection import Selection
from kvchat.tui.widgets.viewport import Viewport


def drawn(role, text, unfolded=False, width=80, place=(1, 1), **fields):
    shown = MessageEntry(
        Message("id", None, role, text, **fields), *place, last=role == "assistant"
    )
    return [row.text.rstrip() for row in EntryRenderer(width).rows(shown, unfolded)][1:]


def test_a_user_message_is_plain_text_with_its_siblings_label_and_files():
    files = (Attachment("notes.txt", "a\n" * 12),)
    rows = drawn("user", "**[red]x**", width=40, place=(2, 3), label="good", attachments=files)
    assert rows == [
        " ┃ you  [good]                 ‹ 2/3 ›",
        " ┃ **[red]x**",
        " ┃ + notes.txt · 12 lines",
    ]


def test_a_reply_keeps_its_counts_and_the_reason_for_a_miss():
    counts = Counts(4138, 4000, 120, 18, "disk", "the system prompt was edited")
    run = Run(counts=counts, ttft_ms=310, tokens_per_second=41, drafted_tokens=8, accepted_tokens=6)
    assert drawn("assistant", "Yes.", run=run) == [
        "   Yes.",
        "",
        "   4,000 reused from disk · 120 reprocessed · 18 new · 0.3 s to first token",
        "   41 tok/s · 75% of drafts accepted",
        "   reprocessed because the system prompt was edited",
    ]


def test_counts_that_were_not_reported_are_left_out():
    assert drawn("assistant", "Yes.", run=Run(ttft_ms=50))[2] == "   50 ms to first token"


def test_reasoning_is_folded_with_its_time():
    fields = {"reasoning": "Let me see.", "run": Run(reasoning_ms=4200)}
    assert drawn("assistant", "Yes.", **fields) == ["   ▸ thought for 4.2 s", "   Yes."]
    assert drawn("assistant", "Yes.", unfolded=True, **fields)[1] == "   ┆ Let me see."


def test_an_interrupted_reply_offers_to_continue():
    assert "interrupted · /continue" in drawn("assistant", "Half", status="interrupted")[-1]


def test_tool_calls_show_and_huge_results_fold():
    calls = (ToolCall("1", "read", '{"path": "a"}'),)
    assert drawn("assistant", "", tool_calls=calls) == ["   ▸ read  path: a"]
    result = MessageEntry(Message("id", None, "tool", "line\n" * 50_000))
    rows = [row.text.strip() for row in EntryRenderer(80).rows(result)]
    assert rows == ["└ line", "line", "… 49,998 more lines"]
    assert drawn("tool", "a\nb\nc\nd", unfolded=True) == ["       b", "       c", "       d"]


def test_each_result_is_drawn_below_its_own_call_and_diffs_are_coloured():
    calls = (
        ToolCall("1", "diff", '{"paths": ["a", "b"]}'),
        ToolCall("2", "edit", '{"path": "a", "old_text": "x", "new_text": "y"}'),
        ToolCall("3", "wait", '{"unfinished'),
    )
    messages = [
        Message("a", None, "assistant", "", tool_calls=calls),
        Message("b", "a", "tool", "- a list\n@@ -1 +1 @@\n-old\n+new", tool_call_id="1"),
        Message("c", "b", "tool", "No such file.", tool_call_id="2", status="failed"),
    ]
    entries = with_calls_at_results([MessageEntry(each) for each in messages])
    rows = [row for entry in entries for row in EntryRenderer(80).rows(entry)]
    assert [row.text[3:] for row in rows] == [
        "",
        *("▸ diff  paths: a, b", "  └ - a list", "    @@ -1 +1 @@", "    -old", "    +new"),
        *("▸ edit  path: a", "  │ -x", "  │ +y", "  └ failed · No such file."),
        '▸ wait  {"unfinished',
    ]
    colours = {text: style.split()[0] for row in rows for text, style in row.spans if style}
    assert colours["-old"] == colours["-x"] == "error" != colours["- a list"]
    assert colours["+new"] == colours["+y"] == "success"


def test_a_diff_in_a_fence_without_a_language_is_coloured():
    reply = Message("a", None, "assistant", "```\n@@ -1 +9 @@\n" + "+new\n" * 9 + "```")
    renderer = EntryRenderer(80)
    for end in range(1, len(reply.text) + 1):
        rows = renderer.rows(MessageEntry(replace(reply, text=reply.text[:end]), streaming=True))
    assert sum(("+new", "code success") in row.spans for row in rows) == 9


def test_live_reasoning_fills_the_screen_and_keeps_the_question_in_view():
    thought = "\n".join(f"step {n}" for n in range(100))
    reply = Message("b", "a", "assistant", "", reasoning=thought, status="streaming")
    view = Viewport()
    question = MessageEntry(Message("a", None, "user", "Why?"))
    view.set_entries([question, MessageEntry(reply, streaming=True)])
    for height in (17, 43):
        view.resize(80, height)
        text = "\n".join(row.text for _, row in view.visible())
        assert "Why?" in text and text.endswith("step 99") and text.count("step") == height - 5


def viewport_of(*texts, role="assistant", width=40, height=10):
    view = Viewport()
    view.resize(width, height)
    view.set_entries(
        [MessageEntry(Message(str(n), None, role, text)) for n, text in enumerate(texts)]
    )
    return view


def test_only_the_messages_in_view_are_laid_out(monkeypatch):
    laid_out, rows = [], EntryRenderer.rows
    monkeypatch.setattr(
        EntryRenderer, "rows", lambda self, *args: laid_out.append(args[0].id) or rows(self, *args)
    )
    view = viewport_of(*[f"message {n}" for n in range(2000)])
    assert view.visible()[-1][1].text == "   message 1999"
    view.seek(0.5)
    assert "   message 1000" in [row.text for _, row in view.visible()]
    assert len(laid_out) < 20


def test_a_selection_has_no_borders_and_rejoins_wrapped_lines():
    sentence = "A sentence that is long enough to be wrapped onto a second row."
    code = "if x:\n    call_with_a_very_long_name(and_a_very_long_argument)"
    for role, text, expected in [
        ("user", sentence, sentence),
        ("assistant", f"> {sentence}\n\n```python\n{code}\n```", f"{sentence}\n\n{code}"),
        ("assistant", f"- {sentence}", f"• {sentence}"),
    ]:
        view = viewport_of(text, role=role, height=20)
        selection = Selection(((0, 0), 0), (view.visible()[-1][0], 39))
        assert selection.text(view.walk((0, 0))) == expected


def test_a_selection_counts_wide_characters_as_two_cells():
    view = viewport_of("日本語 text")
    assert Selection(((0, 1), 5), ((0, 1), 11)).text(view.walk((0, 1))) == "本語 te"
