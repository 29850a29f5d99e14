"""The codes that come from a run."""

import pytest

import llmlab
from llmlab import Context
from tests import tiny
from tests.doctor.patients import ASK, faults, finding

QUIZ = "Question: One?\nAnswer: Yes\nQuestion: Two?\nAnswer:"


@pytest.fixture
def saying(tmp_path):
    return lambda *pieces, end=True: Context(tiny.scripted(tmp_path / "m.gguf", pieces, end))


def test_a_healthy_run_only_says_why_it_stopped(saying):
    report = llmlab.diagnose(saying(b"Yes").chat(ASK))
    assert report.findings == ()
    assert "on the end token <|im_end|>" in str(report)


def test_closer_ignored(saying):
    context = saying(b"Yes")
    report = llmlab.diagnose(context.chat(ASK, stop_ids=[], max_tokens=5))
    assert (report.codes, report.findings[0].llama_cpp) == (
        ["closer-ignored"],
        "would have stopped",
    )
    assert "extra_stop_ids=[2]" in report.findings[0].fix
    assert finding("closer-ignored", context.chat(ASK, stop_ids=[], max_tokens=2)) is None


def test_role_overrun_gives_a_stop_string_that_works(saying):
    context = saying(b" No", b"\nQuestion", b": Three?")
    assert finding("role-overrun", context.complete(QUIZ)).fix.endswith("stop='\\nQuestion:'")
    cured = context.complete(QUIZ, stop="\nQuestion:")
    assert (cured.text, faults(cured)) == (" No", {})


def test_a_label_is_no_overrun_unless_it_is_a_speakers(saying):
    context = saying(b"Tom", b"\nAge: 9")
    assert faults(context.chat([{"role": "user", "content": "Fill in.\nAge:\nName:"}])) == {}
    assert faults(context.complete("Age: 3\n\nAn essay follows.\nIt is about")) == {}
    assert faults(context.complete("Name: A\nCity: B\nAge: 3\n\nName: C\nCity:")) == {}
    assert faults(saying(b"Hi", b"\nUser: More").chat(ASK)) == {"role-overrun": "warning"}


def test_stop_suppressed_names_the_stage(saying):
    context = saying(b"Yes")
    found = finding(
        "stop-suppressed",
        context.chat(ASK, presence_penalty=99, max_tokens=2, seed=1, stop_ids=[2]),
    )
    assert "At token 2" in found.message
    assert "stage penalties" in found.message
    assert faults(context.chat(ASK, presence_penalty=1)) == {}


def test_stop_unlikely_gives_the_best_step(saying):
    found = finding("stop-unlikely", saying(b"a", b"b", end=False).chat(ASK, max_tokens=3))
    assert "at token 1, where it ranked 2." in found.message
    assert faults(saying(b"a", b"b", end=False).chat(ASK, stop="b")) == {"stopped-early": "warning"}


def test_repetition_loop(saying):
    context = saying(b"a", b"b", b"c", end=False)
    report = llmlab.diagnose(context.chat(ASK, max_tokens=13))
    assert report.codes == ["repetition-loop", "stop-unlikely"]
    assert "same 3 tokens 4 times" in report.findings[0].message
    assert finding("repetition-loop", context.chat(ASK, max_tokens=8)) is None


@pytest.mark.parametrize(
    ("bias", "settings", "is_tie"),
    [(39.95, {}, True), (39, {}, False), (39.95, {"temperature": 1}, False)],
)
def test_near_tie(saying, bias, settings, is_tie):
    run = saying(b"a").chat(
        ASK, **{"temperature": 0} | settings, logit_bias={"b": bias}, max_tokens=1
    )
    found = finding("near-tie", run)
    assert (found is not None and found.severity == "info") == is_tie


def test_a_full_context_or_a_shift_is_an_overflow(saying):
    model = saying(b"a", b"b", b"c").model
    length = len(model.prompt(ASK).ids)
    assert "cut off" in finding("context-overflow", Context(model, length + 2).chat(ASK)).message
    shifted = Context(model, length + 2).chat(ASK, context_shift=True)
    assert "from messages[0]" in finding("context-overflow", shifted).message


def test_the_cause_comes_before_its_symptoms_even_without_the_model(saying, tmp_path):
    context = saying(b" No", b"\nQuestion", b":", end=False)
    run = context.complete(QUIZ, stop="Qeustion:", max_tokens=12)
    expected = ["stop-string-near-miss", "role-overrun", "repetition-loop", "stop-unlikely"]
    assert llmlab.diagnose(run).codes == expected
    assert llmlab.diagnose(llmlab.Run.load(run.save(tmp_path / "run.json"))).codes == expected


@pytest.mark.slow
def test_a_run_that_llmlab_ended_by_its_template_still_gets_the_files_fault(saying, tmp_path):
    file = saying(b"Yes").model.file
    tokens = [text.replace("im_end", "turn_end") for text in file.metadata["tokenizer.ggml.tokens"]]
    changes = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.eos_token_id": 0}
    changes["tokenizer.chat_template"] = tiny.CHATML.replace("im_end", "turn_end")
    broken = llmlab.load(file.path, overrides=changes)
    run = Context(broken).chat(ASK)
    assert (run.stop.kind, faults(run)) == ("eos", {"closer-not-stop": "error"})
    report = llmlab.diagnose(broken, generate=True)
    assert report.codes[:2] == ["closer-not-stop", "closer-ignored"]
    repair = report.repair(tmp_path / "fixed.gguf")
    assert (repair.report.codes, [run.text for run in repair.report.runs]) == ([], ["Yes"] * 3)


def test_a_run_takes_no_other_input(saying):
    with pytest.raises(llmlab.LLMLabError, match="its own prompt"):
        llmlab.diagnose(saying(b"a").chat(ASK), ASK)
