import gc
import os

import pytest
from hypothesis import settings

from kvchat.backend.engine.state import stop_engine
from kvchat.backend.home import Home
from tests.support import quick

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--quick", action="store_true", help="Skip tests that need a model or tmux, or are slow."
    )


def pytest_configure(config):
    # On a machine with a GPU, each empty home would otherwise download an engine.
    os.environ["KVCHAT_NO_GPU_INSTALL"] = "1"
    config.addinivalue_line("markers", "slow: needs no model, but is too slow for `make quick`")


def pytest_collection_finish():
    # Or each full collection would walk every module and test.
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    quick.active = item.config.getoption("quick")
    if item.get_closest_marker("slow"):
        quick.leave_out()


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Every test gets an empty home of its own, and none of the developer's settings."""
    for name in list(os.environ):
        if name.startswith("KVCHAT_") and not name.startswith("KVCHAT_TEST_"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("KVCHAT_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("KVCHAT_NO_GPU_INSTALL", "1")
    # Tiny models gain nothing from more threads, and stall when cores are shared.
    monkeypatch.setenv("KVCHAT_ENGINE_THREADS", "1")
    monkeypatch.setenv("KVCHAT_ENGINE_IDLE_SECONDS", "30")
    located = Home.locate()
    yield located
    stop_engine(located)
