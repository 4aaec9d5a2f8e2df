"""The line of facts under a reply."""

from kvchat.backend.units import format_count, format_seconds
from kvchat.sessions.chat.records import Run
from kvchat.tui.printable import one_line
from kvchat.tui.render.rows import BLANK, Row, Span, clip, joined, plain, width_of
from kvchat.tui.wording import describe_speculation


def count_rows(run: Run, width: int, figures: bool = True) -> list[Row]:
    """Without `figures`, only the reason for a re-read. An imported reply has neither."""
    if run.ttft_ms is None and run.counts.prompt_tokens is None:
        return []
    parts = _facts(run, " to first token")
    if width_of(joined(parts)) > width >= width_of(joined(_facts(run, " wait"))):
        parts = _facts(run, " wait")
    rows = _packed(parts, width) if figures and parts else []
    if reason := run.counts.miss_reason:
        count = run.counts.reprocessed_tokens
        because = "reprocessed because" if figures else f"{format_count(count)} reprocessed because"
        lead = because if count else "cache:"
        rows += plain(f"{lead} {one_line(reason)}", width, "warning")
    return [row._replace(joint=None) for row in (BLANK, *rows)] if rows else []


def format_speed(tokens_per_second: float) -> str:
    return f"{tokens_per_second:,.{1 if tokens_per_second < 9.95 else 0}f} tok/s"


def _facts(run: Run, first_token: str) -> list[list[Span]]:
    counts = run.counts
    source = " from disk" if counts.cache_source == "disk" and counts.reused_tokens else ""
    named = [
        (counts.reused_tokens, f"reused{source}", "reused"),
        (counts.reprocessed_tokens, "reprocessed", "reprocessed"),
        (counts.new_tokens, "new", "new"),
    ]
    parts = [_count(count, name, style) for count, name, style in named if count is not None]
    if not parts and counts.prompt_tokens is not None:
        parts.append(_count(counts.prompt_tokens, "in the prompt", "muted"))
    if run.ttft_ms is not None:
        parts.append([(format_seconds(run.ttft_ms / 1000) + first_token, "muted")])
    if run.tokens_per_second:
        parts.append([(format_speed(run.tokens_per_second), "muted")])
    if speculation := describe_speculation(run):
        parts.append([(speculation, "muted")])
    return parts


def _count(count: int, name: str, style: str) -> list[Span]:
    return [(format_count(count), style if count else "muted"), (f" {name}", "muted")]


def _packed(parts: list[list[Span]], width: int) -> list[Row]:
    """Rows that break between facts, never inside one."""
    lines: list[list[list[Span]]] = [[]]
    for part in parts:
        if lines[-1] and width_of(joined([*lines[-1], part])) > width:
            lines.append([])
        lines[-1].append(part)
    return [Row(clip(joined(line), width)) for line in lines]
