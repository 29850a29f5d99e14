"""Running a Go template. Its output is traced text, in which each character knows its origin."""

import operator
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any
from urllib.parse import quote_plus

from llmlab.templates.environment import MAX_TEXT, TooLarge
from llmlab.templates.go.syntax import (
    Constant,
    Function,
    GoError,
    Node,
    Operand,
    Path,
    Pipeline,
    Program,
)
from llmlab.templates.go.values import Struct, as_text, printf, type_name
from llmlab.templates.traced import Origin, joined, rewritten, runs_of, tagged, traced

Scope = ChainMap[str, Any]  # the variables, with "." for the current value
_HTML = str.maketrans({"<": "&lt;", ">": "&gt;", "&": "&amp;", '"': "&#34;", "'": "&#39;"})


def _equal(first: Any, *others: Any) -> bool:
    """Whether `first` equals any of the others."""
    if not others:
        raise ValueError("it needs two values")
    return any(
        first is other if first is None or other is None else _compare(operator.eq, first, other)
        for other in others
    )


def _compare(how: Callable[[Any, Any], bool], left: Any, right: Any) -> bool:
    kinds = type_name(left), type_name(right)
    if kinds[0] != kinds[1] or not isinstance(left, str | int | float):
        raise ValueError(f"a {kinds[0]} cannot be compared with a {kinds[1]}")
    return how(left, right)


def _length(value: Any) -> int:
    return len(value.encode() if isinstance(value, str) else value)  # Go counts a text's bytes


def _index(value: Any, *keys: Any) -> Any:
    for key in keys:
        if not isinstance(value, dict) and not 0 <= key < _length(value):
            raise ValueError(f"index out of range: {key}")
        items = value.encode() if isinstance(value, str) else value
        value = items.get(key) if isinstance(items, dict) else items[key]
    return value


def _slice(value: Any, start: int = 0, end: int | None = None) -> Any:
    end = _length(value) if end is None else end
    if not 0 <= start <= end <= _length(value):
        raise ValueError(f"slice index out of range: {start} to {end}")
    if not isinstance(value, str):
        return type(value)(value[start:end])
    start, end = (len(value.encode()[:at].decode(errors="ignore")) for at in (start, end))
    return value[start:end]


def _print(*values: Any) -> str:
    """A space goes between two values only if neither is text."""
    pieces = []
    for before, value in zip(("", *values), values, strict=False):
        pieces += [
            " " * (not isinstance(before, str) and not isinstance(value, str)),
            as_text(value),
        ]
    return joined(pieces)


BUILT_IN: dict[str, Callable[..., Any]] = {
    "not": operator.not_,
    "eq": _equal,
    "ne": lambda left, right: not _equal(left, right),
    **{name: partial(_compare, getattr(operator, name)) for name in ("lt", "le", "gt", "ge")},
    "len": _length,
    "index": _index,
    "slice": _slice,
    "print": _print,
    "printf": printf,
    "println": lambda *values: printf(" ".join(["%v"] * len(values)) + "\n", *values),
    "html": lambda *values: rewritten(_print(*values), lambda text: text.translate(_HTML)),
    "urlquery": lambda *values: rewritten(_print(*values), quote_plus),
}
LAZY = ("and", "or")  # these stop at the first argument that decides


class Machine:
    """Runs one program, as often as it is asked to, and gathers what it writes."""

    def __init__(self, program: Program, functions: Mapping[str, Callable[..., Any]]) -> None:
        self._program, self._functions = program, {**BUILT_IN, **functions}
        self._written: list[str] = []
        self._size = self._line = 0

    @property
    def text(self) -> str:
        return joined(self._written)

    def run(self, nodes: Iterable[Node], data: Any) -> None:
        self._block(nodes, ChainMap({"$": data, ".": data}))

    def _block(self, nodes: Iterable[Node], scope: Scope) -> str | None:
        """Gives "break" or "continue" if it met one."""
        for node in nodes:
            if jump := self._node(node, scope):
                return jump
        return None

    def _node(self, node: Node, scope: Scope) -> str | None:
        self._line = node.line
        if node.kind == "text":
            *whole, last = node.text.split("\n")
            for line, text in enumerate([*(each + "\n" for each in whole), last], node.line):
                self._write(tagged(text, Origin(line)))
            return None
        if not node.pipeline:
            return node.kind
        scope = scope.new_child() if node.kind in ("if", "with", "range") else scope
        value = self._pipeline(node.pipeline, scope)
        match node.kind:
            case "print" if not node.pipeline.variables:
                self._write("<no value>" if value is None else as_text(value))
            case "if" | "with":
                scope = scope.new_child({".": value} if node.kind == "with" and value else {})
                return self._block(node.body if value else node.otherwise, scope)
            case "range":
                return self._range(node, node.pipeline, value, scope)
            case "template" if node.text in self._program.defined:
                self.run(self._program.defined[node.text], value)
            case "template":
                raise GoError(f'template "{node.text:.40}" not defined', node.line)
        return None

    def _range(self, node: Node, pipeline: Pipeline, value: Any, scope: Scope) -> str | None:
        pairs: Iterable[tuple[Any, Any]]
        if isinstance(value, dict):
            pairs = ((key, value[key]) for key in sorted(value))
        elif isinstance(value, list | None) or type(value) is int:
            pairs = enumerate(range(value) if isinstance(value, int) else value or ())
        else:
            raise GoError(f"range cannot go over a {type_name(value)}", node.line)
        for key, item in pairs:
            for name, each in zip(pipeline.variables[::-1], (item, key), strict=False):
                _assign(scope, name, each)
            if self._block(node.body, scope.new_child({".": item})) == "break":
                break
        return None if value else self._block(node.otherwise, scope)

    def _write(self, text: str) -> None:
        if (size := self._size + len(text)) > MAX_TEXT:
            raise TooLarge(size)
        runs = ((n, each._replace(line=each.line or self._line)) for n, each in runs_of(text))
        self._size = size
        self._written.append(traced(text, runs))

    def _pipeline(self, pipeline: Pipeline, scope: Scope) -> Any:
        piped: list[Any] = []
        for first, *arguments in pipeline.commands:
            if isinstance(first, Function):
                piped = [self._call(first.name, [*arguments, *map(Constant, piped)], scope)]
            elif arguments or piped:
                raise GoError("an argument is given to what is not a function", self._line)
            else:
                piped = [self._operand(first, scope)]
        for name in pipeline.variables:
            if pipeline.declares:
                scope[name] = None
            _assign(scope, name, piped[0])
        return piped[0]

    def _call(self, name: str, arguments: list[Operand], scope: Scope) -> Any:
        if name in LAZY and arguments:
            for argument in arguments:
                if bool(value := self._operand(argument, scope)) == (name == "or"):
                    break
            return value
        values = [self._operand(argument, scope) for argument in arguments]
        try:
            return self._functions[name](*values)
        except (TypeError, KeyError):
            given = ", ".join(map(type_name, values)) or "nothing"
            raise GoError(f"{name} cannot be called with {given}", self._line) from None
        except ValueError as error:
            raise GoError(f"error calling {name}: {error}", self._line) from None

    def _operand(self, operand: Operand, scope: Scope) -> Any:
        match operand:
            case Constant(value=value) if type(value) is str:
                return tagged(value, Origin(self._line))
            case Constant():
                return operand.value
            case Function():
                return self._call(operand.name, [], scope)
        return self._follow(operand, scope)

    def _follow(self, path: Path, scope: Scope) -> Any:
        start = path.start
        value = scope[start] if isinstance(start, str) else self._pipeline(start, scope)
        for name in path.fields:
            if isinstance(value, dict):
                value = value.get(name)
            elif isinstance(value, Struct) and name in value.fields:
                value = value.fields[name]
            elif f"{type_name(value)}.{name}" in self._functions:  # a method
                value = self._functions[f"{type_name(value)}.{name}"](value)
            else:
                raise GoError(f"a {type_name(value)} has no field {name:.40}", self._line)
        return value


def _assign(scope: Scope, name: str, value: Any) -> None:
    next(each for each in scope.maps if name in each)[name] = value
