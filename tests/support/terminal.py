"""A real terminal, by way of tmux. Pilot cannot show what bursts of keys and pastes do."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support import quick
from tests.support.engines import wait_until

KVCHAT = [sys.executable, "-m", "kvchat.tui"]
needs_tmux = pytest.mark.skipif(shutil.which("tmux") is None, reason="tmux is not installed")


class Terminal:
    """One tmux server, on a socket of its own, running one command."""

    def __init__(self, command, size=(80, 24), environment=None, cwd=None):
        quick.leave_out()
        # A socket's path must be short, which rules out pytest's folders on macOS.
        self._folder = Path(tempfile.mkdtemp(prefix="kvt"))
        self._environment = os.environ | {"LC_ALL": "C.UTF-8"} | (environment or {})
        settings = self._folder / "tmux.conf"
        settings.write_text("set -g status off\nset -s escape-time 0\nset -s set-clipboard on\n")
        # tmux sometimes misses its child's exit, so a shell notes the status.
        self._status = self._folder / "status"
        script = f'"$@"; echo $? > {shlex.quote(str(self._status))}; read -r line'
        self._tmux(
            *("-u", "-f", settings, "new-session", "-d", "-x", size[0], "-y", size[1]),
            *("-c", cwd or Path.cwd(), "sh", "-c", script, "sh", *command),
        )

    @property
    def process(self):
        return wait_until(psutil.Process(int(self._fact("pane_pid"))).children)[0]

    def __enter__(self):
        return self

    def __exit__(self, *failure):
        self.close()

    def close(self):
        """Close the terminal, as a user closes its window."""
        if self._folder.exists():
            self._tmux("kill-server")
            shutil.rmtree(self._folder)

    def press(self, *keys):
        """Keys by tmux's names, in one burst. Anything else is typed as it stands."""
        self._tmux("send-keys", "--", *keys)

    def type(self, text):
        self._tmux("send-keys", "-l", "--", text)

    def paste(self, text, marked=True):
        self._tmux("load-buffer", "-", stdin=text)
        self._tmux("paste-buffer", *["-p"] * marked, "-d")

    def resize(self, width, height):
        self._tmux("resize-window", "-x", width, "-y", height)

    def screen(self, colours=False, history=False):
        options = ["-e", "-N"] * colours + ["-S", "-"] * history
        return self._tmux("capture-pane", "-p", *options)

    def clipboard(self):
        return self._tmux("show-buffer")

    def title(self):
        return self._fact("pane_title")

    def wait_for(self, *texts):
        wait_until(lambda: all(text in self.screen() for text in texts), self.screen)
        return self.screen()

    def wait_for_exit(self):
        return int(wait_until(lambda: self._status.exists() and self._status.read_text()))

    def _fact(self, name):
        return self._tmux("display-message", "-p", f"#{{{name}}}").strip()

    def _tmux(self, *arguments, stdin=None):
        return subprocess.run(
            ["tmux", "-S", str(self._folder / "socket"), *map(str, arguments)],
            input=stdin,
            env=self._environment,
            capture_output=True,
            encoding="utf-8",
            check=True,
        ).stdout
