import os
import shutil
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import settings

import llmlab
from llmlab.cli import main
from tests import peers, tiny

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

SLOW_FIXTURES = {"smol", "corpus"}  # the default model, and the public files


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Mark what is slow, keep each file's tests in one process, and leave out what is not due."""
    in_browser = shutil.which("chromium") and find_spec("playwright")
    in_browser = in_browser and any(item.path.name == "test_course.py" for item in items)
    repeats, seen = [], Counter()
    for item in items:
        is_notebook, fixtures = item.path.suffix == ".ipynb", getattr(item, "fixturenames", ())
        is_browsing = item.path.parent.name == "browser"
        if is_notebook or is_browsing or SLOW_FIXTURES.intersection(fixtures):
            item.add_marker(pytest.mark.slow)
        group = "browser" if is_browsing else f"{item.path.parent.name}-{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group(group))
        is_repeat = item.get_closest_marker("without_browser") or (
            is_notebook and "tour" not in group
        )
        is_left_out = in_browser and is_repeat
        if (mark := item.get_closest_marker("thorough")) and not os.environ.get("LLMLAB_THOROUGH"):
            every = mark.kwargs.get("keep_every")
            is_left_out = is_left_out or not every or seen[item.function] % every
            seen[item.function] += 1
        repeats += [item] * bool(is_left_out)
    config.hook.pytest_deselected(items=repeats)
    items[:] = [item for item in items if item not in repeats]


@pytest.fixture(scope="session")
def tiny_path(tmp_path_factory):
    return tiny.write_llama(tmp_path_factory.mktemp("tiny") / "tiny.gguf")


@pytest.fixture(scope="session")
def model(tiny_path):
    """Two layers of seeded random weights."""
    return llmlab.load(tiny_path, kernels="numpy")


@pytest.fixture(scope="session")
def smol():
    """The default model. It is downloaded once, into the user's cache."""
    try:
        return llmlab.load()
    except llmlab.LLMLabError as error:
        peers.missing(str(error))


@pytest.fixture(scope="session")
def corpus():
    """llama.cpp's public vocabularies and templates."""
    if not (named := os.environ.get("LLMLAB_CORPUS")):
        peers.missing("LLMLAB_CORPUS does not name a folder of public test files")
    if named == "none":
        pytest.skip("LLMLAB_CORPUS says that there are no public test files")
    for pattern in ("vocab/*.gguf", "templates/*.jinja"):  # or a loop over them would pass unseen
        if not any(Path(named).glob(pattern)):
            pytest.fail(f"LLMLAB_CORPUS names {named}, which has no {pattern}")
    return Path(named)


@pytest.fixture
def passes(monkeypatch):
    """The ids of each forward pass that any model makes during the test."""
    from llmlab.layers.decoder import Decoder

    seen, forward = [], Decoder.forward

    def spy(self, chunks, *args, **kwargs):
        seen.append([id for chunk in chunks for id in chunk.ids])
        return forward(self, chunks, *args, **kwargs)

    monkeypatch.setattr(Decoder, "forward", spy)
    return seen


@pytest.fixture
def record_property(record_property):
    """As text, since a numpy value cannot pass from one of pytest's processes to another."""
    return lambda name, value: record_property(name, str(value))


@pytest.fixture
def command(capsys, monkeypatch):
    """Run `llmlab` with these arguments, and give its exit code, stdout and stderr."""
    # A first run says that it is compiling, and does so as soon as this imports the module.
    monkeypatch.setattr("llmlab.kernels.numba.compiling._announce", lambda: None)
    capsys.readouterr()
    return lambda *arguments: (main([str(each) for each in arguments]), *capsys.readouterr())
