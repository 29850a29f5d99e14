"""Choosing a set of kernels by name. numba is slow to import, so that waits until they are needed."""

import importlib
import threading
from concurrent.futures import Future
from functools import cache
from importlib.util import find_spec

from llmlab.checks import check_names
from llmlab.errors import UnsupportedError, warn
from llmlab.ops.kernels import NUMPY, ROUNDED, Kernels

NAMES = ("auto", "numpy", "numba", "rounded")
_ADVICE = "If the trouble is its cache, set NUMBA_CACHE_DIR to an empty folder that can be written."


def check_kernels(name: str) -> None:
    check_names("choice of kernels", [name], NAMES)
    if name == "numba" and not find_spec("numba"):
        raise UnsupportedError('kernels="numba" needs numba. In the clone: pip install ".[fast]"')


@cache
def find_kernels(name: str) -> Kernels:
    if not _means_numba(name):
        return ROUNDED if name == "rounded" else NUMPY
    if not (error := _importing().exception()):
        return _importing().result()
    problem = f"numba does not work here ({type(error).__name__}: {error!s:.200}). {_ADVICE}"
    if name == "numba":
        raise UnsupportedError(problem) from error
    warn(f"{problem} For now, numpy is used.")
    return NUMPY


def name_in_use(name: str) -> str:
    """For a record. It never waits, since a request may be cancelled while they compile."""
    if not _means_numba(name):
        return find_kernels(name).name
    return "numpy" if _importing().done() and _importing().exception() else "numba"


def _means_numba(name: str) -> bool:
    return name == "numba" or (name == "auto" and _is_installed())


@cache
def _is_installed() -> bool:
    return find_spec("numba") is not None


@cache
def _importing() -> Future[Kernels]:
    """On a thread of its own, out of reach of Ctrl-C, which would leave numba half imported."""
    future: Future[Kernels] = Future()

    def work() -> None:
        try:
            future.set_result(importlib.import_module("llmlab.fast").NUMBA)
        except Exception as error:  # numba often lags behind a new numpy, and its cache can fail
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future
