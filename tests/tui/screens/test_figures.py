"""/stats, /cache, /replay and the costs in /tree. The last three run the real engine."""

import pytest

from kvchat.backend.events import Counts, ignore
from kvchat.sessions.chat.records import Message, Run
from kvchat.sessions.settings.chat_settings import ChatSettings
from kvchat.tui.screens.cache import CacheScreen
from kvchat.tui.screens.replay import ReplayScreen
from kvchat.tui.screens.stats import StatsScreen
from kvchat.tui.screens.tree import TreeScreen
from tests.support.models import tiny_model
from tests.support.screens import HOSTILE, OPEN, assert_harmless, messages_from, showing, stored

LIVE = Run(counts=Counts(120, 100, 0, 20, "memory"), ttft_ms=200, completion_tokens=7)
MISS = Run(counts=Counts(420, 0, 400, 20, "none", HOSTILE), ttft_ms=9000)


def chat_with(workspace, runs):
    messages = []
    for number, run in enumerate(runs):
        messages += [
            Message(f"q{number}", f"a{number - 1}" if number else None, "user", f"Ask {number}"),
            Message(f"a{number}", f"q{number}", "assistant", "Answer", run=run),
        ]
    return workspace.open_chat(stored(workspace, messages, title="Figures"))


async def test_stats(workspace):
    async with showing(StatsScreen, chat_with(workspace, [None, LIVE, MISS, LIVE])) as shown:
        assert shown.lines[:16] == [
            " Stats  Figures                       4 turns · 1 without counts · 30.3% reused",
            "",
            " reused               100 ┤    ███     ███",
            " 200 in all               │ ?  ███  ·  ███",
            " reprocessed          400 ┤        ███",
            " 400 in all               │ ?   ·  ███  ·",
            " new                  400 ┤",
            " 60 in all                │ ?  ▁▁▁ ▁▁▁ ▁▁▁",
            " first token        9.0 s ┤        ███",
            " median 0.2 s             │ ?  ▁▁▁ ███ ▁▁▁",
            "                                       ▲",
            "   reply   reused  reprocessed      new  first token  message",
            "       1                                              Ask 0",
            "       2      100            0       20        0.2 s  Ask 1",
            "       3        0          400       20        9.0 s  Ask 2",
            " ›     4      100            0       20        0.2 s  Ask 3",
        ]
        await shown.press("tab")
        assert "Ask 2" in shown.selected
        assert_harmless(shown)


async def test_stats_of_a_thousand_turns_keep_the_one_slow_turn_in_sight(workspace):
    chat = chat_with(workspace, [LIVE] * 600 + [MISS] + [LIVE] * 399)
    async with showing(StatsScreen, chat) as shown:
        assert "Ask 999" in shown.selected
        await shown.press("tab")
        for size in ((20, 6), (120, 40)):
            await shown.pilot.resize_terminal(*size)
            await shown.settle()
        spike = next(line for line in shown.lines if line.startswith(" reprocessed"))
        pointer = next(line for line in shown.lines if "▲" in line)
        assert spike.index("█") == pointer.index("▲")
        assert "Ask 600" in shown.selected


@pytest.mark.parametrize(
    ("kind", "text"), [(StatsScreen, "no replies yet"), (ReplayScreen, "nothing to replay")]
)
async def test_a_new_chat(workspace, kind, text):
    async with showing(kind, workspace.new_chat()) as shown:
        await shown.press("down", "tab", "ctrl+e")
        assert text in shown.text
        await shown.press("escape")
        assert shown.result is None


@pytest.fixture
def chat(workspace):
    """Two real turns, with their checkpoints."""
    chat = workspace.new_chat(
        ChatSettings(model=str(tiny_model("dense")), exact=True, seed=1, max_tokens=8)
    )
    for text in ("The first question, which is long enough to matter. " * 3, "The second one."):
        chat.send(text)
        chat.prepare(ignore)
    return chat


async def test_clearing_the_cache_gives_branching_a_cost(workspace, chat):
    async with showing(TreeScreen, chat) as shown:
        await shown.until(lambda: "● instant" in shown.selected)
    async with showing(CacheScreen, workspace) as shown:
        await shown.until("of a budget of")
        # A long title is cut to make room for the size.
        await shown.until(chat.chat.title[:40])
        stats = workspace.cache_stats()
        assert 0 < sum(each.bytes for each in stats.usage) <= stats.bytes
        await shown.press("ctrl+x")
        await shown.press("escape")
        assert workspace.cache_stats().checkpoints
        await shown.press("ctrl+x")
        await shown.press("enter")
        await shown.until("The cache is empty.")
        assert "clear the cache" not in shown.text
    assert workspace.cache_stats().checkpoints == 0
    workspace.stop_engine()
    async with showing(TreeScreen, chat) as shown:
        await shown.until("tokens to re-read")
        assert "○" in shown.selected


async def test_replay_tells_the_same_from_the_different(chat):
    async with showing(ReplayScreen, chat) as shown:
        await shown.until("Done. Every reply came out the same.")
        assert shown.text.count("= identical") == 2
    leaf = chat.leaf
    async with showing(ReplayScreen, chat, ChatSettings(seed=2)) as shown:
        await shown.until("Done. Replies that differ are kept in /tree.")
        assert "≠ different" in shown.selected
        assert "before  now" in shown.text
    assert chat.leaf == leaf


async def test_escape_stops_a_replay_and_then_closes(workspace):
    lines = [f"{at} {at - 1 if at else '-'} {'ai' if at % 2 else 'you'} Hi" for at in range(100)]
    settings = ChatSettings(model=str(tiny_model("dense")), max_tokens=50)
    chat_id = stored(workspace, messages_from("\n".join(lines)), settings=settings)
    chat = workspace.open_chat(chat_id)
    async with showing(ReplayScreen, chat) as shown:
        await shown.until("≠ different")
        await shown.press("escape")
        await shown.until("Stopped.")
        assert shown.result is OPEN
        assert not chat.busy
        await shown.press("escape")
        assert shown.result is None
    assert len(chat.tree) < 150


async def test_a_replay_that_cannot_start_says_why(workspace, tmp_path):
    missing = ChatSettings(model=str(tmp_path / "missing.gguf"))
    async with showing(ReplayScreen, chat_with(workspace, [LIVE]), missing) as shown:
        await shown.until("Failed.")
        await shown.press("down")
        assert "missing.gguf" in "".join(line.strip() for line in shown.lines[-6:])
