"""Runs a command that the user typed, and makes an attachment of what it prints."""

import atexit
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import IO

from kvchat.backend.units import format_bytes
from kvchat.sessions.attachments.files import MAX_ATTACHMENT_BYTES
from kvchat.sessions.attachments.material import Material
from kvchat.sessions.chat.records import Attachment
from kvchat.sessions.decoding import decode_text
from kvchat.sessions.errors import InputError

MAX_SECONDS = 600

_POLL_SECONDS = 0.02


def run_command(command: str, check: Callable[[], None]) -> Material:
    """Its stdout and stderr, and a status other than 0. Raises InputError.

    `check` is called while it runs, and ends it by raising.
    """
    name, deadline = f"$ {command}", time.monotonic() + MAX_SECONDS
    # A file, since a pipe would stay open for as long as anything left in the background lives.
    with tempfile.TemporaryFile() as output:
        # With no terminal of its own, it cannot draw over the app or wait for keys.
        with subprocess.Popen(
            command,
            shell=True,
            executable=os.environ.get("SHELL") or None if os.name == "posix" else None,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        ) as shell:
            # Quitting does not wait for the thread that runs this.
            kill = atexit.register(partial(_kill, shell))
            try:
                while shell.poll() is None:
                    time.sleep(_POLL_SECONDS)
                    check()
                    _check_size(name, output)
                    if time.monotonic() > deadline:
                        hint = "Run it in a terminal, and attach its output as a file."
                        raise InputError(f"{name} ran for over {MAX_SECONDS} s.", hint)
            except BaseException:
                kill()
                raise
            finally:
                atexit.unregister(kill)
        _check_size(name, output)
        output.seek(0)
        text, encoding, line_ends = decode_text(output.read(), f"The output of {command}")
    text = text.rstrip("\n") or "[no output]"
    text += f"\n[exit status {shell.returncode}]" if shell.returncode else ""
    return Material(name, (Attachment(name, text, encoding, line_ends=line_ends),))


def _check_size(name: str, output: IO[bytes]) -> None:
    if os.fstat(output.fileno()).st_size > MAX_ATTACHMENT_BYTES:
        limit = format_bytes(MAX_ATTACHMENT_BYTES)
        raise InputError(f"{name} printed more than {limit}.", "Pipe it through head or grep.")


def _kill(shell: "subprocess.Popen[bytes]") -> None:
    """End the shell and all that it started."""
    if sys.platform == "win32":
        subprocess.run(["taskkill", "/T", "/F", "/PID", str(shell.pid)], capture_output=True)
    else:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(shell.pid, signal.SIGKILL)
