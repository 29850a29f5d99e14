"""Choosing a set of kernels by name. numba is slow to import, so that waits until they are needed."""

import importlib
import warnings
from functools import cache
from importlib.util import find_spec

from llmlab.checks import check_names
from llmlab.errors import LLMLabWarning, UnsupportedError
from llmlab.ops.kernels import NUMPY, ROUNDED, Kernels

NAMES = ("auto", "numpy", "numba", "rounded")


def check_kernels(name: str) -> None:
    check_names("choice of kernels", [name], NAMES)
    if name == "numba" and not find_spec("numba"):
        raise UnsupportedError(
            'kernels="numba" needs numba. Install it with: pip install "llmlab[fast]"'
        )


@cache
def find_kernels(name: str) -> Kernels:
    if name == "numba" or (name == "auto" and find_spec("numba")):
        try:
            return importlib.import_module("llmlab.fast").NUMBA
        except ImportError as error:  # numba often lags behind a new numpy
            if name == "numba":
                raise UnsupportedError(f"numba does not work here: {error}") from error
            message = f"numba does not work here, so numpy is used: {error}"
            warnings.warn(message, LLMLabWarning, stacklevel=2)
    return ROUNDED if name == "rounded" else NUMPY
