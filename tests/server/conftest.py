from contextlib import ExitStack

import pytest

from tests.server.talk import served


@pytest.fixture
def start(model):
    """Gives a server and a client for it."""
    with ExitStack() as stack:
        yield lambda model=model, **options: stack.enter_context(served(model, **options))


@pytest.fixture(scope="module")
def client(model):
    with served(model, n_ctx=256) as (_, client):
        yield client
