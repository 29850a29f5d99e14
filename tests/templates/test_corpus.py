"""Real templates: the text against transformers, and the origins against an experiment."""

import re
from copy import deepcopy
from datetime import datetime

import pytest

from llmlab import LLMLabError, Template
from llmlab.templates.template import FORMATS
from tests import peers
from tests.conversations import SHAPES, TOKENS

pytestmark = pytest.mark.slow

NOW = datetime(2024, 2, 29, 12)


@pytest.fixture(scope="module")
def templates(corpus):
    paths = sorted(corpus.glob("templates/*.jinja"))
    assert len(paths) >= 41
    return {path.stem: Template(path.read_text(encoding="utf-8")) for path in paths}


def rendered(template, shape):
    try:
        return template.render(**shape, **TOKENS, now=NOW)
    except LLMLabError:
        return None


@pytest.mark.parametrize("shape", SHAPES)
def test_each_renders_as_in_transformers_or_fails_as_it_does(templates, smol, monkeypatch, shape):
    transformers = peers.module("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    clock = type("Clock", (), {"now": lambda: NOW})
    monkeypatch.setattr(transformers.utils.chat_template_utils, "datetime", clock)
    options = {"add_generation_prompt": True} | SHAPES[shape] | TOKENS
    messages, successes = options.pop("messages"), 0
    for name, template in templates.items():
        try:
            theirs = tokenizer.apply_chat_template(
                deepcopy(messages), chat_template=template.source, tokenize=False, **options
            )
            successes += 1
        except Exception:
            theirs = None
        ours = rendered(template, SHAPES[shape])
        assert (ours and ours.text) == theirs, name
    assert successes >= 15


def fields(value, path):
    """Every piece of text in the messages, apart from the names that templates branch on."""
    if isinstance(value, str):
        yield from [(path, value)] if not path.endswith((".role", ".type")) else []
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from fields(
                item, f"{path}.{key}" if isinstance(value, dict) else f"{path}[{key}]"
            )


def with_one_letter_changed(shape, path, at):
    shape = deepcopy(shape)
    *keys, last = [int(key) if key.isdigit() else key for key in re.findall(r"\w+", path)]
    holder = shape
    for key in keys:
        holder = holder[key]
    holder[last] = holder[last][:at] + "ж" + holder[last][at + 1 :]
    return shape


def audit(template):
    """Where a changed letter shows in the text is where that field is. Gives (untraced, wrong)."""
    untraced, wrong = [], []
    for shape in SHAPES.values():
        if (before := rendered(template, shape)) is None:
            continue
        assert [span.start for span in before.spans] == [0, *(s.end for s in before.spans)][:-1]
        assert sum(span.end - span.start for span in before.spans) == len(before.text)
        for path, text in fields(shape["messages"], "messages"):
            for word in re.finditer(r"(?<![</\w])[^\W\d]+", text):
                after = rendered(template, with_one_letter_changed(shape, path, word.start()))
                if after is None or len(after.text) != len(before.text):
                    continue  # the letter mattered to the template's logic
                for at in (i for i, c in enumerate(after.text) if c.lower() == "ж"):
                    [found] = (span.path for span in before.spans if span.start <= at < span.end)
                    if found != path:
                        (untraced if found is None else wrong).append((path, found))
        for span in (span for span in before.spans if (span.path or "").endswith("content")):
            own = (
                dict(fields(shape["messages"], "messages")).get(span.path, "")
                + " content reasoning_content"
            )
            if not set(
                re.findall(r"[a-z]{3,}", before.text[span.start : span.end].replace("\\n", " "))
            ) <= set(re.findall(r"[a-z]{3,}", own)):
                wrong.append((span.path, before.text[span.start : span.end]))
    return untraced, wrong


def test_message_text_is_traced_to_its_field(templates, record_property):
    results = {name: audit(template) for name, template in templates.items()}
    incomplete = {name: untraced[0] for name, (untraced, _) in results.items() if untraced}
    record_property("incomplete", incomplete)
    assert {name: wrong[0] for name, (_, wrong) in results.items() if wrong} == {}
    assert len(incomplete) <= 2, incomplete


@pytest.mark.parametrize("name", FORMATS)
def test_the_named_formats_are_traced_too(name):
    assert audit(Template(FORMATS[name].read_text(encoding="utf-8"))) == ([], [])


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("Qwen-Qwen2.5-7B-Instruct", "chatml"),
        ("Qwen-Qwen3-0.6B", "chatml"),
        ("meta-llama-Llama-3.1-8B-Instruct", "llama3"),
        ("google-gemma-2-2b-it", "gemma"),
        ("microsoft-Phi-3.5-mini-instruct", "phi3"),
        ("deepseek-ai-DeepSeek-R1-Distill-Llama-8B", "deepseek3"),
        ("mistralai-Mistral-Nemo-Instruct-2407", "mistral-v3"),
        ("Mistral-Small-3.2-24B-Instruct-2506", "mistral-v7"),
        ("openai-gpt-oss-120b", None),
        ("GLM-4.6", None),
    ],
)
def test_the_family_is_detected(templates, name, family):
    assert templates[name].family == family
