"""Timings of choosing one token, on a vocabulary of the size that new models have."""

import ctypes
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from llmlab.arrays import Floats
from llmlab.bench.engines import default_chain
from llmlab.bench.measure import Result, installed, race
from llmlab.engine.sequence import Sequence
from llmlab.prompts.prompt import Prompt
from llmlab.records.run import Request
from llmlab.sampling.candidates import draw
from llmlab.sampling.chain import Sampling
from llmlab.stopping import StopRules
from llmlab.tokenizer.tokenizer import Tokenizer

VOCABULARY, STEPS = 150_000, 100


def run() -> Iterator[Result]:
    rows = np.random.default_rng(0).standard_normal((STEPS, VOCABULARY), np.float32) * 3
    sampling, theirs = Sampling(seed=1), _llama_chain(rows)
    tokenizer = _tokenizer()
    request = Request(Prompt("", ()), sampling, StopRules(frozenset({0, 1}), (), None, None), 0)

    def sample() -> None:
        for logits in rows:
            draw(sampling.apply(logits).final, 0.5)

    def sample_and_record() -> None:
        sequence = Sequence(request, tokenizer)
        for logits in rows:
            sequence.sample(logits)

    for name, ours in (
        (f"Sample a token from {VOCABULARY:,} logits", sample),
        ("The same, and record the step", sample_and_record),
    ):
        result = race(name, ours, "llama.cpp", theirs)
        each = [seconds and 1000 * seconds / STEPS for seconds in (result.ours, result.theirs)]
        yield replace(result, ours=each[0] or 0.0, theirs=each[1], unit="ms")


def _tokenizer() -> Tokenizer:
    keys = {"model": "gpt2", "pre": "gpt-2", "merges": ["1 2"]}
    texts = [str(id) for id in range(VOCABULARY)]
    return Tokenizer({f"tokenizer.ggml.{k}": v for k, v in (keys | {"tokens": texts}).items()})


def _llama_chain(rows: Floats) -> Callable[[], None] | None:
    if (lib := installed("llama_cpp")) is None:
        return None
    chain = default_chain(lib)
    entries = np.zeros(VOCABULARY, [("id", "i4"), ("logit", "f4"), ("p", "f4")])
    ids, data = np.arange(VOCABULARY, dtype="i4"), entries.ctypes.data_as(lib.llama_token_data_p)

    def sample() -> None:
        for logits in rows:
            entries["id"], entries["logit"] = ids, logits  # llama.cpp too fills its list each step
            candidates = lib.llama_token_data_array(data, VOCABULARY, -1, False)
            lib.llama_sampler_apply(chain, ctypes.byref(candidates))

    return sample
