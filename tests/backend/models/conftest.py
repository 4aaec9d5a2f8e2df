import pytest

from kvchat.backend.models import fetch
from tests.support.hub import hide_other_models, serve_hub


@pytest.fixture
def user(tmp_path, monkeypatch):
    """The user's home folder, empty."""
    return hide_other_models(monkeypatch, tmp_path / "user")


@pytest.fixture
def hub(user, monkeypatch):
    monkeypatch.setattr(fetch, "RETRY_SECONDS", (0, 0))
    with serve_hub(monkeypatch) as hub:
        yield hub
