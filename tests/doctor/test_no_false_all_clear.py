"""Broken files, requests and templates that look healthy at a glance."""

import json
import re

import numpy as np
import pytest

import llmlab
from llmlab import LLMLabError, Template
from tests import peers, tiny
from tests.conversations import SYSTEM, TOOLS, assistant, user
from tests.doctor.patients import ASK, chatml, faults, finding, header
from tests.doctor.test_healthy import VOCABULARIES
from tests.requests import REQUESTS


@pytest.fixture
def public(corpus):
    """A header with a public template, and the vocabulary that goes with it."""

    def make(name, change=lambda source: source):
        source = (corpus / f"templates/{name}.jinja").read_text(encoding="utf-8")
        keys = next(keys for start, (keys, *_) in VOCABULARIES.items() if name.startswith(start))
        return header(change(source), **keys)

    return make


@pytest.mark.parametrize("kept", [-1000, 300])
def test_a_download_cut_short(command, tiny_path, tmp_path, kept):
    (path := tmp_path / "m.gguf").write_bytes(tiny_path.read_bytes()[:kept])
    code, out, _ = command("doctor", path)
    assert (code, "error  file-damaged" in out, "no errors" in out) == (1, True, False)
    assert command("doctor", path, "--fix", tmp_path / "fixed.gguf")[0] == 1


def test_a_missing_shard(command, model, tmp_path):
    first, second, _ = tiny.split(model.file, tmp_path)
    second.unlink()
    code, out, _ = command("doctor", first, "--json")
    [found] = json.loads(out)["findings"]
    assert (code, found["code"], second.name in found["message"]) == (1, "file-damaged", True)


TOKENS = tiny.vocabulary()["tokenizer.ggml.tokens"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "tensors", "words"),
    [
        (tiny.vocabulary([("<a>", 3), ("<b>", 3)]), {}, "269 tokens.* 267 rows"),
        ({"tokenizer.ggml.tokens": [*TOKENS[:-1], "he"]}, {}, "both spelled 'he'"),
        ({"llama.block_count": None}, {}, "llama.block_count"),
        ({"llama.feed_forward_length": 128}, {}, r"blk\.0\.ffn"),
        ({}, {"blk.1.attn_v.weight": None}, r"blk\.1\.attn_v\.weight"),
        ({}, {"blk.1.attn_k.weight": np.ones((16, 64))}, r"blk\.1\.attn_k\.weight"),
    ],
)
def test_a_file_that_llama_cpp_refuses(tmp_path, keys, tensors, words):
    parts = (old | new for old, new in zip(tiny.llama(), (keys, tensors), strict=True))
    path = tiny.write(
        tmp_path / "m.gguf", *({k: v for k, v in p.items() if v is not None} for p in parts)
    )
    report = llmlab.diagnose(llmlab.load(path))
    assert (report.codes, report.has_errors) == (["file-damaged"], True)
    assert re.search(words, report.findings[0].message)
    with pytest.raises(AssertionError, match="exited with"), peers.llama_server(path):
        pass


@pytest.mark.slow
@pytest.mark.parametrize(
    ("type", "value"), [("F32", np.float32("nan")), ("F16", np.float16("inf"))]
)
def test_a_weight_that_is_no_number(tmp_path, type, value):
    path = tiny.write_llama(tmp_path / "m.gguf", type)
    path.write_bytes(path.read_bytes()[: -value.nbytes] + value.tobytes())
    model = llmlab.load(path)
    assert "the weights" in llmlab.diagnose(model).notes[-1]
    assert "blk.1.ffn_down.weight" in finding("file-damaged", model, generate=True).message


def test_a_prompt_that_ends_in_a_space(smol):
    found = finding("prompt-ends-mid-token", smol, prompt="The capital of France is ")
    assert found.fix == "Cut ' ' off its end."
    assert "prompt-ends-mid-token" in faults(smol, [*ASK, assistant("It is ")])
    for sound in ("The capital of France is", "def f():\n    "):
        assert "prompt-ends-mid-token" not in faults(smol, prompt=sound)


def test_a_reply_that_a_rule_cut_short(tmp_path):
    context = llmlab.Context(tiny.scripted(tmp_path / "m.gguf", [b"One", b"!", b"Two"]))
    assert faults(context.chat(ASK, temperature=0)) == {}
    for stop in ("One", "!"):
        run = context.chat(ASK, temperature=0, stop=stop)
        assert repr(stop) in finding("stopped-early", run).message
    biased = context.chat(ASK, temperature=0, logit_bias={tiny.END: 100})
    assert "logit_bias" in finding("stopped-early", biased).fix


@pytest.mark.parametrize(
    ("messages", "words"),
    [
        ([SYSTEM, SYSTEM, *ASK], r"messages\[1\] is at fault.*Join messages\[1\] to messages\[0\]"),
        ([SYSTEM], "Add a user message"),
        ([*ASK, SYSTEM], r"Move messages\[1\] to the start"),
    ],
)
def test_a_refusal_names_the_message_and_the_smallest_change(public, messages, words):
    found = finding("template-error", public("Qwen3.5-4B"), messages)
    assert re.search(words, f"{found.message} {found.fix}")


def test_an_empty_last_reply_is_a_prefill(public):
    found = finding("generation-prompt", public("Qwen3.5-4B"), [*ASK, assistant("")])
    assert (found.severity, found.fix) == ("warning", "Drop messages[1].")


def test_a_setting_that_changes_nothing(public):
    off = REQUESTS["thinking off"]
    assert faults(public("LFM2.5-8B-A1B"), request=off) == {"setting-ignored": "warning"}
    assert "setting-ignored" in faults(
        public("LFM2.5-8B-A1B"), ASK, variables={"enable_thinking": False}
    )
    assert faults(public("Qwen-Qwen3-0.6B"), request=off) == {}


def test_engines_differ_and_why(public):
    dated = finding(
        "engines-differ", public("meta-llama-Llama-3.1-8B-Instruct"), request={"messages": ASK}
    )
    assert "llama.cpp sets date_string" in dated.message
    qwen = public("Qwen-Qwen2.5-7B-Instruct")
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    assert faults(qwen, request={"messages": ASK, "tools": TOOLS}) == {}
    rebuilt = finding("engines-differ", qwen, request={"messages": ASK, "tools": strict})
    assert "rebuilds each tool" in rebuilt.message


@pytest.mark.parametrize("name", ["Kimi-K2-Instruct", "moonshotai-Kimi-K2"])
def test_kimi_is_no_error_in_llama_cpp(public, name):
    report = llmlab.diagnose(public(name), request=REQUESTS["tool loop"])
    assert (report.has_errors, report.can_repair) == (False, False)


def test_gpt_oss_ends_a_reply_with_return_or_call_and_never_with_end(public, model):
    oss = public("openai-gpt-oss-120b")
    assert [token.text for token in oss.prompt(ASK).stops.tokens] == ["<|return|>", "<|call|>"]
    assert model.with_template(oss.template).prompt(ASK).stops.words == ("<|return|>", "<|call|>")
    [fact] = [note for note in llmlab.diagnose(oss).notes if "ends a reply" in note]
    assert re.findall(r"<\|\w+\|>", fact) == ["<|return|>", "<|call|>"]


def test_pad_is_eos_cites_the_files_own_key():
    found = finding("pad-is-eos", header(padding="<|im_end|>"))
    assert found.evidence.caption.startswith("tokenizer.ggml.padding_token_id")


def test_a_fix_is_in_the_words_of_the_place_that_asked(model, command):
    said = [user("a" * 40)]
    assert "n_ctx" in finding("context-overflow", model, said, n_ctx=8).fix
    out = command("doctor", model.file.path, "-p", "a" * 40, "-c", 8)[1]
    assert ("n_ctx" in out, " -c" in out, "generate=" in out) == (False, True, False)
    body = {"messages": ASK, "add_generation_prompt": False}
    assert '"add_generation_prompt": true' in finding("generation-prompt", model, request=body).fix


def test_ignoring_is_named_and_a_mistyped_code_is_refused(model, command):
    flags = ["doctor", model.file.path, "--strict", "-p", "a" * 20, "-c", 8]
    code, out, _ = command(*flags, "--ignore", "context-overflow,near-tie")
    assert (code, "context-overflow, near-tie, as you asked" in out) == (0, True)
    with pytest.raises(LLMLabError, match="Did you mean double-bos"):
        llmlab.diagnose(model, ignore=["doublebos"])


@pytest.mark.slow
def test_a_template_alone(command, tmp_path):
    report = llmlab.diagnose(Template(tiny.CHATML))
    assert (report.codes, "not all could be checked" in report.summary) == ([], True)
    assert str(report).splitlines()[-1].startswith("Not checked: stop tokens, BOS")
    for source in (chatml("{% endfor %}", ""), chatml("add_generation_prompt", "false")):
        (path := tmp_path / "t.jinja").write_text(source)
        assert command("doctor", path)[0] == 1


def test_a_printed_report_cannot_command_the_terminal():
    report = llmlab.diagnose(header("{{ raise_exception('\x1b[2J') }}", name="\x1b]0;x\x07"))
    assert not re.search("[\x07\x1b]", f"{report}{report.findings[0]}{report.mend()}")


CALL = "{%- if tool_call.function is defined %}"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (CALL, "{{ raise_exception('no') }}" + CALL),
        ("tool_call.arguments | tojson", "'{}'"),
        ("{%- endfor %}\n        {{- '<|im_end|>\\n' }}", "{%- endfor %}"),
        ("if add_generation_prompt", "if true"),
        ("if add_generation_prompt", "if false"),
        ("{{- tool_call.name }}", ""),
        ("{{- tool | tojson }}", ""),
        ("{{- message.content }}", ""),
        ("'}\\n</tool_call>'", "'}'"),
        ("in message.tool_calls", "in message.tool_calls[:1]"),
    ],
)
def test_faulty_copies_of_qwens_template_fail_strict(public, command, tmp_path, old, new):
    name = "Qwen-Qwen2.5-7B-Instruct"
    sound, faulty = public(name), public(name, lambda source: source.replace(old, new))
    assert (faults(sound), bool(faults(faulty))) == ({}, True)
    for model, code in ((sound, 0), (faulty, 1)):
        (path := tmp_path / "t.jinja").write_text(model.template.source, encoding="utf-8")
        assert command("doctor", path, "--strict")[0] == code


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["llama.cpp", "transformers"])
@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"system": "Be brief"}, "setting-ignored"),
        ({"messages": [{"role": "User", "content": "Hi"}]}, "setting-ignored"),
        ({"ignore_eos": True}, "stop-suppressed"),
    ],
)
def test_a_request_is_examined_as_it_was_sent(model, engine, fields, code):
    assert code in faults(model, request={"messages": ASK} | fields, engine=engine)


def test_what_a_request_asks_of_the_samplers_is_named_as_not_checked(model):
    last = llmlab.diagnose(model, request={"messages": ASK, "max_tokens": 1, "top_p": 0.1}).notes[
        -1
    ]
    assert ("max_tokens, top_p" in last, "generate=True" in last) == (True, True)


def test_variables_are_checked_with_no_messages(model):
    assert faults(model, variables={"enable_thinkng": False}) == {"setting-ignored": "warning"}
    with pytest.raises(LLMLabError, match="its own tools"):
        llmlab.diagnose(model, model.prompt(ASK), tools=TOOLS)


def test_what_is_ignored_is_not_mended():
    sick = header(add_eos_token=True)
    kept = llmlab.diagnose(sick, ignore="generation-prompt").mend().model
    assert kept.tokenizer.vocabulary.add_eos
    assert not llmlab.diagnose(sick).mend().model.tokenizer.vocabulary.add_eos


def test_with_no_model_no_id_or_date_is_made_up():
    template = Template("{{ date_string }}" + chatml("<|im_end|>", "<|end_turn|>"))
    body = {"messages": [user("<|im_start|>")], "stop": ["<|im_start|>"]}
    said = str(llmlab.diagnose(template, request=body))
    assert ("today's date" in said, "your stop strings" in said) == (True, True)
    assert not re.search(r"\bid \d|override-kv|at token|' \d+\]", said)


def test_a_request_that_one_engine_refuses_still_gets_a_report(public):
    body = {"messages": ASK, "chat_template_kwargs": {"enable_thinking": "false"}}
    found = faults(public("Qwen-Qwen3-0.6B"), request=body, engine="transformers")
    assert found == {"template-error": "warning", "setting-ignored": "warning"}
