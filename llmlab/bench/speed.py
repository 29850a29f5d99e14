"""The speed of prefill and decode, beside llama.cpp and transformers."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

from llmlab.bench import synthetic
from llmlab.bench.engines import N_CTX, Engine, EngineProcess, LlamaCpp, LLMLab, Transformers
from llmlab.bench.measure import Result, race
from llmlab.context import Context
from llmlab.downloads.cache_folder import cache_folder
from llmlab.errors import warn
from llmlab.kernels import thread_count
from llmlab.model import load
from llmlab.sources.locate import DEFAULT_REPO, default_model
from llmlab.sources.quantizer import quantize_model


class Work(NamedTuple):
    name: str
    tokens: int
    depth: int | None = None  # None times prefill. A number times decode, after that many tokens
    slots: int = 1


PROMPT, GENERATE = Work("prompt of 512", 512), Work("generate 128", 128, 0)
EIGHT = Work("generate in 8 slots", 32, 0, 8)
SHORT = Work("generate 32", 32, 0)
EVERYTHING = (PROMPT, GENERATE, Work("generate at depth 2,048", 128, 2048), EIGHT)
BRIEF = (Work("prompt of 128", 128), Work("generate 8", 8, 0))
TURNS = 3


def usual(kernels: str) -> Iterator[Result]:
    """Time the default model in two quantizations, and a file with the shape of Llama 3.2 1B."""
    with tempfile.TemporaryDirectory(dir=cache_folder()) as name:
        folder, source = Path(name), default_model().location
        for mix in ("Q8_0", "Q4_0"):
            quantize_model(source, folder / mix, mix)
        theirs = (
            partial(Transformers, DEFAULT_REPO, thread_count())
            if find_spec("transformers")
            else None
        )
        ours = partial(LLMLab, folder / "Q8_0", "numpy")
        yield from _beside("135M in numpy", ours, "transformers", theirs, (PROMPT, GENERATE))
        yield from of_file("135M Q8_0", folder / "Q8_0", kernels)
        yield from of_file("135M Q4_0", folder / "Q4_0", kernels, (PROMPT, GENERATE))
        path = synthetic.write_llama(folder / "1b", "Q4_K_M", synthetic.LLAMA_3_1B)
        yield from of_file("1B Q4_K_M", path, kernels, (PROMPT, GENERATE, EIGHT))


def large(kernels: str) -> Iterator[Result]:
    with tempfile.TemporaryDirectory(dir=cache_folder()) as folder:
        path = synthetic.write_llama(Path(folder) / "7b", "Q4_K_M", synthetic.LLAMA_2_7B)
        yield from of_file("7B Q4_K_M", path, kernels, BRIEF)


def of_file(
    label: str, path: Path, kernels: str, works: Sequence[Work] = EVERYTHING
) -> Iterator[Result]:
    most = min(load(path).trained_length, N_CTX)
    fitting = [work for work in works if work.tokens + (work.depth or 0) < most]
    if others := [work.name for work in works if work not in fitting]:
        message = (
            f"The model takes only {most:,} tokens, so these are left out: {'; '.join(others)}."
        )
        warn(message)
    yield from _of_works(label, path, kernels, fitting)
    yield _first_token(label, path, kernels, bool(find_spec("llama_cpp")))


def in_other_formats(kernels: str) -> Iterator[Result]:
    """Every matrix in one format. The file has 4 of the 1B's layers, and a quarter of its vocabulary."""
    size = synthetic.LLAMA_3_1B | {"layers": 4, "vocabulary": 32_000}
    with tempfile.TemporaryDirectory(dir=cache_folder()) as folder:
        for type in ("Q2_K", "Q3_K", "IQ4_XS", "IQ4_NL", "MXFP4"):
            path = synthetic.write_llama(Path(folder) / type, type, size, is_pure=True)
            yield from islice(_of_works(f"0.3B {type}", path, kernels, [SHORT]), 1)


def of_other_families(kernels: str) -> Iterator[Result]:
    writers = {"0.8B hybrid": synthetic.write_hybrid, "MXFP4 experts": synthetic.write_experts}
    with tempfile.TemporaryDirectory(dir=cache_folder()) as folder:
        for label, write in writers.items():
            yield from _of_works(label, write(Path(folder) / label), kernels, [PROMPT, SHORT])


def _of_works(label: str, path: Path, kernels: str, works: Sequence[Work]) -> Iterator[Result]:
    theirs = partial(LlamaCpp, path, thread_count()) if find_spec("llama_cpp") else None
    return _beside(label, partial(LLMLab, path, kernels), "llama.cpp", theirs, works)


def under_a_schema(kernels: str) -> Iterator[Result]:
    """What a grammar costs. The default model in Q8_0 is the quickest, so there its share is largest."""
    with tempfile.TemporaryDirectory(dir=cache_folder()) as folder:
        quantize_model(default_model().location, path := Path(folder) / "Q8_0", "Q8_0")
        model = load(path, kernels=kernels)
        ask = "List towns in JSON, each with a name and a description."
        prompt = model.prompt([{"role": "user", "content": ask}])
        # Inside a string almost every token fits, which is the most work for the mask and its record.
        fields = {"name": {"type": "string"}, "description": {"type": "string"}}
        town = {"type": "object", "properties": fields, "required": list(fields)}
        schemas = ({"type": "array", "items": town, "minItems": 50}, None)
        seconds: list[list[float]] = [[], []]
        for _ in range(TURNS):
            streams = [
                Context(model).stream(
                    prompt, json_schema=schema, seed=0, max_tokens=GENERATE.tokens
                )
                for schema in schemas
            ]
            next(zip(*streams, strict=True))  # the prefill
            # They take turns at every token, so that a busy moment hits both alike.
            for stream, times in cycle(zip(streams, seconds, strict=True)):
                started = time.perf_counter()
                if next(stream, None) is None:
                    break
                times.append(time.perf_counter() - started)
        held, free = (len(times) / sum(times) for times in seconds)
    yield Result("135M Q8_0: generate under a JSON schema", held, "no schema", free, "tok/s")


def _beside(
    label: str,
    ours: Callable[[], Engine],
    peer: str,
    theirs: Callable[[], Engine] | None,
    works: Sequence[Work],
) -> Iterator[Result]:
    """Compare two engines' speed and peak memory. They take turns, and each one's best counts."""
    with ExitStack() as stack:
        engines = [stack.enter_context(EngineProcess(ours))]
        try:
            engines += [stack.enter_context(EngineProcess(theirs))] if theirs else []
        except (ValueError, OSError, BrokenExecutor) as error:
            warn(f"{peer} is left out: {error!s:.200}")
        results = {}
        for work in works:
            turns = [[_speed(engine, work) for engine in engines] for _ in range(TURNS)]
            best = [*map(max, zip(*turns, strict=True)), None]
            results[work] = Result(f"{label}: {work.name}", best[0] or 0, peer, best[1], "tok/s")
            yield results[work]
        if EIGHT in results and GENERATE in results:
            name, alone = f"{label}: 8 slots against 1", results[GENERATE].ours
            yield replace(results[EIGHT], name=name, peer="one slot", theirs=alone)
        peaks = [engine.peak_bytes / 2**20 for engine in engines]
        yield Result(f"{label}: peak memory", peaks[0], peer, next(iter(peaks[1:]), None), "MiB")


def _speed(engine: EngineProcess, work: Work) -> float:
    if work.depth is None:
        return work.tokens / engine.seconds("prefill", work.tokens)
    return work.tokens * work.slots / engine.seconds("decode", work.tokens, work.depth, work.slots)


def _first_token(label: str, path: Path, kernels: str, has_peer: bool) -> Result:
    """The time to the first token, as whole processes, so that starting Python and loading count."""

    def python(*arguments: str) -> Callable[[], object]:
        return partial(
            subprocess.run, [sys.executable, *arguments, path], check=True, capture_output=True
        )

    ours = python("-m", "llmlab", "run", "-p", "Hello", "-n", "1", "--kernels", kernels, "-m")
    llama = f"llama_cpp.Llama(sys.argv[1], n_threads={thread_count()}, n_threads_batch={thread_count()})"
    theirs = python("-c", f"import sys, llama_cpp; {llama}('Hello', max_tokens=1)")
    return race(f"{label}: first token", ours, "llama.cpp", theirs if has_peer else None, turns=2)
