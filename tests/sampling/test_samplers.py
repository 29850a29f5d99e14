import ctypes

import numpy as np
import pytest

from llmlab import LLMLabError, Sampling
from llmlab.sampling.candidates import draw
from tests import peers

OFF = {"top_k": 0, "top_p": 1, "min_p": 0, "temperature": 1}
LOGITS = np.log([0.1, 0.4, 0.05, 0.3, 0.15])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.1, 0.4, 0.05, 0.3, 0.15]),
        ({"top_k": 2}, [0, 4, 0, 3, 0]),
        ({"top_k": 99}, [0.1, 0.4, 0.05, 0.3, 0.15]),
        ({"top_p": 0.71}, [0, 40, 0, 30, 15]),
        ({"top_p": 0}, [0, 1, 0, 0, 0]),
        ({"min_p": 0.3}, [0, 40, 0, 30, 15]),
        ({"temperature": 0.5}, [100, 1600, 25, 900, 225]),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e-320}, [0, 1, 0, 0, 0]),
        ({"top_k": 3, "top_p": 0.8}, [0, 4, 0, 3, 0]),  # top-p shares out among the survivors
        ({"min_p": 0.5, "temperature": 1e9}, [0, 1, 0, 1, 0]),  # temperature comes last
    ],
)
def test_worked_examples(settings, expected):
    trace = Sampling(**OFF | settings).apply(LOGITS)
    assert np.allclose(trace.probabilities, np.divide(expected, sum(expected)))


def test_each_stage_says_what_it_kept_and_removed():
    trace = Sampling(top_k=4, top_p=0.8, min_p=0.5).apply(LOGITS)
    assert [(s.name, s.kept.tolist(), s.removed.tolist()) for s in trace.stages] == [
        ("top_k", [1, 3, 4, 0], [2]),
        ("top_p", [1, 3, 4], [0]),
        ("min_p", [1, 3], [4]),
        ("temperature", [1, 3], []),
    ]
    assert [trace.removed_by(id) for id in range(5)] == ["top_p", None, "top_k", None, "min_p"]
    assert trace.mass(trace.stages[1]) == pytest.approx(0.85)


def test_greedy_takes_the_first_of_equal_logits():
    assert Sampling(temperature=0).apply([0, 3, 3, 3]).probabilities.tolist() == [0, 1, 0, 0]


def test_the_draw_follows_the_probabilities_and_never_takes_a_banned_token():
    final = Sampling(**OFF).apply([-np.inf, *LOGITS, -np.inf]).final
    drawn = [draw(final, point) for point in (np.arange(1000) + 0.5) / 1000]
    assert np.bincount(drawn).tolist() == [0, 100, 400, 50, 300, 150]
    assert (draw(final, 0.0), draw(final, np.nextafter(1, 0))) == (1, 5)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"temperature": float("nan")}, "temperature"),
        ({"temperature": float("inf")}, "temperature"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"top_k": -2}, "top_k"),
        ({"top_k": 0.9}, "top_k"),
        ({"top_p": 40}, "top_p"),
        ({"min_p": -0.1}, "min_p"),
        ({"seed": 1.5}, "seed"),
        ({"temprature": 1}, "'temprature'. Did you mean temperature"),
    ],
)
def test_a_bad_setting_is_named(settings, words):
    with pytest.raises(LLMLabError, match=words):
        Sampling(**settings)


@pytest.mark.parametrize(
    ("logits", "words"),
    [([-np.inf] * 3, "every token is banned"), ([0, np.nan], "NaN"), ([[0, 1]], "one row")],
)
def test_bad_logits_are_named(logits, words):
    with pytest.raises(LLMLabError, match=words):
        Sampling().apply(logits)


def llama_probabilities(logits, sampling):
    lib = peers.module("llama_cpp")
    data = (lib.llama_token_data * len(logits))(*[(id, x, 0) for id, x in enumerate(logits)])
    candidates = lib.llama_token_data_array(data, len(logits), -1, False)
    for sampler in (
        lib.llama_sampler_init_top_k(sampling.top_k),
        lib.llama_sampler_init_top_p(sampling.top_p, 0),
        lib.llama_sampler_init_min_p(sampling.min_p, 0),
        lib.llama_sampler_init_temp(sampling.temperature),
        lib.llama_sampler_init_dist(0),
    ):
        lib.llama_sampler_apply(sampler, ctypes.byref(candidates))
        lib.llama_sampler_free(sampler)
    probabilities = np.zeros(len(logits))
    for entry in candidates.data[: candidates.size]:
        probabilities[entry.id] = entry.p
    return probabilities


@pytest.mark.parametrize("seed", range(20))
def test_the_chain_leaves_what_llama_cpp_leaves(seed):
    random = np.random.default_rng(seed)
    logits = random.normal(0, 3, 500).astype(np.float32)
    sampling = Sampling(
        top_k=random.choice([0, 5, 40]),
        top_p=random.choice([0.5, 0.95, 1]),
        min_p=random.choice([0, 0.05, 0.3]),
        temperature=random.choice([0, 0.8, 1.5]),
    )
    theirs = llama_probabilities(logits, sampling)
    assert np.abs(sampling.apply(logits).probabilities - theirs).max() < 1e-5
