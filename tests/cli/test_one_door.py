"""`llmlab doctor` takes whatever the user has, and can write a page for a bug report."""

import json
import re
import shutil

import numpy as np
import pytest

import llmlab
from llmlab.cli.intake import Kind, kind_of
from llmlab.phrases import how_to_install
from tests import adapters, checkpoints, pictures, tiny

SECRET = "Zebulon"
ASK = [{"role": "user", "content": f"I am {SECRET}.<|im_end|>"}]
CHAT = [*ASK, {"role": "assistant", "content": "hello"}]
REQUEST = {"messages": ASK, f"{SECRET}_field": 1, "stop": [f"{SECRET}<|im_start|>"]}
RESPONSE = {"choices": [{"message": {"role": "assistant", "content": f"{SECRET}<|im_start|>user"}}]}


def lines(*values):
    return "".join(f"{json.dumps(value)}\n" for value in values)


FILES = {
    "chat.jinja": (tiny.CHATML, Kind.TEMPLATE),
    "template": (tiny.CHATML, Kind.TEMPLATE),
    "tokenizer_config.json": (json.dumps({"chat_template": tiny.CHATML}), Kind.TEMPLATE),
    "request.json": (json.dumps(REQUEST, indent=2), Kind.REQUEST),
    "request.txt": (json.dumps(REQUEST), Kind.REQUEST),
    "messages.json": (json.dumps(CHAT), Kind.REQUEST),
    "response.json": (json.dumps(RESPONSE), Kind.REPLY),
    "message.json": (json.dumps(CHAT[1]), Kind.REPLY),
    "stream.txt": (
        'data: {"choices": [{"delta": {"content": "a"}}]}\n\ndata: [DONE]\n',
        Kind.REPLY,
    ),
    "bodies.jsonl": (lines(REQUEST, REQUEST), Kind.LOG),
    "proxy.jsonl": (lines({"request": REQUEST, "response": RESPONSE}), Kind.LOG),
    "train.jsonl": (lines({"messages": CHAT}, {"messages": CHAT}), Kind.EXAMPLES),
    "named.jsonl": (lines({"messages": CHAT, SECRET: 1}), Kind.EXAMPLES),
    "distilled.jsonl": (
        lines(*[{"messages": CHAT, "model": "m", "answer": 1, "chat_template": ""}] * 2),
        Kind.EXAMPLES,
    ),
    "preferences.jsonl": (
        lines(*[{"conversations": ASK, "chosen": "a", "rejected": "b", "model": "m"}] * 2),
        Kind.EXAMPLES,
    ),
    "responses.json": (json.dumps({"model": "m", "input": ASK}), Kind.REQUEST),
    "modelfile-request.json": (
        json.dumps(REQUEST | {"chat_template": "{{ messages }}"}),
        Kind.REQUEST,
    ),
    "system.jinja": (f"System {tiny.CHATML}", Kind.TEMPLATE),
    "one.jsonl": (lines({"messages": CHAT}), Kind.EXAMPLES),
    "bad-first.jsonl": ("{oops\n" + lines({"messages": CHAT}), Kind.EXAMPLES),
    "alpaca.json": (json.dumps([{"instruction": SECRET, "output": ""}] * 2), Kind.EXAMPLES),
    "pairs.csv": (f"prompt,completion,{SECRET}\n{SECRET},b,c\n", Kind.EXAMPLES),
}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch, tiny_path):
    monkeypatch.chdir(tmp_path)
    shutil.copy(tiny_path, "model.gguf")
    for name, (text, _) in FILES.items():
        (tmp_path / name).write_text(text)


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_what_its_flag_would_give_in_any_order(command, tmp_path, name):
    text, kind = FILES[name]
    flag = {Kind.TEMPLATE: "chat-template-file", Kind.REQUEST: "messages"}.get(kind, kind.argument)
    code, out, _ = command("doctor", "model.gguf", f"--{flag}", name, "--json")
    assert json.loads(out)["model"]
    for words in (["model.gguf", "--json", name], [name, "--json", "-m", "model.gguf"]):
        assert command("doctor", *words) == (code, out, f"Reading {name} as {kind.words}.\n")
    (tmp_path / name).write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    assert kind_of(name) is kind


@pytest.mark.parametrize("name", FILES)
def test_alone_it_is_examined_or_asks_for_the_model(command, name):
    code, out, err = command("doctor", name)
    if (kind := FILES[name][1]) is Kind.TEMPLATE:
        assert (code, "Not checked: stop tokens" in out) == (0, True)
    else:
        asked = (
            f"error: {name} is {kind.words}, so name its model too: llmlab doctor MODEL {name}\n"
        )
        assert (code, out, err) == (1, "", asked)


def test_adapters_projectors_runs_and_a_part_of_a_checkpoint(command, tmp_path, model):
    adapters.write_gguf(tmp_path / "lora.gguf", model, **{"general.architecture": "qwen2"})
    assert "so name its model too" in command("doctor", "lora.gguf")[2]
    assert "adapter-mismatch" in command("doctor", "lora.gguf", "model.gguf")[1]
    pictures.write_projector(tmp_path / "mmproj.gguf")
    assert kind_of("mmproj.gguf") is Kind.PROJECTOR
    llmlab.Context(model).chat(ASK, max_tokens=2, seed=0).save("run.json")
    assert command("doctor", "run.json")[:2] == command("doctor", "--saved-run", "run.json")[:2]
    checkpoints.write_llama(tmp_path / "folder")
    assert command("doctor", "folder/config.json") == command("doctor", "folder")


def test_a_log_is_replayed_and_counts_in_the_exit_code(command):
    replayed = command("replay", "bodies.jsonl", "-m", "model.gguf", "--json")[1]
    assert json.loads(command("doctor", "model.gguf", "bodies.jsonl", "--json")[1])[
        "log"
    ] == json.loads(replayed)
    assert [
        command("doctor", "model.gguf", *more, "--strict")[0] for more in ([], ["bodies.jsonl"])
    ] == [0, 1]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("hello", "not valid JSON"),
        ("{}", "cannot tell"),
        ('{"a": ', "not valid JSON"),
        ('{"question": "a", "answer": "b"}', "llmlab evaluate"),
    ],
)
def test_what_is_not_recognised_says_what_to_type(command, tmp_path, text, said):
    (tmp_path / "what.json").write_text(text)
    code, _, err = command("doctor", "model.gguf", "what.json")
    assert (code, said in err, err.count("\n")) == (1, True, 1)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["trian.jsonl"], "There is no file trian.jsonl"),
        (["letter.txt"], "cannot tell"),
        (["template", "--report", "r.html", "--redact"], "would show whole"),
        (["bodies.jsonl", "-c", "16"], "--server"),
        (["--chat-template", "chat.jinja", "--fix", "chat.jinja", "--force"], "chat.jinja"),
    ],
)
def test_what_would_be_misread_ignored_or_replaced_is_refused(command, tmp_path, words, said):
    (tmp_path / "letter.txt").write_text("Dear {{ name }}")
    code, _, err = command("doctor", "model.gguf", *words)
    assert (code, said in err.partition("error:")[2]) == (1, True)
    assert (tmp_path / "chat.jinja").read_text() == tiny.CHATML


def test_checking_an_adapter_converts_no_weights(command, tmp_path, monkeypatch):
    monkeypatch.setenv("LLMLAB_CACHE", str(tmp_path / "cache"))
    adapters.write_by_hand(tmp_path / "tune", checkpoints.write_llama(tmp_path / "base"))
    assert "adapter's shapes" not in command("doctor", "base", "tune")[1]
    assert list(tmp_path.glob("cache/**/*.gguf")) == []
    (tmp_path / "base/model.safetensors").unlink()
    out = command("doctor", "base", "tune")[1]
    assert ("adapter's shapes" in out, "adapter-mismatch" in out) == (True, False)


def test_two_of_a_kind_are_refused(command):
    assert (
        "Give one at a time" in command("doctor", "model.gguf", "request.json", "messages.json")[2]
    )
    assert "llmlab diff" in command("doctor", "model.gguf", "model.gguf")[2]


@pytest.mark.parametrize(
    "given",
    [
        ["model.gguf", "request.json", "response.json"],
        ["chat.jinja", "request.json", "response.json"],
        ["model.gguf", "proxy.jsonl"],
        ["model.gguf", "named.jsonl"],
        ["model.gguf", "pairs.csv", "--reply-marker", SECRET],
        ["model.gguf", "-p", f"{SECRET} ", "--run"],
        ["model.gguf", "run.json"],
        ["run.json"],
        ["Modelfile", "request.json"],
    ],
)
def test_a_redacted_page_has_every_code_and_none_of_the_text(command, tmp_path, model, given):
    llmlab.Context(model).chat(ASK, max_tokens=2, seed=0).save("run.json")
    (tmp_path / "Modelfile").write_text(f"FROM model.gguf\nSYSTEM {SECRET}\nMESSAGE user {SECRET}")
    found = json.loads(command("doctor", *given, "--json", "--report", "whole.html")[1])
    command("doctor", *given, "--report", "safe.html", "--redact")
    whole, safe = ((tmp_path / f"{name}.html").read_text() for name in ("whole", "safe"))
    # Without its tags and ids, since a page may show a text token by token.
    read = [re.sub(r"<small>\d+</small>|<[^>]*>", "", page) for page in (whole, safe)]
    assert (SECRET in read[0], SECRET in read[1], SECRET in safe) == (True, False, False)
    codes = [each["code"] for each in found["findings"] + found.get("log", {}).get("findings", [])]
    for page in (whole, safe):
        assert all(f"<code>{code}</code>" in page for code in codes)
        assert all(each in page for each in (llmlab.__version__, np.__version__, "Not checked"))
        assert "<script" not in page


def test_a_fault_of_the_model_itself_is_whole_in_a_redacted_page(command, tmp_path):
    (tmp_path / "bad.jinja").write_text(tiny.CHATML.replace("im_end", "turn_end"))
    out = command(
        "doctor", "model.gguf", "bad.jinja", "request.json", "--report", "r.html", "--redact"
    )[1]
    page = (tmp_path / "r.html").read_text()
    assert ("turn_end" in out, "turn_end" in page.split("What was sent")[0]) == (True, True)


def test_the_page_replaces_no_other_file(command, tmp_path):
    (tmp_path / "mine.html").write_text("mine")
    assert command("doctor", "model.gguf", "--report", "mine.html")[:2] == (1, "")
    assert (tmp_path / "mine.html").read_text() == "mine"
    assert [command("doctor", "model.gguf", "--report", "r.html")[0] for _ in range(2)] == [0, 0]
    assert (tmp_path / "r.html").stat().st_mode & 0o777 == 0o600


def test_a_redacted_page_does_not_name_the_models_folder(command, tmp_path):
    broken = {"tokenizer.chat_template": "{{ bos_token }}{{ bos_token }}" + tiny.CHATML}
    path = llmlab.load("model.gguf", overrides=broken).file.save(tmp_path / "broken.gguf")
    out = command("doctor", path, "--report", "r.html", "--redact")[1]
    assert (str(path) in out, str(tmp_path) in (tmp_path / "r.html").read_text()) == (True, False)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["doctor", "model.gguf", "requst.json"], "Did you mean request.json?"),
        (["doctor", "https://huggingface.co/org/repo"], "Write hf:org/repo"),
        (["evaluate", "model.gguf", "train.jsonl"], "llmlab evaluate FILE MODEL"),
    ],
)
def test_a_slip_says_what_to_type(command, words, said):
    assert said in command(*words)[2]


def test_a_mistyped_flag_gets_the_nearest(command, capsys):
    with pytest.raises(SystemExit):
        command("doctor", "model.gguf", "--stricct")
    assert "Did you mean --strict?" in capsys.readouterr().err


def test_a_missing_extra_names_its_own_packages():
    assert how_to_install("fast").endswith(" -m pip install 'numba>=0.61'")
