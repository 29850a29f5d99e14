"""A second Jinja environment, in which all text is `Traced`.

The template's syntax tree is rewritten so that each literal is tagged with its line, and the few
operations that would flatten text into a plain `str` are replaced.
"""

import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import jinja2
from jinja2 import filters, nodes
from jinja2.parser import Parser
from jinja2.visitor import NodeTransformer
from markupsafe import Markup, escape

from llmlab.templates import environment as plain
from llmlab.templates.traced import (
    Formatter,
    Origin,
    Traced,
    derived,
    joined,
    percent,
    printed,
    rewritten,
    runs_of,
    traced,
    traced_filter,
    with_origins_of,
)
from llmlab.templates.undefined import Noted

# These run as Jinja has them, and the origins of the result are worked out afterwards.
_OTHER_FILTERS = "e escape forceescape striptags urlencode urlize wordwrap xmlattr"
# The fields of an expression that hold what it prints, as against what it only tests or looks up.
_PRINTED_PARTS: dict[type, tuple[str, ...]] = {
    **dict.fromkeys([nodes.Add, nodes.And, nodes.Or], ("left", "right")),
    **dict.fromkeys([nodes.Filter, nodes.Call, nodes.Getattr, nodes.Getitem], ("node",)),
    **dict.fromkeys([nodes.List, nodes.Tuple], ("items",)),
    nodes.Concat: ("nodes",),
    nodes.CondExpr: ("expr1", "expr2"),
}


class _TracingSandbox(plain.Sandbox):
    intercepted_binops = plain.Sandbox.intercepted_binops | {"%"}

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "%" and isinstance(left, str):
            return _percent(left, right)
        return super().call_binop(context, operator, left, right)

    def wrap_str_format(self, value: Any) -> Any:
        """Trace `text.format` and `text.format_map`, which the sandbox runs itself."""
        if super().wrap_str_format(value) is None:
            return None
        pattern = traced(value.__self__, runs_of(value.__self__))
        if value.__name__ == "format_map":
            return lambda names: Formatter(self, _as_text).trace(pattern, (), names)
        return lambda *values, **names: Formatter(self, _as_text).trace(pattern, values, names)


def compile_traced(source: str, dialect: str) -> jinja2.Template:
    environment = plain.make_environment(_TracingSandbox, dialect)
    for name in _OTHER_FILTERS.split():
        environment.filters[name] = traced_filter(environment.filters[name], _as_safe_as)
    environment.concat = joined  # type: ignore[method-assign]  # macros and blocks end in this
    environment.filters |= {
        "tojson": _tojson,
        "string": _as_text,
        "trim": lambda value, chars=None: _as_text(value).strip(chars),
        "join": _join,
        "format": lambda text, *values, **named: _percent(_as_text(text), named or values),
        "pprint": _pprint,
        "indent": _indent,
        "title": lambda text: rewritten(_as_text(text), filters.do_title),
        "safe": lambda value: _Safe.of(_as_text(value)),
        plain.GENERATION: partial(_relabelled, generated=True),
    }
    for function in (_literal, _placed, _output, _concatenated):
        # Asking for the context keeps Jinja from constant-folding these into plain text.
        environment.filters[function.__name__] = jinja2.pass_context(function)
    environment.undefined = Noted
    tree = _Tagger().visit(
        plain.in_dialect(_LineParser(environment, source).parse(), environment, source)
    )
    return environment.from_string(tree.set_environment(environment))


class _LineParser(Parser):
    """Gives each string literal `lines`: a (length, line) for each source line that it spans.

    Jinja keeps only the first line. This reads the source, since \\n and a real line break parse alike.
    """

    def __init__(self, environment: jinja2.Environment, source: str) -> None:
        super().__init__(environment, source)
        self._written = (text for _, kind, text in environment.lex(source) if kind == "string")

    def parse_primary(self, with_namespace: bool = False) -> nodes.Expr:
        if self.stream.current.type != "string":
            return super().parse_primary(with_namespace)
        first, text, lines = self.stream.current.lineno, "", []
        while self.stream.current.type == "string":  # strings side by side are one string
            token = next(self.stream)
            text += token.value
            for line, part in enumerate(_split_lines(next(self._written)[1:-1]), token.lineno):
                lines.append(
                    (len(part.encode("ascii", "backslashreplace").decode("unicode-escape")), line)
                )
        node = nodes.Const(text, lineno=first)
        vars(node)["lines"] = lines
        return node


class _Tagger(NodeTransformer):
    def visit_Const(self, node: nodes.Const) -> nodes.Node:
        if not isinstance(node.value, str):
            return node
        lines = vars(node).get("lines", [(len(node.value), node.lineno)])
        return _through(_literal, node, node.lineno, lines)

    def visit_TemplateData(self, node: nodes.TemplateData) -> nodes.Node:
        parts = enumerate(_split_lines(node.data), node.lineno)
        lines = [(len(part), line) for line, part in parts]
        return _through(_literal, nodes.Const(node.data), node.lineno, lines)

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:  # the ~ operator
        return _through(_concatenated, nodes.List(list(map(self.visit, node.nodes))), node.lineno)

    def visit_Output(self, node: nodes.Output) -> nodes.Node:
        for index, part in enumerate(node.nodes):
            line = _line_of(part)
            node.nodes[index] = _through(_output, self.visit(_place(part, line)), line, line)
        return node


def _place(node: Any, line: int) -> Any:
    """In a printed expression that starts on `line`, tag each part that starts later with its own line."""
    if isinstance(node, list):
        return [_place(item, line) for item in node]
    if node is None or isinstance(node, nodes.Const | nodes.TemplateData):
        return node
    own = _line_of(node)
    for name in _PRINTED_PARTS.get(type(node), ()):
        setattr(node, name, _place(getattr(node, name), own))
    return node if own == line else _through(_placed, node, own, own)


def _line_of(node: nodes.Node) -> int:
    """The line on which an expression starts. Jinja itself gives `a + b + c` the line of `b`."""
    return min(each.lineno for each in (node, *node.find_all(nodes.Expr)) if each.lineno)


def _split_lines(text: str) -> list[str]:
    return re.split(r"(?<=\n)", text)  # str.splitlines also cuts where Jinja counts no line


def _through(function: Callable[..., Any], node: nodes.Node, line: int, *values: Any) -> Any:
    arguments = list(map(nodes.Const, values))
    return nodes.Filter(node, function.__name__, arguments, [], None, None, lineno=line)


def _literal(context: object, text: str, lines: list[tuple[int, int]]) -> str:
    return traced(text, ((length, Origin(line)) for length, line in lines))


def _concatenated(context: object, parts: list[Any]) -> str:
    return joined(map(_as_text, parts))


def _placed(context: object, value: Any, line: int) -> Any:
    """Tag text with this line. Any other value passes through unchanged."""
    return _output(context, value, line) if type(value) in (str, Traced) else value


def _output(context: object, value: Any, line: int) -> str:
    """The value as text, in which characters that have no line yet get the line that prints them."""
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


def _percent(pattern: str, values: Any) -> str:
    return percent(traced(pattern, runs_of(pattern)), values, _as_text)


def _pprint(value: Any) -> str:
    text = printed(value, repr, filters.do_pprint(value), sort_keys=True)
    return text if isinstance(text, Traced) else derived(text, value)  # it breaks long strings up


def _as_safe_as(original: str, text: str) -> str:
    return _Safe.of(text) if isinstance(original, Markup) else text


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
    return with_origins_of(whole, (line.strip() for line in text.splitlines()))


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
