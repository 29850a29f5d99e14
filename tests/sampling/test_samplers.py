import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmlab import LLMLabError, Sampling
from llmlab.sampling.candidates import draw, largest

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
        ({"repeat_penalty": 0}, "repeat_penalty"),
        ({"presence_penalty": float("nan")}, "presence_penalty"),
        ({"dry_multiplier": -1}, "dry_multiplier"),
        ({"mirostat": 3}, "mirostat"),
        ({"ignore_eos": "no"}, "ignore_eos"),
        ({"logit_bias": {1: float("nan")}}, "logit_bias"),
        ({"logit_bias": {1: True}}, "logit_bias"),
        ({"logit_bias": {-1: 1}}, "logit_bias"),
        ({"logit_bias": [1, 2]}, "logit_bias"),
        ({"samplers": ["top_j"]}, "Did you mean top_"),
        ({"samplers": [lambda candidates: candidates]}, "two arguments"),
        ({"dry_sequence_breakers": ["x" * 41]}, "0 to 40, not 41"),
        ({"dry_sequence_breakers": ["x"] * 257}, "0 to 256, not 257"),
        ({"cfg_negative_prompt": 1.5}, "cfg_negative_prompt"),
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


def test_the_defaults_are_llama_servers():
    s = Sampling()
    assert (s.temperature, s.top_k, s.top_p, s.min_p, s.typical_p) == (0.8, 40, 0.95, 0.05, 1)
    assert [stage.name for stage in s.apply(LOGITS).stages] == [
        "top_k",
        "top_p",
        "min_p",
        "temperature",
    ]
    assert repr(s) == "Sampling()"


EVERYTHING_ON = {
    "logit_bias": {0: 0.1}, "cfg_scale": 1.1, "repeat_penalty": 1.1, "dry_multiplier": 1,
    "top_n_sigma": 9, "tfs_z": 0.999, "typical_p": 0.99, "xtc_probability": 0.1,
}  # fmt: skip


def test_the_order_of_the_whole_chain():
    trace = Sampling(**EVERYTHING_ON).apply(LOGITS, negative_logits=LOGITS)
    assert [stage.name for stage in trace.stages] == [
        "logit_bias", "guidance", "penalties", "dry", "top_n_sigma", "top_k", "tfs_z", "typ_p",
        "top_p", "min_p", "xtc", "temperature",
    ]  # fmt: skip


def test_mirostat_takes_the_place_of_the_listed_stages():
    trace = Sampling(**EVERYTHING_ON, mirostat=2).apply(LOGITS, negative_logits=LOGITS)
    assert [s.name for s in trace.stages] == ["logit_bias", "guidance", "temperature", "mirostat"]


@pytest.mark.parametrize("order", [["temperature", "min_p"], "tm", "temp;min-p", ("Temp", "minp")])
def test_temperature_before_a_filter_lets_more_through(order):
    settings = {"min_p": 0.5, "temperature": 100}
    assert len(Sampling(**settings).apply(LOGITS).final) == 2
    assert len(Sampling(**settings, samplers=order).apply(LOGITS).final) == 5


# Sorted, the probabilities are .5 .25 .1 .07 .05 .03. Their second differences are .10 .12 .01 0,
# and the running shares of those are .435, .957, 1 and 1.
@pytest.mark.parametrize(
    ("z", "min_keep", "kept"), [(0.4, 0, 1), (0.9, 0, 1), (0.96, 0, 2), (0.5, 3, 3), (0.5, 4, 6)]
)
def test_tail_free_on_a_worked_example(z, min_keep, kept):
    logits = np.log([0.07, 0.5, 0.03, 0.25, 0.1, 0.05])
    trace = Sampling(**OFF, tfs_z=z, min_keep=min_keep).apply(logits)
    assert trace.stages[0].kept.tolist() == [1, 3, 4, 0, 5, 2][:kept]


@pytest.mark.parametrize("logits", [[1, 0], [0, 0, 0, 0], np.log([0.4, 0.3, 0.2, 0.1])])
def test_tail_free_finds_no_tail_without_a_bend(logits):
    assert Sampling(**OFF, tfs_z=0.5).apply(logits).probabilities.all()


# Each weight is negative * (main / negative) ** scale.
@pytest.mark.parametrize(
    ("scale", "weights"), [(2, [1.25, 0.3, 0.08]), (0, [0.2, 0.3, 0.5]), (1, [0.5, 0.3, 0.2])]
)
def test_guidance_on_a_worked_example(scale, weights):
    main, negative = np.log([0.5, 0.3, 0.2]) + 7, np.log([0.2, 0.3, 0.5]) - 3
    trace = Sampling(**OFF, cfg_scale=scale).apply(main, negative_logits=negative)
    assert np.allclose(trace.probabilities, np.divide(weights, sum(weights)))


def test_guidance_does_not_bring_back_a_banned_token():
    sampling = Sampling(**OFF, cfg_scale=0, logit_bias={1: False})
    assert sampling.apply([0, 0], negative_logits=[0, 9]).probabilities.tolist() == [1, 0]


def test_xtc_fires_as_often_as_it_is_told_to_and_a_seed_fixes_when():
    def fires(seed):
        return not Sampling(xtc_probability=0.3, seed=seed).apply(LOGITS).probabilities[1]

    fired = [fires(seed) for seed in range(500)]
    assert 120 < sum(fired) < 180
    assert fired[:50] == [fires(seed) for seed in range(50)]


def test_a_function_of_ones_own_is_a_stage():
    def not_the_last(candidates, history):
        return candidates.where(candidates.ids != history[-1])

    trace = Sampling(samplers=["top_k", not_the_last], top_k=2).apply(LOGITS, [0, 1])
    assert (trace.removed_by(1), trace.probabilities[3]) == ("not_the_last", 1)


def test_a_function_that_changes_its_input_cannot_change_the_record():
    def ban_in_place(candidates, history):
        candidates.logits[1] = -np.inf
        return candidates

    trace = Sampling(samplers=[ban_in_place]).apply(LOGITS)
    assert trace.stages[0].removed.tolist() == [1]
    assert np.allclose(trace.logits, LOGITS)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"samplers": [lambda c, h: c.logits]}, "must return"),
        ({"samplers": [lambda c, h: c.with_logits([1.0])]}, "must return"),
        ({"samplers": [lambda c, h: c.where([1, 1])]}, "must return"),
        ({"samplers": [lambda c, h: c.where(c.ids > 9)]}, "<lambda>, every token is banned"),
        ({"samplers": [lambda c, h: c.with_logits(c.logits * np.nan)]}, "NaN"),
        ({"logit_bias": dict.fromkeys(range(5), False)}, "logit_bias, every token is banned"),
        ({"logit_bias": {5: 1}}, "logit_bias must be .* 0 to 4"),
        ({"logit_bias": {"a": 1}}, "tokenizer="),
        ({"ignore_eos": True}, "tokenizer="),
        ({"cfg_scale": 2}, "negative_logits="),
    ],
)
def test_a_chain_that_cannot_run_names_the_stage(settings, words):
    with pytest.raises(LLMLabError, match=words):
        Sampling(**settings).apply(LOGITS)


@pytest.mark.parametrize("history", [[5], [-1], [0.5], "abc", [[1, 2]]])
def test_a_bad_history_is_named(history):
    with pytest.raises(LLMLabError, match="history"):
        Sampling().apply(LOGITS, history)


def test_a_window_of_minus_one_is_everything():
    history = [1, 3, 4] + [0] * 99 + [1, 3]
    for window, stage in (
        ("repeat_last_n", "presence_penalty"),
        ("dry_penalty_last_n", "dry_multiplier"),
    ):
        near, far = (
            Sampling(**OFF | {stage: 5, window: n}).apply(LOGITS, history).final.logits
            for n in (64, -1)
        )
        assert near[4] - far[4] == pytest.approx(5)


@pytest.mark.parametrize("base", [1, 1.75, 1e30])
def test_dry_stays_finite_on_an_endless_loop(base):
    sampling = Sampling(**OFF, dry_multiplier=1, dry_base=base, dry_penalty_last_n=-1)
    logits = sampling.apply(LOGITS, [1] * 5000).final.logits
    assert -np.inf < logits[1] <= LOGITS[1] - 0.99


@pytest.mark.slow
@given(st.integers(0, 99), st.sampled_from([1, 40, 600]), st.sampled_from([3, 10**6]))
def test_the_quick_way_to_the_largest_is_a_stable_sort(seed, count, levels):
    values = np.random.default_rng(seed).integers(0, levels, 5000).astype(np.float32)
    values[-1] += seed % 2 * levels  # past the last whole group
    assert largest(values, count).tolist() == np.argsort(-values, kind="stable")[:count].tolist()
