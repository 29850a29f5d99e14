import pytest

from llmlab.cli import main


@pytest.fixture
def command(capsys, monkeypatch):
    """Run `llmlab` with these arguments, and give its exit code, stdout and stderr."""
    # A first run says that it is compiling, and does so as soon as this imports the module.
    monkeypatch.setattr("llmlab.fast.compiling._announce", lambda: None)
    capsys.readouterr()
    return lambda *arguments: (main([str(each) for each in arguments]), *capsys.readouterr())
