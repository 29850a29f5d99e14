import pytest

from tests.traffic import sessions


@pytest.fixture(scope="session")
def thinker(tmp_path_factory):
    return sessions.thinking_model(tmp_path_factory.mktemp("thinker"))
