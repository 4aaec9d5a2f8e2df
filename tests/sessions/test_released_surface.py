"""What the manuals of 0.1.0 and 0.2.0 show is still there. All else is free to change."""

import json
from pathlib import Path

import pytest

from tests.support.surface import describe
from tests.tui.cli.test_json import documented

RELEASED = json.loads((Path(__file__).parent / "fixtures" / "documented-surface.json").read_text())


def breaks_callers(old, new):
    """Whether a call that fitted the parameters `old` could fail, or mean something else."""
    positional = [each for each in old if not each.startswith((":", "**"))]
    added = [each for each in new if each not in old and f":{each}" not in old]
    return (
        new[: len(positional)] != positional
        or any(each not in new and each.removeprefix(":") not in new for each in old)
        or any("=" not in each and not each.startswith("*") for each in added)
    )


def test_every_documented_name_and_signature_is_kept(home):
    now = describe(home)
    missing = {
        owner: set(names.split()) - set(now["members"].get(owner, ()))
        for owner, names in RELEASED["members"].items()
    }
    assert {owner: names for owner, names in missing.items() if names} == {}
    assert RELEASED["members"].keys() <= now["members"].keys()
    for name, parameters in RELEASED["signatures"].items():
        assert not breaks_callers(parameters.split(), now["signatures"][name]), name


@pytest.mark.parametrize(("command", "names"), RELEASED["json"].items())
def test_every_released_json_field_is_still_documented(command, names):
    # test_json.py checks that each command prints exactly what is documented.
    assert set(names.split()) <= documented(command)


@pytest.mark.parametrize(
    ("new", "breaks"),
    [
        ("a b=1 :c=2", False),
        ("a b=1 d=0 :c=2 :e=0", False),
        ("a b=1 c=2", False),
        ("a d=0 b=1 :c=2", True),
        ("a b=5 :c=2", True),
        ("x b=1 :c=2", True),
        ("a b=1", True),
        ("a b=1 :c=2 :d", True),
    ],
)
def test_which_changes_to_a_signature_count(new, breaks):
    assert breaks_callers(["a", "b=1", ":c=2"], new.split()) == breaks
