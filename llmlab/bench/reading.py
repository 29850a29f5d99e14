"""Timings of the stages that need no weights: opening a header, and tokenizing."""

import re
import sysconfig
from collections.abc import Callable, Iterator
from ctypes import c_int32
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

from llmlab import gguf
from llmlab.bench.measure import Result, installed, race
from llmlab.model import Model

MEGABYTE = 1_000_000


def run(model: Model, path: Path) -> Iterator[Result]:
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


def _llama_tokenizer(path: Path) -> Callable[[bytes], int] | None:
    """The C function itself. The binding's method does the work twice for a long text."""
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
    """English and code that every Python has: its language reference, then its own modules."""
    text = "\n".join(dict.fromkeys(topics.values()))
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        if len(text) >= size:
            break
        text += path.read_text(encoding="utf-8")
    return text.encode()[:size].decode(errors="ignore")
