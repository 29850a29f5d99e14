"""Every example in the README and the manual is run, with small stand-ins for the names in it."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

import llmlab
from llmlab.errors import gathering_warnings
from tests import adapters, checkpoints, peers, pictures, tiny

ROOT = Path(__file__).parents[1]
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```" in page.read_text()
]
ASK = [{"role": "user", "content": "hello"}]
CHAT = [*ASK, {"role": "assistant", "content": "hello"}]
TOOLS = [{"type": "function", "function": {"name": "f", "description": "", "parameters": {}}}]
MODELS = r"hf:org/[\w:]+|hf:HuggingFaceTB/SmolVLM[\w-]+|\b(my-model|base)\.gguf|\bMODEL\b"


def examples(page):
    """Each block as (language, text). The README's table has commands too."""
    text = page.read_text()
    in_tables = re.findall(r"\| `(llmlab [^`]+)`", text) if page.name == "README.md" else []
    return [*re.findall(r"```(python|sh)\n(.*?)```", text, re.DOTALL), ("sh", "\n".join(in_tables))]


@pytest.fixture
def desk(tmp_path, monkeypatch, tiny_path, model):
    """The files that the examples name, and a server for them to reach."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(tiny_path, "model.gguf")
    adapters.write_by_hand(tmp_path / "my-adapter", checkpoints.write_llama(tmp_path / "base"))
    for name in ("style.gguf", "facts.gguf"):
        llmlab.convert("my-adapter", name)
    pictures.write_projector(tmp_path / "mmproj.gguf")
    pictures.noise().save("photo.jpg")
    response = {"choices": [{"message": CHAT[1], "finish_reason": "stop"}]}
    values = {
        "request.json": {"messages": ASK},
        "agent.jsonl": {"messages": ASK},
        "response.json": response,
    }
    values |= {
        "train.jsonl": {"messages": CHAT},
        "items.jsonl": {"prompt": "a", "choices": ["b", "c"], "answer": "b"},
    }
    texts = {name: json.dumps(value) + "\n" for name, value in values.items()}
    texts |= dict.fromkeys(["template.jinja", "my-template.jinja"], tiny.CHATML)
    texts["Modelfile"] = 'FROM model.gguf\nTEMPLATE """{{ .Prompt }}"""'
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "runs").mkdir()
    llmlab.Context(model).chat(ASK, max_tokens=2).save("runs/FILE.json")
    monkeypatch.setattr("llmlab.sources.locate.default_model", lambda: llmlab.gguf.read(tiny_path))
    for name in ("serve", "proxy"):  # they would wait for Ctrl-C
        monkeypatch.setattr(f"llmlab.cli.{name}.announce_and_wait", print)
    monkeypatch.setattr("builtins.input", lambda *_: "/exit")
    with llmlab.serve(model, port=0) as server:
        yield server


def with_stand_ins(text, server):
    text = text.replace(
        '"hf:HuggingFaceTB/SmolVLM-256M-Instruct"', '"model.gguf", mmproj="mmproj.gguf"'
    )
    text = re.sub(r"http://[\w.-]+:8080", server.url, re.sub(MODELS, "model.gguf", text))
    text = text.replace("llmlab.serve(model)", "llmlab.serve(model, port=0)")
    return re.sub(r"ollama:[\w.]+", "Modelfile", text)


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_its_examples_run(page, desk, command, model):
    names = {"llmlab": llmlab, "np": np, "model": model, "context": llmlab.Context(model, 256)}
    names |= {
        "messages": ASK,
        "conversations": ["hello"],
        "tools": TOOLS,
        "body": {"messages": ASK},
    }
    names |= {"first": ASK, "second": CHAT + ASK, "text": "hello"}
    names |= {"source": tiny.CHATML, "jinja_source": tiny.CHATML, "variables": {}}
    for language, text in examples(page):
        Path("fixed.gguf").unlink(missing_ok=True)
        text = with_stand_ins(text, desk)
        with gathering_warnings():
            if language == "python":
                exec(text, names)
                names.pop("server").stop() if "server" in names else None
                continue
            for line in text.splitlines():
                program, *words = shlex.split(line, comments=True)
                if program == "python3":  # CI itself runs the one, and the browser tests the other
                    continue
                port = ["--port", peers.free_port()] if words[0] in ("serve", "proxy") else []
                _, _, err = command(*words, *port)
                assert (Path(program).name, "error:" in err) == ("llmlab", False), (line, err)


def test_the_readmes_diagnosis_is_real(smol, command, tmp_path, monkeypatch):
    [shown] = re.findall(
        r"```text\n\$ llmlab (.*?)```", (ROOT / "README.md").read_text(), re.DOTALL
    )
    typed, *lines = shown.splitlines()
    tokens = [text.replace("im_end", "turn_end") for text in smol.tokenizer.vocabulary.texts]
    mistake = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.eos_token_id": 0}
    mistake["tokenizer.chat_template"] = smol.template.source.replace("im_end", "turn_end")
    monkeypatch.chdir(tmp_path)
    llmlab.load(overrides=mistake).file.save("my-model.gguf")
    assert set(lines) <= set(command(*typed.split())[1].splitlines())
