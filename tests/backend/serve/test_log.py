"""What the terminal of `kvchat serve` says."""

from kvchat.tui.cli.serve_log import RequestLog
from tests.support.chats import tiny, words
from tests.support.serving import Served, message


def test_the_log_says_when_nothing_is_saved(home, capsys):
    home.config.mkdir(parents=True, exist_ok=True)
    (home.config / "config.toml").write_text('[cache]\nbudget = "100kB"\n')
    log = RequestLog()
    with Served(home, tiny()) as served:
        served.listener = lambda event: log(1, event)
        served.say([message("system", words(600))], words(200, 1))
        served.backend.finish_saves()
    (line,) = (line for line in capsys.readouterr().err.splitlines() if "not saved" in line)
    assert "budget" in line
    # The save ends after its request, which must not then count as under way again.
    assert not log._open
