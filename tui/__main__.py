"""The process's start and end. It imports nothing heavy, so that Ctrl+C is always handled."""

import os
import signal
import sys

_INTERRUPTED = 130


def main() -> None:
    # A closed terminal or a kill ends a reply as Ctrl+C does. Under nohup the signal stays ignored.
    endings = [getattr(signal, name, signal.SIGTERM) for name in ("SIGHUP", "SIGTERM", "SIGINT")]
    endings = [number for number in endings if signal.getsignal(number) != signal.SIG_IGN]
    try:
        for number in endings:
            signal.signal(number, signal.default_int_handler)
        _prepare_streams()
        from kvchat.tui.cli.main import run

        status = run()
    except KeyboardInterrupt:
        status = _INTERRUPTED
    # Python's own shutdown would answer an interrupt with a traceback.
    for number in endings:
        signal.signal(number, signal.SIG_DFL)
    sys.exit(status)


def _prepare_streams() -> None:
    for name in ("stdin", "stdout", "stderr"):
        if (stream := getattr(sys, name)) is None:
            setattr(sys, name, open(os.devnull, "r+"))  # noqa: PTH123, SIM115
        elif name != "stdin" and hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="replace")


if __name__ == "__main__":
    main()
