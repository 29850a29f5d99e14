from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmlab import Template
from llmlab.templates.traced import Origin, joined, runs_of, tagged

MESSAGES = [{"role": "user", "content": " a-b "}]
CONTENT = "messages[0].content"


def spans(source, **options):
    rendered = Template(source).render(MESSAGES, **options)
    return [(rendered.text[s.start : s.end], s.line, s.path) for s in rendered.spans]


def test_literals_have_their_line_and_input_its_path():
    source = "one\ntwo\n{% set m = messages[0] %}\n{{ '<' +\n m.role ~ '>' }}"
    assert spans(source) == [
        ("one\n", 1, None),
        ("two\n", 2, None),
        ("<", 4, None),
        ("user", 5, "messages[0].role"),
        (">", 5, None),
    ]


@pytest.mark.parametrize(
    ("expression", "own"),
    [
        ("c | trim | upper", ["A-B"]),
        ("c.split('-') | join('+')", [" a", "b "]),
        ("c | replace('-', '==')", [" a", "b "]),
        ("c[1:3]", ["a-"]),
        ("[c] | tojson", [" a-b "]),
        ("[c]", [" a-b "]),
        ("(c ~ '\\nz') | indent(first=true)", ["a-b"]),
        ("'<' | safe + c", [" a-b "]),
        ("wrap(c)", [" a-b "]),
        ("'%s!' % c", [" a-b "]),
    ],
)
def test_origins_survive_what_templates_do_to_text(expression, own):
    source = (
        "{% set c = messages[0].content %}{% macro wrap(x) %}({{ x }}){% endmacro %}{{ "
        + expression
        + " }}"
    )
    assert [text for text, _, path in spans(source) if path == CONTENT] == own


def test_if_tracing_would_change_the_text_the_plain_text_wins():
    rendered = Template("{{ 'a' | safe is escaped }}").render(MESSAGES)
    assert (rendered.text, [(s.line, s.computed) for s in rendered.spans]) == (
        "True",
        [(None, True)],
    )


def test_the_generation_tag_marks_its_text():
    rendered = Template("a{% generation %}b{{ 1 }}{% endgeneration %}c").render(MESSAGES)
    assert [rendered.text[s.start : s.end] for s in rendered.spans if s.generated] == ["b", "1"]


def test_the_clock_can_be_fixed():
    assert spans("{{ strftime_now('%d %b %Y') }}", now=datetime(2024, 2, 29)) == [
        ("29 Feb 2024", 1, None)
    ]


OPERATIONS = [
    lambda t: [t.strip("a ")],
    lambda t: t.split(),
    lambda t: t.split("a", 2),
    lambda t: t.rsplit("aa", 1),
    lambda t: t.rsplit(None, 1),
    lambda t: t.splitlines(),
    lambda t: t.partition("b"),
    lambda t: t.rpartition("a"),
    lambda t: [t[1:-1], t[-2:], t[5:2]],
    lambda t: [t.replace("ab", "")],
    lambda t: [t.removeprefix("a").removesuffix("b")],
]


@pytest.mark.slow
@given(st.text("ab \n", max_size=9), st.sampled_from(OPERATIONS))
def test_traced_text_acts_as_plain_text_and_each_character_points_at_itself(text, operation):
    parts = operation(joined(tagged(c, Origin(line=i)) for i, c in enumerate(text)))
    assert list(parts) == list(operation(text))
    for part in parts:
        assert "".join(text[origin.line] for _, origin in runs_of(part)) == part


@pytest.mark.parametrize(
    "source",
    [
        "{{ 'one\ntwo\nthree' }}",
        "{{ 'one\\n' +\n'two\\n' +\n'three' }}",
        "{{ 'one\n' + 'two' + '\nthree' }}",
        "{{ 'one' ~\n('two' | trim)\n~ 'three' }}",
        "{{ 'one\\n\\n'\n'two'\n'three' }}",
        "one\r\ntwo\r\nthree",
    ],
)
def test_each_part_of_a_string_or_expression_has_its_own_line(source):
    rendered = Template(source).render([{"role": "user", "content": ""}])
    starts = [rendered.text.index(word) for word in ("one", "two", "three")]
    assert [next(s.line for s in rendered.spans if at < s.end) for at in starts] == [1, 2, 3]


def test_the_default_templates_tokens_are_on_their_own_lines(smol):
    lines = {t.text: t.line for t in smol.prompt([{"role": "user", "content": "Hi"}]).tokens}
    assert (lines["user"], lines[" helpful"]) == (3, 2)
