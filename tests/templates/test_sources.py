"""Templates and messages, in the forms in which people bring them."""

import ctypes
import json

import pytest

from llmlab import LLMLabError, Template
from llmlab.templates.loading import find_template
from llmlab.templates.messages import read_conversation
from llmlab.templates.template import FORMATS, named
from tests import peers, tiny
from tests.conversations import CHAT, SYSTEM, TOKENS


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + tiny.CHATML.replace("\n", "\r\n") + "\r\n",
        json.dumps({"chat_template": tiny.CHATML}, indent=1),
        json.dumps(
            {
                "chat_template": [
                    {"name": "rag", "template": "{{ 1 }}"},
                    {"name": "default", "template": tiny.CHATML},
                ]
            }
        ),
    ],
    ids=["from Windows", "config", "config with variants"],
)
def test_a_template_file_gives_the_same_as_the_clean_one(tmp_path, content):
    (tmp_path / "t").write_bytes(content.encode())
    assert (
        find_template(str(tmp_path / "t")).render(CHAT).text
        == Template(tiny.CHATML).render(CHAT).text
    )


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('FROM llama3\nTEMPLATE """{{ .Prompt }}"""', "Modelfile. Give it as the model"),
        ("{{- if .System }}{{ .System }}", "line 1: this if has no"),
        ("### Instruction: {prompt}", "is not Jinja"),
        ('{"eos_token": "</s>"}', "no chat_template"),
    ],
)
def test_a_file_that_is_no_template_is_named(tmp_path, content, words):
    (tmp_path / "t").write_text(content)
    with pytest.raises(LLMLabError, match=words):
        find_template(tmp_path / "t")


SHAREGPT = [
    {"from": {"user": "human", "assistant": "gpt"}[m["role"]], "value": m["content"]} for m in CHAT
]


@pytest.mark.parametrize(
    "content",
    [
        json.dumps(CHAT),
        json.dumps({"model": "x", "messages": CHAT}),
        "\ufeff" + "\r\n\r\n".join(map(json.dumps, CHAT)) + "\r\n",
        json.dumps(SHAREGPT),
        json.dumps([{"id": 1, "conversations": SHAREGPT}]),
        json.dumps([m | {"role": m["role"].title()} for m in CHAT]),
    ],
    ids=["list", "request", "lines", "ShareGPT", "ShareGPT set", "capitals"],
)
def test_each_form_of_messages_gives_the_same_prompt(model, tmp_path, content):
    (tmp_path / "m").write_bytes(content.encode())
    assert model.prompt(read_conversation(tmp_path / "m")).ids == model.prompt(CHAT).ids


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "empty"),
        ('[{"role": "user"},]', "not valid JSON.*line 1"),
        (json.dumps({"messages": CHAT}) * 2, "2 conversations"),
    ],
)
def test_a_bad_file_of_messages_is_named(tmp_path, content, words):
    (tmp_path / "m").write_text(content)
    with pytest.raises(LLMLabError, match=words):
        read_conversation(tmp_path / "m")


def built_in(name, messages):
    """What llama.cpp writes with --no-jinja."""
    lib = peers.module("llama_cpp")
    chat = (lib.llama_chat_message * len(messages))(
        *((m["role"].encode(), m["content"].encode()) for m in messages)
    )
    buffer = ctypes.create_string_buffer(4096)
    size = lib.llama_chat_apply_template(name.encode(), chat, len(messages), True, buffer, 4096)
    return buffer.raw[:size].decode()


# Each is a replacement that turns llama.cpp's text into ours.
DIFFERENCES = {
    "llama2": [("[/INST]An answer</s>[INST]", "[/INST] An answer </s><s>[INST]")],
    "zephyr": [("<|endoftext|>", "</s>")],
    "vicuna": [("</s>\n", "</s>"), ("\n\n", " "), ("\n", " ")],
    "deepseek2": [("<｜end▁of▁sentence｜>", "</s>")],
    "deepseek3": [("<｜end▁of▁sentence｜>", "</s>"), ("\n\n", "")],
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "messages", [CHAT[:1], CHAT, [SYSTEM, *CHAT]], ids=["one", "three", "system"]
)
@pytest.mark.parametrize("name", sorted(FORMATS.keys() - {"alpaca"}))
def test_named_formats_are_llama_cpps_apart_from_the_listed_differences(name, messages):
    theirs = built_in({"llama2": "llama2-sys"}.get(name, name), messages)
    for old, new in DIFFERENCES.get(name, []):
        theirs = theirs.replace(old, new)
    assert named(name).render(messages, **TOKENS).text.removeprefix("<s>") == theirs


def test_alpaca_is_the_text_of_its_training_set():
    assert named("alpaca").render(CHAT[:1], **TOKENS).text == (
        "<s>Below is an instruction that describes a task. Write a response that appropriately "
        "completes the request.\n\n### Instruction:\nFirst question\n\n### Response:\n"
    )


def test_each_format_is_detected_as_itself_however_it_is_written():
    assert len(FORMATS) == 17
    assert [named(name).family for name in FORMATS] == list(FORMATS)
    assert (Template(tiny.CHATML).family, Template("{{ messages }}").family) == ("chatml", None)


def test_a_broken_config_is_not_taken_for_jinja(tmp_path):
    path = tmp_path / "tokenizer_config.json"
    path.write_text('// copied\n{"chat_template": "{{ messages }}"}')
    with pytest.raises(LLMLabError, match="JSON"):
        find_template(path)
