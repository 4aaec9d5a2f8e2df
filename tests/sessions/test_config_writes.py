from kvchat.sessions.settings.config import load_config
from tests.support.stores import spawn

SAVE_PRESETS = """
    from kvchat.sessions.settings.config import remember

    print("ready", flush=True)
    prefix = input()
    for number in range(30):
        remember(home, f"{prefix}{number}", {"seed": number}, ("presets",))
"""


def test_two_processes_keep_each_others_changes(home):
    with spawn(SAVE_PRESETS) as first, spawn(SAVE_PRESETS) as second:
        assert first.stdout.readline() == second.stdout.readline() == "ready\n"
        for prefix, process in (("a", first), ("b", second)):
            print(prefix, file=process.stdin, flush=True)
        assert (first.wait(), second.wait()) == (0, 0)
    assert len(load_config(home).presets) == 60
