"""Speed and peak memory on a 7B-shaped Q4_K_M file. Each engine gets a process of its own."""

import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import psutil

from llmlab.bench import synthetic
from llmlab.bench.measure import Result, installed
from llmlab.cache.kv import KVCache
from llmlab.engine.loading import load
from llmlab.sources.cache_folder import cache_folder
from llmlab.transformer.batch import Feed

PASSES = [list(range(3, 131)), [5], [6]]  # a prompt, then one token at a time
BUDGET = "4 GiB"  # the default on a machine with 16
Figures = tuple[float, float, float]  # seconds for the prompt and for one token; peak GiB


def run() -> Iterator[Result]:
    with tempfile.TemporaryDirectory(dir=cache_folder()) as folder:
        path = synthetic.write_llama(Path(folder) / "7b.gguf", "Q4_K_M", synthetic.LLAMA_2_7B)
        ours = _apart(_ours, path)
        theirs = _apart(_llama_cpp, path) if installed("llama_cpp") else (None,) * 3
    names = (f"Read a prompt of {len(PASSES[0])} tokens", "Generate one token", "Peak memory")
    for name, unit, figure, peer in zip(names, ("s", "s", "GiB"), ours, theirs, strict=True):
        yield Result(name, figure, "llama.cpp", peer, unit)


def _apart(engine: Callable[[Path], Iterator[object]], path: Path) -> Figures:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_measure, engine, path).result()


def _measure(engine: Callable[[Path], Iterator[object]], path: Path) -> Figures:
    """`engine` yields once when it has loaded, and then after each pass."""
    sizes = [0]

    def watch() -> None:
        while True:
            sizes.append(psutil.Process().memory_info().rss)  # includes the mapped file
            time.sleep(0.02)

    threading.Thread(target=watch, daemon=True).start()
    loaded, first, *_, last = (time.perf_counter() for _ in engine(path))
    return first - loaded, (last - first) / (len(PASSES) - 1), max(sizes) / 2**30


def _ours(path: Path) -> Iterator[object]:
    decoder = load(path, memory_budget=BUDGET).decoder
    cache = KVCache(decoder.config.cache_shape, limit=512)
    yield None
    for ids in PASSES:
        yield decoder.forward([Feed(cache, ids)])


def _llama_cpp(path: Path) -> Iterator[object]:
    binding = installed("llama_cpp")
    assert binding is not None
    llama = binding.Llama(str(path), n_ctx=512, n_threads=os.cpu_count(), verbose=False)
    yield None
    for ids in PASSES:
        yield llama.eval(ids)
