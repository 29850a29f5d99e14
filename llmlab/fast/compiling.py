"""How kernels are compiled: once, with the result kept on disk."""

import hashlib
import inspect
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core import event
from numba.extending import intrinsic

if numba.config.DISABLE_JIT:
    raise ImportError("NUMBA_DISABLE_JIT is set, and these kernels cannot run as plain Python")

# numba notices a change to a kernel's own file, but not to the helpers that are compiled into it.
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
VERSION = hashlib.sha256(_SOURCES).hexdigest()[:8]

# Sums may be reordered, which is what lets a loop use vectors. NaN and infinity keep their meaning.
_OPTIONS = {"fastmath": {"reassoc", "contract"}, "error_model": "numpy"}

FLOATS = {n: numba.types.Array(numba.float32, n, "C", readonly=True) for n in (1, 2, 3)}
STRIDED = numba.types.Array(numba.float32, 3, "A", readonly=True)
BLOCKS = numba.types.Array(numba.uint8, 2, "C", readonly=True)
WRITABLE, THREE = numba.float32[:, ::1], numba.types.UniTuple(numba.int64, 3)
TURNS, INTS = numba.complex64[:, ::1], numba.int64[::1]
INT, FLOAT = numba.int64, numba.float32


def instructions(returns: Any) -> Callable[[Callable[..., Any]], Any]:
    """Let compiled code call `write(code, *addresses_and_counts)`, which writes the instructions."""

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
    """A function that only compiled code calls."""
    return numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function)


def kernel(*arguments: Any) -> Callable[[Callable[..., Any]], Any]:
    """A function that Python calls, with arguments of these types."""
    compile = numba.njit([arguments], cache=True, nogil=True, no_cfunc_wrapper=True, **_OPTIONS)
    return lambda function: _cached(compile, function)


def interruptible(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """If Ctrl-C comes while numba hands a result back, it is hidden inside a SystemError."""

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
    """Work for the crew: `function(arguments, part, parts)`. It gives True, unless it raised."""
    signature = numba.boolean(numba.types.CPointer(INT), INT, INT)
    return _cached(numba.cfunc(signature, cache=True, **_OPTIONS), function)


def _cached(compile: Any, function: Callable[..., Any]) -> Any:
    function.__qualname__ += f"_{VERSION}"  # which names its file in the cache
    with event.install_listener("numba:compile", _Announcer()):
        return compile(function)


class _Announcer(event.Listener):  # type: ignore[misc]
    """It hears of real compiling only, and not of loading from the cache."""

    def on_start(self, event: object) -> None:
        _announce()

    def on_end(self, event: object) -> None:
        pass


@cache
def _announce() -> None:
    print("Compiling llmlab's fast kernels for this processor. It happens once.", file=sys.stderr)
