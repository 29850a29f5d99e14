"""Speculative decoding at its best: the model goes on copying some code that it has read twice."""

import inspect
import shutil
import tempfile
import textwrap
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

from llmlab.bench.measure import LLMLAB, Host, Result, hosting
from llmlab.downloads.cache_folder import cache_folder
from llmlab.errors import ServerError, warn
from llmlab.kernels import thread_count
from llmlab.sources.locate import default_model
from llmlab.sources.quantizer import quantize_model

TOKENS, TURNS = 128, 4
SETTLE = 0.2  # seconds: for the other servers' threads to stop spinning


def time_drafts(kernels: str) -> Iterator[Result]:
    with tempfile.TemporaryDirectory(dir=cache_folder()) as folder:
        f16 = default_model().location
        q8, q4 = (quantize_model(f16, Path(folder) / mix, mix) for mix in ("Q8_0", "Q4_0"))
        lookup = ["--spec-type", "ngram-simple"]
        yield from _beside("135M Q8_0: prompt lookup", q8, lookup, lookup, kernels)
        theirs = ["-md", q4, "--spec-type", "draft-simple"]
        yield from _beside("135M F16: a Q4_0 draft", f16, ["-md", q4], theirs, kernels)


def _beside(
    name: str, model: object, ours: Sequence[object], theirs: Sequence[object], kernels: str
) -> Iterator[Result]:
    flags = ["-m", model, "-np", 1, "-c", 2048]
    with ExitStack() as stack:
        commands = ([*LLMLAB, *flags, "--kernels", kernels, *more] for more in (ours, []))
        hosts = [stack.enter_context(hosting(command)) for command in commands]
        try:
            if peer := shutil.which("llama-server"):
                hosts.append(
                    stack.enter_context(hosting([peer, *flags, "-t", thread_count(), *theirs]))
                )
        except ServerError as error:
            warn(f"llama-server is left out. {error}")
        # The first turn fills each cache, so that the best one has no prompt to read.
        turns = [list(map(_speed, hosts)) for _ in range(TURNS)]
    drafted, plain, *others = map(max, zip(*turns, strict=True))
    yield Result(name, drafted, "llama-server", next(iter(others), None), "tok/s")
    yield Result(f"{name}, against none", drafted, "no draft", plain, "tok/s")


def _speed(host: Host) -> float:
    code = inspect.getsource(textwrap.dedent)[:900]
    body = {"prompt": f"{code}\n\n{code}\n\n{code[:30]}", "temperature": 0, "n_predict": TOKENS}
    time.sleep(SETTLE)
    started = time.perf_counter()
    reply = host.client.post("/completion", json=body).raise_for_status().json()
    return reply["tokens_predicted"] / (time.perf_counter() - started)
