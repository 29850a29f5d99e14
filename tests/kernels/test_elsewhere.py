"""The kernels on a processor with no vector extensions, with more threads, and from their cache."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests import peers

pytestmark = pytest.mark.slow


def test_generic_instructions_and_three_threads_and_only_the_first_start_compiles(
    tiny_path, tmp_path
):
    peers.module("numba")
    settings = {
        "NUMBA_CPU_NAME": "generic",
        "NUMBA_NUM_THREADS": "3",
        "NUMBA_CACHE_DIR": str(tmp_path),
    }

    def python(*arguments):
        env = os.environ | settings | {"PYTEST_ADDOPTS": ""}
        done = subprocess.run(
            [sys.executable, "-m", *arguments], env=env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    run = ("llmlab", "run", "-m", tiny_path, "-p", "hello", "-n", "5", "--temp", "0")
    first, second = python(*run), python(*run)
    assert (first.stderr.count("Compiling"), second.stderr.count("Compiling")) == (1, 0)
    assert first.stdout == second.stdout == python(*run, "--kernels", "numpy").stdout
    assert "skipped" not in python("pytest", "-q", Path(__file__).with_name("test_numba.py")).stdout
