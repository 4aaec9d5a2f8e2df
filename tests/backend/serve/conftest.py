"""An endpoint in front of a scripted model."""

import pytest

from kvchat.sessions.settings.chat_settings import ChatSettings
from tests.support.scripted import ScriptedServer
from tests.support.serving import Served


@pytest.fixture
def model():
    with ScriptedServer() as server:
        yield server


@pytest.fixture
def served(home, model):
    with Served(home, ChatSettings(url=model.url)) as server:
        yield server
