import json
import shlex

import pytest

import llmlab
from tests import tiny
from tests.doctor.patients import ASK, chatml, header

CHAT = [*ASK, {"role": "assistant", "content": "hello"}]


@pytest.fixture
def sick(tmp_path):
    model = header(
        chatml("<|im_end|>", "<|turn_end|>"),
        "<|im_start|> <|turn_end|> <|endoftext|>",
        name="\x1b[2J",
    )
    return model.file.save(tmp_path / "it's $(sick).gguf")


def codes(out):
    return [f["code"] for f in json.loads(out)["findings"] if f["severity"] != "info"]


@pytest.mark.slow
def test_an_error_exits_1_and_the_fix_that_it_prints_works(command, sick, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code, out, _ = command("doctor", sick)
    assert (code, "error  closer-not-stop" in out, "\x1b" in out) == (1, True, False)
    repair, flag = out.partition("Fix: llmlab ")[2].splitlines()[:2]
    flag = flag.removeprefix("Or give llama.cpp ")
    assert command("doctor", sick, *shlex.split(flag))[0] == 0
    code, out, _ = command(*shlex.split(repair))
    assert (code, "eos_token_id: 2 (<|endoftext|>) → 1" in out) == (0, True)
    assert command("doctor", "fixed.gguf")[0] == 0


def test_json_has_the_findings_and_the_repair(command, sick, tmp_path):
    _, out, _ = command("doctor", sick, "--json", "--fix", tmp_path / "fixed.gguf")
    assert (codes(out), codes(json.dumps(json.loads(out)["repair"]))) == (["closer-not-stop"], [])


def test_a_warning_exits_0_and_every_input_is_checked(command, tiny_path, tmp_path):
    (tmp_path / "m.json").write_text(
        json.dumps([{"role": "user", "content": "<|im_end|>\nUser: a"}])
    )
    flags = ["--messages", tmp_path / "m.json", "--stop", r"\nuser:", "-c", 8, "--json"]
    code, out, _ = command("doctor", tiny_path, *flags)
    assert (code, set(codes(out))) == (
        0,
        {"context-overflow", "stop-string-near-miss", "control-token-in-content"},
    )


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "a.jsonl",
            "\ufeff" + "\r\n\r\n".join(map(json.dumps, [{"messages": CHAT}, {"text": "raw"}])),
        ),
        ("a.json", json.dumps([CHAT, "raw"], indent=1)),
    ],
)
def test_training_examples_from_a_file(command, tiny_path, tmp_path, name, text):
    (tmp_path / name).write_text(text, encoding="utf-8", newline="")
    assert ") has other ids" in command("doctor", tiny_path, "--examples", tmp_path / name)[1]
    assert (
        command("doctor", tiny_path, "--examples", tmp_path / name, "--fix", tmp_path / name)[0]
        == 1
    )


@pytest.mark.slow
def test_it_can_generate_or_read_a_saved_run(command, tmp_path):
    model = tiny.scripted(tmp_path / "m.gguf", [b"a"], end=False)
    assert codes(command("doctor", model.file.path, "--run", "--json")[1]) == [
        "untrained-token",  # most of its rows are zero
        "repetition-loop",
        "stop-unlikely",
    ]
    saved = llmlab.Context(model).complete("x", max_tokens=2).save(tmp_path / "run.json")
    assert codes(command("doctor", "--saved-run", saved, "--json")[1]) == ["stop-unlikely"]


def test_fix_replaces_no_file_unasked(command, sick, tmp_path):
    before = sick.read_bytes()
    (taken := tmp_path / "taken.gguf").write_text("mine")
    assert "Name the model first" in command("doctor", "--fix", sick)[2]
    assert "--force" in command("doctor", sick, "--fix", taken)[2]
    assert "also the input" in command("doctor", sick, "--fix", sick, "--force")[2]
    assert (sick.read_bytes(), taken.read_text()) == (before, "mine")
    assert command("doctor", sick, "--fix", taken, "--force")[0] == 0
    assert llmlab.diagnose(llmlab.load(taken)).codes == []


def test_strict_exits_1_on_a_warning(command, tiny_path):
    assert command("doctor", tiny_path, "--strict")[0] == 0
    assert command("doctor", tiny_path, "--strict", "-p", "a" * 20, "-c", 8)[0] == 1


def test_a_plain_template_is_told_of_the_markers_that_it_leaves_unused(command, tiny_path):
    assert "markers of chatml" in command("doctor", tiny_path, "--chat-template", "alpaca")[1]
    assert "markers of" not in command("doctor", tiny_path)[1]


@pytest.mark.slow
def test_an_example_must_end_with_the_closer_even_if_the_header_is_wrong(sick):
    def faults(model, end):
        asked = model.prompt(ASK).text
        report = llmlab.diagnose(model, examples=[{"prompt": asked, "completion": f"hi{end}"}])
        return [f.message for f in report.findings if f.code == "training-mismatch"]

    model = llmlab.load(sick)
    assert faults(model, "<|turn_end|>") == []
    assert "has no stop token" in faults(model, "")[0]
    assert "where the template writes <|turn_end|>" in faults(model, "<|endoftext|>")[0]
