"""A thread pool for tasks that take microseconds.

Waking a thread takes longer than such a task. So the workers spin on a shared array, the board, and
sleep only once it has been quiet for a while. The thread that posts a task works on it too, so it
gets done even if no worker is awake, or after a fork has left them all behind.
"""

import atexit
import os
import threading
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils

from llmlab.kernels import thread_count
from llmlab.kernels.numba.compiling import (
    INT,
    INTS,
    address,
    array_at,
    helper,
    instructions,
    keep_alive,
    kernel,
)
from llmlab.kernels.numba.vectors import FEATURES, I8, I64

# Indices into the board. Those that different threads write are a cache line apart.
LEFT, TASK, ARGUMENTS, PARTS, DONE, FAILED, TAKEN, CLOSED, POOL_SIZE = 0, 1, 2, 3, 8, 9, 16, 24, 25
SIZE = 32
HAS_PAUSE = "+sse2" in FEATURES
PATIENCE = (
    200_000 if HAS_PAUSE else 10_000_000
)  # spins before a worker sleeps: a few milliseconds, which outlasts sampling
THREADS = thread_count()


def _atomic(operation: str) -> Any:
    """Make an atomic load, add or exchange for an entry of the board. It gives the old value."""

    @instructions(INT)
    def change(code: Any, board: Any, place: Any, value: Any) -> Any:
        at = code.gep(code.inttoptr(board, I64.as_pointer()), [place])
        if operation == "look":
            return code.load_atomic(at, "acquire", 8)
        return code.atomic_rmw(operation, at, value, "acq_rel")

    return change


look, add, swap = map(_atomic, ("look", "add", "xchg"))


@instructions(numba.void)
def _pause(code: Any) -> None:
    """Wait a moment, and leave the core to any other thread that shares it."""
    if HAS_PAUSE:
        type = ir.FunctionType(ir.VoidType(), [])
        code.call(cgutils.get_or_insert_function(code.module, type, "llvm.x86.sse2.pause"), [])


@helper
def pool_size(board: int) -> Any:
    """The number of threads. It is read at run time, since compiled code is cached across processes."""
    return look(board, POOL_SIZE, 0)


@instructions(numba.int8)
def _do(code: Any, task: Any, arguments: Any, part: Any, parts: Any) -> Any:
    function = code.inttoptr(task, ir.FunctionType(I8, [I64] * 3).as_pointer())
    return code.and_(code.call(function, [arguments, part, parts]), I8(1))


@helper
def _take_parts(board: int) -> None:
    """Claim and run parts of the task until none is left. It cannot change while a part is running."""
    places = array_at(board, SIZE, np.int64)
    left = add(board, LEFT, -1)
    while left > 0:
        if not _do(places[TASK], places[ARGUMENTS], places[PARTS] - left, places[PARTS]):
            places[FAILED] = 1
        add(board, DONE, 1)
        left = add(board, LEFT, -1)


@kernel(INT, INT, INTS, INT)
def parallel_for(board: int, task: int, arguments: Any, parts: int) -> None:
    """Run all the parts of a task on the thread pool, and return when they are done."""
    places, failed = array_at(board, SIZE, np.int64), 0
    if parts == 1 or swap(board, TAKEN, 1):  # or another Python thread is using the pool
        for part in range(parts):
            failed |= 1 - _do(task, address(arguments), part, parts)
    else:
        places[DONE], places[FAILED] = 0, 0
        places[TASK], places[ARGUMENTS], places[PARTS] = task, address(arguments), parts
        swap(board, LEFT, parts)
        _take_parts(board)
        while look(board, DONE, 0) < parts:
            _pause()
        failed = places[FAILED]
        swap(board, TAKEN, 0)
    keep_alive(arguments)
    if failed:
        raise MemoryError  # nothing else can go wrong in a task


@kernel(INT)
def _watch(board: int) -> None:
    quiet = 0
    while quiet < PATIENCE and not look(board, CLOSED, 0):
        quiet += 1
        _pause()
        if look(board, LEFT, 0) > 0:
            _take_parts(board)
            quiet = 0


class ThreadPool:
    def __init__(self) -> None:
        self._reset()
        atexit.register(self._close)  # or workers could run code that Python has freed
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def board(self) -> int:
        """Wake the workers, and give the board's address."""
        while self._asleep:
            self._wake()
        return self._address

    def parallel_for(self, task: Any, parts: int, *arguments: Any) -> None:
        """Run a task from Python. Each argument is an integer, or an array, passed by its address."""
        numbers = [a.ctypes.data if isinstance(a, np.ndarray) else a for a in arguments]
        parallel_for(self.board(), task.address, np.array(numbers, np.int64), parts)

    def _reset(self) -> None:
        memory = np.zeros(SIZE + 8, np.int64)
        self._board = memory[-memory.ctypes.data % 64 // 8 :]  # from the start of a cache line
        self._board[POOL_SIZE] = THREADS
        self._address = int(self._board.ctypes.data)
        alarms = [threading.Semaphore(0) for _ in range(THREADS - 1)]
        self._asleep = list(alarms)
        self._threads = [threading.Thread(target=self._help, args=[a], daemon=True) for a in alarms]
        self._unstarted = list(self._threads)

    def _wake(self) -> None:
        try:
            self._asleep.pop().release()
            self._unstarted.pop().start()
        except IndexError:  # they have all been started, or another thread has just woken them
            pass

    def _help(self, alarm: threading.Semaphore) -> None:
        while alarm.acquire() and not self._board[CLOSED]:
            _watch(self._address)
            self._asleep.append(alarm)
            if self._board[CLOSED]:
                return

    def _close(self) -> None:
        self._board[CLOSED] = 1
        for alarm in self._asleep:
            alarm.release()
        for thread in filter(threading.Thread.is_alive, self._threads):
            thread.join(1)


POOL = ThreadPool()
