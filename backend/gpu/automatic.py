"""Installing the GPU engine unasked, when kvchat is about to start on the CPU of a GPU machine."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from kvchat.backend.errors import EngineError, KvchatError
from kvchat.backend.events import Downloading, Event, Notice, Report, Status
from kvchat.backend.gpu import install
from kvchat.backend.gpu.installed import engines_folder
from kvchat.backend.home import Home, write_private
from kvchat.backend.units import format_bytes

# While this variable is set to anything, kvchat installs an engine only when it is told to.
NO_INSTALL_VARIABLE = "KVCHAT_NO_GPU_INSTALL"
_COMMAND = "`kvchat engine install`"
_HOW_TO_REFUSE = "To keep to the CPU, set engine.gpu_layers = 0."


def set_up_gpu(home: Home, has_checkpoints: Callable[[], bool], report: Report) -> None:
    """Install the engine if a GPU needs one. A failure is a notice, and leaves the CPU in use."""
    if os.environ.get(NO_INSTALL_VARIABLE) or is_declined(home):
        return
    if (gpu := install.gpu_without_engine(home)) is None:
        return
    if has_checkpoints():
        report(
            Notice(
                f"Your {gpu.name} is not in use. Run {_COMMAND} to use it. Each chat is then read "
                "again, once, because the GPU engine cannot use the checkpoints saved so far. "
                f"{_HOW_TO_REFUSE}"
            )
        )
        return
    try:
        install.install_engine(home, report=_announcing_downloads(gpu.name, report))
    except EngineError as error:
        decline(home)
        report(
            Notice(
                f"The {gpu.name} could not be set up, so kvchat goes on with the CPU. "
                f"{error.problem} To try again, run {_COMMAND}."
            )
        )


def decline(home: Home) -> None:
    """Remember a refusal or a failed install, so that kvchat does not bring the GPU up again."""
    with suppress(OSError, KvchatError):
        write_private(_declined_file(home), b"")


def is_declined(home: Home) -> bool:
    return _declined_file(home).exists()


def _declined_file(home: Home) -> Path:
    return engines_folder(home) / "declined"


def _announcing_downloads(card: str, report: Report) -> Report:
    """Name the card and the size in a notice, which stays after the progress has gone."""
    announced: set[str] = set()

    def listen(event: Event) -> None:
        if isinstance(event, Downloading) and event.total:
            if event.text not in announced:
                announced.add(event.text)
                size = format_bytes(event.total)
                report(Notice(f"Setting up your {card}: {event.text}, {size}. {_HOW_TO_REFUSE}"))
            # As a download, it would be named to scripts a second time.
            event = Status(event.text, event.done, event.total)
        report(event)

    return listen
