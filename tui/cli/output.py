"""Results go to stdout; progress and notices go to stderr."""

import json
import re
import shutil
import sys
import threading
import time
from typing import Any, Self

import click

from kvchat.backend.events import Downloading, Notice, Status, Waiting
from kvchat.backend.units import format_bytes, format_seconds
from kvchat.sessions.chat.records import Run
from kvchat.tui.printable import one_line, printable
from kvchat.tui.render.progress import describe
from kvchat.tui.wording import describe_speculation

_REDRAW_SECONDS = 0.1
_LOG_SECONDS = 5.0
_LONG_WAIT_SECONDS = 3.0
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


def for_stdout(text: str) -> str:
    """A terminal is protected from control characters. A pipe gets the text's own characters."""
    # Half of a surrogate pair cannot be written as UTF-8.
    return printable(text) if sys.stdout.isatty() else _LONE_SURROGATE.sub("\ufffd", text)


def styled(text: str, **style: Any) -> str:
    """As `for_stdout`, and on a terminal in one of click's styles, such as `bold=True`."""
    text = for_stdout(text)
    return click.style(text, **style) if sys.stdout.isatty() else text


def write(text: str, end: str = "\n") -> None:
    """Print text that has been through `for_stdout` or `styled`."""
    # Without `color`, click would delete escape sequences from what goes to a pipe.
    click.echo(text + end, nl=False, color=True)


def say(text: str = "", end: str = "\n") -> None:
    write(for_stdout(text), end)


def note(text: str, dim: bool = False) -> None:
    click.secho(printable(text), err=True, dim=dim or None)


def confirmed(question: str) -> bool:
    """Ask before deleting. Scripts are not asked, and go ahead."""
    at_terminal = sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()
    return not at_terminal or click.confirm(question, err=True)


def print_table(rows: list[tuple[str, str]], width: int = 0) -> None:
    width = width or max(len(name) for name, _ in rows)
    for name, value in rows:
        say(f"{name.replace('_', ' '):{width}}  {value}")


def print_json(value: object) -> None:
    # Escaping all but ASCII also keeps control characters off the terminal.
    click.echo(json.dumps(value, indent=2))


def counts_line(run: Run) -> str:
    counts = run.counts
    source = " from disk" if counts.cache_source == "disk" else ""
    reason = f" ({counts.miss_reason})" if counts.miss_reason else ""
    named = [
        (counts.reused_tokens, f"reused{source}"),
        (counts.reprocessed_tokens, f"reprocessed{reason}"),
        (counts.new_tokens, "new"),
    ]
    parts = [f"{count:,} {name}" for count, name in named if count is not None]
    if not parts and counts.prompt_tokens is not None:
        parts.append(f"{counts.prompt_tokens:,} in the prompt")
    if counts.miss_reason and counts.reprocessed_tokens is None:
        parts.append(counts.miss_reason)
    if run.ttft_ms is not None:
        parts.append(f"{format_seconds(run.ttft_ms / 1000)} to first token")
    if run.tokens_per_second:
        parts.append(f"{run.tokens_per_second:,.1f} tok/s")
    if speculation := describe_speculation(run):
        parts.append(speculation)
    return " · ".join(parts)


class Progress:
    """A listener that redraws one line on a terminal, and logs now and then anywhere else."""

    def __init__(self) -> None:
        self._on_terminal = sys.stderr.isatty()
        self._drawn = False
        self._shown_at = 0.0 if self._on_terminal else time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.clear()

    def __call__(self, event: object) -> None:
        if isinstance(event, Notice):
            self.clear()
            note(event.text)
        elif line := describe(event):
            self._show(one_line(line), at_once=isinstance(event, Status) and event.done is None)

    def clear(self) -> None:
        if self._drawn:
            click.echo("\r\x1b[K", err=True, nl=False)
            self._drawn = False

    def _show(self, line: str, at_once: bool) -> None:
        waited = time.monotonic() - self._shown_at
        if self._on_terminal and (at_once or waited >= _REDRAW_SECONDS):
            width = shutil.get_terminal_size().columns - 1
            click.echo(f"\r\x1b[K{line[:width]}", err=True, nl=False)
            self._drawn = True
        elif not self._on_terminal and (at_once or waited >= _LOG_SECONDS):
            note(line)
        else:
            return
        self._shown_at = time.monotonic()


class QuietProgress(Progress):
    """For a command that scripts run often: off a terminal it logs no progress.

    It still says, once each, what would otherwise look like a hang: a download, or a long wait.
    """

    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()
        self._wait_timer: threading.Timer | None = None

    def __call__(self, event: object) -> None:
        if self._on_terminal or not describe(event):
            super().__call__(event)
            return
        self.clear()
        if isinstance(event, Waiting):
            self._wait_timer = threading.Timer(_LONG_WAIT_SECONDS, self._say_once, (event.text,))
            self._wait_timer.daemon = True
            self._wait_timer.start()
        elif isinstance(event, Downloading) and event.total:
            self._say_once(f"{event.text} ({format_bytes(event.total)})")

    def clear(self) -> None:
        super().clear()
        if self._wait_timer:
            self._wait_timer.cancel()

    def _say_once(self, line: str) -> None:
        if line not in self._said:
            self._said.add(line)
            note(one_line(line))
