import pytest

from llmlab import LLMLabError, Template
from llmlab.templates.loading import find_template

HELLO = [{"role": "user", "content": "Hi <b>é</b>"}]


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("{{ messages[0].content }}", "Hi <b>é</b>"),
        ("  {% if true %}\na\n  {% endif %}\nb\n", "a\nb"),
        ("{{ messages[0] | tojson }}", '{"role": "user", "content": "Hi <b>é</b>"}'),
        ("{% for n in [1, 2] %}{{ n }}{% break %}{% endfor %}", "1"),
        ("{{ tools }}{{ nothing }}{{ add_generation_prompt }}{{ mine }}", "NoneTrue3"),
    ],
)
def test_the_dialect_is_that_of_transformers(source, text):
    assert Template(source).render(HELLO, mine=3).text == text


def test_a_message_is_never_run_as_a_template():
    text = find_template("chatml").render([{"role": "user", "content": "{{ 1 + 1 }}"}]).text
    assert text == "<|im_start|>user\n{{ 1 + 1 }}<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("a\n{% if %}", "syntax error on line 2"),
        ("a\n\n{{ raise_exception('No system role') }}", "line 3: No system role"),
        ("{{ 1 + 'a' }}", "line 1: unsupported operand"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'other' %}", "line 1"),
        ("{{" + "(" * 5000 + "1" + ")" * 5000 + "}}", "nested too deeply"),
        ("x" * (2**20 + 1), "1,048,577 bytes, and the limit is 1,048,576"),
    ],
    ids=lambda value: value[:20],
)
def test_a_failing_template_gives_its_message_and_line(source, words):
    with pytest.raises(LLMLabError, match=words):
        Template(source).render(HELLO)


@pytest.mark.parametrize(
    ("messages", "words"),
    [
        ("Hello", "must be a list"),
        ([{"content": "Hi"}], r"messages\[0\] needs a role"),
        ([{"role": "user", "content": "\ud800"}], r"messages\[0\].content holds a lone surrogate"),
        ([{"role": "user", "contnet": "Hi"}], "needs a role and content"),
        (HELLO * 10_001, "10,001 messages, and the limit is 10,000"),
    ],
    ids=["text", "no role", "surrogate", "no content", "too many"],
)
def test_bad_messages_are_named(messages, words):
    with pytest.raises(LLMLabError, match=words):
        Template("{{ messages }}").render(messages)


def test_a_mistyped_name_is_not_taken_for_a_template():
    with pytest.raises(LLMLabError, match="Did you mean chatml"):
        find_template("chatlm")
