"""Making Python's Jinja behave like llama.cpp's own, which lacks some features and allows others.

The tables were found by trying each feature on llama-server, and a test tries them again.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context, LoopContext
from jinja2.visitor import NodeTransformer

from llmlab.templates.traced import joined

VERSION = "b9222"

# These fail when they are reached.
LACKING_FILTERS = """attr batch center count d e escape filesizeformat forceescape format groupby
max min pprint random round slice striptags sum truncate unique urlencode urlize wordcount wordwrap
xmlattr""".split()  # noqa: SIM905
LACKING_TESTS = ["escaped", "filter", "le", "sameas", "test"]
LACKING_GLOBALS = ["cycler", "dict", "joiner"]
# And so does any method but these.
METHODS: dict[type, str] = {
    str: "capitalize endswith lower lstrip replace rsplit rstrip split startswith strip title upper",
    list: "append pop",
    dict: "get items keys values",
}
# With these, the template does not even load.
LACKING_TAGS = ["autoescape", "block", "raw", "with"]
LACKING_OPERATORS = ["**", "//"]


def lacks(feature: str) -> NoReturn:
    raise jinja2.TemplateError(_lacking(feature))


def _lacking(feature: str) -> str:
    return f"llama.cpp's Jinja ({VERSION}) lacks {feature}"


def check_syntax(environment: jinja2.Environment, source: str) -> None:
    before = ""
    for line, kind, text in environment.lex(source):
        tag = "raw" if kind == "raw_begin" else text if before == "block_begin" else None
        is_odd = (kind == "operator" and text in LACKING_OPERATORS) or text.endswith("{%+")
        if tag in LACKING_TAGS or (is_odd and kind != "data"):
            feature = f"{{% {tag} %}}" if tag in LACKING_TAGS else text.strip()
            raise jinja2.TemplateSyntaxError(_lacking(feature), line)
        before = before if kind == "whitespace" else kind


class Dialect:
    """A sandbox mix-in that gives operators, attributes and methods llama.cpp's behaviour."""

    intercepted_binops = frozenset({"+", "*", "%"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        is_text = isinstance(left, str), isinstance(right, str)
        if operator == "+" and any(is_text) and not all(is_text):
            left, right = (
                str(printable(side)) if not isinstance(side, str) else side
                for side in (left, right)
            )
        if (operator == "%" and is_text[0]) or (operator == "*" and isinstance(left, list)):
            lacks(f"{operator} on {'text' if is_text[0] else 'a list'}")
        return super().call_binop(context, operator, left, right)  # type: ignore[misc]

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        is_allowed = isinstance(obj, list) and attr in METHODS[list].split()
        return is_allowed or super().is_safe_attribute(obj, attr, value)  # type: ignore[misc]

    def getattr(self, obj: Any, attribute: str) -> Any:
        if isinstance(obj, jinja2.Undefined):
            return obj
        if isinstance(obj, dict) and attribute in obj.keys() - METHODS[dict].split():
            return obj[attribute]  # a field wins over a method that it lacks, such as update
        kind = next((kind for kind in METHODS if isinstance(obj, kind)), None)
        is_method = kind and hasattr(kind, attribute) and not attribute.startswith("_")
        if is_method and attribute not in METHODS[kind].split():  # type: ignore[index]
            return _Lacking(f"the method .{attribute}()")
        if isinstance(obj, LoopContext) and attribute in ("cycle", "changed"):
            return _Lacking(f"loop.{attribute}()")
        found = super().getattr(obj, attribute)  # type: ignore[misc]
        if isinstance(obj, str) and attribute in ("replace", "startswith", "endswith"):
            return _with_plain_arguments(found, attribute, 2 if attribute == "replace" else 1)
        if isinstance(obj, list) and attribute == "append":
            return lambda item: found(item) or obj  # it gives the list, and not none
        return found

    def getitem(self, obj: Any, argument: Any) -> Any:
        is_undefined = isinstance(obj, jinja2.Undefined)
        return obj if is_undefined else super().getitem(obj, argument)  # type: ignore[misc]


class _Lacking(jinja2.Undefined):
    def __call__(self, *arguments: Any, **options: Any) -> NoReturn:
        lacks(str(self._undefined_hint))


def printable(value: Any) -> Any:
    """What `{{ value }}` prints: nothing for none, a dict or a method, and a list's items run together."""
    if isinstance(value, list | tuple):
        return joined(
            text if isinstance(text := printable(item), str) else str(text) for item in value
        )
    return "" if value is None or isinstance(value, dict) or _is_method(value) else value


def _is_method(value: Any) -> bool:
    return callable(value) and not isinstance(value, jinja2.Undefined)


def patch_builtins(environment: jinja2.Environment) -> None:
    """Replace the filters, tests and globals that llama.cpp lacks, or runs differently."""
    filters, tojson = environment.filters, environment.filters["tojson"]
    filters |= {name: _refusing(f"the filter {name}") for name in LACKING_FILTERS}
    environment.tests |= {name: _refusing(f"the test {name}") for name in LACKING_TESTS}
    environment.globals |= {name: _refusing(f"{name}()") for name in LACKING_GLOBALS}
    filters["replace"] = _with_plain_arguments(lambda text, *a: str(text).replace(*a), "replace", 3)
    filters["tojson"] = lambda value, *a, **options: (
        lacks("sort_keys") if options.get("sort_keys") else tojson(value, *a, **options)
    )
    filters["safe"] = lambda text: text  # nothing is ever escaped
    for name in ("map", "select", "reject", "selectattr", "rejectattr", "items", "reverse"):
        filters[name] = _listing(filters[name])
    for name in ("select", "reject"):
        filters[name] = _only_if(lambda given: len(given) > 1, filters[name], f"such a {name}")
    filters["default"] = _only_if(bool, filters["default"], "default with no argument")
    filters["map"] = _only_if(lambda given: not given, filters["map"], "map with a filter's name")
    for helper in (printable, lacks, _looped_over, _set_field):
        filters[helper.__name__] = _unfolded(helper)


class Rewriter(NodeTransformer):
    """Rewrites the syntax tree, for the differences that Jinja has no hook for."""

    def visit_Output(self, node: nodes.Output) -> nodes.Node:
        node.nodes = [
            part if isinstance(part, nodes.TemplateData) else _through(printable, self.visit(part))
            for part in node.nodes
        ]
        return node

    def visit_For(self, node: nodes.For) -> nodes.Node:
        if node.recursive:
            raise jinja2.TemplateSyntaxError(_lacking("a recursive loop"), node.lineno)
        self.generic_visit(node)
        node.iter = _through(_looped_over, node.iter)
        return node

    def visit_Compare(self, node: nodes.Compare) -> nodes.Node:
        self.generic_visit(node)
        if len(node.ops) > 1 and any(each.op in ("lt", "lteq", "gt", "gteq") for each in node.ops):
            return _through(lacks, nodes.Const("a chain of comparisons", lineno=node.lineno))
        return node

    def visit_Assign(self, node: nodes.Assign) -> nodes.Node:
        if not isinstance(target := node.target, nodes.NSRef):
            return node
        holder = nodes.Name(target.name, "load", lineno=node.lineno)
        setting = _through(_set_field, holder, nodes.Const(target.attr), node.node)
        return nodes.ExprStmt(setting, lineno=node.lineno)


def _through(function: Callable[..., Any], node: nodes.Node, *arguments: nodes.Node) -> Any:
    return nodes.Filter(
        node, function.__name__, list(arguments), [], None, None, lineno=node.lineno
    )


def _looped_over(items: Any) -> Any:
    return lacks("a loop over text") if isinstance(items, str) else items


def _set_field(holder: Any, name: str, value: Any) -> None:
    """`{% set holder.name = value %}`. Jinja allows it on a namespace, and llama.cpp on a dict too."""
    if not isinstance(holder, dict | jinja2.utils.Namespace) or name.startswith("_"):
        raise jinja2.TemplateError(f"cannot set {name} on what is not a namespace")
    holder[str.__str__(name)] = value


def _unfolded(function: Callable[..., Any]) -> Any:
    """A filter that Jinja will not constant-fold, because it asks for the context."""
    return jinja2.pass_context(lambda _, *arguments: function(*arguments))


def _listing(function: Callable[..., Any]) -> Any:
    """Make a filter give a list. Jinja's own gives a generator, which has no length and is always true."""

    @wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        result = function(*arguments, **options)
        return result if isinstance(result, str) else list(result)

    return call


def _only_if(allowed: Callable[[Any], bool], function: Callable[..., Any], feature: str) -> Any:
    """Make a filter fail, for lack of `feature`, unless `allowed` accepts its positional arguments."""
    first = 2 if hasattr(function, "jinja_pass_arg") else 1  # after any context, and the value

    @wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        return function(*arguments, **options) if allowed(arguments[first:]) else lacks(feature)

    return call


def _refusing(feature: str) -> Any:
    return jinja2.pass_context(lambda *_, **__: lacks(feature))


def _with_plain_arguments(function: Callable[..., Any], name: str, most: int) -> Any:
    def call(*arguments: Any) -> Any:
        if len(arguments) > most or any(isinstance(each, tuple) for each in arguments):
            lacks(f"{name} with {'a count' if name == 'replace' else 'those arguments'}")
        return function(*arguments)

    return call
