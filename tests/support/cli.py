"""The `kvchat` command as a real process."""

import json
import signal
import subprocess
import sys

from tests.support.models import tiny_model

COMMAND = [sys.executable, "-m", "kvchat.tui"]
# A runner in the background ignores these signals, and its children would inherit that.
FOREGROUND = {
    "preexec_fn": lambda: [signal.signal(n, signal.SIG_DFL) for n in (signal.SIGINT, signal.SIGHUP)]
}


def start(*arguments, **options):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([*COMMAND, *map(str, arguments)], encoding="utf-8", **pipes | options)


def run(*arguments, status=0, input="", **options):
    command = [*COMMAND, *map(str, arguments)]
    result = subprocess.run(command, input=input, capture_output=True, encoding="utf-8", **options)
    assert "Traceback" not in result.stderr, result.stderr
    assert result.returncode == status, result.stderr
    return result


def run_json(*arguments, **options):
    return json.loads(run(*arguments, "--json", **options).stdout)


def tiny_flags(family="hybrid", max_tokens=12):
    return ["--model", tiny_model(family), "--max-tokens", max_tokens, "--ctx-size", 8192]
