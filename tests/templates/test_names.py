"""The names that a template reads: which are switches, and which are slips."""

import pytest

from llmlab import LLMLabError, LLMLabWarning, Template
from llmlab.errors import gathering_warnings
from llmlab.templates.template import FORMATS
from tests.conversations import CHAT, SHAPES, TOKENS, TOOLS


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("a\n{% for m in mesages %}{{ m }}{% endfor %}", "Line 2 .* mesages.* mean messages"),
        ("{% for m in chat %}{{ m.content }}{% endfor %}", "reads chat.* lacks messages"),
        ("{% for m in messages %}{{ m.rol }}{{ m.content }}{% endfor %}", r"rol,.*\[0\].role"),
        ("{% for m in messages %}{{ m['text'] }}{% endfor %}", "reads text.* mean content"),
        ("{% for m in messages %}{{ role }}{{ m.content }}{% endfor %}", "mean the message's role"),
        ("{{ messages[0].content }}{{ messages[1].text }}", r"reads text.*\[1\].content"),
        ("{{ messages }}{% if tols %}{{ tools }}{% endif %}", "reads tols.* mean tools"),
    ],
)
def test_an_undefined_name_that_loses_an_input_is_named(source, said):
    with pytest.warns(LLMLabWarning, match=said):
        Template(source).render(CHAT, tools=TOOLS)


def test_an_optional_field_is_no_slip():
    source = "{% for m in messages %}{{ m.name }}{{ m.content }}{{ m.tool_calls }}{% endfor %}"
    assert Template(source).render(CHAT[:1]).text == "First question"


def test_no_real_template_is_accused(corpus):
    for path in [*corpus.glob("templates/*.jinja"), *FORMATS.values()]:
        template = Template(path.read_text(encoding="utf-8"))
        with gathering_warnings() as warned:
            for shape in SHAPES.values():
                try:
                    template.render(**shape, **TOKENS)
                except LLMLabError:
                    continue
        assert [each for each in warned if "undefined" in each] == [], path.name


@pytest.mark.parametrize(
    ("source", "switches"),
    [
        ("{% if a %}{{ b }}{% endif %}{% if b %}{% endif %}", {"a"}),
        ("{% if a is defined and a is false %}{% endif %}{{ c is defined }}", {"a"}),
        ("{% set on = a | default(true) %}{{ 'x' if on else 'y' }}", {"a"}),
        ("{% if b %}{% set a = true %}{% endif %}{% if a %}{% endif %}", {"b"}),
        ("{% set a = a | default(true) %}{% if a %}{% endif %}", {"a"}),
        ("{% if a == 'high' or b == true %}{% endif %}", {"b"}),
    ],
)
def test_a_switch_is_a_variable_that_is_only_taken_as_true_or_false(source, switches):
    assert Template(source).switches == switches


def test_every_real_template_that_reads_enable_thinking_has_it_as_a_switch(corpus):
    sources = [path.read_text(encoding="utf-8") for path in corpus.glob("templates/*.jinja")]
    thinking = [each for each in map(Template, sources) if "enable_thinking" in each.variables]
    assert len(thinking) >= 6
    assert all("enable_thinking" in template.switches for template in thinking)
    assert not any({"messages", "bos_token"} & Template(source).switches for source in sources)
