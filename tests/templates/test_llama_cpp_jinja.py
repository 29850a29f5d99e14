"""What we say that llama.cpp's Jinja lacks and allows, tried on the real program."""

import pytest

from llmlab import LLMLabError
from llmlab.templates import llama_cpp_jinja as table
from tests.conversations import user
from tests.doctor.patients import chatml, faults, finding, header
from tests.requests import llama_server

pytestmark = pytest.mark.filterwarnings("ignore::llmlab.LLMLabWarning")

ARGUMENTS = {"attr": "('a')", "batch": "(1)", "groupby": "(0)", "slice": "(1)"}
ARGUMENTS |= dict.fromkeys(["le", "sameas"], "(1)")
CALLS = """capitalize() casefold() center(9) count('a') encode() endswith('b') endswith(('a','b'))
expandtabs() find('a') format() index('a') isalpha() isdigit() join(['x','y']) ljust(5) lower()
lstrip() partition('a') removeprefix('a') removesuffix('b') replace('a','c') replace('a','c',1)
rfind('a') rpartition('a') rsplit('a') rstrip('b') split('a') split() splitlines() startswith('a')
strip() swapcase() title() upper() zfill(5)"""
CASES = [
    *(f"{{{{ l | {name}{ARGUMENTS.get(name, '')} }}}}" for name in table.LACKING_FILTERS),
    *(f"{{{{ 1 is {name}{ARGUMENTS.get(name, '')} }}}}" for name in table.LACKING_TESTS),
    *(f"{{{{ {name}() }}}}" for name in table.LACKING_GLOBALS),
    *(f"{{{{ s.{call} }}}}" for call in CALLS.split()),
    *(f"{{% set _ = l.{call} %}}{{{{ l }}}}" for call in ("append(3)", "pop()", "extend([3])")),
    *(f"{{{{ d.{call} | list }}}}" for call in ("keys()", "values()", "copy()")),
    *(f"{{{{ l | {name} }}}}" for name in ("first", "last", "length", "reverse", "sort", "tojson")),
    *(
        f"{{{{ s | {name} }}}}"
        for name in ("trim", "upper", "title", "string", "safe", "indent(2)")
    ),
    "{{ s + nothing }}{{ nothing.a.b }}{{ none }}{{ d }}{{ s + 1 }}",
    "{{ s | replace('a', 'c', 1) }}",
    "{{ d | tojson(sort_keys=true) }}",
    "{{ '%s' % s }}",
    "{{ l * 2 }}",
    "{% for c in s %}{{ c }}{% endfor %}",
    "{% for n in l %}{{ loop.cycle('a', 'b') }}{% endfor %}",
    "{% set d.a = 5 %}{{ d.a }}",
    "{% set m = {'items': 7} %}{{ m.items }}",
    "{{ l | select('odd') | length }}",
    "{{ l | select('equalto', 1) | length }}",
    "{% set m = {'items': 7} %}{{ m['items'] }}",
    "{% set m = {'update': 7} %}{{ m.update }}",
    "{{ l | select | list }}",
    "{{ l | reject | list }}",
    "{{ [s] | map('upper') | join }}",
    "{{ [d] | map(attribute='a') | join }}",
    "{{ nothing | default }}",
    "{{ nothing | default('x') }}",
    "{{ 1 < 2 < 3 }}{{ 3 > 2 > 1 }}",
]
AT_LOAD = [
    "{% raw %}{{{% endraw %}",
    "{% with a = 1 %}{% endwith %}",
    "{{ 2 ** 2 }}",
    "{{ 4 // 2 }}",
]
AT_LOAD += ["{% block a %}{% endblock %}", "{% autoescape false %}{% endautoescape %}"]
AT_LOAD += ["{% for n in [1] recursive %}{% endfor %}"]


def ours(model, source, body):
    try:
        return model.with_template(source).request(body).text
    except LLMLabError:
        return None


@pytest.mark.slow
def test_each_feature_does_as_in_llama_server(model, tmp_path):
    """One template holds them all, and the message chooses which is reached."""
    source = "{% set s = 'ab' %}{% set l = [2, 1] %}{% set d = {'a': 1} %}{{ messages[0].content }}"
    for number, case in enumerate(CASES):
        source += f"{{% if messages[0].content == 'case {number}' %}}{case}{{% endif %}}"
    (path := tmp_path / "t.jinja").write_text(source)
    bodies = {case: {"messages": [user(f"case {n}")]} for n, case in enumerate(CASES)}
    with llama_server(model.file.path, path) as theirs:
        wanted = {case: theirs(body) for case, body in bodies.items()}
    assert {case: ours(model, source, body) for case, body in bodies.items()} == wanted
    assert 30 < sum(text is None for text in wanted.values()) < len(CASES) - 30


@pytest.mark.slow
@pytest.mark.parametrize("case", AT_LOAD)
def test_some_keep_it_from_loading_a_template(model, tmp_path, case):
    source = f"{{{{ messages[0].content }}}}{{% if false %}}{case}{{% endif %}}"
    (path := tmp_path / "t.jinja").write_text(source)
    with llama_server(model.file.path, path) as theirs:
        assert (theirs, ours(model, source, {"messages": [user("Hi")]})) == (None, None)


@pytest.mark.slow
@pytest.mark.parametrize(
    "expression",
    [
        "m.content.replace('zz', 'y', 1)",
        "''.join([m.content])",
        "m.content[m.content.find('zz') + 1:]",
        "m.content.removeprefix('zz')",
        "m.content.splitlines() | join",
        "m.content.rpartition('zz')[2]",
        "m.content }}{% raw %}{% endraw %}{{ ''",
    ],
)
def test_the_doctor_names_a_fault_of_llama_cpp_alone(expression):
    model = header(chatml("m.content", expression))
    found = finding("template-error", model)
    assert (found.severity, found.llama_cpp, found.transformers) == ("error", "fails", "renders it")
    assert faults(model, engine="transformers") == {"template-error": "warning"}


@pytest.mark.parametrize("statement", ["{% set _ = [].append(1) %}", "{{ '' + nothing }}"])
def test_and_one_of_transformers_alone_is_no_error_and_replaces_no_template(statement):
    found = finding("template-error", header(chatml("{% endfor %}", "{% endfor %}" + statement)))
    assert (found.severity != "error", found.changes) == (True, {})
    assert ("transformers" in found.message, "llama.cpp" in found.message) == (True, False)
