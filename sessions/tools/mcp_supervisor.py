"""Runs an MCP server, and ends it when kvchat is gone, even if kvchat was killed.

A script, which leads its own process group. Its arguments are kvchat's pid, the most bytes that
one message may have, and the command. The server's output passes through here, because the SDK
would read a message of any size into kvchat's memory.
"""

import json
import os
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from typing import IO

TOO_LARGE = "kvchat: the message is too large"

_CHECK_SECONDS = 0.5
_LAST_REPLY_SECONDS = 1.5
_PIECE_BYTES = 65_536
# A reply has three keys, so its id stands before or after its result, beside "jsonrpc" at most.
_VERSION = rb'\s*"jsonrpc"\s*:\s*"2\.0"\s*'
_ID = rb'\s*"id"\s*:\s*(\d+)\s*'
_ID_AT_START = re.compile(
    rb"\s*\{(?:%s,)?%s,(?:%s,)?\s*\"(?:result|error)" % (_VERSION, _ID, _VERSION)
)
_ID_AT_END = re.compile(rb",%s(?:,%s)?\}\s*$" % (_ID, _VERSION))
_END_BYTES = 200


def too_large_reply(request_id: int | None) -> dict[str, object]:
    """The error that takes the place of a reply which is over the limit."""
    return {"jsonrpc": "2.0", "id": request_id, "error": {"code": -32603, "message": TOO_LARGE}}


def main(parent: int, max_bytes: int, command: list[str]) -> None:
    try:
        server = subprocess.Popen(command, stdout=subprocess.PIPE)
    except OSError as error:
        sys.exit(f"Cannot run {command[0]}: {error.strerror}")
    # The pipes must close when the server dies, so that kvchat notices at once.
    os.close(0)
    relay = threading.Thread(target=_relay, args=(server.stdout, max_bytes), daemon=True)
    relay.start()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    while server.poll() is None and os.getppid() == parent:
        with suppress(subprocess.TimeoutExpired):
            server.wait(_CHECK_SECONDS)
    if server.poll() is None:
        os.killpg(os.getpid(), signal.SIGTERM)
        time.sleep(_CHECK_SECONDS)
    else:
        # The server's last reply may still be on its way to kvchat.
        relay.join(_LAST_REPLY_SECONDS)
    # This also ends whatever the server started.
    os.killpg(os.getpid(), signal.SIGKILL)


def _relay(source: IO[bytes], max_bytes: int) -> None:
    """Copies messages to stdout, one on each line, and closes it when the server's output ends."""
    with suppress(BrokenPipeError), os.fdopen(1, "wb") as output:
        while line := source.readline(max_bytes + 1):
            if len(line) <= max_bytes or line.endswith(b"\n"):
                output.write(line)
            elif (request_id := _skip_message(line, source)) is not None:
                output.write(json.dumps(too_large_reply(request_id)).encode() + b"\n")
            else:
                print(f"kvchat: dropped a line of over {max_bytes:,} bytes", file=sys.stderr)
            output.flush()


def _skip_message(start: bytes, source: IO[bytes]) -> int | None:
    """Reads the rest of the line. Returns the id of the request that it answers, if any."""
    end = start[-_END_BYTES:]
    while not end.endswith(b"\n") and (piece := source.readline(_PIECE_BYTES)):
        end = (end + piece)[-_END_BYTES:]
    found = _ID_AT_START.match(start) or _ID_AT_END.search(end)
    return int(found[1]) if found else None


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
