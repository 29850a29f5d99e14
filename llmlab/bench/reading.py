"""Timings of the stages that need no weights: opening a header, and tokenizing."""

import re
import sysconfig
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

from llmlab import gguf
from llmlab.bench.measure import Result, installed, race
from llmlab.engine.model import Model
from llmlab.errors import InputError

MEGABYTE = 1_000_000


def run(model: Model) -> Iterator[Result]:
    if (path := model.file.path) is None:
        raise InputError("bench needs a GGUF file on this machine. Convert or download it first.")
    package = installed("gguf")
    theirs = package and partial(package.GGUFReader, path)
    yield race("Open the header", lambda: gguf.read(path).metadata, "gguf", theirs)

    binding = installed("llama_cpp")
    llama = binding and binding.Llama(str(path), vocab_only=True, verbose=False)
    text = ordinary_text(MEGABYTE)
    letters = re.sub("[^a-z]", "", ordinary_text(2 * MEGABYTE).lower())[:MEGABYTE]
    for kind, whole in (("text", text), ("letters with no space", letters)):
        for size, sample in (("100 kB", whole[: len(whole) // 10]), ("1 MB", whole)):
            theirs = llama and partial(llama.tokenize, sample.encode(), special=True)
            ours = partial(model.tokenizer.encode, sample)
            yield race(f"Tokenize {size} of {kind}", ours, "llama.cpp", theirs)


def ordinary_text(size: int) -> str:
    """English and code that every Python has: its language reference, then its own modules."""
    text = "\n".join(dict.fromkeys(topics.values()))
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        if len(text) >= size:
            break
        text += path.read_text(encoding="utf-8")
    return text.encode()[:size].decode(errors="ignore")
