"""Timings of the stages that need no weights: reading a header, tokenizing, sampling, and the doctor."""

import ctypes
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterator
from ctypes import c_int32
from dataclasses import replace
from functools import partial
from itertools import islice, product
from pathlib import Path
from pydoc_data.topics import topics
from string import ascii_letters

import numpy as np

from llmlab import gguf
from llmlab.arrays import Floats
from llmlab.bench.engines import default_chain
from llmlab.bench.measure import Result, installed, race
from llmlab.engine.sequence import Sequence
from llmlab.model import Model
from llmlab.prompts.prompt import Prompt
from llmlab.records.run import Request
from llmlab.sampling.candidates import draw
from llmlab.sampling.chain import Sampling
from llmlab.stopping import StopRules
from llmlab.templates.template import named
from llmlab.tokenizer.bpe import spell
from llmlab.tokenizer.tokenizer import Tokenizer

MEGABYTE = 1_000_000
VOCABULARY, STEPS = 150_000, 100  # a vocabulary of the size that new models have
WEIGHT_BYTES = 4 * 2**30


def time_reading(model: Model, path: Path) -> Iterator[Result]:
    package = installed("gguf")
    theirs = partial(package.GGUFReader, path) if package else None
    yield race("Open the header", lambda: gguf.read(path).metadata, "gguf", theirs)

    llama_tokenize = _llama_tokenizer(path)
    text = ordinary_text(MEGABYTE)
    letters = re.sub("[^a-z]", "", ordinary_text(2 * MEGABYTE).lower())[:MEGABYTE]
    for kind, whole in (("text", text), ("letters with no space", letters)):
        for size, sample in (("100 kB", whole[: len(whole) // 10]), ("1 MB", whole)):
            peer = partial(llama_tokenize, sample.encode()) if llama_tokenize else None
            ours = partial(model.tokenizer.encode, sample)
            yield race(f"Tokenize {size} of {kind}", ours, "llama.cpp", peer)
            if (kind, size) == ("text", "100 kB"):
                afresh = partial(_afresh, model.tokenizer, sample)
                yield race("The same, with no word in its cache", afresh, "llama.cpp", peer)


def _afresh(tokenizer: Tokenizer, text: str) -> None:
    tokenizer.forget_words()
    tokenizer.encode(text)


def _llama_tokenizer(path: Path) -> Callable[[bytes], int] | None:
    """llama.cpp's C tokenizer, called directly. The binding's method tokenizes a long text twice."""
    if (binding := installed("llama_cpp")) is None:
        return None
    try:
        llama = binding.Llama(str(path), vocab_only=True, verbose=False)
    except ValueError:  # it does not know the architecture
        return None

    def tokenize(text: bytes) -> int:
        vocabulary, ids = binding.llama_model_get_vocab(llama.model), (c_int32 * (len(text) + 8))()
        return binding.llama_tokenize(vocabulary, text, len(text), ids, len(ids), True, True)

    return tokenize


def ordinary_text(size: int) -> str:
    """`size` bytes of English and code, from Python's language reference and standard library."""
    text = "\n".join(dict.fromkeys(topics.values()))
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        if len(text) >= size:
            break
        text += path.read_text(encoding="utf-8")
    return text.encode()[:size].decode(errors="ignore")


def time_sampling() -> Iterator[Result]:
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


def time_doctor() -> Iterator[Result]:
    """Time `llmlab doctor` as a whole process. No peer has a doctor, so gguf-dump gives a scale."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.gguf"
        # The file is sparse, so the weights take no room on the disk.
        weights = gguf.Tensor(
            "weights", 0, (WEIGHT_BYTES // 4,), WEIGHT_BYTES, lambda: np.empty(0, "u1")
        )
        gguf.write(path, header(), [weights])
        os.truncate(path, path.stat().st_size + WEIGHT_BYTES)

        def python(*arguments: str) -> None:
            subprocess.run([sys.executable, *arguments, path], check=True, capture_output=True)

        def dump() -> None:
            python("-m", "gguf.scripts.gguf_dump")

        name = f"llmlab doctor on {VOCABULARY:,} tokens"
        theirs = dump if installed("gguf") else None
        yield race(name, lambda: python("-m", "llmlab", "doctor"), "gguf-dump", theirs, turns=2)


def header() -> dict[str, object]:
    """Made-up metadata: a token for each byte, words of two to four letters with merges, and ChatML."""
    letters = ("".join(word) for size in (2, 3, 4) for word in product(ascii_letters, repeat=size))
    words = list(islice(letters, VOCABULARY - 259))
    markers = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    keys = {
        "model": "gpt2",
        "pre": "qwen2",
        "tokens": [*markers, *(spell(bytes([byte])) for byte in range(256)), *words],
        "token_type": [3] * 3 + [1] * (VOCABULARY - 3),
        "merges": [f"{word[:-1]} {word[-1]}" for word in words],
        "bos_token_id": 0,
        "eos_token_id": 2,
    }
    # The architecture is made up. With a real one, the doctor would report missing tensors.
    described = {
        "general.architecture": "hollow",
        "tokenizer.chat_template": named("chatml").source,
    }
    return described | {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
