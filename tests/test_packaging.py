"""An editable install finds every folder, so only a wheel would show that one is not listed."""

import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def test_the_wheel_holds_every_package():
    setup = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    found = {
        ".".join(("kvchat", *marker.parent.relative_to(ROOT).parts))
        for folder in setup["package-dir"].values()
        for marker in (ROOT / folder).rglob("__init__.py")
    }
    assert set(setup["packages"]) == found
