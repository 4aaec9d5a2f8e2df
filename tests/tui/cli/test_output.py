from kvchat.backend.events import Background, Counts, Downloading, Notice, Reading, Status, Waiting
from kvchat.tui.cli import output


def test_a_script_hears_of_downloads_and_notices_but_not_of_progress(capsys, monkeypatch):
    monkeypatch.setattr(output, "_LOG_SECONDS", 0)
    with output.QuietProgress() as progress:
        for event in (
            Downloading("downloading x", 1, 2_000_000),
            Downloading("downloading x", 1_000_000, 2_000_000),
            Waiting.on("the engine"),
            Status("loading x"),
            Reading(Counts(900), 100, 8.0),
            Notice("Something to know."),
            Background("warming", 184, 189),
        ):
            progress(event)
    assert capsys.readouterr().err == "downloading x (2.0 MB)\nSomething to know.\n"


def test_a_script_hears_of_a_long_wait_once(capsys, monkeypatch):
    monkeypatch.setattr(output, "_LONG_WAIT_SECONDS", 0)
    with output.QuietProgress() as progress:
        for _ in range(2):
            progress(Waiting.on("suspended process 7"))
            progress._wait_timer.join()
    assert capsys.readouterr().err == "waiting for suspended process 7\n"
