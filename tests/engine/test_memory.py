"""What is allocated, counted in bytes by tracemalloc. Nothing here is timed."""

import tracemalloc
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest

import llmlab
from llmlab import progress
from tests import families, tiny

IDS = list(range(5, 25))


@contextmanager
def allocations():
    tracemalloc.start()
    seen = SimpleNamespace()
    yield seen
    seen.kept, seen.peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its decoded weights take 27 MB."""
    return tiny.write_llama(tmp_path_factory.mktemp("wide") / "m.gguf", "Q4_0", width=1024)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("budget", "low", "high"), [(0, 0, 1e6), ("10 MiB", 8e6, 11.5e6), (None, 26e6, 30e6)]
)
def test_decoded_copies_stay_within_the_budget_and_do_not_change_the_logits(
    wide, budget, low, high
):
    expected, model = llmlab.load(wide).logits(IDS), llmlab.load(wide, memory_budget=budget)
    with allocations() as seen:
        logits = model.logits(IDS)
    assert low < seen.kept < high
    assert np.abs(logits - expected).max() < 1e-3


@pytest.mark.parametrize("name", ["qwen3moe", "deepseek v3"])
def test_experts_and_latent_attention_work_with_no_budget(tmp_path, name):
    path = families.write(name, tmp_path, "F16")
    assert (
        np.abs(llmlab.load(path, memory_budget=0).logits(IDS) - llmlab.load(path).logits(IDS)).max()
        < 1e-3
    )


@pytest.mark.parametrize("budget", [-1, 4, "lots", "4 parsecs", float("nan")])
def test_a_bad_budget_is_named(tiny_path, budget):
    with pytest.raises(llmlab.LLMLabError, match="memory_budget"):
        llmlab.load(tiny_path, memory_budget=budget)


def test_a_long_context_is_not_allocated_until_it_is_used(tiny_path):
    model = llmlab.load(tiny_path, overrides={"llama.context_length": 163_840})
    with allocations() as seen:
        llmlab.Context(model, n_ctx=163_840).complete(IDS, max_tokens=3)
    assert seen.peak < model.kv_size(cache_type="F32").total / 40


@pytest.mark.slow
def test_a_long_prompt_has_a_bar_and_no_prompt_by_prompt_scores(tiny_path, monkeypatch, capsys):
    model = llmlab.load(tiny_path, overrides={"llama.context_length": 8192})
    monkeypatch.setattr(progress, "DELAY", 0)
    with allocations() as seen:
        llmlab.Context(model, n_ctx=8192).complete([5] * 6000, max_tokens=1)
    assert seen.peak < 4 * 6000**2 / 4  # a quarter of one head's table
    assert "/6000 " in capsys.readouterr().err
