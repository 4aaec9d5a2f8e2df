import pytest

from tests.support.faulty import RawServer


@pytest.fixture
def server():
    with RawServer() as running:
        yield running
