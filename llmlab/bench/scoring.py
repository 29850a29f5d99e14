"""Timing five-shot multiple choice, against lm-evaluation-harness with transformers."""

import random
import time
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from llmlab.bench.measure import Result, installed
from llmlab.experiments.evaluation.running import evaluate
from llmlab.model import load
from llmlab.sources.locate import DEFAULT_REPO

ITEMS, SHOTS = 48, 5
Items = list[dict[str, Any]]


def task(count: int) -> tuple[Items, Items]:
    """Sums in words, each with four choices of several tokens: the items, and the shots."""
    chance, items = random.Random(0), []
    for a, b in chance.sample([(a, b) for a in range(2, 20) for b in range(2, 10)], count + SHOTS):
        thing = chance.choice(["apples", "coins", "books", "shells"])
        question = f"Sam has {a} {thing} and finds {b} more. How many does Sam have now?"
        totals = chance.sample(range(a + b - 2, a + b + 2), 4)
        choices = [f"{total} {thing}" for total in totals]
        prompt = f"Question: {question}\nAnswer:"
        items.append({"prompt": prompt, "choices": choices, "answer": totals.index(a + b)})
    return items[SHOTS:], items[:SHOTS]


class Harness:
    """lm-evaluation-harness on the default model, in float32."""

    def __init__(self, batch_size: int = 8) -> None:
        wrapper = import_module("lm_eval.models.huggingface").HFLM
        self.model = wrapper(DEFAULT_REPO, dtype="float32", device="cpu", batch_size=batch_size)

    def __call__(self, items: Items, shots: Items) -> tuple[list[list[float]], dict[str, float]]:
        """Each item's scores, and the accuracies."""
        datasets = import_module("datasets")
        splits = {"test": items, "train": shots}
        data = {name: datasets.Dataset.from_list(rows) for name, rows in splits.items()}
        config = {
            "task": "local",
            "custom_dataset": lambda **_: datasets.DatasetDict(data),
            "test_split": "test",
            "fewshot_split": "train",
            "fewshot_config": {"sampler": "first_n"},
            "num_fewshot": len(shots),
            "output_type": "multiple_choice",
            "doc_to_text": "prompt",
            "doc_to_choice": "choices",
            "doc_to_target": "answer",
        }
        local = import_module("lm_eval.api.task").ConfigurableTask(config=config)
        local.set_fewshot_seed(0)
        found = import_module("lm_eval.evaluator").evaluate(self.model, {"local": local})
        scores = [[each[0] for each in row["filtered_resps"]] for row in found["samples"]["local"]]
        return scores, {n: found["results"]["local"][f"{n},none"] for n in ("acc", "acc_norm")}


def time_scoring() -> Iterator[Result]:
    """Neither side's time has its loading in it."""
    model, (items, shots), theirs = load(), task(ITEMS), None
    model.logits([0])
    started = time.perf_counter()
    evaluate(model, items, shots=shots, progress=False)
    ours = time.perf_counter() - started
    if installed("lm_eval"):
        harness, started = Harness(), time.perf_counter()
        harness(items, shots)
        theirs = time.perf_counter() - started
    yield Result(f"Score {ITEMS} five-shot items", ours, "lm-eval with transformers", theirs)
