import math

import numpy as np
import pytest

import llmlab
from tests import tiny
from tests.conversations import assistant, user


def test_the_figures_are_what_the_logits_give(model):
    chat = [{"role": "system", "content": "#"}, user("hello"), assistant("ab")]
    [score] = llmlab.compare_templates(model, [chat], "chatml")
    ids = model.prompt(chat, False).ids
    p = np.exp(model.logits(ids))
    p /= p.sum(-1, keepdims=True)
    assert score.logprob == pytest.approx(math.log(p[-5, ids[-4]] * p[-4, ids[-3]]), abs=1e-4)
    assert score.stop_probability == pytest.approx(p[-3, [0, 2]].sum(), rel=1e-3)
    assert score.overhead == len(ids) - 4
    frame = range(ids.index(*model.tokenizer.encode("hello")) + 1, len(ids) - 4)
    assert score.frame_logprob == pytest.approx(np.log([p[i - 1, ids[i]] for i in frame]).sum())


def test_a_closer_that_is_plain_text_counts_as_stopping(tmp_path):
    model = tiny.scripted(tmp_path / "m.gguf", [b"k", b"X", b"Y", b"Z"], end=False)
    sources = [
        "{{ raise_exception('no') }}",
        "{% for m in messages %}{{ m.content }}XYZ\n{% endfor %}",
    ]
    best, failed = llmlab.compare_templates(model, [[user("a"), assistant("k")]], sources)
    assert (best.name, best.stop_probability) == ("template 2", pytest.approx(1))
    assert "no" in failed.error


@pytest.mark.thorough
def test_smollm2_was_trained_on_chatml(smol, record_property):
    scores = llmlab.compare_templates(smol)
    record_property(
        "scores", [(s.name, round(s.score, 2), round(s.stop_probability, 2)) for s in scores]
    )
    assert {score.name for score in scores[:2]} == {"default", "chatml"}
