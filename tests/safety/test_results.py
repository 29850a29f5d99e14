"""Comparisons that are fair, and traces that are true."""

import numpy as np
import pytest

import llmlab
from llmlab import LLMLabError, LLMLabWarning
from llmlab.errors import gathering_warnings
from llmlab.experiments.templates import REFERENCES
from tests import tiny
from tests.conversations import user


def test_text_that_a_template_adds_unasked_does_not_count_against_it(smol):
    dated = "<|im_start|>system\nToday is a Tuesday in May, and it is raining.<|im_end|>\n"
    templates = {"own": smol.template, "plain": "chatml", "dated": dated + tiny.CHATML}
    templates |= {name: name for name in ("gemma", "llama3", "vicuna")}
    scores = {s.name: s.score for s in llmlab.compare_templates(smol, REFERENCES[:3], templates)}
    assert set(list(scores)[:3]) == {"own", "plain", "dated"}
    assert scores["own"] == pytest.approx(scores["plain"], abs=1e-3)


def test_a_dict_of_templates_scores_its_values(model):
    [named], [plain] = (
        llmlab.compare_templates(model, REFERENCES[:1], given)
        for given in ({"chatml": "alpaca"}, ["alpaca"])
    )
    assert (named.name, named.score) == ("chatml", plain.score)


def test_each_row_of_a_sweep_keeps_its_prompt_and_says_what_makes_it_unlike_the_others(smol):
    formats = [None, "chatml", "alpaca", "llama3", "gemma"]
    rows = llmlab.sweep(smol, "Hi", formats=formats, max_tokens=0, progress=False)
    kinds = ("adds text of its own", "starts with this model's BOS", "lacks its markers")
    assert [[kind in (row["warning"] or "") for kind in kinds] for row in rows] == [
        [True, False, False],
        [False, False, False],
        [True, True, False],
        [False, True, True],
        [False, True, True],
    ]
    assert rows[3]["prompt"].startswith("<|im_start|><|start_header_id|>")


def test_a_plot_shows_every_axis_and_puts_each_mean_in_its_place():
    rows = [
        {
            "format": format,
            "temperature": t,
            "top_k": k,
            "seed": seed,
            "text": "",
            "score": k + seed,
        }
        for format in "ab"
        for t in (0.5, 2)
        for k in (1, 9)
        for seed in (0, 1)
    ]
    lines = llmlab.plot(rows, "score").axes[0].lines
    assert [line.get_xydata().tolist() for line in lines] == [
        [[0.5, k + 0.5], [2, k + 0.5]] for _ in "ab" for k in (1, 9)
    ]


def dropout(candidates, history, rng):
    return candidates.where(rng.random(len(candidates)) < 0.3)


def never_again(candidates, history, state):
    left = candidates.where(~np.isin(candidates.ids, state.setdefault("best", [])))
    state["best"].append(left.best(1).ids[0])
    return left


def test_a_random_or_remembering_stage_replays(model):
    context = llmlab.Context(model)
    settings = {"samplers": [dropout, never_again, "top_k"], "max_tokens": 8, "ignore_eos": True}
    run, again, other = (context.complete("a", seed=seed, **settings) for seed in (1, 1, 2))
    assert run.ids == again.ids != other.ids
    for index in (7, 2, 7):
        trace = run.trace(index)
        assert [len(s.kept) for s in trace.stages] == [s.count for s in run.steps[index].samplers]
        assert len(trace.states["never_again", 0]["best"]) == index + 1
    assert context.branch(run, 4, run.ids[4]).result().ids == run.ids


def test_a_stage_that_cannot_be_replayed_is_named_and_never_shown(model):
    own = np.random.default_rng(0)

    def unruly(candidates, history):
        return dropout(candidates, history, own)

    run = llmlab.Context(model).complete("a", samplers=[unruly], max_tokens=6, ignore_eos=True)
    for step in range(6):
        with pytest.raises(LLMLabError, match=r"unruly.* `rng`"):
            run.trace(step)


@pytest.mark.parametrize("cache_type", ["F32", "Q8_0"])
@pytest.mark.parametrize("size", [1, 0.001])
def test_a_stage_that_adds_noise_of_its_own_is_never_shown(model, cache_type, size):
    own = np.random.default_rng(0)

    def noisy(candidates, history):
        return candidates.with_logits(candidates.logits + own.normal(0, size, len(candidates)))

    context = llmlab.Context(model, cache_type=cache_type)
    run = context.complete("a", samplers=[noisy], max_tokens=3, ignore_eos=True)
    for step in range(3):
        with pytest.raises(LLMLabError, match=r"noisy.* `rng`"):
            run.trace(step)


def assert_as_recorded(trace, step):
    ids = [each.token.id for each in step.alternatives]
    recorded = [each.logprob for each in step.alternatives]
    assert trace.logprobs(ids) == pytest.approx(recorded, abs=0.02)
    assert trace.removed_by(step.token.id) is None


@pytest.mark.parametrize(
    ("cache_type", "settings"),
    [("Q8_0", {}), ("Q4_0", {}), ("Q4_0", {"cfg_scale": 1.5, "cfg_negative_prompt": "The end"})],
)
def test_a_run_with_a_quantized_cache_is_traced_as_it_happened(smol, cache_type, settings):
    context = llmlab.Context(smol, cache_type=cache_type)
    run = context.chat([user("Tell me about a dragon.")], max_tokens=10, seed=2, **settings)
    for index in (0, 5, 9):
        with gathering_warnings() as notes:
            trace = run.trace(index)
        assert not notes
        assert_as_recorded(trace, run.steps[index])
        assert [len(s.kept) for s in trace.stages] == [s.count for s in run.steps[index].samplers]


def test_where_its_rounding_cannot_be_repeated_a_trace_follows_the_record_and_says_so(smol):
    context = llmlab.Context(smol, cache_type="Q4_0")
    first = context.complete("Once upon a time", max_tokens=20, seed=1, ignore_eos=True)
    run = context.complete(first.prompt.ids + first.ids, max_tokens=3, seed=1, ignore_eos=True)
    with pytest.warns(LLMLabWarning, match="takes the likeliest 20 tokens from the record"):
        assert_as_recorded(run.trace(2), run.steps[2])


def test_mirostat_lists_the_stage_of_ones_own_that_it_skips():
    assert llmlab.Sampling(mirostat=2, samplers=[dropout, "temperature"]).unused == ["dropout"]
