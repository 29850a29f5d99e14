"""The one-file Llama gives what the whole engine gives."""

import ast
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import llmlab
from llmlab import reference
from tests import families, tiny

RUNS = ("llama", "llama 3", "mistral")
IDS = list(range(5, 45))


def engine_text(path, prompt, max_tokens):
    context = llmlab.Context(llmlab.load(path, kernels="numpy"))
    return context.complete(prompt, temperature=0, max_tokens=max_tokens).text


@pytest.mark.parametrize("name", families.VARIANTS)
def test_a_model_gets_the_engines_logits_or_is_refused(tmp_path, name):
    path = families.write(name, tmp_path)
    if name not in RUNS:
        with pytest.raises(ValueError, match="llmlab run"):
            reference.load(path)
        return
    model, cache = reference.load(path), {}
    # A prefill, more of the prompt, and then one decoded token.
    got = [reference.forward(model, ids, cache) for ids in (IDS[:30], IDS[30:39], IDS[39:])]
    np.testing.assert_allclose(got, llmlab.load(path).logits(IDS)[[29, 38, 39]], atol=1e-3)


@pytest.mark.parametrize("type", ["F32", "Q8_0"])
def test_its_greedy_text_is_a_contexts(tmp_path, type):
    path = tiny.write_llama(tmp_path / "m.gguf", type)
    text = "".join(reference.generate(reference.load(path), "hello world", 40))
    assert (text, len(text) > 10) == (engine_text(path, "hello world", 40), True)


def test_the_sampler_draws_the_best_few_in_proportion():
    logits, rng = np.log(np.float32([0.1, 0.6, 0.3])), np.random.default_rng(0)
    drawn = np.bincount([reference.sample(logits, 0.5, 2, rng) for _ in range(2000)]) / 2000
    assert drawn == pytest.approx([0, 0.8, 0.2], abs=0.03)


def test_the_command_on_the_default_model(smol):
    command = [sys.executable, "-m", "llmlab.reference"]
    prompt = smol.prompt([{"role": "user", "content": "What is the capital of France?"}]).text
    done = subprocess.run([*command, smol.file.path, prompt], capture_output=True, text=True)
    assert done.stdout == engine_text(smol.file.path, prompt, 64) + "\n"
    assert "Paris" in done.stdout
    missing = subprocess.run([*command, "none.gguf", "a"], capture_output=True, text=True)
    assert (missing.returncode, missing.stderr[:23]) == (1, "error: There is no file")


def test_it_is_short_and_stands_on_the_file_format_and_the_tokenizer_alone():
    source = Path(reference.__file__).read_text()
    imports = [n for n in ast.walk(ast.parse(source)) if isinstance(n, ast.ImportFrom)]
    ours = {f"{n.module}.{n.names[0].name}".split(".")[1] for n in imports if "llmlab" in n.module}
    assert (ours, source.count("\n") < 220) == ({"gguf", "tokenizer"}, True)


def test_a_model_that_stops_at_once_is_not_taken_for_a_failure(tmp_path, capsys):
    reference.main([str(tiny.scripted(tmp_path / "m.gguf", [b"Z"]).file.path), "Z"])
    assert "stopped at once" in capsys.readouterr().err
