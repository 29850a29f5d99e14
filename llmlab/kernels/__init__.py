"""The arithmetic that the layers call, and the choice of who does it.

`numpy/` is the code to read. `numba/` has a faster twin of each function, which is tested against it.
"""

import importlib
import os
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from types import ModuleType

import psutil

from llmlab.arrays import Floats
from llmlab.checks import check_names
from llmlab.errors import UnsupportedError, warn
from llmlab.kernels.numpy.activations import rms_norm, silu
from llmlab.kernels.numpy.attention import Scoring, attend, attention_weights
from llmlab.kernels.numpy.matrix import Matrix, matmul, matmul_as_llama_cpp
from llmlab.kernels.numpy.recurrent import causal_convolution, scan
from llmlab.kernels.numpy.rope import CosSin, Rotate, rotate_both
from llmlab.kernels.plain_layer import Fuse
from llmlab.phrases import how_to_install


def _weights(q: Floats, k: Floats, v: Floats, scoring: Scoring) -> Floats:
    return attention_weights(q, k, scoring)


@dataclass(frozen=True)
class Kernels:
    """One implementation of each heavy operation."""

    name: str
    matmul: Callable[[Floats, Matrix], Floats] = matmul
    rms_norm: Callable[[Floats, Floats, float], Floats] = rms_norm
    rope: Callable[[Rotate, Floats, Floats, CosSin], tuple[Floats, Floats]] = rotate_both
    attend: Callable[[Floats, Floats, Floats, Scoring], Floats] = attend
    attention_weights: Callable[[Floats, Floats, Floats, Scoring], Floats] = _weights  # for a hook
    silu: Callable[[Floats], Floats] = silu
    convolve: Callable[[Floats, Floats, Floats], tuple[Floats, Floats]] = causal_convolution
    scan: Callable[..., tuple[Floats, Floats]] = scan
    # Several matmuls in one call, which saves time. Where these are None, the plain layers run.
    matmuls: Callable[..., list[Floats]] | None = None  # x, and then each matrix
    fused_swiglu: Callable[[Floats, Matrix, Matrix, Matrix], Floats] | None = None
    fused_layers: Fuse | None = None  # and all the layers in one call


NUMPY = Kernels("numpy")
ROUNDED = Kernels("rounded", matmul=matmul_as_llama_cpp)


KERNEL_NAMES = ("auto", "numpy", "numba", "rounded")
_one_import_at_a_time = threading.Lock()
_ADVICE = "If the trouble is its cache, set NUMBA_CACHE_DIR to an empty folder that can be written."


def check_kernels(name: str) -> None:
    check_names("choice of kernels", [name], KERNEL_NAMES)
    if name == "numba" and not find_spec("numba"):
        raise UnsupportedError(f'kernels="numba" needs the extra "fast". {how_to_install("fast")}')


@cache
def find_kernels(name: str) -> Kernels:
    """The kernels of that name. numba is slow to import, so that waits until this is called."""
    if not _means_numba(name):
        return ROUNDED if name == "rounded" else NUMPY
    if not (error := _importing("twins").exception()):
        return _importing("twins").result().NUMBA
    problem = f"numba does not work here ({type(error).__name__}: {error!s:.200}). {_ADVICE}"
    if name == "numba":
        raise UnsupportedError(problem) from error
    warn(f"{problem} For now, numpy is used.")
    return NUMPY


def name_in_use(name: str) -> str:
    """The name to record in a run. It does not wait for numba, which may still be compiling."""
    if not _means_numba(name):
        return find_kernels(name).name
    return "numpy" if _importing("twins").done() and _importing("twins").exception() else "numba"


def _means_numba(name: str) -> bool:
    return name == "numba" or (name == "auto" and _is_installed())


@cache
def _is_installed() -> bool:
    return find_spec("numba") is not None


def fast_merger(ranks: Mapping[str, float], separator: str) -> Callable[[str], list[str]] | None:
    """Compiled BPE, if numba works here. It gives just what the Python does."""
    works = _is_installed() and not _importing("merging").exception()
    return _importing("merging").result().merger(ranks, separator) if works else None


@cache
def _importing(name: str) -> Future[ModuleType]:
    """Import numba kernels on another thread, since Ctrl-C would leave numba half imported."""
    future: Future[ModuleType] = Future()

    def work() -> None:
        try:
            with _one_import_at_a_time:
                future.set_result(importlib.import_module(f"llmlab.kernels.numba.{name}"))
        except Exception as error:  # numba often lags behind a new numpy, and its cache can fail
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


def thread_count() -> int:
    """One thread for each physical core that we may use. Past 8, memory bandwidth is the limit."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    asked = os.environ.get("NUMBA_NUM_THREADS", "")
    if asked.isdecimal():
        return max(int(asked), 1)
    return min(usable or 1, psutil.cpu_count(logical=False) or 1, 8)
