import pytest

from kvchat.sessions.workspace import Workspace


@pytest.fixture
def workspace(home):
    with Workspace(home) as workspace:
        yield workspace
