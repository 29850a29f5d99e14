"""`llmlab.diff` on text, ids, templates and models. Two prompts are in test_chat_prompts.py."""

import json

import pytest

import llmlab
from llmlab import LLMLabError, Template
from llmlab.views.static import static_html
from tests import tiny
from tests.doctor.patients import ASK, chatml, llama3


def changed(model, **keys):
    metadata = {key.replace("__", "."): value for key, value in keys.items()}
    return llmlab.Model(model.file.with_metadata(metadata))


def test_a_copied_prompt_with_two_more_newlines(model):
    prompt = model.prompt(ASK)
    found = llmlab.diff(prompt, prompt.text + "\n\n")
    assert (found.first[0] or found.first[1]).text.startswith("\n")
    assert "".join(t.text for t in found.right.tokens[found.shared :]).strip() == ""
    assert llmlab.diff(prompt.text, prompt).first is None
    assert llmlab.diff(prompt.ids, prompt).first is None
    assert llmlab.diff(prompt.ids[:-1], prompt.text, model).first[1].id == prompt.ids[-1]


def test_a_copy_has_one_bos_whether_or_not_it_was_printed():
    prompt = llama3().prompt(ASK)
    assert llmlab.diff(prompt, prompt.text).first is None
    printed = llmlab.diff(prompt, "<|begin_of_text|>" + prompt.text)
    assert (printed.first, "no second one" in printed.right.notes[0]) == (None, True)


def test_with_no_model_it_says_what_it_compared():
    texts = llmlab.diff("<s>one two", "<s>one\ntwo")
    assert [token.text for token in texts.first] == [" ", "\n"]
    assert str(texts).startswith("They part after 2 tokens.\nLeft has ' '.")
    assert ("not tokens" in static_html(texts), "id -1" in static_html(texts)) == (True, False)
    assert [token.id for token in llmlab.diff([1, 2, 3], [1, 5, 3]).first] == [2, 5]
    assert "only the ids" in llmlab.explore(llmlab.diff([1], [])).pane.html


@pytest.mark.parametrize(
    ("left", "right", "options", "words"),
    [
        ("a", [1], {}, "Give model="),
        ("a", Template(tiny.CHATML), {}, "a prompt with a prompt"),
        ("a", "b", {"ignore": "tools"}, "not for prompts"),
        ("chatml", "a/b.jinja", {}, "look like names"),
        (5, 6, {}, "left must be a prompt"),
        ([1], [-1], {}, "An id of right"),
        ("a", "\ud800", {}, "lone surrogate"),
        (Template("{{ a.b.c + 1 }}"), Template("{{ a.b.c + 1 }}"), {}, "Neither side renders"),
    ],
)
def test_what_cannot_be_compared_is_refused(left, right, options, words):
    with pytest.raises(LLMLabError, match=words):
        llmlab.diff(left, right, **options)


@pytest.mark.slow
def test_two_templates_are_judged_by_their_prompts():
    same = llmlab.diff(Template(tiny.CHATML), Template("{# a remark #}" + tiny.CHATML))
    assert (same.first, "Not compared: any other conversation" in str(same)) == (None, True)
    [one] = llmlab.diff(Template(tiny.CHATML), Template(chatml("assistant\n", "bot\n"))).differences
    assert ("assistant" in one.left, "bot" in one.right, "(line " in one.right) == (True,) * 3
    assert ('"one question"' in one.where, "no generation" in one.where) == (True, False)


def test_a_difference_in_one_engine_names_it():
    picky = Template(chatml("m.content", "m.content.removeprefix('zzz')"))
    [one] = llmlab.diff(Template(tiny.CHATML), picky).differences
    assert (one.left, "removeprefix" in one.right) == ("(renders)", True)
    assert ("in llama.cpp" in one.where, "in transformers" in one.where) == (True, False)


def test_a_difference_in_tool_calls_alone_is_found(corpus):
    source = (corpus / "templates/Qwen-Qwen2.5-7B-Instruct.jinja").read_text(encoding="utf-8")
    pair = Template(source), Template(source.replace("tool_call.arguments | tojson", "'{}'"))
    found = llmlab.diff(*pair)
    assert all("a tool loop" in d.where and "question" not in d.where for d in found.differences)
    assert "Lisbon" in found.first.left
    loops = ["a tool loop", "two calls at once", "a turn after the loop"]
    assert llmlab.diff(*pair, ignore=loops).first is None


@pytest.mark.slow
def test_two_models(model):
    tokens = [*model.file.metadata["tokenizer.ggml.tokens"]]
    tokens[0] = "<script>"
    other = changed(
        model,
        general__name="another",
        tokenizer__ggml__tokens=tokens,
        tokenizer__ggml__eos_token_id=0,
        llama__rope__freq_base=5e5,
    )
    found = llmlab.diff(model, other)
    assert {d.where: d.right for d in found.differences} == {
        "tokenizer.ggml.tokens, at 1 place": f"{len(tokens)} items, [0] '<script>'",
        "tokenizer.ggml.eos_token_id": "0",
        "llama.rope.freq_base": "500000.0",
    }
    assert ("general.name" in found.unchecked[1], "the weights" in found.unchecked) == (True, True)
    for page in (static_html(found), llmlab.explore(found).pane.html):
        assert ("&lt;script&gt;" in page, "<script>" in page) == (True, False)
    assert llmlab.diff(model, other, ignore=["tokenizer.", "llama.rope"]).first is None


def test_the_same_text_as_other_tokens_is_a_difference(model):
    found = llmlab.diff(model, changed(model, tokenizer__ggml__add_bos_token=True))
    assert "(token '<|endoftext|>', id 0)" in found.differences[1].right


@pytest.mark.slow
def test_the_command_exits_as_diff_does(command, tiny_path, tmp_path):
    (same := tmp_path / "same.jinja").write_bytes(b"\xef\xbb\xbf" + tiny.CHATML.encode())
    other = tmp_path / "tokenizer_config.json"
    other.write_text(json.dumps({"chat_template": chatml("<|im_end|>", "\x1b[2J")}))
    quantized = tiny.write_llama(tmp_path / "q.gguf", "Q8_0")
    assert [command("diff", tiny_path, each)[0] for each in (same, quantized, "chatml")] == [0] * 3
    code, out, _ = command("diff", same, other)
    assert (code, "\x1b" in out, "Not compared" in out) == (1, False, True)
    assert json.loads(command("diff", same, other, "--json")[1])["differences"]
    (cut := tmp_path / "cut.gguf").write_bytes(tiny_path.read_bytes()[:-500])
    assert ("cut short" in command("diff", cut, tiny_path)[1], command("diff", cut, cut)[0]) == (
        True,
        1,
    )
    assert "Did you mean chatml" in command("diff", "chatlm", same)[2]
    code, _, said = command("diff", same, tmp_path / "none.gguf")
    assert (code, "There is no file" in said) == (2, True)


def test_a_config_is_compared_with_its_tool_template_too(command, tmp_path):
    for name, tool_use in (("a", tiny.CHATML), ("b", "{{ raise_exception('no') }}")):
        named = {"default": tiny.CHATML, "tool_use": tool_use, "rag": name}
        listed = [{"name": key, "template": source} for key, source in named.items()]
        (tmp_path / f"{name}.json").write_text(json.dumps({"chat_template": listed}))
    code, out, _ = command("diff", tmp_path / "a.json", tmp_path / "b.json")
    assert (code, "a tool loop" in out, "the template rag" in out) == (1, True, True)
    assert "other templates (rag, tool_use)" in command("doctor", tmp_path / "b.json")[1]


@pytest.mark.parametrize("name", ["", "tols", "one question,tools"])
def test_ignoring_what_is_not_there_is_refused(model, name):
    with pytest.raises(LLMLabError, match="no conversation or metadata key"):
        llmlab.diff(model, model, ignore=name)
