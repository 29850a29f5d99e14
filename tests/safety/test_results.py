"""Comparisons that are fair, and traces that are true."""

import numpy as np
import pytest

import llmlab
from llmlab import LLMLabError
from llmlab.experiments.templates import REFERENCES
from tests import tiny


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


def test_mirostat_lists_the_stage_of_ones_own_that_it_skips():
    assert llmlab.Sampling(mirostat=2, samplers=[dropout, "temperature"]).unused == ["dropout"]
