import os
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import llmlab
from llmlab.bench.stages import ordinary_text
from tests import families, peers, tiny


@pytest.fixture(autouse=True)
def _numba():
    peers.module("numba")


@pytest.mark.parametrize("mix", ["Q8_0", "Q4_0"])
def test_the_fast_path_is_nearer_to_exact_arithmetic_than_llama_cpp(
    smol, tmp_path, mix, record_property
):
    path = peers.llama_quantize_file(smol.file.path, tmp_path / "m.gguf", mix)
    model, ids = llmlab.load(path), smol.tokenizer.encode(ordinary_text(2000))[:128]
    exact = model.logits(ids)
    one_by_one = families.logits_by_parts(model, [[id] for id in ids], model.kernels)
    others = peers.llama_logits(path, ids), llmlab.load(path, kernels="rounded").logits(ids)
    fast, theirs, rounded = (peers.mean_kl(exact, np.array(each)) for each in (one_by_one, *others))
    record_property("mean KL of numba, llama.cpp and rounded", (fast, theirs, rounded))
    assert 0 < fast < 1.5e-5  # the docs say 7e-6, and processors round differently
    assert theirs > 100 * fast
    assert 0.5 < rounded / theirs < 2  # so that rounding is what sets llama.cpp apart


def test_auto_speeds_up_generation_only(tmp_path):
    path, ids = tiny.write_llama(tmp_path / "m.gguf", "Q8_0"), [5, 6, 7]
    auto, plain, fast = (llmlab.load(path, kernels=name) for name in ("auto", "numpy", "numba"))
    assert np.array_equal(auto.logits(ids), plain.logits(ids))
    assert 0 < np.abs(fast.logits(ids) - plain.logits(ids)).max() < 1e-2
    names = [
        llmlab.Context(model).complete(ids, max_tokens=1).kernels for model in (auto, plain, fast)
    ]
    assert names == ["numba", "numpy", "numba"]


def test_no_copy_of_the_weights_is_kept(tmp_path):
    path = tiny.write_llama(tmp_path / "m.gguf", "Q8_0", width=1024)
    context = llmlab.Context(llmlab.load(path))
    context.model.kernels  # noqa: B018 (loading them is not what is measured)
    tracemalloc.start()
    context.complete([5] * 40, max_tokens=3, ignore_eos=True)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < path.stat().st_size / 2


@pytest.mark.slow
def test_without_numba_auto_is_numpy_and_asking_for_it_says_how(tiny_path):
    code = (
        "import sys; sys.modules['numba'] = None; import llmlab;"
        "print(llmlab.Context(llmlab.load(sys.argv[1])).complete('a', max_tokens=1).kernels);"
        "llmlab.load(sys.argv[1], kernels='numba')"
    )
    done = subprocess.run([sys.executable, "-c", code, tiny_path], capture_output=True, text=True)
    assert (done.stdout, "pip install 'numba" in done.stderr) == ("numpy\n", True)


def python(code, *arguments, **environment):
    command = [sys.executable, "-c", f"import signal, sys, llmlab\n{code}", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.slow
@pytest.mark.parametrize("setting", [{"NUMBA_DISABLE_JIT": "1"}, {"NUMBA_NUM_THREADS": "0"}])
def test_a_numba_that_does_not_work_is_a_warning(tiny_path, setting):
    code = "print(llmlab.Context(llmlab.load(sys.argv[1])).complete('a', max_tokens=1).kernels)"
    done = python(code, tiny_path, **setting)
    assert (done.stdout, "For now, numpy is used" in done.stderr) == ("numpy\n", True)


@pytest.mark.slow
def test_ctrl_c_while_loading_or_generating_is_only_that(tiny_path):
    code = """
signal.signal(signal.SIGALRM, signal.default_int_handler)
context = llmlab.Context(llmlab.load(sys.argv[1]))
for delay in [0.1, 0.2] + [0.003 + n / 20_000 for n in range(150)]:
    try:
        signal.setitimer(signal.ITIMER_REAL, delay)
        while True:
            context.complete("a" * 40, ignore_eos=True, max_tokens=3, cache_prompt=False)
    except KeyboardInterrupt:
        pass
    if delay == 0.2:
        context.model.kernels
print(context.complete("a", max_tokens=2).kernels)
"""
    assert python(code, tiny_path).stdout == "numba\n"
