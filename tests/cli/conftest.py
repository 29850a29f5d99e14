import pytest

from llmlab.cli import main


@pytest.fixture
def command(capsys):
    """Run `llmlab` with these arguments, and give its exit code, stdout and stderr."""
    return lambda *arguments: (main([str(each) for each in arguments]), *capsys.readouterr())
