"""A chat may start from another chat's state, but never depends on that chat's survival."""

from kvchat.backend.engine.state import stop_engine
from kvchat.backend.events import Restored
from tests.support.chats import Session, assert_instant, exchanges, tiny


def test_a_chat_that_began_from_anothers_dense_state_outlives_that_chat(home, monkeypatch):
    # So that the long chat keeps no state at the short one's end.
    monkeypatch.setenv("KVCHAT_CACHE_MIN_STEP", "5000")
    with Session(home, tiny("dense")) as long:
        long.write(*exchanges(4))
        long.chat.prepare()
    stop_engine(home)
    with Session(home, tiny("dense")) as short:
        short.write(*exchanges(3))
        events = []
        short.chat.prepare(events.append)
        assert max(each.tokens for each in events if isinstance(each, Restored)) > 240
        short.workspace.delete_chat(long.chat.chat.id)
        short.restart()
        assert_instant(short.say(), "disk")
