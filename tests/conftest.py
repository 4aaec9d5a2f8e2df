import os

import pytest
from hypothesis import settings

from kvchat.backend.engine.state import stop_engine
from kvchat.backend.home import Home

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Every test gets an empty home of its own, and none of the developer's settings."""
    for name in list(os.environ):
        if name.startswith("KVCHAT_") and not name.startswith("KVCHAT_TEST_"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("KVCHAT_HOME", str(tmp_path / "home"))
    # Tiny models gain nothing from more threads, and stall when cores are shared.
    monkeypatch.setenv("KVCHAT_ENGINE_THREADS", "1")
    monkeypatch.setenv("KVCHAT_ENGINE_IDLE_SECONDS", "30")
    located = Home.locate()
    yield located
    stop_engine(located)
