import pytest

from tests import web


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache folder, in place of the user's."""
    monkeypatch.setenv("LLMLAB_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def server(tmp_path, cache):
    (tmp_path / "www").mkdir()
    with web.serving(tmp_path / "www") as server:
        yield server
