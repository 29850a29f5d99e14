"""How the kernels are compiled and cached on disk, and the small helpers that they all use."""

import hashlib
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core import event
from numba.core.caching import Cache
from numba.core.runtime import rtsys
from numba.extending import intrinsic

from llmlab.kernels.numba.vectors import Memory

if numba.config.DISABLE_JIT:
    raise ImportError("NUMBA_DISABLE_JIT is set, and these kernels cannot run as plain Python")

# numba notices a change to a kernel's own file, but not to the helpers that are compiled into it.
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
VERSION = hashlib.sha256(_SOURCES).hexdigest()[:8]

# Sums may be reordered, which is what lets a loop use SIMD. NaN and infinity keep their meaning.
_OPTIONS = {"fastmath": {"reassoc", "contract"}, "error_model": "numpy"}

FLOATS = {n: numba.types.Array(numba.float32, n, "C", readonly=True) for n in (1, 2, 3)}
STRIDED = numba.types.Array(numba.float32, 3, "A", readonly=True)
TABLE = numba.int64[:, ::1]
COS_SIN, INTS = numba.complex64[:, ::1], numba.int64[::1]
INT, FLOAT = numba.int64, numba.float32


def instructions(returns: Any) -> Callable[[Callable[..., Any]], Any]:
    """Decorator for a numba intrinsic: `write(code, *integers)` emits LLVM IR at each call to it."""

    def wrap(write: Any) -> Any:
        def typed(context: Any, *types: Any) -> Any:
            def generate(target: Any, code: Any, signature: Any, values: Any) -> Any:
                result = write(code, *values)
                return target.get_dummy_value() if result is None else result

            return returns(*[INT] * len(types)), generate

        vars(typed)["__signature__"], typed.__name__ = inspect.signature(write), write.__name__
        return intrinsic(typed)

    return wrap


def helper(function: Callable[..., Any]) -> Any:
    """Compile a function that only other compiled code calls."""
    return numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function)


def kernel(*arguments: Any) -> Callable[[Callable[..., Any]], Any]:
    """Compile, and cache on disk, a function that Python calls with arguments of these types."""
    compile = numba.njit([arguments], cache=True, nogil=True, no_cfunc_wrapper=True, **_OPTIONS)
    return lambda function: _cached(compile, function)


def interruptible(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a kernel so that Ctrl-C raises KeyboardInterrupt, which numba can hide in a SystemError."""

    def call(*arguments: Any) -> Any:
        try:
            return kernel(*arguments)
        except SystemError as error:
            cause: BaseException = error
            while isinstance(cause, SystemError) and cause.__cause__:  # once for each item
                cause = cause.__cause__
            raise cause from None

    return call


def task(function: Callable[[Any, int, int], bool]) -> Any:
    """Compile a thread pool task, `function(arguments, part, parts)`. It gives True unless it raised."""
    signature = numba.boolean(numba.types.CPointer(INT), INT, INT)
    return _cached(numba.cfunc(signature, cache=True, **_OPTIONS), function)


def _cached(compile: Any, function: Callable[..., Any]) -> Any:
    function.__qualname__ += f"_{VERSION}"  # which names its file in the cache
    with event.install_listener("numba:compile", _Announcer()), _loading_quickly():
        return compile(function)


@contextmanager
def _loading_quickly() -> Iterator[None]:
    """Before numba reads its cache, it imports all that compiling needs, which takes half a second.

    Compiled code needs only numba's allocator. If anything here fails, numba's own way is taken.
    """
    usual = Cache.load_overload

    def load(cache: Any, signature: Any, context: Any) -> Any:
        with suppress(Exception):
            rtsys.initialize(context)
            if found := cache._load_overload(signature, context):
                return found
        return usual(cache, signature, context)

    Cache.load_overload = load
    try:
        yield
    finally:
        Cache.load_overload = usual


class _Announcer(event.Listener):  # type: ignore[misc]
    """Tells the user when numba really compiles, as opposed to loading from its cache."""

    def on_start(self, event: object) -> None:
        _announce()

    def on_end(self, event: object) -> None:
        pass


@cache
def _announce() -> None:
    print("Compiling llmlab's fast kernels for this processor. It happens once.", file=sys.stderr)


F = np.float32


@helper
def address(array: Any) -> Any:
    """An array's address, which is how it reaches other threads and the innermost loops."""
    return np.int64(array.ctypes.data)


@instructions(numba.types.voidptr)
def _pointer(code: Any, at: Any) -> Any:
    return Memory.at(code, at).pointer


@helper
def array_at(at: int, shape: Any, type: Any) -> Any:
    return numba.carray(_pointer(at), shape, type)


def aligned(rows: int, columns: int) -> Any:
    """An empty float32 matrix that starts on a cache line. A SIMD load across two is half as fast."""
    spare = np.empty(rows * columns + 16, F)
    start = -np.int64(spare.ctypes.data) % 64 // 4
    return spare[start : start + rows * columns].reshape(rows, columns)


scratch = helper(aligned)  # the same, for compiled code


@intrinsic
def keep_alive(context: Any, arrays: Any) -> Any:
    """Keep arrays allocated up to here. numba frees one after its last mention by name."""
    return numba.void(arrays), lambda target, *_: target.get_dummy_value()


@helper
def exp(x: Any) -> Any:
    """A float32 e ** x that vectorizes. It gives 0 below 1e-26, to stay clear of slow subnormals."""
    bounded = min(max(x, F(-60)), F(87))
    twos = np.floor(bounded * F(1.442695) + F(0.5))  # e ** x = 2 ** twos * e ** rest
    rest = bounded - twos * F(0.6931472)
    series = F(1 / 24) + rest * (F(1 / 120) + rest * F(1 / 720))
    series = F(1) + rest * (F(1) + rest * (F(1 / 2) + rest * (F(1 / 6) + rest * series)))
    return F(0) if x < F(-60) else series * np.int32((np.int32(twos) + 127) << 23).view(F)
