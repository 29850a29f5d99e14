"""Each code that needs only a header: what triggers it, and a near case that does not."""

import json

import pytest

import llmlab
from llmlab.templates.template import named
from tests import checkpoints, peers, tiny, web
from tests.doctor.patients import ASK, CHATML, LLAMA3, chatml, faults, finding, header, llama3

TURN_END = chatml("<|im_end|>", "<|turn_end|>")
UNKNOWN = {"control": "<|im_start|> <|turn_end|> <|endoftext|>", "bos": "<|endoftext|>"}
BOS_FIRST = "{{ bos_token }}"
GEMMA = {"control": "<bos> <start_of_turn> <end_of_turn> <eos>", "architecture": "gemma2"}
OPENS = "<|im_start|>assistant\n"


def test_a_finding_says_what_happens_how_we_know_and_what_to_do():
    assert str(finding("closer-not-stop", header(TURN_END, **UNKNOWN))).splitlines() == [
        "error  closer-not-stop",
        "The template ends a reply with <|turn_end|> (id 1), but only <|endoftext|> (id 2) stops "
        "generation. The model will finish its answer and keep writing.",
        "A finished reply: 'H' 'e' 'll' 'o' ['<|turn_end|>' 1] '\\n'",
        "Template line 2: {{ m.content }}<|turn_end|>",
        "llama.cpp: runs on    transformers: runs on, unless generation_config.json lists 1",
        "Fix: llmlab doctor m.gguf --fix fixed.gguf",
        "Or give llama.cpp --override-kv tokenizer.ggml.eos_token_id=int:1",
        "For transformers, add 1 to eos_token_id in generation_config.json.",
    ]


# A code, its severity, a model that has it, and one that nearly does.
CASES = [
    (
        "closer-not-stop",
        "error",
        lambda: header(TURN_END, **UNKNOWN),
        lambda: header(TURN_END, **UNKNOWN, eos="<|turn_end|>"),
    ),
    ("closer-not-stop", "info", lambda: llama3(eos="<|end_of_text|>"), llama3),
    ("stop-is-text", "error", lambda: header(eot=","), lambda: header(eot="<|im_end|>")),
    (
        "stop-is-text",
        "warning",
        lambda: header(eos="<|im_start|>"),
        lambda: header(bos="<|im_start|>"),
    ),
    (
        "double-bos",
        "error",
        lambda: header(BOS_FIRST + tiny.CHATML, bos="<|im_start|>"),
        lambda: header(bos="<|im_start|>"),
    ),
    (
        "double-bos",
        "error",
        lambda: header("{{ '\\n' + bos_token }}" + tiny.CHATML, add_bos_token=True),
        lambda: header(add_bos_token=True),
    ),
    ("double-bos", "info", llama3, lambda: llama3(add_bos_token=False)),
    ("missing-bos", "error", lambda: header(None, **GEMMA), lambda: header("gemma", **GEMMA)),
    (
        "missing-bos",
        "error",
        lambda: llama3(named("llama3").source.replace("bos_token", "''"), add_bos_token=False),
        header,
    ),
    (
        "marker-split",
        "error",
        lambda: header(control="<|endoftext|> <|im_end|>", normal="<|im_start|>"),
        lambda: header(control="<|endoftext|> <|im_end|>", user="<|im_start|>"),
    ),
    (
        "marker-split",
        "warning",
        lambda: header(chatml("m.content", "m.content.split('</think>')[-1]"), normal="</think>"),
        lambda: header(normal="</think>"),
    ),
    ("template-mismatch", "error", lambda: header("llama3"), lambda: header("alpaca")),
    ("template-mismatch", "error", lambda: header("zephyr"), lambda: header("zephyr", "<s> </s>")),
    (
        "template-mismatch",
        "error",
        lambda: header("chatml", "<s> </s>"),
        lambda: header(chatml(OPENS, OPENS + "<tool_call>")),
    ),
    ("template-missing", "error", lambda: llama3(None), llama3),
    (
        "template-missing",
        "error",
        lambda: header(None, "<s> </s>", name="Some-7B-Instruct"),
        header,
    ),
    ("template-missing", "warning", lambda: header(None), header),
    ("template-missing", "info", lambda: llama3(None, eos="<|end_of_text|>"), llama3),
    ("template-error", "error", lambda: header(tiny.CHATML + "{% if"), header),
    (
        "template-error",
        "error",
        lambda: header("{{ raise_exception('No') }}{{ tools }}"),
        lambda: header(
            "{% if messages[0].role == 'system' %}{{ raise_exception('No') }}{% endif %}"
            + tiny.CHATML
        ),
    ),
    (
        "template-error",
        "info",
        lambda: header("{{ 'On ' + day }}{{ tools | length }}" + tiny.CHATML),
        header,
    ),
    ("pretokenizer-missing", "error", lambda: header(pre=None), header),
    (
        "pretokenizer-missing",
        "error",
        lambda: header(pre="default"),
        lambda: header(model="llama", pre="default"),
    ),
    (
        "content-dropped",
        "error",
        lambda: header(chatml("m.content", "m.text")),
        lambda: header(chatml("m.content", "m.content.split('</think>')[-1]")),
    ),
    ("content-dropped", "error", lambda: header(chatml("m.content", "m.content * 2")), header),
    (
        "content-dropped",
        "warning",
        lambda: header(chatml("in messages", "in messages if m.role != 'system'")),
        header,
    ),
    (
        "content-dropped",
        "warning",
        lambda: header(
            chatml("in messages", "in messages if m != messages[-1] or m.role == 'user'")
        ),
        header,
    ),
    (
        "content-mangled",
        "error",
        lambda: header(chatml("m.content", "m.content | e")),
        lambda: header(chatml("m.content", "m.content + ''")),
    ),
    (
        "content-mangled",
        "error",
        lambda: header(chatml("m.content", "m")),
        lambda: header(chatml("m.content", "m.content + ''")),
    ),
    ("content-mangled", "info", header, lambda: header(chatml("m.content", "m.content + ''"))),
    (
        "generation-prompt",
        "error",
        lambda: header(chatml(OPENS, "")),
        lambda: header("mistral-v1", "<s> </s>"),
    ),
    (
        "generation-prompt",
        "error",
        lambda: header(chatml(OPENS, "<|im_start|>model\n")),
        lambda: header(chatml(OPENS, OPENS + "<think>\n")),
    ),
    (
        "generation-prompt",
        "error",
        lambda: header(chatml(OPENS, OPENS * 2)),
        lambda: header("vicuna"),
    ),
    ("generation-prompt", "warning", lambda: header(chatml(OPENS, OPENS.strip())), header),
    ("generation-prompt", "warning", lambda: header(chatml(OPENS, OPENS + "\n")), header),
    ("generation-prompt", "error", lambda: header(add_eos_token=True), header),
    ("generation-prompt", "error", lambda: header(chatml(OPENS, OPENS + "<|im_end|>")), header),
    (
        "pad-is-eos",
        "info",
        lambda: header(padding="<|im_end|>"),
        lambda: header(padding="<|endoftext|>"),
    ),
    ("history-rewritten", "info", lambda: header(chatml(OPENS, OPENS + "<think>")), header),
    (
        "history-rewritten",
        "info",
        lambda: header(chatml("m.content", "m.content.split('</think>')[-1]")),
        header,
    ),
    (
        "clock-in-template",
        "info",
        lambda: header("{{ strftime_now('%d') }}" + tiny.CHATML),
        lambda: header("{{ strftime_now('') }}" + tiny.CHATML),
    ),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("code", "severity", "sick", "well"), CASES, ids=[case[0] for case in CASES]
)
def test_each_code_and_a_near_case(code, severity, sick, well):
    found = finding(code, sick())
    assert (found.severity, bool(found.message and found.evidence.caption and found.fix)) == (
        severity,
        True,
    )
    assert "zq7" not in str(found)
    assert finding(code, well()) is None
    assert faults(well()) == {}


def test_a_missing_template_names_the_formats_that_fit():
    assert "fits llama3." in finding("template-missing", llama3(None)).message
    mistral = header(None, "<s> [INST] [/INST] </s>", name="chat", add_bos_token=True)
    assert "llama2, mistral-v1, mistral-v3." in finding("template-missing", mistral).message


def test_a_format_with_no_closer_gets_a_note_and_no_finding():
    report = llmlab.diagnose(
        header("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:")
    )
    assert "closer-not-stop" not in [f.code for f in report.findings]
    assert "needs a stop string: '\\nuser:'" in report.notes[1]


def test_it_needs_no_weights_and_no_known_architecture_or_pretokenizer():
    assert faults(header(TURN_END, **UNKNOWN, architecture="next-year")) == {
        "closer-not-stop": "error"
    }
    report = llmlab.diagnose(header(TURN_END, **UNKNOWN, pre="next-year"), ASK)
    assert report.codes == ["closer-not-stop"]
    assert "not all could be checked" in report.summary


@pytest.mark.slow
def test_a_remote_file_is_diagnosed_from_its_header(tmp_path):
    metadata, arrays = tiny.llama(width=1024, layers=1)
    tiny.write(
        tmp_path / "m.gguf", metadata | {"tokenizer.chat_template": named("llama3").source}, arrays
    )
    with web.serving(tmp_path) as server:
        assert faults(llmlab.load(f"{server.url}/m.gguf")) == {"template-mismatch": "error"}
    assert server.sent < (tmp_path / "m.gguf").stat().st_size / 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("files", "severity"),
    [
        ({"generation_config.json": {"eos_token_id": [0, 2]}}, None),
        ({"generation_config.json": {"eos_token_id": 0}}, "warning"),
        ({"generation_config.json": {"use_cache": True}}, "warning"),
        ({"config.json": checkpoints.CONFIG | {"eos_token_id": 2}}, None),
        ({"config.json": checkpoints.CONFIG | {"eos_token_id": 0}}, "warning"),
    ],
)
def test_a_checkpoints_verdict_is_what_transformers_does(tmp_path, files, severity):
    folder = checkpoints.write_llama(tmp_path / "m", eos_token_id=2)
    for name, value in files.items():
        (folder / name).write_text(json.dumps(value))
    assert faults(llmlab.load(folder)).get("closer-not-stop") == severity
    torch, transformers = peers.module("torch"), peers.module("transformers")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    ids = theirs.generate(torch.tensor([[9]]), max_new_tokens=3, sequence_bias=[[[tiny.END], 99.0]])
    assert (ids.shape[1] == 4) == bool(severity)  # made to write the closer, it ran on to the limit


@pytest.mark.slow
def test_a_template_that_hangs_is_an_error_and_is_run_only_once(monkeypatch):
    monkeypatch.setattr("llmlab.templates.supervisor.MAX_SECONDS", 1)
    endless = (
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}{{ tools }}"
    )
    assert faults(header(endless), ASK) == {"template-error": "error"}


def test_the_tool_template_is_the_one_examined_when_tools_are_sent():
    file = header().file.with_metadata({"tokenizer.chat_template.tool_use": "{% if"})
    tools = [{"type": "function", "function": {"name": "f"}}]
    assert faults(llmlab.Model(file), ASK) == {}
    assert faults(llmlab.Model(file), ASK, tools=tools) == {"template-error": "error"}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"messages": "Hi"}, "messages must be"),
        ({"messages": ASK, "prompt": "a"}, "not both"),
        ({"stop": [1]}, "stop"),
        ({"examples": {"text": "a"}}, "examples must be"),
        ({"examples": "no such file"}, "Cannot read"),
        ({"reply_marker": "A:"}, "for training examples"),
        ({"n_ctx": 0}, "n_ctx"),
        ({"variables": {"add_generation_prompt": True}}, "variables cannot"),
    ],
)
def test_bad_arguments_are_named(arguments, words):
    with pytest.raises(llmlab.LLMLabError, match=words):
        llmlab.diagnose(header(control=f"{LLAMA3} {CHATML}"), **arguments)


def test_a_model_that_is_not_for_chat_needs_no_template():
    assert faults(llama3(None, eos="<|end_of_text|>", eot="<|eot_id|>")) == {}
    assert faults(header(None, "<s> </s>", name="opus-mt-en-it")) == {}
    embedder = header(None, "<s> </s>", name="e5-instruct").file.with_metadata(
        {"llama.pooling_type": 1}
    )
    assert faults(llmlab.Model(embedder)) == {}
