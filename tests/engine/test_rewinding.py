"""Recurrent and windowed layers cannot simply be cut back. Cached must still equal cold."""

import sys

import numpy as np
import pytest

import llmlab
from llmlab import Context
from llmlab.cache.checkpoints import CheckpointRule
from llmlab.kernels.numpy.recurrent import scan_by_token, scan_in_chunks
from tests import families
from tests.engine.checking import assert_as_in_a_new_context

KINDS = ["qwen35", "lfm2 windowed", "gemma4 small", "nemotron_h"]
FIRST_NEW = list(families.VARIANTS).index("qwen35")
EVERY = ["gemma2", "gemma3", *list(families.VARIANTS)[FIRST_NEW:]]
GO = {"max_tokens": 3, "temperature": 0, "ignore_eos": True}


def load(name, folder, kernels="numpy"):
    return llmlab.load(families.write(name, folder), kernels=kernels)


def ids(count, seed=0):
    return np.random.default_rng(seed).integers(3, 267, count).tolist()


@pytest.mark.parametrize("has_beta", [False, True])
@pytest.mark.parametrize("fading", [0.001, 1, 200])
def test_a_scan_in_chunks_is_the_scan_by_token(has_beta, fading):
    random = np.random.default_rng(0)
    q, k, v = random.normal(size=(3, 150, 3, 8)).astype(np.float32)
    k[40:120] = k[40]  # as when a token repeats
    k /= np.linalg.norm(k, axis=-1, keepdims=True)
    decay, beta = random.random((2, 150, 3), np.float32)
    given = (
        q,
        k,
        v,
        decay**fading,
        random.normal(size=(3, 8, 8)).astype(np.float32),
        beta if has_beta else None,
    )
    for fast, plain in zip(scan_in_chunks(*given), scan_by_token(*given), strict=True):
        assert (fast.dtype, np.abs(fast - plain).max() < 1e-5 * np.abs(plain).max()) == (
            np.float32,
            True,
        )


def test_where_checkpoints_fall():
    assert list(CheckpointRule().places(0, 1700)) == [1184, 1696]
    assert list(CheckpointRule().places(0, 20_000)) == [8192, 16384, 19484, 19996]
    assert list(CheckpointRule().places(0, 60)) == list(CheckpointRule(most=0).places(0, 999)) == []


@pytest.mark.slow
@pytest.mark.parametrize("name", EVERY)
def test_after_any_edit_cached_equals_cold_and_is_as_forecast(name, tmp_path):
    model, first = load(name, tmp_path), ids(900)
    context = Context(model, 1024)
    before = context.complete(first, **GO)
    assert_as_in_a_new_context(model, before)
    path = context.save_slot(tmp_path / "slot.gguf")
    kinds = {held.kind for held in before.holdings}
    expected = {
        903: 902,
        898: 896 if "recurrent" in kinds else 898,
        400: 384 if "recurrent" in kinds else 400,
        100: 0 if kinds else 100,
    }
    for at, reused in expected.items():
        second = [*(first + before.ids)[:at], 1, 2]
        assert context.restore_slot(path).checkpoints == ((384, 896) if kinds else ())
        run = context.complete(second, **GO)
        assert run.cache.reused == model.forecast(before, second).reused == reused
        assert (run.cache.cause == "no-rollback") == (reused < min(at, 902))
        assert_as_in_a_new_context(model, run)


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["numpy", "numba"])
@pytest.mark.parametrize("name", EVERY)
def test_several_slots_equal_one(name, kernels, tmp_path):
    model = load(name, tmp_path, kernels)
    for run in Context(model, 256, slots=3).complete_many(
        [ids(n, n) for n in (1, 70, 9, 130)], **GO
    ):
        assert_as_in_a_new_context(llmlab.load(model.file.path), run)


@pytest.mark.parametrize("name", KINDS)
def test_branches_traces_and_a_shared_prefix(name, tmp_path):
    model = load(name, tmp_path)
    context = Context(model, 512, slots=2, shared_prefix="hello " * 9)
    run = context.complete(ids(80), **GO | {"max_tokens": 6})
    branch = context.branch(run, 3, 9).result()
    other = context.complete(ids(30, 1), **GO)
    for each in (run, branch, other):
        assert_as_in_a_new_context(model, each)
    assert other.cache.reused == other.prompt.shared > 0
    assert branch.cache.reused >= len(run.prompt.ids) - 4
    assert run.trace(4).logprobs([run.ids[4]])[0] == pytest.approx(
        run.steps[4].choice.logprob, abs=1e-3
    )
    assert llmlab.Run.load(branch.save(tmp_path / "run.json"), model) == branch


def test_a_windowed_layer_keeps_only_its_window(tmp_path):
    model = load("gpt-oss", tmp_path)
    context = Context(model, 2048, checkpoints=0)
    whole, windowed = context.complete(ids(2000), **GO).holdings
    assert (whole.start, windowed.end - windowed.start, windowed.checkpoints) == (0, 768, ())
    rows = {name: len(data) for name, data in context.slots[0].cache.stored().items()}
    assert (rows["blk.0.keys"], rows["blk.1.keys"]) == (768, 2002)


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("n_keep", [4, 500])
def test_a_shifted_cache_goes_on_and_is_not_reused(name, n_keep, tmp_path):
    model, prompt = load(name, tmp_path), ids(990)
    context = Context(model, 1000)
    run = context.complete(
        prompt, **GO | {"max_tokens": 30}, context_shift=True, n_keep=n_keep, n_discard=8
    )
    assert (len(run.shifts), len(run.steps)) == (3, 30)
    assert run.trace(29).logprobs(run.ids[29:])[0] == pytest.approx(
        run.steps[29].choice.logprob, abs=1e-3
    )
    assert_as_in_a_new_context(model, context.complete(prompt[:600], **GO))


def test_a_shift_does_not_change_what_a_window_sees(tmp_path):
    path = families.write("gemma2", tmp_path)
    model = llmlab.load(
        path, kernels="numpy", overrides={"gemma2.attention.sliding_window_pattern": 0}
    )
    settings, prompt = GO | {"max_tokens": 30}, ids(990)
    assert_as_in_a_new_context(
        model, Context(model, 1000).complete(prompt, context_shift=True, **settings)
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lfm2 windowed", "gemma4 small"])
def test_ctrl_c_at_any_line_of_the_cache_leaves_it_right(name, tmp_path):
    model, first = load(name, tmp_path), ids(860)
    context, second, seen = Context(model, 1024), [*first[:70], *ids(6, 1)], set()
    context.complete(first[:74], **GO)
    context.complete(first, **GO)
    path, expected = (
        context.save_slot(tmp_path / "slot.gguf"),
        Context(model).complete(second, **GO),
    )

    def interrupt(
        frame, event, _
    ):  # at each line in turn, the first and the second time that it runs
        if not frame.f_code.co_filename.endswith(("cache/kv.py", "cache/buffer.py")):
            return None
        place = (frame.f_code.co_filename, frame.f_lineno)
        counts[place] = counts.get(place, 0) + 1
        if event == "line" and counts[place] <= 2 and (place, counts[place]) not in seen:
            seen.add((place, counts[place]))
            raise KeyboardInterrupt
        return interrupt

    is_interrupted = True
    while is_interrupted:
        context.restore_slot(path)
        counts, is_interrupted = {}, False
        sys.settrace(interrupt)
        try:
            context.complete([*first[:70], *ids(90, 2)], **GO)
        except KeyboardInterrupt:
            is_interrupted = True
        finally:
            sys.settrace(None)
        for step, right in zip(context.complete(second, **GO).steps, expected.steps, strict=True):
            assert step.choice.logprob == pytest.approx(right.choice.logprob, abs=1e-3)
    assert len(seen) > 100
