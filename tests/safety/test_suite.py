"""The tests themselves do not pass for want of their input."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow


def test_a_corpus_that_is_asked_for_and_missing_is_a_failure(tmp_path):
    (tmp_path / "test_loop.py").write_text(
        "def test_each(corpus):\n    assert all(path.name for path in corpus.glob('templates/*'))"
    )
    command = [sys.executable, "-m", "pytest", "-p", "tests.conftest", tmp_path / "test_loop.py"]
    env = os.environ | {"LLMLAB_CORPUS": str(tmp_path / "none"), "PYTEST_ADDOPTS": ""}
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (result.returncode, "which has no vocab/" in result.stdout) == (1, True)
