"""The Jinja dialect that chat templates are written in, which is that of transformers.

`llama_cpp_jinja.py` adapts it to llama.cpp's dialect.
"""

import json
import re
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from llmlab.templates import llama_cpp_jinja

DIALECTS = LLAMA_CPP, TRANSFORMERS = "llama.cpp", "transformers"
OLLAMA = "ollama"  # its templates are not Jinja at all: see `go/`
ENGINES = (*DIALECTS, OLLAMA)
MAX_TEXT = 32 * 2**20
GENERATION = "_generation"
REASONING = ("reasoning_content", "thinking", "reasoning")  # the fields that may hold reasoning
# Matches the source of a template that reads one of those fields.
READS_REASONING = re.compile(r"""[.'"](reasoning(_content)?|[Tt]hinking)\b""")


class TooLarge(Exception):
    def __init__(self, size: int, unit: str = "characters") -> None:
        super().__init__(f"it makes a value of {size:,} {unit}, and the limit is {MAX_TEXT:,}")


class Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox keeps a template from Python's internals, and from changing its input.

    This one also refuses the two one-line ways to a huge value. `supervisor.py` catches all others.
    """

    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "*":
            for many, times in ((left, right), (right, left)):
                repeats = isinstance(many, str | list | tuple) and isinstance(times, int)
                if repeats and len(many) * times > MAX_TEXT:
                    raise TooLarge(len(many) * times, "characters or items")
        elif type(left) is type(right) is int and (left.bit_length() - 1) * right > MAX_TEXT:
            raise TooLarge((left.bit_length() - 1) * right, "bits")
        return super().call_binop(context, operator, left, right)

    def unsafe_undefined(self, obj: Any, attribute: str) -> jinja2.Undefined:
        """Raise an error for `x.__class__` and the like, where Jinja would print nothing."""
        if attribute.startswith("__"):
            raise SecurityError(f"it reaches for Python's {attribute}, which is unsafe")
        return super().unsafe_undefined(obj, attribute)


class Generation(Extension):
    """{% generation %} ... {% endgeneration %} marks the text that a model is trained to write."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        mark = nodes.Filter(None, GENERATION, [], [], None, None, lineno=line)
        return nodes.FilterBlock(body, mark, lineno=line)


def make_environment(
    kind: type[Sandbox] = Sandbox, dialect: str = TRANSFORMERS
) -> jinja2.Environment:
    if dialect == LLAMA_CPP:
        kind = type(kind.__name__, (llama_cpp_jinja.Dialect, kind), {})
    environment = kind(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, Generation])
    environment.filters |= {"tojson": tojson, GENERATION: lambda text: text}
    environment.globals["raise_exception"] = raise_exception
    return environment


def in_dialect(
    tree: nodes.Template, environment: jinja2.Environment, source: str
) -> nodes.Template:
    """The syntax tree as the environment's dialect runs it."""
    if isinstance(environment, llama_cpp_jinja.Dialect):
        llama_cpp_jinja.check_syntax(environment, source)
        llama_cpp_jinja.patch_builtins(environment)
        llama_cpp_jinja.Rewriter().visit(tree)
    return tree.set_environment(environment)  # type: ignore[return-value]


def tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Plain JSON. Jinja's own filter escapes HTML and sorts keys, and no model was trained on that."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
