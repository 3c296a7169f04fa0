import pytest

from tests.gateway.scheduling.desk import Desk


@pytest.fixture
def desk():
    return Desk()
