import pytest

import llmlab
from tests import tiny

HELLO = [{"role": "user", "content": "hello"}]
CHATML = "<|im_start|>user\nhello<|im_end|>\n<|im_start|>assistant\n"


def test_a_prompt_has_text_ids_and_tokens(model):
    prompt = model.prompt(HELLO)
    assert prompt.text == CHATML == "".join(token.text for token in prompt.tokens)
    assert prompt.ids == model.tokenizer.encode(CHATML)
    assert model.prompt(HELLO, add_generation_prompt=False).text.endswith("<|im_end|>\n")


@pytest.mark.parametrize(
    ("adds_bos", "start", "count"),
    [(True, "{{ bos_token }}", 1), (True, "", 1), (False, "{{ bos_token }}", 1), (False, "", 0)],
)
def test_bos_comes_once_whoever_adds_it(tiny_path, adds_bos, start, count):
    overrides = {"tokenizer.ggml.add_bos_token": adds_bos}
    model = llmlab.load(tiny_path, template=start + tiny.CHATML, overrides=overrides)
    assert model.prompt(HELLO).ids.count(0) == count


def test_with_no_template_at_all_chatml_is_used_with_a_warning(tiny_path):
    model = llmlab.load(tiny_path, overrides={"tokenizer.chat_template": ""})
    assert llmlab.Context(model).complete("hello", max_tokens=1).ids
    with pytest.warns(llmlab.LLMLabWarning, match="no chat template"):
        assert model.prompt(HELLO).text == CHATML


def test_a_prompt_is_not_changed_by_later_edits_to_its_messages(model):
    messages = [{"role": "user", "content": "hello"}]
    prompt = model.prompt(messages)
    messages[0]["content"] = "changed"
    assert prompt.chat.messages == HELLO


@pytest.mark.parametrize("ids", [[], [5] * 2049])
def test_logits_refuse_what_does_not_fit(model, ids):
    with pytest.raises(llmlab.LLMLabError, match=f"{len(ids):,} tokens.* 1 to 2,048"):
        model.logits(ids)


@pytest.mark.parametrize(
    ("name", "value", "fix"),
    [
        ("add_generation_promt", False, "It reads add_generation_prompt"),
        ("tools", [{"name": "f"}], "Use a template that has"),
    ],
)
def test_what_the_template_would_ignore_gets_a_warning(model, name, value, fix):
    with pytest.warns(llmlab.LLMLabWarning, match=f"ignores {name}. {fix}"):
        model.prompt(HELLO, **{name: value})


def test_an_override_may_add_a_key(tiny_path):
    assert 9 in llmlab.load(tiny_path, overrides={"tokenizer.ggml.eot_token_id": 9}).stop_ids
