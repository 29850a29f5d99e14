import json
import subprocess
import sys

import pytest

import llmlab
from tests import checkpoints, tiny


@pytest.fixture
def path(tmp_path):
    return tiny.scripted(tmp_path / "m.gguf", [b"one", b"\ntwo", b"\x1b[2J"]).file.path


def test_text_goes_to_stdout_with_escapes_as_text_and_the_reason_to_stderr(command, path):
    code, out, err = command("run", "-m", path, "-p", "hello")
    assert (code, out) == (0, "one\ntwo\\x1b[2J\n")
    assert "end token <|im_end|>" in err


@pytest.mark.parametrize("flags", [["-n", 1], ["-r", r"\n"], ["-r", "x", "-r", "\nt"], ["-c", 2]])
def test_flags_that_end_the_reply(command, path, flags):
    assert command("run", "-m", path, "-p", "hello", *flags)[1] == "one\n"


def test_the_prompt_may_be_typed_read_from_a_file_or_put_in_the_template(
    command, model, passes, tmp_path
):
    (tmp_path / "p.txt").write_bytes(b"\xef\xbb\xbfa\r\nb\r\n")
    for flags in (
        ["-p", r"a\nb"],
        ["-f", tmp_path / "p.txt"],
        ["-p", r"a\nb", "--no-escape"],
        ["-p", "a", "--chat"],
    ):
        command("run", "-m", model.file.path, "-n", 1, *flags)
    chat = "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n"
    prompts = [model.tokenizer.decode(ids, special=True) for ids in passes]
    assert prompts == ["a\nb", "a\nb", r"a\nb", chat]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["-p", ""], "prompt is empty"),
        (["-p", "a", "--temp", "nan"], "temperature"),
        (["-f", "no.txt"], "no.txt"),
    ],
)
def test_an_error_is_one_line(command, path, flags, words):
    code, out, err = command("run", "-m", path, *flags)
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert words in err


@pytest.mark.slow
def test_text_arrives_while_it_is_made_and_a_closed_pipe_is_quiet(tmp_path):
    path = tiny.scripted(tmp_path / "m.gguf", [b"on" * 5000], end=False).file.path
    command = [sys.executable, "-m", "llmlab", "run", "-m", path, "-p", "hello"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.read(4) == b"onon"
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_without_a_file_the_default_model_answers(command, smol):
    assert "Paris" in command("run", "-p", "The capital of France is", "-n", 4, "--temp", 0)[1]


def test_convert_writes_a_file_that_run_opens(command, tmp_path):
    folder, output = checkpoints.write_llama(tmp_path / "hf"), tmp_path / "out.gguf"
    assert command("convert", folder, "-o", output, "--outtype", "Q8_0")[:2] == (0, f"{output}\n")
    assert command("run", "-m", output, "-p", "hello", "-n", 2)[0] == 0


def test_an_override_changes_one_load(command, path):
    flags = ["--override-kv", "general.name=str:a,b,tokenizer.ggml.eot_token_id=int:268"]
    assert command("run", "-m", path, "-p", "hello", *flags)[1] == "one\n"


@pytest.mark.parametrize("text", ["a=1", "a=int:x", "a=bool:yes", "a=list:1", "=int:1", "a=str"])
def test_a_malformed_override_shows_the_form(command, path, text):
    assert "KEY=TYPE:VALUE" in command("run", "-m", path, "-p", "a", "--override-kv", text)[2]


def test_perplexity_alone_and_against_a_reference(command, model, tmp_path):
    small = llmlab.quantize_model(model.file.path, tmp_path / "q.gguf", "Q4_0")
    flags = ["perplexity", small, "-p", "abc " * 40, "-c", 32, "--memory-budget", "0"]
    assert "over 30 tokens in 2 chunks of 32" in command(*flags, "--chunks", 2)[1]
    report = json.loads(command(*flags, "--reference", model.file.path, "--json")[1])
    assert report["mean_kl"] == pytest.approx(
        llmlab.compare(model, llmlab.load(small), "abc " * 40, n_ctx=32).mean_kl, rel=1e-3
    )
    assert "Same top token" in command(*flags, "--reference", model.file.path)[1]


def test_every_sampler_has_a_flag_and_the_run_can_be_saved(command, model, tmp_path):
    flags = (
        "--temp 0.5 --top-k 9 --top-p 0.9 --min-p 0.01 --typical 0.9 --tfs 0.99 --top-nsigma 5 --min-keep 2 "
        "--repeat-penalty 1.1 --frequency-penalty 0.1 --presence-penalty -0.1 --repeat-last-n -1 "
        "--dry-multiplier 1 --dry-base 2 --dry-allowed-length 3 --dry-penalty-last-n 9 "
        "--dry-sequence-breaker \\n -l 5-inf -l 6+1 "
        "--xtc-probability 0.5 --xtc-threshold 0.2 --dynatemp-range 0.1 --dynatemp-exp 2 --mirostat 2 "
        "--mirostat-ent 3 --mirostat-lr 0.2 --cfg-scale 1.5 --cfg-negative-prompt no --ignore-eos "
        "--adaptive-target 0.5 --adaptive-decay 0.8 "
        "--samplers top_k;temperature -s 1 -n 30 -c 16 --context-shift --keep 1 -ctk q8_0"
    )
    saving = ["--save-run", tmp_path / "run.json"]
    code, _, err = command("run", "-m", model.file.path, "-p", "hello", *flags.split(), *saving)
    run, default = llmlab.Run.load(tmp_path / "run.json"), vars(llmlab.Sampling())
    assert [name for name, value in vars(run.sampling).items() if value == default[name]] == []
    assert (code, run.cache_type, run.sampling.dry_sequence_breakers) == (0, "Q8_0/F32", ("\n",))
    assert "context shifted 3 times" in err


def test_a_prompt_cache_is_kept_between_runs_and_never_replaces_another_file(
    command, model, tmp_path
):
    flags = ["run", "-m", model.file.path, "-p", "abcdef", "-n", 1, "--prompt-cache"]
    assert "Reused 0" in command(*flags, tmp_path / "cache")[2]
    assert "Reused 5" in command(*flags, tmp_path / "cache")[2]
    (tmp_path / "notes").write_text("my notes")
    assert command(*flags, tmp_path / "notes")[0] == 1
    assert (tmp_path / "notes").read_text() == "my notes"
