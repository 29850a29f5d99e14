"""Timing the doctor on a fine-tune's data."""

import json
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from llmlab.bench.measure import Result, installed, peak_of
from llmlab.bench.stages import ordinary_text
from llmlab.sources.locate import DEFAULT_REPO

ROWS, SAMPLED = 100_000, 5_000


def time_examples() -> Iterator[Result]:
    """The whole command, on short chats. The peer only renders and tokenizes a sample of them."""
    words = ordinary_text(1_000_000).split()

    def chat(number: int) -> list[dict[str, str]]:
        at = number * 37 % (len(words) - 40)
        texts = {"user": words[at : at + 12], "assistant": words[at + 12 : at + 36]}
        return [
            {"role": role, "content": f"{number}. {' '.join(text)}"} for role, text in texts.items()
        ]

    figures = []
    for rows in (ROWS // 10, ROWS):
        with tempfile.TemporaryDirectory() as folder:
            with (path := Path(folder) / "chats.jsonl").open("w") as file:
                file.writelines(json.dumps({"messages": chat(n)}) + "\n" for n in range(rows))
            figures.append(
                peak_of([sys.executable, "-m", "llmlab", "doctor", "--examples", str(path)])
            )
    (_, fewer), (seconds, peak) = figures
    theirs = None
    if transformers := installed("transformers"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(DEFAULT_REPO)
        started = time.perf_counter()
        for number in range(SAMPLED):
            tokenizer.apply_chat_template(chat(number))
        theirs = (time.perf_counter() - started) * ROWS / SAMPLED
    yield Result(f"Check {ROWS:,} chats", seconds, "transformers, only tokenizing", theirs)
    yield Result("Its peak memory", peak / 2**20, "itself, on a tenth", fewer / 2**20, "MiB")
