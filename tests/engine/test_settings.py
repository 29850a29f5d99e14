"""Samplers and stop rules, as a request uses them."""

import numpy as np
import pytest

import llmlab
from llmlab import Context, LLMLabError, LLMLabWarning, Sampling
from llmlab.kernels.numpy.activations import log_softmax, softmax
from tests import tiny

PROMPT = list(range(40, 60))
OFF = {"top_k": 0, "top_p": 1, "min_p": 0, "temperature": 1}


@pytest.fixture
def context(tmp_path):
    """It says a, b, c and stops."""
    return Context(tiny.scripted(tmp_path / "m.gguf", [b"a", b"b", b"c"]), 12)


@pytest.mark.parametrize(
    ("settings", "text", "kind"),
    [
        ({"extra_stop_ids": "b"}, "a", "eos"),
        ({"extra_stop_ids": [7]}, "abc", "eos"),
        ({"stop_ids": ["c", 7]}, "ab", "eos"),
        ({"stop_ids": [], "max_tokens": 6}, "abcab", "limit"),  # the end token prints as nothing
    ],
)
def test_stop_tokens_can_be_added_or_replaced(context, settings, text, kind):
    run = context.complete("x", **settings)
    assert (run.text, run.stop.kind, run.stop.token_id) == (text, kind, run.ids[-1])


def test_a_replacement_also_drops_the_templates_stop_token(context):
    chat = Context(context.model).chat([{"role": "user", "content": ""}], stop_ids=[], max_tokens=9)
    assert chat.stop.kind == "limit"


def test_ignore_eos_bans_every_stop_token_and_the_step_says_so(context):
    run = context.complete("x", ignore_eos=True, seed=1)
    stop = run.steps[3].stops[0]
    assert (stop.token.id, stop.rank, stop.final_rank, stop.removed_by) == (
        tiny.END,
        1,
        None,
        "ignore_eos",
    )
    assert (run.stop.kind, run.stopping.closest) == ("context", 3)
    assert run.stopping.probabilities[3] > 0.99
    assert not run.stopping.chances.any()


def test_each_step_has_the_stop_tokens_before_and_after_the_samplers(model):
    run = Context(model).complete(PROMPT, max_tokens=1, **OFF, logit_bias={tiny.END: 3})
    logits = model.logits(PROMPT)[-1]
    biased = logits + 3 * (np.arange(len(logits)) == tiny.END)
    assert {stop.token.id for stop in run.steps[0].stops} == model.stop_ids
    for stop in run.steps[0].stops:
        id = stop.token.id
        assert stop.rank == 1 + np.argsort(-logits).tolist().index(id)
        assert stop.final_rank == 1 + np.argsort(-biased).tolist().index(id)
        assert (stop.probability, stop.chance) == pytest.approx(
            (softmax(logits)[id], softmax(biased)[id]), rel=1e-4
        )


def test_a_step_names_the_stage_that_took_the_lead_from_a_stop_token(context):
    steps = context.complete(
        [0, tiny.END, 9], presence_penalty=99, temperature=0, max_tokens=4
    ).steps
    assert [step.stop_overtaken_by for step in steps] == [None, None, None, "penalties"]
    assert context.complete("x", presence_penalty=99).steps[-1].stop_overtaken_by is None


def test_a_bias_may_name_text(context):
    assert context.complete("x", logit_bias={"zq": 99, "q": False}, max_tokens=2).text == "zz"


def test_the_penalty_window_includes_the_prompt_cached_or_not(context):
    runs = [context.complete("ax", presence_penalty=99, max_tokens=1) for _ in range(2)]
    assert [run.steps[0].alternatives[0].chance for run in runs] == [0, 0]


def test_guidance_reads_the_reply_after_both_prompts_in_one_pass(model, passes):
    negative = [9, 8, 7]
    run = Context(model).complete(
        PROMPT, max_tokens=4, seed=2, **OFF, cfg_scale=2, cfg_negative_prompt=negative
    )
    assert [len(ids) for ids in passes] == [23, 2, 2, 2]
    main, away = (log_softmax(model.logits(ids + run.ids)[-5:-1]) for ids in (PROMPT, negative))
    expected = softmax(2 * main - away)[np.arange(4), run.ids]
    assert [step.choice.chance for step in run.steps] == pytest.approx(expected, rel=1e-3)


def test_a_long_negative_prompt_counts_against_the_context(model):
    run = Context(model, 24).complete([5], cfg_scale=2, cfg_negative_prompt=PROMPT, ignore_eos=True)
    assert (run.stop.kind, len(run.steps)) == ("context", 4)


@pytest.mark.slow
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("tau", [2, 4])
def test_mirostat_holds_the_surprise_at_tau(model, version, tau):
    settings = {"mirostat": version, "mirostat_tau": tau, "temperature": 1, "ignore_eos": True}
    run = Context(model).complete(PROMPT, max_tokens=300, seed=1, **settings)
    assert -np.mean([np.log2(step.choice.chance) for step in run.steps[100:]]) == pytest.approx(
        tau, abs=0.15
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"xtc_probability": 0.5, "xtc_threshold": 0.03, "dry_multiplier": 1, "repeat_penalty": 1.2},
        {"mirostat": 2, "mirostat_tau": 2, "cfg_scale": 1.5, "cfg_negative_prompt": "no"},
    ],
)
def test_a_seed_fixes_a_run_its_branches_and_its_traces(model, settings):
    context = Context(model)
    run = context.complete(PROMPT, max_tokens=12, ignore_eos=True, seed=5, **settings)
    assert Context(model).complete(PROMPT, max_tokens=12, sampling=run.sampling).ids == run.ids
    assert context.branch(run, 7, run.ids[7]).result().ids == run.ids
    for index, step in enumerate(run.steps):
        trace = run.trace(index)
        assert [(s.setting, len(s.kept)) for s in trace.stages] == [
            (s.setting, s.count) for s in step.samplers
        ]
        assert trace.probabilities[step.token.id] == pytest.approx(step.choice.chance, abs=1e-4)


def test_a_file_can_change_the_defaults_and_suppress_tokens(context):
    keys = {"general.sampling.temp": 0.6, "general.sampling.sequence": "temperature;top_k"}
    keys |= {"general.sampling.top_k": np.int32(-1)}
    keys |= {"tokenizer.ggml.suppress_tokens": np.int32([*context.model.tokenizer.encode("a")])}
    model = llmlab.load(context.model.file.path, overrides=keys)
    assert model.sampling == Sampling(temperature=0.6, top_k=0, samplers="tk")
    run = Context(model).complete("x", max_tokens=1, top_k=3)
    assert (run.sampling.temperature, run.sampling.top_k) == (0.6, 3)
    assert run.steps[0].alternatives[0].removed_by == "logit_bias"


def test_a_bad_default_in_a_file_is_ignored_with_a_warning(tiny_path):
    model = llmlab.load(tiny_path, overrides={"general.sampling.top_p": 7.0})
    with pytest.warns(LLMLabWarning, match="general.sampling.top_p is ignored"):
        assert model.sampling == Sampling()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"stop_ids": [999]}, r"stop_ids\[0\] is 999"),
        ({"extra_stop_ids": ["two words"]}, "not one token"),
        ({"logit_bias": {999: 1}}, "logit_bias"),
        ({"cfg_scale": 2}, "cfg_negative_prompt needs"),
        ({"cfg_scale": 2, "cfg_negative_prompt": "x" * 40}, "cfg_negative_prompt has 40 tokens"),
        ({"context_shift": 1}, "context_shift"),
        ({"context_shift": True, "n_keep": -2}, "n_keep"),
    ],
)
def test_a_bad_setting_is_refused_before_any_work(model, passes, settings, words):
    with pytest.raises(LLMLabError, match=words):
        Context(model, 32).stream("a", **settings)
    assert passes == []


def test_a_reply_that_was_cut_off_says_what_stood_in_its_way(context):
    assert "Token 4 was <|im_end|>" in context.complete("x", stop_ids=[], max_tokens=6).why_stopped
    assert (
        "stage ignore_eos"
        in context.complete("x", ignore_eos=True, max_tokens=4, seed=1).why_stopped
    )
    assert context.complete("x", max_tokens=2).why_stopped.endswith("at the token limit.")


def test_a_setting_whose_stage_does_not_run_is_pointed_out():
    assert Sampling(temperature=0, top_k=3, samplers="kp").unused == ["temperature"]
    assert Sampling(mirostat=1, top_k=3, cfg_negative_prompt="a").unused == [
        "cfg_negative_prompt",
        "top_k",
    ]


def test_digits_as_a_key_are_an_id_as_in_openais_api():
    assert Sampling(logit_bias={"15": 1}).logit_bias == ((15, 1),)
    assert Sampling(logit_bias=[("15", 1)]).logit_bias == (("15", 1),)


def test_a_step_of_adaptive_p_can_be_replayed_from_a_saved_run(model, tmp_path):
    settings = {
        "samplers": ["min_p", "adaptive_p"],
        "adaptive_target": 0.4,
        "seed": 1,
        "max_tokens": 9,
    }
    run = llmlab.Context(model).complete("a", **settings)
    opened = llmlab.Run.load(run.save(tmp_path / "run.json"), model)
    first, last = (run.steps[n].samplers[-1].setting for n in (0, -1))
    assert opened.trace(len(run.steps) - 1).stages[-1].setting == last != first == "aims at 0.40"
    assert llmlab.Sampling(adaptive_target=0.4).unused == ["adaptive_target"]
