import json
import urllib.request

import pytest

import llmlab
from llmlab.templates.template import named
from tests import checkpoints, peers, tiny
from tests.doctor.patients import CHATML, LLAMA3, chatml, header, llama3

TURN_END = chatml("<|im_end|>", "<|turn_end|>")
UNKNOWN = {"control": "<|im_start|> <|turn_end|> <|endoftext|>", "bos": "<|endoftext|>"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "changes"),
    [
        (
            lambda: header(TURN_END, **UNKNOWN),
            ["eos_token_id: 2 (<|endoftext|>) → 1 (<|turn_end|>)"],
        ),
        (
            lambda: header(TURN_END + "{{ eos_token if false }}", **UNKNOWN),
            ["eot_token_id: none → 1"],
        ),
        (
            lambda: header(TURN_END, "<|im_start|> <|turn_end|> <|old_end|>", bos="<|old_end|>"),
            ["eot_token_id: none → 1"],
        ),
        (lambda: header(eos=","), ["eos_token_id: 47 (,) → 2 (<|im_end|>)"]),
        (lambda: header(eot=","), ["eot_token_id: 47 (,) → none"]),
        (
            lambda: header(
                TURN_END + "{{ '<think>' if false }}",
                "<|endoftext|>",
                normal="<|im_start|> <|turn_end|> <think>",
            ),
            [
                "<|im_start|> (id 1): NORMAL → CONTROL",
                "(id 2): NORMAL → CONTROL",
                "<think> (id 3): NORMAL → USER_DEFINED",
                "eos_token_id",
            ],
        ),
        (lambda: header("{{ bos_token }}" + tiny.CHATML, bos="<|im_start|>"), ["chat_template"]),
        (
            lambda: header("{{ '\\n' + bos_token }}" + tiny.CHATML, add_bos_token=True),
            ["add_bos_token: True → False"],
        ),
        (
            lambda: llama3("{{ bos_token * 1 }}{{ bos_token }}" + named("llama3").source),
            ["chat_template"],
        ),
        (lambda: header(None, "<bos> <eos>", architecture="gemma"), ["add_bos_token: none → True"]),
        (lambda: llama3(None), ["chat_template: none → llama3"]),
        (lambda: llama3("gemma"), ["chat_template: gemma → llama3"]),
        (lambda: header("{% if"), ["→ chatml"]),
        (lambda: header(chatml("<|im_end|>", "")), ["→ chatml"]),
        (lambda: header(None, "<reponame> <|endoftext|>", eos="a"), ["→ 1 (<|endoftext|>)"]),
        (lambda: header("Use <b>{# <think> #}" + tiny.CHATML, normal="<b> <think>"), []),
        (header, []),
    ],
)
def test_each_fault_with_one_right_answer_is_mended(tmp_path, make, changes):
    repair = llmlab.diagnose(make()).repair(tmp_path / "fixed.gguf")
    assert len(repair.changes) == len(changes)
    assert all(any(part in change for change in repair.changes) for part in changes)
    assert (repair.report.codes, repair.needs) == ([], ())
    assert llmlab.diagnose(llmlab.load(repair)).codes == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "words"),
    [
        (
            lambda: header("gemma", f"{LLAMA3} {CHATML}"),
            "fits chatml, llama3.*--chat-template NAME",
        ),
        (lambda: header("chatml", "<s> </s>"), "does not show which format"),
        (lambda: header(chatml("if add_generation_prompt", "if tools")), "add_generation_prompt"),
        (
            lambda: header("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"),
            "generation",
        ),
        (lambda: header(None, "<|a|> <reponame>", eos="a"), "the real end token"),
        (lambda: header(pre=None), "tokenizer.ggml.pre=str:NAME"),
    ],
)
def test_where_it_would_have_to_guess_it_says_what_it_needs(tmp_path, make, words):
    with pytest.raises(llmlab.LLMLabError, match=words):
        llmlab.diagnose(make()).repair(tmp_path / "fixed.gguf")
    assert not list(tmp_path.iterdir())


def test_it_mends_what_it_can_and_lists_the_rest(tmp_path):
    repair = llmlab.diagnose(header(TURN_END, **UNKNOWN, pre=None)).repair(tmp_path / "fixed.gguf")
    assert (len(repair.changes), repair.needs[0].partition(":")[0]) == (1, "pretokenizer-missing")


@pytest.fixture
def sick(tmp_path):
    metadata, arrays = tiny.llama()
    changes = {"tokenizer.ggml.pre": "default", "tokenizer.chat_template": named("llama3").source}
    return tiny.write(tmp_path / "sick.gguf", metadata | changes, arrays, "Q8_0")


def test_what_the_user_supplies_goes_into_the_copy_and_all_else_stays(sick, tmp_path):
    before = sick.read_bytes()
    model = llmlab.load(sick, template="alpaca", overrides={"tokenizer.ggml.pre": "gpt-2"})
    repair = llmlab.diagnose(model).repair(tmp_path / "fixed.gguf")
    assert repair.changes == (
        "tokenizer.chat_template: llama3 → alpaca, as it was loaded",
        "tokenizer.ggml.pre: 'default' → 'gpt-2', as it was loaded",
    )
    old, new = (peers.module("gguf").GGUFReader(path) for path in (sick, repair.path))
    assert [(t.name, t.data.tobytes()) for t in old.tensors] == [
        (t.name, t.data.tobytes()) for t in new.tensors
    ]
    assert [(k, f.types) for k, f in old.fields.items()] == [
        (k, f.types) for k, f in new.fields.items()
    ]
    with pytest.raises(llmlab.LLMLabError, match="also the input"):
        llmlab.diagnose(model).repair(sick)
    assert sick.read_bytes() == before


def test_a_checkpoint_is_repaired_into_a_gguf(tmp_path):
    model = llmlab.load(checkpoints.write_llama(tmp_path / "m"), template="llama3")
    fixed = llmlab.load(llmlab.diagnose(model).repair(tmp_path / "fixed.gguf"))
    assert (fixed.template.family, fixed.logits([5]).tolist()) == (
        "chatml",
        model.logits([5]).tolist(),
    )


def llama_servers_reply(path):
    url = f"http://127.0.0.1:{(port := peers.free_port())}"
    command = [
        peers.program("llama-server"),
        "-m",
        path,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "-c",
        "256",
    ]
    body = {
        "messages": [{"role": "user", "content": "What is the capital of France?"}],
        "temperature": 0,
        "max_tokens": 30,
    }
    with (
        peers.serving(command, f"{url}/health"),
        urllib.request.urlopen(f"{url}/v1/chat/completions", json.dumps(body).encode()) as response,
    ):
        [choice] = json.load(response)["choices"]
    return choice["finish_reason"], choice["message"]["content"]


def test_llama_server_runs_to_the_limit_on_a_broken_file_and_stops_on_the_repaired_one(
    smol, tmp_path
):
    metadata = smol.file.metadata
    changes = {
        "tokenizer.ggml.tokens": [
            t.replace("<|im_end|>", "<|turn_end|>") for t in metadata["tokenizer.ggml.tokens"]
        ],
        "tokenizer.chat_template": metadata["tokenizer.chat_template"].replace(
            "<|im_end|>", "<|turn_end|>"
        ),
        "tokenizer.ggml.eos_token_id": 0,
    }
    broken = smol.file.with_metadata(changes).save(tmp_path / "broken.gguf")
    report = llmlab.diagnose(llmlab.load(broken))
    assert report.codes == ["closer-not-stop"]
    assert llama_servers_reply(broken)[0] == "length"
    fixed = report.repair(tmp_path / "fixed.gguf").path
    assert llama_servers_reply(fixed) == ("stop", "The capital of France is Paris.")


@pytest.mark.slow
def test_mending_gives_the_repaired_model_and_writes_no_file(tmp_path):
    report = llmlab.diagnose(header("gemma"))
    mended, written = report.mend(), report.repair(tmp_path / "fixed.gguf")
    assert (mended.changes, mended.report.codes, mended.path) == (written.changes, [], None)
    assert mended.model.file.metadata == llmlab.load(written).file.metadata
    with pytest.raises(llmlab.LLMLabError, match="has no file"):
        llmlab.load(mended)
