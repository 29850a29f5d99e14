"""How long `llmlab doctor` takes as a whole process, on a vocabulary of the size that new models have."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from itertools import islice, product
from pathlib import Path
from string import ascii_letters

import numpy as np

from llmlab import gguf
from llmlab.bench.measure import Result, installed, race
from llmlab.templates.template import named
from llmlab.tokenizer.byte_level import spell

VOCABULARY, WEIGHT_BYTES = 150_000, 4 * 2**30


def run() -> Iterator[Result]:
    """No peer has a doctor. The gguf package's own dump, which only reads the header, gives a scale."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.gguf"
        # The weights are a hole in the file, which takes no room on the disk.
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
    """The bytes, words of two to four letters with a merge for each, and ChatML."""
    letters = ("".join(word) for size in (2, 3, 4) for word in product(ascii_letters, repeat=size))
    words, markers = (
        list(islice(letters, VOCABULARY - 259)),
        ["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
    )
    keys = {
        "model": "gpt2",
        "pre": "qwen2",
        "tokens": [*markers, *(spell(bytes([byte])) for byte in range(256)), *words],
        "token_type": [3] * 3 + [1] * (VOCABULARY - 3),
        "merges": [f"{word[:-1]} {word[-1]}" for word in words],
        "bos_token_id": 0,
        "eos_token_id": 2,
    }
    # Of an architecture that llmlab runs, the doctor would miss the real tensors.
    described = {
        "general.architecture": "hollow",
        "tokenizer.chat_template": named("chatml").source,
    }
    return described | {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
