import pytest

from llmlab.cli import main


@pytest.fixture
def command(capsys, monkeypatch):
    """Run `llmlab` with these arguments, and give its exit code, stdout and stderr."""
    monkeypatch.setattr("llmlab.fast.compiling._announce", lambda: None)  # only a first run has it
    return lambda *arguments: (main([str(each) for each in arguments]), *capsys.readouterr())
