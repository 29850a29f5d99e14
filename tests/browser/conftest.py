import pytest

from tests.browser import jupyterlab


@pytest.fixture(scope="package")
def lab(tmp_path_factory):
    """The one JupyterLab that all of these tests share."""
    with jupyterlab.start(tmp_path_factory.mktemp("lab")) as notebook:
        yield notebook


@pytest.fixture(scope="module")
def folder(lab, request):
    """A folder in JupyterLab's view, for one file's own notebooks and models."""
    (folder := lab.folder / request.path.stem).mkdir()
    return folder
