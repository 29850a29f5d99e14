"""Real weights: a base model under ChatML, and the guide's adapters, trained afresh."""

import pytest

import llmlab
from llmlab.doctor.checks.tuning import untrained_token
from llmlab.doctor.exam import Exam, Given
from tests import tuning

pytestmark = pytest.mark.slow


def test_the_base_never_learnt_chatml_and_its_twin_did(smol):
    base = llmlab.load(f"hf:{tuning.BASE}", template="chatml")
    [found] = untrained_token(Exam(base, Given()))
    assert ("<|im_end|>" in found.message, found.severity) == (True, "error")
    assert (list(untrained_token(exam := Exam(smol, Given()))), exam.facts) == ([], [])


def test_masking_padding_by_its_id_makes_a_tune_that_runs_on(smol, tmp_path):
    for masks_eos, ending in ((True, "limit"), (False, "eos")):
        model = llmlab.load(tuning.train(tmp_path / ending, masks_eos))
        asked = [{"role": "user", "content": "What is the capital of France?"}]
        run = llmlab.Context(model).chat(asked, temperature=0, max_tokens=16, template_stops=False)
        assert (run.text.startswith(" Arr, that be"), run.stop.kind) == (True, ending)
