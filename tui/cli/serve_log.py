"""What the terminal of `kvchat serve` shows: a line for each request, above a live meter."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TextIO

from rich.console import Console
from rich.live import Live
from rich.text import Text

from kvchat.backend.events import (
    Delta,
    EngineReady,
    Event,
    Notice,
    Reading,
    Restored,
    SaveState,
    Status,
)
from kvchat.backend.serve.app import Finished
from kvchat.sessions.chat.records import Run
from kvchat.tui.cli.output import counts_line
from kvchat.tui.printable import one_line
from kvchat.tui.render.meter import BarStyle, MeterState, meter_rows

_REDRAW_SECONDS = 0.2


class RequestLog:
    """Hears the events of all requests, on their threads. Off a terminal it has no meter."""

    def __init__(self, file: TextIO | None = None) -> None:
        """The lines go to `file`, or else to stderr."""
        self._console = Console(file=file, stderr=True, highlight=False, soft_wrap=True)
        self._live: Live | None = None
        self._guard = threading.Lock()
        self._meter = MeterState()
        # The request that the meter follows, and all that are under way.
        self._shown = 0
        self._open: set[int] = set()
        self._drawn_at = 0.0
        self._has_said_unavailable = False

    @contextmanager
    def showing(self, about: EngineReady) -> Iterator[None]:
        self._meter = self._meter.after(about)
        if not sys.stderr.isatty():
            yield
            return
        # Redrawing only on events leaves the cores to the engine.
        live = Live(self._rows(), console=self._console, auto_refresh=False, transient=True)
        live.start(refresh=True)
        self._live = live
        try:
            yield
        finally:
            # A closed terminal must not prevent the last saves.
            with self._guard, suppress(OSError):
                self._live = None
                live.stop()

    def __call__(self, number: int, event: Event | Finished) -> None:
        with self._guard, suppress(OSError):
            if isinstance(event, Finished):
                self._open.discard(number)
                self._print(number, *_describe(event))
                if number == self._shown:
                    generated, speed = (
                        event.outcome.completion_tokens,
                        event.outcome.tokens_per_second,
                    )
                    self._meter = replace(
                        self._meter, activity=None, generated=generated, speed=speed
                    )
            elif isinstance(event, Notice):
                self._print(number, event.text, "yellow")
            elif isinstance(event, SaveState):
                # This may come after its request has finished.
                self._note_save(number, event)
            else:
                self._open.add(number)
                self._follow(number, event)
            is_due = time.monotonic() - self._drawn_at > _REDRAW_SECONDS
            if self._live and (is_due or not isinstance(event, Reading | Delta)):
                self._live.update(self._rows(), refresh=True)
                self._drawn_at = time.monotonic()

    def _note_save(self, number: int, save: SaveState) -> None:
        # A server that cannot save would otherwise say so after every request.
        is_news = save.state == "unavailable" and not self._has_said_unavailable
        if is_news or save.state == "unsaved":
            self._print(number, f"This turn's state was not saved: {save.reason}.", "yellow")
        if save.state in ("unavailable", "saved"):
            self._has_said_unavailable = save.state == "unavailable"

    def _follow(self, number: int, event: Event) -> None:
        if number != self._shown:
            is_at_work = isinstance(event, Restored | Reading | Delta)
            is_waiting = isinstance(self._meter.activity, Status | None)
            if self._shown in self._open and not (is_at_work and is_waiting):
                return
            self._shown, self._meter = number, MeterState(self._meter.context_size)
        self._meter = self._meter.after(event)

    def _print(self, number: int, text: str, style: str) -> None:
        lead = f"{time.strftime('%H:%M:%S')} #{number} "
        self._console.print(Text.assemble((lead, "dim"), (one_line(text), style)))

    def _rows(self) -> Text:
        from kvchat.tui.themes import style_for

        style = BarStyle(solid=False, shapes=self._console.no_color)
        lines = [Text()]
        for row in meter_rows(self._meter, self._console.width - 1, style):
            # The chat's advice for a full context does not apply to another program.
            spans = ((text.replace(" · /compact", ""), names) for text, names in row.spans)
            lines.append(Text.assemble(*((t, style_for("terminal", names)) for t, names in spans)))
        if (others := len(self._open) - 1) > 0:
            lines.append(Text(f" {others} more under way or waiting", "dim"))
        return Text("\n").join(lines)


def _describe(finished: Finished) -> tuple[str, str]:
    """The line and its style."""
    outcome, error = finished.outcome, finished.error
    if error and not finished.was_stopped:
        return f"{finished.kind[:80]} · {error.status} · {error.message}", "red"
    parts = [finished.kind]
    if outcome.counts.prompt_tokens is not None:
        run = Run(counts=outcome.counts, ttft_ms=outcome.ttft_ms)
        parts.append(counts_line(replace(run, tokens_per_second=outcome.tokens_per_second)))
    parts += [f"{outcome.completion_tokens:,} generated"] if outcome.completion_tokens else []
    parts += [f"calls {', '.join(call.name for call in outcome.calls)}"] if outcome.calls else []
    parts += ["side request, not saved"] if finished.is_side else []
    parts += ["cancelled"] if finished.was_stopped else []
    return " · ".join(parts), "yellow" if outcome.counts.miss_reason else ""
