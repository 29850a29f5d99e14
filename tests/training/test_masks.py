"""Masks against transformers', under each public template as it is mended."""

import jinja2
import pytest

import llmlab
from llmlab.doctor.training.generation_tag import has_generation_tag
from llmlab.errors import gathering_warnings
from llmlab.templates.template import FORMATS, named
from tests import peers

pytestmark = pytest.mark.slow
TEXTS = ["Où est-il?", "Right here 🙂.", "And  now?", "Gone\nfor good"]
CHAT = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(TEXTS)]
CHATS = [CHAT, CHAT[:2], CHAT[:3]]


@pytest.fixture(scope="module")
def tokenizer():
    return peers.module("transformers").AutoTokenizer.from_pretrained(
        "HuggingFaceTB/SmolLM2-135M-Instruct"
    )


def mend_and_check(smol, tokenizer, source):
    """Whether it has a mask now. If so, transformers must give the same one, and it must be the replies."""
    with gathering_warnings():
        mended = llmlab.diagnose(
            smol.with_template(source), examples=CHATS[:1]
        ).examples.mended_template
        if not (marked := source if has_generation_tag(source) else mended):
            return False
        rows = llmlab.diagnose(smol.with_template(marked), examples=CHATS).examples
    for chat, row in zip(CHATS, rows, strict=True):
        if not row.tokens:  # it needs tools, or the like
            with pytest.raises((TypeError, jinja2.TemplateError)):
                tokenizer.apply_chat_template(chat, chat_template=source)
            continue
        theirs = tokenizer.apply_chat_template(
            chat, chat_template=marked, return_assistant_tokens_mask=True
        )
        if "strftime_now" not in source:
            assert [token.id for token in row.tokens] == theirs["input_ids"]
            assert list(row.mask) == theirs["assistant_masks"]
        assert (
            theirs["input_ids"]
            == tokenizer.apply_chat_template(chat, chat_template=source)["input_ids"]
        )
        pairs = zip(theirs["input_ids"], theirs["assistant_masks"], strict=True)
        learnt = tokenizer.decode([id for id, counts in pairs if counts])
        assert [m["content"] in learnt for m in chat] == [m["role"] == "assistant" for m in chat]
    return True


def test_the_named_formats(smol, tokenizer):
    assert [
        name for name in FORMATS if not mend_and_check(smol, tokenizer, named(name).source)
    ] == []


def test_the_public_templates(smol, tokenizer, corpus):
    paths = sorted(corpus.glob("templates/*.jinja"))
    left = [path.stem for path in paths if not mend_and_check(smol, tokenizer, path.read_text())]
    # The first prints a last reply outside its loop. With this vocabulary, so does the second its EOS.
    assert left == ["NVIDIA-Nemotron-Nano-v2", "microsoft-Phi-3.5-mini-instruct"]


def test_a_tag_within_a_macro_is_misplaced_here_as_it_is_there(smol, tokenizer):
    source = (
        "{% macro turn(m) %}{{ m.role }}: {% generation %}{{ m.content }}{% endgeneration %}\n{% endmacro %}"
        "{% for m in messages %}{{ turn(m) }}{% endfor %}"
    )
    row = llmlab.diagnose(smol.with_template(source), examples=CHATS).examples[0]
    theirs = tokenizer.apply_chat_template(
        CHAT, chat_template=source, return_assistant_tokens_mask=True
    )
    assert list(row.mask) == theirs["assistant_masks"]
