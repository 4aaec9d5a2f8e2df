from dataclasses import replace
from functools import reduce

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from kvchat.backend.events import (
    Background,
    Counts,
    Delta,
    EngineReady,
    Reading,
    Restored,
    SaveState,
    Status,
)
from kvchat.tui.render.meter import BarStyle, MeterState, meter_rows

SHAPES = BarStyle(solid=False, shapes=True)
READY = EngineReady("model", "builtin", context_size=8192)
COUNTS = Counts(4096, 2048, 1536, 512, "disk")


def meter(*events, width=80, style=SHAPES):
    state = reduce(MeterState.after, events, MeterState())
    return [row.text.rstrip() for row in meter_rows(state, width, style)]


def test_during_prefill_the_bar_fills_and_time_is_counted_down():
    assert meter(READY, Reading(COUNTS, 2816, 12.0)) == [
        " █████████████████▚▚▚▚▚▚░░░░░░░░░░░·································      4k/8k",
        " █ reused 2,048  ▚ reprocessed 1,536  ▓ new 512         reading 38% · 12 s left",
    ]


def test_after_a_reply_it_says_that_the_chat_is_saved():
    events = (READY, Reading(COUNTS, 4096, None), Delta("a", "", 300, 41.2))
    assert meter(*events)[1].endswith("▒ generated 300       41 tok/s")
    state = MeterState(8192, COUNTS, 300).after(SaveState("saved", 4400))
    bar, words = (row.text for row in meter_rows(state, 80, SHAPES))
    assert bar.endswith("4.4k/8k") and words.endswith("● saved")


def test_what_a_server_does_not_report_is_left_out():
    words = meter(Reading(Counts(), 0, None))[1]
    assert words.strip() == "reading"


def test_background_work_is_named_as_such():
    words = meter(READY, Background("warming", 1000, 4000, 9.0))[1]
    assert "warming in the background · 1,000 of 4,000 tokens" in words
    assert words.endswith("9.0 s left")


def test_a_download_takes_over_the_bar():
    bar, words = meter(Status("Downloading x.gguf", 500_000_000, 1_000_000_000))
    assert bar.endswith("500 MB of 1.0 GB") and bar.count("▓") == bar.count("·")
    assert words == " ◌ Downloading x.gguf 50%"


def test_it_warns_as_the_context_fills():
    assert "full" not in meter(READY, SaveState("saved", 6000))[0]
    assert meter(READY, SaveState("saved", 7000))[0].endswith("85% full · /compact")


def test_a_size_that_the_engine_has_not_counted_is_marked_as_an_estimate():
    bar = meter_rows(MeterState(2048, estimate=186_000), 80, SHAPES)[0].text
    assert bar.endswith("~186k/2k · over the context · /compact")


def test_one_reprocessed_token_is_still_visible():
    assert "▚" in meter(READY, Reading(Counts(4000, 3990, 1, 9), 4000, None))[0]


tokens = st.integers(0, 300_000)


@given(tokens, tokens, tokens, tokens, st.integers(20, 200), st.booleans())
def test_it_always_fits(reused, reprocessed, new, position, width, solid):
    counts = Counts(reused + reprocessed + new, reused, reprocessed, new)
    rows = meter(READY, Reading(counts, position, 500.0), width=width, style=BarStyle(solid))
    assert all(cell_len(row) < width for row in rows)


AFTER_A_REPLY = MeterState(8192, COUNTS, 300, 41.2)


def shown(state):
    return [row.text.rstrip() for row in meter_rows(state, 80, SHAPES)]


def test_it_says_why_a_state_is_unsaved_and_keeps_the_counts():
    bar, words = shown(AFTER_A_REPLY.after(SaveState("unsaved", 4400, "the disk is full")))
    assert bar.endswith("the disk is full · 4.4k/8k")
    assert "reused 2,048" in words and words.endswith("○ unsaved")


@pytest.mark.parametrize(
    ("work", "state"),
    [
        (Background("warming", 4395, 4400), "◐ saving"),
        (Background("restoring", 0, 4000), "◐ saving"),
        (Background("warming", 2000, 4400, 20.0), "◌ warming · 20 s left"),
        (Background("reading ahead", 4400, 6000), "◌ reading ahead"),
    ],
)
def test_work_after_a_reply_keeps_its_counts_in_view(work, state):
    words = shown(AFTER_A_REPLY.after(work))[1]
    assert "reused 2,048" in words and "new 512" in words and words.endswith(state)


@pytest.mark.parametrize(
    "state", [MeterState(estimate=4000).after(Status("loading")), MeterState(None, COUNTS, 300)]
)
def test_the_bar_is_empty_while_the_context_size_is_unknown(state):
    bar, label = shown(state)[0].split(maxsplit=1)
    assert set(bar) == {"·"} and label.endswith("k tokens")


def test_a_chat_that_is_too_long_is_not_said_to_have_no_checkpoints():
    assert meter(READY, SaveState("unavailable", 9000, "too long"))[1].endswith("○ too long")
    assert meter(READY, SaveState("unavailable", reason="no"))[1].endswith("○ no checkpoints")


@pytest.mark.parametrize(
    ("reading", "worth"), [(14.1, ", about 14 s saved"), (None, ""), (0.05, "")]
)
def test_resuming_says_what_it_was_worth(reading, worth):
    restored, said = Restored(4120, 0.1, reading), f"4,120 tokens restored in 0.1 s{worth} "
    assert f"{said}  " in meter(READY, restored, SaveState("saved", 4120))[1]
    assert f"{said}·" in shown(AFTER_A_REPLY.after(restored))[0]
    unused = replace(AFTER_A_REPLY, counts=replace(COUNTS, cache_source="none"))
    assert "restored" not in shown(unused.after(restored))[0]


@pytest.mark.parametrize(
    ("event", "normal", "too_long"),
    [
        (Delta("a", "", 3, 40.0), 1, 7),
        (Delta("a", "", 3, 0.5), 5, 7),
        (Reading(COUNTS, 0, 600.0), 20, 45),
    ],
)
def test_a_silent_engine_is_waited_for_in_place_of_its_last_speed(event, normal, too_long):
    state = AFTER_A_REPLY.after(event)
    assert "waiting" not in shown(replace(state, silent_seconds=normal))[1]
    words = shown(replace(state, silent_seconds=too_long))[1]
    assert words == f" ◌ waiting for the engine, silent for {too_long} s"
