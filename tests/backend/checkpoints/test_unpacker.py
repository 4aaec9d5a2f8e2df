"""States that are unpacked early never outlive their use, and never hold up a stop."""

import threading
import time

import pytest

from kvchat.backend.cancel import Cancel
from kvchat.backend.checkpoints.records import Checkpoint
from kvchat.backend.checkpoints.staging import Staging
from kvchat.backend.checkpoints.unpacker import Unpacker
from kvchat.backend.errors import Cancelled
from kvchat.backend.events import ignore
from kvchat.backend.waiting import cancellable

CHECKPOINT = Checkpoint(1, 10, 10, 100)


class SlowStore:
    def __init__(self, seconds):
        self.seconds, self.hurry = seconds, threading.Event()

    def fetch(self, checkpoint, destination, *options):
        self.hurry.wait(self.seconds)
        destination.write_bytes(b"state")


@pytest.fixture
def staging(tmp_path):
    return Staging(tmp_path / "staging", "test", own=True)


def test_two_turns_that_unpack_the_same_state_leave_no_file(staging):
    unpacker = Unpacker(SlowStore(0))
    in_chat, in_fork = unpacker.ahead(CHECKPOINT, staging), unpacker.ahead(CHECKPOINT, staging)
    in_chat.__enter__()
    with unpacker.unpacked(CHECKPOINT, staging) as (file, _):
        assert file.read_bytes() == b"state"
    with in_fork:
        in_chat.__exit__(None, None, None)
    unpacker.finish()
    assert list(staging.folder.iterdir()) == []


def test_the_wait_for_a_state_can_be_cancelled(staging):
    store, cancel, began = SlowStore(5), Cancel(), time.monotonic()
    unpacker = Unpacker(store)
    threading.Timer(0.05, cancel.stop).start()
    with (
        pytest.raises(Cancelled),
        cancellable(ignore, cancel),
        unpacker.ahead(CHECKPOINT, staging),
        unpacker.unpacked(CHECKPOINT, staging),
    ):
        pass
    assert time.monotonic() - began < store.seconds
    store.hurry.set()
    unpacker.finish()
    assert list(staging.folder.iterdir()) == []
