"""A second Jinja environment, in which all text is `Traced`.

The template's syntax tree is rewritten so that each literal is tagged with its line, and the few
operations that would flatten text into a plain `str` are replaced.
"""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import jinja2
from jinja2 import filters, nodes
from jinja2.visitor import NodeTransformer
from markupsafe import Markup, escape

from llmlab.templates import environment as plain
from llmlab.templates.traced import (
    Origin,
    Traced,
    embedding,
    joined,
    printed,
    rewritten,
    runs_of,
    tagged,
    traced,
)


def compile_traced(source: str) -> jinja2.Template:
    environment = plain.make_environment()
    environment.concat = joined  # type: ignore[method-assign]  # macros and blocks end in this
    environment.filters |= {
        "tojson": _tojson,
        "string": _as_text,
        "trim": lambda value, chars=None: _as_text(value).strip(chars),
        "join": _join,
        "indent": _indent,
        "title": lambda text: rewritten(_as_text(text), filters.do_title),
        "safe": lambda value: _Safe.of(_as_text(value)),
        plain.GENERATION: partial(_relabelled, generated=True),
    }
    for function in (_literal, _lines, _output, _concatenated):
        # Asking for the context keeps Jinja from working these out in advance, as plain constants.
        environment.filters[function.__name__] = jinja2.pass_context(function)
    tree = _Tagger().visit(environment.parse(source))
    return environment.from_string(tree.set_environment(environment))


def tag_input(value: Any, path: str | None) -> Any:
    """A copy of the template's input in which each string knows its path."""
    if isinstance(value, str):
        return tagged(value, Origin(path=path))
    if isinstance(value, list | tuple):
        return type(value)(tag_input(item, path and f"{path}[{i}]") for i, item in enumerate(value))
    if isinstance(value, dict):
        inner = {key: path and f"{path}.{key}" for key in value}
        return {tag_input(k, inner[k]): tag_input(item, inner[k]) for k, item in value.items()}
    return value


class _Tagger(NodeTransformer):
    def visit_Const(self, node: nodes.Const) -> nodes.Node:
        return _through(_literal, node, node.lineno) if isinstance(node.value, str) else node

    def visit_TemplateData(self, node: nodes.TemplateData) -> nodes.Node:
        return _through(_lines, nodes.Const(node.data), node.lineno)

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:  # the ~ operator
        return _through(_concatenated, nodes.List(list(map(self.visit, node.nodes))), node.lineno)

    def visit_Output(self, node: nodes.Output) -> nodes.Node:
        parts = [_through(_output, self.visit(part), part.lineno) for part in node.nodes]
        return nodes.Output(parts, lineno=node.lineno)


def _through(function: Callable[..., str], node: nodes.Node, line: int) -> nodes.Node:
    return nodes.Filter(node, function.__name__, [nodes.Const(line)], [], None, None, lineno=line)


def _literal(context: object, text: str, line: int) -> str:
    return tagged(text, Origin(line))


def _lines(context: object, text: str, first: int) -> str:
    *ended, last = text.split("\n")
    lengths = [*(len(line) + 1 for line in ended), len(last)]
    return traced(text, ((length, Origin(line)) for line, length in enumerate(lengths, first)))


def _concatenated(context: object, parts: list[Any], line: int) -> str:
    return joined(map(_as_text, parts))


def _output(context: object, value: Any, line: int) -> str:
    """Whatever has no line yet gets the one that prints it."""
    text = _as_text(value)
    return traced(text, ((n, o if o.line else o._replace(line=line)) for n, o in runs_of(text)))


def _relabelled(text: str, **changes: Any) -> str:
    return traced(text, ((length, origin._replace(**changes)) for length, origin in runs_of(text)))


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    return (
        printed(value, repr, str(value)) if isinstance(value, dict | list | tuple) else str(value)
    )


def _tojson(value: Any, ensure_ascii: bool = False, *layout: Any, **options: Any) -> str:
    text = plain.tojson(value, ensure_ascii, *layout, **options)
    sort_keys = options.get("sort_keys", any(layout[2:]))
    return printed(value, partial(json.dumps, ensure_ascii=ensure_ascii), text, sort_keys)


@jinja2.pass_environment
def _join(environment: jinja2.Environment, items: Any, d: Any = "", attribute: Any = None) -> str:
    if attribute is not None:
        items = map(filters.make_attrgetter(environment, attribute), items)
    separator = _as_text(d)
    return traced(separator, runs_of(separator)).join(map(_as_text, items))


def _indent(text: Any, *args: Any, **options: Any) -> str:
    whole = filters.do_indent(str.__str__(text), *args, **options)
    return embedding(whole, (line.strip() for line in text.splitlines()))


class _Safe(Traced):
    """What `| safe` gives. Like Jinja's Markup, it HTML-escapes any plain text that is added to it."""

    @classmethod
    def of(cls, text: str) -> "_Safe":
        safe = cls(str.__str__(text))
        safe._runs = runs_of(text)
        return safe

    def __add__(self, other: Any) -> Any:
        return self.of(joined([self, self._escaped(other)]))

    def __radd__(self, other: Any) -> Any:
        return self.of(joined([self._escaped(other), self]))

    @staticmethod
    def _escaped(text: str) -> str:
        return (
            text if isinstance(text, _Safe | Markup) else rewritten(text, lambda t: str(escape(t)))
        )
