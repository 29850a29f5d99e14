"""The engines that are timed. Each runs in a process of its own, with its own threads and peak memory."""

import importlib
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any, Protocol, Self

import psutil

from llmlab.context import Context
from llmlab.model import load
from llmlab.sampling.chain import Sampling

N_CTX = 2304
SETTLE = 0.2  # seconds: for the other engine's threads to stop spinning
_worker: dict[str, Any] = {"peak": 0}  # the engine and its peak memory, in its own process


class Engine(Protocol):
    def prefill(self, tokens: int) -> float:
        """The seconds that it takes to run a prompt of `tokens` into an empty KV cache."""

    def decode(self, tokens: int, depth: int, slots: int) -> float:
        """The seconds that it takes to generate `tokens` in each slot, after `depth` cached tokens."""


def prompt(tokens: int, slot: int = 0) -> list[int]:
    return [3 + (slot + 7 * place) % 250 for place in range(tokens)]


class LLMLab:
    def __init__(self, path: Path, kernels: str) -> None:
        self._model = load(path, kernels=kernels)
        self._deep: Context | None = None

    def prefill(self, tokens: int) -> float:
        started = time.perf_counter()
        Context(self._model, N_CTX).complete(prompt(tokens), max_tokens=1)
        return time.perf_counter() - started

    def decode(self, tokens: int, depth: int, slots: int) -> float:
        context = Context(self._model, N_CTX if depth else tokens + 1, slots)
        if depth:
            context = self._deep = self._deep or context
            context.complete(prompt(depth), max_tokens=0)
        prompts, started = [prompt(depth + 1, slot) for slot in range(slots)], time.perf_counter()
        # One stop token that is all but never drawn, so that each step is recorded as usual.
        runs = context.complete_many(prompts, max_tokens=tokens, stop_ids=[3], seed=1)
        return (
            (time.perf_counter() - started) * slots * tokens / sum(len(run.steps) for run in runs)
        )


class LlamaCpp:
    """llama.cpp through its C API, with its defaults: an F16 KV cache, and flash attention if it can."""

    def __init__(self, path: Path, threads: int) -> None:
        lib = self._lib = importlib.import_module("llama_cpp")
        importlib.import_module("llama_cpp._logger").set_verbose(False)
        lib.llama_backend_init()
        model = lib.llama_model_load_from_file(bytes(path), lib.llama_model_default_params())
        if not model:
            raise ValueError("llama.cpp cannot load this file.")
        settings = lib.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max, settings.kv_unified = N_CTX, 8, True
        settings.n_threads = settings.n_threads_batch = threads
        self._context = lib.llama_init_from_model(model, settings)
        self._memory = lib.llama_get_memory(self._context)
        self._batch = lib.llama_batch_init(N_CTX, 0, 1)
        self._chain, self._depth = default_chain(lib), 0

    def prefill(self, tokens: int) -> float:
        self._go_to(0)
        started = time.perf_counter()
        self._run_batch([(id, place, 0) for place, id in enumerate(prompt(tokens))], wanted=1)
        return time.perf_counter() - started

    def decode(self, tokens: int, depth: int, slots: int) -> float:
        self._go_to(depth)
        ids, started = prompt(slots), time.perf_counter()
        for step in range(tokens):
            ids = self._run_batch([(id, depth + step, slot) for slot, id in enumerate(ids)], slots)
        return time.perf_counter() - started

    def _go_to(self, depth: int) -> None:
        if depth and depth == self._depth:
            self._lib.llama_memory_seq_rm(self._memory, 0, depth, -1)
            return
        self._lib.llama_memory_clear(self._memory, True)
        if depth:
            self._run_batch([(id, place, 0) for place, id in enumerate(prompt(depth))], wanted=1)
        self._depth = depth

    def _run_batch(self, entries: list[tuple[int, int, int]], wanted: int) -> list[int]:
        """Run a batch of (id, position, slot), and sample a token after each of the last `wanted`."""
        batch, first = self._batch, len(entries) - wanted
        batch.n_tokens = len(entries)
        for i, (id, position, slot) in enumerate(entries):
            batch.token[i], batch.pos[i], batch.logits[i] = id, position, i >= first
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, slot
        if self._lib.llama_decode(self._context, batch):
            raise ValueError("llama.cpp could not decode.")
        sample = self._lib.llama_sampler_sample
        return [sample(self._chain, self._context, i) for i in range(first, len(entries))]


def default_chain(lib: Any) -> Any:
    defaults = Sampling()
    chain = lib.llama_sampler_chain_init(lib.llama_sampler_chain_default_params())
    for sampler in (
        lib.llama_sampler_init_top_k(defaults.top_k),
        lib.llama_sampler_init_top_p(defaults.top_p, 0),
        lib.llama_sampler_init_min_p(defaults.min_p, 0),
        lib.llama_sampler_init_temp(defaults.temperature),
        lib.llama_sampler_init_dist(1),
    ):
        lib.llama_sampler_chain_add(chain, sampler)
    return chain


class Transformers:
    """transformers' `generate`, in float32. It is not timed at depth, or with several slots."""

    def __init__(self, repo: str, threads: int) -> None:
        self._torch, transformers = map(importlib.import_module, ("torch", "transformers"))
        self._torch.set_num_threads(threads)
        transformers.logging.disable_progress_bar()
        transformers.logging.set_verbosity_error()
        self._model = transformers.AutoModelForCausalLM.from_pretrained(
            repo, dtype=self._torch.float32
        )

    def prefill(self, tokens: int) -> float:
        return self._generate(tokens, 1)

    def decode(self, tokens: int, depth: int, slots: int) -> float:
        return self._generate(1, tokens)

    def _generate(self, given: int, tokens: int) -> float:
        defaults, started = Sampling(), time.perf_counter()
        chain = {
            name: getattr(defaults, name) for name in ("temperature", "top_k", "top_p", "min_p")
        }
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        self._model.generate(
            self._torch.tensor([prompt(given)]), do_sample=True, **chain, **lengths
        )
        return time.perf_counter() - started


class EngineProcess:
    def __init__(self, make: Callable[[], Engine]) -> None:
        self._make, self._pool = make, ProcessPoolExecutor(1, get_context("spawn"))

    def __enter__(self) -> Self:
        self._pool.submit(_start, self._make).result()
        return self

    def __exit__(self, *error: object) -> None:
        self._pool.shutdown()

    def seconds(self, work: str, *arguments: int) -> float:
        time.sleep(SETTLE)
        return self._pool.submit(_call, work, *arguments).result()

    @property
    def peak_bytes(self) -> int:
        """The peak resident memory, which includes the memory-mapped file."""
        return self._pool.submit(_peak).result()


def _start(make: Callable[[], Engine]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C ends it at once, with no traceback

    def watch() -> None:
        while _peak():
            time.sleep(0.1)

    threading.Thread(target=watch, daemon=True).start()
    _worker["engine"] = make()
    _call("decode", 1, 0, 1)  # a warm-up: reads the weights, and compiles or dequantizes


def _call(work: str, *arguments: int) -> float:
    return getattr(_worker["engine"], work)(*arguments)


def _peak() -> int:
    _worker["peak"] = max(_worker["peak"], psutil.Process().memory_info().rss)
    return _worker["peak"]
