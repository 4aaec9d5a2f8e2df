"""The meter: one bar over the context window, and the same facts in words."""

from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

from kvchat.backend.events import (
    Background,
    Counts,
    Delta,
    EngineReady,
    Reading,
    Restored,
    SaveState,
    Status,
)
from kvchat.backend.units import format_bytes, format_count, format_seconds
from kvchat.sessions.chat.events import MessageFinished
from kvchat.tui.printable import one_line
from kvchat.tui.render.counts import format_speed
from kvchat.tui.render.progress import describe_restore
from kvchat.tui.render.rows import Row, Span, clip, joined, spread, width_of

NEARLY_FULL, FULL = 0.8, 0.95
# Seconds without a word from the engine after which the meter says that it waits. Progress in
# reading comes only after each batch, so that gets longer.
_SILENCE_SECONDS, _READING_SILENCE_SECONDS = 2.0, 30.0
# Saving a turn first reads the few tokens that end it. Up to this many are not called warming.
_TURN_END_TOKENS = 64
_SHORTEST_BAR = 8
_EIGHTHS = " ▏▎▍▌▋▊▉"
# Without colour, each kind of token needs a shape of its own.
_SHAPES = {"reused": "█", "reprocessed": "▚", "new": "▓", "generated": "▒", "muted": "▓"}
_SAVE_STATES = {
    "saved": ("● saved", "success"),
    "saving": ("◐ saving", "muted"),
    "unsaved": ("○ unsaved", "warning"),
    "unavailable": ("○ no checkpoints", "muted"),
}


@dataclass(frozen=True, slots=True)
class MeterState:
    """What the meter shows for one chat. `after` gives the state that follows an event."""

    context_size: int | None = None
    # The latest turn, once one has run in this window.
    counts: Counts | None = None
    generated: int | None = None
    speed: float | None = None
    activity: Status | Reading | Background | Delta | None = None
    save: SaveState | None = None
    # From the length of the text, for when the engine gives no count.
    estimate: int | None = None
    restored: Restored | None = None
    # How long the user has waited since the engine last sent anything.
    silent_seconds: float = 0.0

    def after(self, event: object) -> "MeterState":
        match event:
            case EngineReady():
                waiting = None if isinstance(self.activity, Status) else self.activity
                return replace(self, context_size=event.largest_context, activity=waiting)
            case Status() | Background():
                return replace(self, activity=event)
            case Restored():
                return replace(self, restored=event)
            case Reading():
                fresh = MeterState(self.context_size, event.counts, activity=event)
                return replace(fresh, estimate=self.estimate, restored=self.restored)
            case Delta():
                generated, speed = event.generated or self.generated, event.tokens_per_second
                speed = speed or self.speed
                return replace(self, generated=generated, speed=speed, activity=event, save=None)
            case MessageFinished(message) if message.role == "summary":
                return MeterState(self.context_size)
            case MessageFinished(message) if run := message.run:
                generated, speed = run.completion_tokens, run.tokens_per_second
                finished = MeterState(self.context_size, run.counts, generated, speed)
                return replace(finished, estimate=self.estimate, restored=self.restored)
            case SaveState():
                done = None if isinstance(self.activity, Background) else self.activity
                return replace(self, save=event, activity=done)
        return self

    @property
    def used(self) -> int | None:
        """Tokens of the context that the chat takes."""
        if isinstance(self.activity, Background):
            return self.activity.total
        if self.save and self.save.tokens:
            return self.save.tokens
        if self.counts and self.counts.prompt_tokens is not None:
            return self.counts.prompt_tokens + (self.generated or 0)
        return None

    @property
    def filled(self) -> int:
        """`used`, or failing that the estimate."""
        return self.used or self.estimate or 0

    @property
    def is_engine_silent(self) -> bool:
        """Whether the engine has sent nothing for longer than its own pace explains."""
        patience = _SILENCE_SECONDS
        if isinstance(self.activity, Reading):
            left = self.activity.seconds_left
            expected = _READING_SILENCE_SECONDS if left is None else patience + 2 * left
            patience = min(expected, _READING_SILENCE_SECONDS)
        elif isinstance(self.activity, Delta) and self.speed:
            patience = max(patience, 3 / self.speed)
        return self.silent_seconds >= patience

    @property
    def is_ending_turn(self) -> bool:
        """Whether the background work is only the first step of saving the last reply."""
        work = self.activity
        if not isinstance(work, Background) or self.counts is None:
            return False
        is_short = work.total - work.position <= _TURN_END_TOKENS or (work.seconds_left or 1) < 1
        return work.activity == "restoring" or (work.activity == "warming" and is_short)


class BarStyle(NamedTuple):
    """`solid` needs a theme with colours of its own for the track; `shapes` needs no colour."""

    solid: bool = True
    shapes: bool = False

    def mark(self, kind: str) -> str:
        return _SHAPES[kind] if self.shapes else "■"


def meter_rows(meter: MeterState, width: int, style: BarStyle) -> list[Row]:
    room = width - 2
    status = meter.activity
    if isinstance(status, Status) and status.done is not None and status.total:
        label = [(f"{format_bytes(status.done)} of {format_bytes(status.total)}", "muted")]
        parts, position, whole = [("new", status.done)], status.done, status.total
    else:
        label = _usage(meter)
        if remark := clip(_remark(meter), room - width_of(label) - _SHORTEST_BAR - 5):
            label = joined([remark, label] if label else [remark])
        # The bar is a share of the context, so it stays empty while that is unknown.
        parts = _parts(meter) if meter.context_size else []
        position = filled = sum(count for _, count in parts)
        if isinstance(status, Reading | Background) and not meter.is_ending_turn:
            position = status.position
        whole = max(meter.context_size or 0, filled, 1)
    bar = _bar(parts, position, whole, max(room - max(width_of(label), 9) - 2, 4), style)
    rows = (spread(bar, label, room), _words(meter, room, style))
    return [Row(((" ", ""), *spans)) for spans in rows]


def short_count(count: int) -> str:
    """A context of 32,768 is known as 32k, so round powers of two go by 1,024."""
    if count < 1000:
        return str(count)
    if count % 1024 == 0:
        return f"{count // 1024}k"
    return f"{count / 1000:.{1 if count < 9950 else 0}f}k"


def _parts(meter: MeterState) -> list[tuple[str, int]]:
    """The tokens in the context, in order, by kind."""
    if (counts := meter.counts) is None:
        return [("reused" if meter.used else "muted", meter.filled)]
    known = [
        ("reused", counts.reused_tokens or 0),
        ("reprocessed", counts.reprocessed_tokens or 0),
        ("new", counts.new_tokens or 0),
    ]
    unknown = max((counts.prompt_tokens or 0) - sum(count for _, count in known), 0)
    parts = [*known, ("muted", unknown), ("generated", meter.generated or 0)]
    if isinstance(work := meter.activity, Background) and work.activity == "reading ahead":
        parts.append(("new", work.total - sum(count for _, count in parts)))
    return parts


def _bar(
    parts: list[tuple[str, int]], position: int, whole: int, width: int, style: BarStyle
) -> list[Span]:
    """Every kind that has any tokens gets a cell. Those past `position` are yet to be read."""
    parts = [(kind, count) for kind, count in parts if count > 0]
    sizes = [max(round(count / whole * width), 1) for _, count in parts]
    while sum(sizes) > width:
        sizes[sizes.index(max(sizes))] -= 1
    cells: list[Span] = []
    for (kind, count), size in zip(parts, sizes, strict=True):
        full, eighths = divmod(8 * size * min(max(position, 0), count) // count, 8)
        position -= count
        cells += [(_SHAPES[kind] if style.shapes else "█", f"{kind} on-{kind}")] * full
        if style.solid and eighths:
            cells.append((_EIGHTHS[eighths], f"{kind} on-pending"))
            full += 1
        cells += [("░", "faint on-pending" if style.solid else kind)] * (size - full)
    cells += [("·", "track" if style.solid else "faint")] * (width - len(cells))
    return [(text * len(list(run)), names) for (text, names), run in groupby(cells)]


def _usage(meter: MeterState) -> list[Span]:
    used = ("~" if meter.estimate and not meter.used else "") + short_count(meter.filled)
    if not (size := meter.context_size):
        return [(f"{used} tokens", "muted")] if meter.filled else []
    share, figures = meter.filled / size, f"{used}/{short_count(size)}"
    if share < NEARLY_FULL:
        return [(figures, "muted")]
    fullness = f"{share:.0%} full" if share <= 1 else "over the context"
    return [(f"{figures} · {fullness} · /compact", "warning" if share < FULL else "bold error")]


def _remark(meter: MeterState) -> list[Span]:
    """What there is to say while the turn's counts take the line of words."""
    if meter.counts is None or (meter.activity and not meter.is_ending_turn):
        return []
    if meter.save and meter.save.state == "unsaved" and meter.save.reason:
        return [(one_line(meter.save.reason), "muted")]
    if meter.restored and meter.counts.cache_source == "disk":
        return [(describe_restore(meter.restored), "muted")]
    return []


def _words(meter: MeterState, width: int, style: BarStyle) -> tuple[Span, ...]:
    if isinstance(status := meter.activity, Status):
        share = f" {status.done / status.total:.0%}" if status.done and status.total else ""
        return spread([("◌ ", "primary"), (one_line(status.text) + share, "")], [], width)
    if meter.is_engine_silent:
        waited = format_seconds(meter.silent_seconds).replace(".0 ", " ")
        return spread([(f"◌ waiting for the engine, silent for {waited}", "warning")], [], width)
    state = _state(meter)
    if isinstance(work := meter.activity, Background) and meter.counts is None:
        progress = f" in the background · {work.position:,} of {work.total:,} tokens"
        return spread([("◌ ", "reused"), (work.activity + progress, "muted")], state, width)
    legend = _legend(meter, style)
    if meter.speed and (meter.activity is None or meter.is_ending_turn):
        with_speed = [(f"{format_speed(meter.speed)}  ", "muted"), *state]
        state = with_speed if width_of([*legend, *with_speed]) + 2 <= width else state
    if width_of([*legend, *state]) + 2 > width:
        legend = _legend(meter, None)
    return spread(legend, state, width)


def _legend(meter: MeterState, style: BarStyle | None) -> list[Span]:
    """Without a `style` there is no room for swatches, and the names take the colours."""
    if (counts := meter.counts) is None:
        if meter.save and meter.save.reason:
            return [(one_line(meter.save.reason), "muted")]
        if meter.restored:
            mark = [(f"{style.mark('reused')} ", "reused")] if style else []
            return [*mark, (describe_restore(meter.restored), "muted")]
        if not meter.used or style is None:
            return []
        read = meter.save is not None and meter.save.state != "unavailable"
        words = f"{meter.used:,} tokens {'already read' if read else 'in the context'}"
        return [(f"{style.mark('reused')} ", "reused"), (words, "muted")]
    named = [
        ("reused", counts.reused_tokens),
        ("reprocessed", counts.reprocessed_tokens),
        ("new", counts.new_tokens),
        *([("generated", meter.generated)] if meter.generated else []),
    ]
    parts = []
    for kind, count in named:
        if count is None:
            continue
        name = [(f"{style.mark(kind)} ", kind), (kind, "muted")] if style else [(kind, kind)]
        parts.append([*name, (f" {format_count(count)}", "" if count else "muted")])
    return joined(parts, ("  ", ""))


def _state(meter: MeterState) -> list[Span]:
    match meter.activity:
        case Reading(counts, position, seconds):
            reused = counts.reused_tokens or 0
            to_read = (counts.prompt_tokens or 0) - reused
            share = f" {min(max(position - reused, 0) / to_read, 1):.0%}" if to_read > 0 else ""
            left = f" · {format_seconds(seconds)} left" if seconds else ""
            return [(f"reading{share}{left}", "primary")]
        case Background() if meter.is_ending_turn:
            return [_SAVE_STATES["saving"]]
        case Background(activity, seconds_left=seconds):
            facts = [f"◌ {activity}"] if meter.counts else []
            facts += [f"{format_seconds(seconds)} left"] if seconds else []
            return [(" · ".join(facts), "muted")]
        case Delta():
            return [(format_speed(meter.speed) if meter.speed else "writing", "generated")]
    if meter.save is None:
        return []
    # A server that cannot save gives no length. A length means that the chat has outgrown it.
    if meter.save.state == "unavailable" and meter.save.tokens:
        return [("○ too long", "warning")]
    return [_SAVE_STATES[meter.save.state]]
