import multiprocessing
import os
import threading

import pytest

import llmlab
from llmlab import LLMLabError, Template
from llmlab.templates import supervisor

HELLO = [{"role": "user", "content": "Hi"}]
DOUBLING = (
    "{%% set ns = namespace(x=%s) %%}"
    "{%% for _ in range(70) %%}{%% set ns.x = %s %%}{%% endfor %%}{{ ns.x }}"
)


def assert_refused(source, words):
    with pytest.raises(LLMLabError, match=words):
        Template(source).render(HELLO)
    assert Template("{{ messages[0].content }}").render(HELLO).text == "Hi"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "words"),
    [
        ('{{ "x" * 10**10 }}', "10,000,000,000 characters.*limit is 33,554,432"),
        ("{{ 9 ** (9 ** 9) }}", "bits, and the limit"),
        ("{% for _ in range(99999) %}{{ 'x' * 9999 }}{% endfor %}", "limit is 33,554,432"),
        ("{{ messages[0].role | center(10**10) }}", "memory than the limit of 1 GiB"),
        (DOUBLING % ("'x'", "ns.x ~ ns.x"), "memory than the limit"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "nested too deeply"),
        ("{{ range(10**9) | list }}", "Range too big"),
        ("{{ cycler.__init__.__globals__.os }}", "unsafe"),
        ("{{ strftime_now.__closure__[0] }}", "unsafe"),
        ("{{ messages | attr('__class__') | attr('__base__') }}", "unsafe"),
    ],
    ids=lambda value: value[:25],
)
def test_a_huge_value_or_a_reach_for_internals_is_refused(source, words):
    assert_refused(source, words)


@pytest.mark.slow
@pytest.mark.parametrize(
    "source",
    [
        "{% for _ in range(99999) %}{% for _ in range(99999) %}{% endfor %}{% endfor %}",
        DOUBLING % ("1", "(ns.x, ns.x)") + "{{ {ns.x: 1} }}",
    ],
    ids=["silent loops", "inside C"],
)
def test_a_template_that_never_ends_is_stopped_at_the_limit(monkeypatch, source):
    template = Template(source)
    with monkeypatch.context() as patch:
        patch.setattr(supervisor, "MAX_SECONDS", 0.5)
        with pytest.raises(LLMLabError, match=r"limit of 0\.5 s"):
            template.render(HELLO)
    assert Template("{{ 1 }}").render(HELLO).text == "1"


@pytest.mark.slow
def test_time_spent_waiting_for_the_processor_does_not_count(monkeypatch):
    template = Template("{{ messages[0].content }}")
    monkeypatch.setattr(supervisor, "MAX_SECONDS", 0.3)
    worker = supervisor._worker._watched
    worker.suspend()  # as a busy machine would
    threading.Timer(0.8, worker.resume).start()
    assert template.render(HELLO).text == HELLO[0]["content"]


@pytest.mark.slow
def test_ten_thousand_messages_render_with_their_origins():
    rendered = Template("{% for m in messages %}{{ m.content }},{% endfor %}").render(
        HELLO * 10_000
    )
    assert rendered.spans[-2].path == "messages[9999].content"


def test_after_ctrl_c_the_next_render_gets_its_own_answer(monkeypatch):
    first, second = Template("{{ 1 }}"), Template("{{ 2 }}")

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(supervisor.Worker, "_wait", interrupt)
        with pytest.raises(KeyboardInterrupt):
            first.render(HELLO)
    assert second.render(HELLO).text == "2"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system does not fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_during_a_render_can_render():
    child = multiprocessing.get_context("fork").Process(
        target=llmlab.Template, args=("{{ 1 }}",), daemon=True
    )
    with supervisor._lock:
        child.start()
    child.join(60)
    assert child.exitcode == 0
