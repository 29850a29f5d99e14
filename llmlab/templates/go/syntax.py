"""The syntax of Go's text/template: text, with actions such as {{ if .System }} between."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

_OPENS = re.compile(r"\{\{(-[ \t\r\n])?")
_COMMENT = re.compile(r"/\*.*?\*/(?=([ \t\r\n]-)?\}\})", re.DOTALL)
_WORD = re.compile(
    r"""(?P<close>(?:\s*\s-|\s*)\}\})
    |\s*(?:(?P<string>"(?:\\.|[^"\\\n])*"|`[^`]*`)
    |(?P<character>'(?:\\.[^'\n]*|[^'\\\n])')
    |(?P<number>[+-]?\.?\d(?:[eE][+-]|[\w.])*)
    |(?P<path>\$\w*(?:\.\w+)*|(?:\.\w+)+|\.)
    |(?P<name>\w+)
    |(?P<sign>:=|[=,|(]|\)(?:\.\w+)*))""",
    re.VERBOSE,
)
_SPACE = " \t\r\n"
_CONSTANTS = {"true": True, "false": False, "nil": None}


class GoError(Exception):
    def __init__(self, message: str, line: int | None = None, is_syntax: bool = False) -> None:
        super().__init__(message)
        self.line, self.is_syntax = line, is_syntax


@dataclass(frozen=True)
class Constant:
    value: Any


@dataclass(frozen=True)
class Function:
    name: str


@dataclass(frozen=True)
class Path:
    """Such as .Function.Name, $.System or (index .Messages 0).Role."""

    start: "str | Pipeline"  # "." for the current value, a variable, or what was in brackets
    fields: tuple[str, ...]


Operand: TypeAlias = Constant | Function | Path


@dataclass(frozen=True)
class Pipeline:
    """Commands joined by |. Each one's result is the last argument of the next."""

    commands: tuple[tuple[Operand, ...], ...]
    variables: tuple[str, ...] = ()  # that get its value
    declares: bool = False  # := makes new variables, and = changes old ones


@dataclass(frozen=True)
class Node:
    kind: str  # "text", "print", "if", "with", "range", "break", "continue" or "template"
    line: int
    text: str = ""  # or the name of the template to call
    pipeline: Pipeline | None = None
    body: tuple["Node", ...] = ()
    otherwise: tuple["Node", ...] = ()


@dataclass(frozen=True)
class Program:
    main: tuple[Node, ...]
    defined: dict[str, tuple[Node, ...]] = field(default_factory=dict)


class _Word(NamedTuple):
    kind: str
    text: str


class _Piece(NamedTuple):
    """Text, or else the words of one action."""

    line: int
    text: str = ""
    words: tuple[_Word, ...] = ()


def parse(source: str, functions: frozenset[str]) -> Program:
    parser = _Parser(_pieces(source), functions)
    main, ending = parser.nodes()
    if ending:
        raise parser.error(f"unexpected {{{{{ending}}}}}")
    return Program(main, parser.defined)


def walk(nodes: tuple[Node, ...]) -> Iterator[Node]:
    for node in nodes:
        yield node
        yield from walk(node.body + node.otherwise)


def operands(pipeline: Pipeline | None) -> Iterator[Operand]:
    for operand in (each for command in pipeline.commands for each in command) if pipeline else ():
        yield operand
        if isinstance(operand, Path) and isinstance(operand.start, Pipeline):
            yield from operands(operand.start)


def _pieces(source: str) -> Iterator[_Piece]:
    """A minus sign at an action's edge, as in {{- or -}}, eats the white space beside it."""
    at, line, trims = 0, 1, False
    while at < len(source):
        opens = _OPENS.search(source, at)
        whole = source[at : opens.start() if opens else None]
        text = whole.lstrip(_SPACE) if trims else whole
        first = line + whole.count("\n") - text.count("\n")
        if text := text.rstrip(_SPACE) if opens and opens[1] else text:
            yield _Piece(first, text)
        if not opens:
            return
        line += whole.count("\n")
        comment, words = _COMMENT.match(source, opens.end()), list[_Word]()
        at = (comment or opens).end()
        while (word := _WORD.match(source, at)) and word.lastgroup != "close":
            words.append(_Word(str(word.lastgroup), word[0].lstrip()))
            at = word.end()
        if not word:
            found = source[at : at + 200].split()[:1] if "}}" in source[at:] else []
            raise GoError(
                f"unexpected {found[0]!r:.20}" if found else "unclosed action", line, True
            )
        if not (words or comment):
            raise GoError("an action is empty", line, True)
        if words:
            yield _Piece(line, words=tuple(words))
        at, trims = word.end(), word[0].endswith("-}}")
        line += source.count("\n", opens.start(), at)


class _Parser:
    def __init__(self, pieces: Iterator[_Piece], functions: frozenset[str]) -> None:
        self.defined: dict[str, tuple[Node, ...]] = {}
        self._pieces, self._functions = pieces, functions
        self._line, self._loops = 1, 0
        self._words: list[_Word] = []  # what is left of this action, last word first
        self._known = ["$"]  # the variables in scope

    def error(self, message: str) -> GoError:
        return GoError(message, self._line, is_syntax=True)

    def nodes(self) -> tuple[tuple[Node, ...], str]:
        """The nodes up to the next "else" or "end", and which of those it was. "" is the source's end."""
        nodes: list[Node] = []
        for piece in self._pieces:
            self._line, self._words = piece.line, list(piece.words[::-1])
            if ending := self._take("else", "end"):
                return tuple(nodes), ending
            nodes.append(self._action() if piece.words else Node("text", piece.line, piece.text))
        return tuple(nodes), ""

    def _take(self, *texts: str) -> str:
        return self._words.pop().text if self._words and self._words[-1].text in texts else ""

    def _finish(self) -> None:
        if self._words:
            raise self.error(f"unexpected {self._words[-1].text!r:.40}")

    def _action(self) -> Node:
        line = self._line
        if kind := self._take("if", "with", "range"):
            return self._branch(kind)
        if kind := self._take("define", "block", "template"):
            return self._named(kind)
        if (kind := self._take("break", "continue")) and not self._loops:
            raise self.error(f"{kind} is outside a range")
        node = Node(kind, line) if kind else Node("print", line, pipeline=self._pipeline())
        self._finish()
        return node

    def _branch(self, kind: str) -> Node:
        scope = len(self._known)
        node = Node(kind, self._line, pipeline=self._pipeline())
        self._finish()
        self._loops += kind == "range"
        body, ending = self.nodes()
        self._loops -= kind == "range"
        otherwise: tuple[Node, ...] = ()
        if ending == "else" and kind != "range" and self._take(kind):  # the two share one end
            otherwise, ending = (self._branch(kind),), "end"
        elif ending == "else":
            self._finish()
            otherwise, ending = self.nodes()
        if ending != "end":
            raise GoError(f"this {kind} has no {{{{ end }}}}", node.line, True)
        self._finish()
        del self._known[scope:]
        return replace(node, body=body, otherwise=otherwise)

    def _named(self, kind: str) -> Node:
        """`define` makes a named template, `template` calls one, and `block` does both."""
        if not self._words or self._words[-1].kind != "string":
            raise self.error(f"{kind} needs a name in quotes")
        name = _unquoted(self._words.pop().text)
        pipeline = None if kind == "define" else self._pipeline()  # Ollama insists on one
        call = Node("template", self._line, name, pipeline)
        self._finish()
        if kind != "template":
            outer, self._known, self._loops = (self._known, self._loops), ["$"], 0
            self.defined[name], ending = self.nodes()
            if ending != "end":
                raise GoError(f"this {kind} has no {{{{ end }}}}", call.line, True)
            self._known, self._loops = outer
        return call if pipeline else Node("text", call.line)

    def _pipeline(self) -> Pipeline:
        ahead = [word.text for word in self._words[:-5:-1]]
        length = next((n for n in (1, 3) if ahead[n : n + 1] in ([":="], ["="])), 0)
        variables = tuple(ahead[:length:2]) if ahead[1:2] in ([":="], ["="], [","]) else ()
        declares = bool(variables) and ahead[length] == ":="
        if variables:
            del self._words[-length - 1 :]
        commands = [self._command()]
        while self._take("|"):
            commands.append(self._command())
        self._known += variables * declares
        for variable in variables:
            self._check_known(variable)
        return Pipeline(tuple(commands), variables, declares)

    def _command(self) -> tuple[Operand, ...]:
        found = []
        while self._words and self._words[-1].text[0] not in "|)":
            found.append(self._operand(*self._words.pop()))
        if not found:
            raise self.error("a value is missing")
        return tuple(found)

    def _operand(self, kind: str, text: str) -> Operand:
        if text == "(":
            inner = self._pipeline()
            if not self._words:
                raise self.error("a bracket is not closed")
            return Path(inner, tuple(self._words.pop().text.split(".")[1:]))
        if kind == "path":
            start, *fields = text.split(".")
            self._check_known(start or "$")
            return Path(start or ".", tuple(filter(None, fields)))
        if kind == "name" and text not in {*_CONSTANTS, *self._functions}:
            raise self.error(f'function "{text:.40}" not defined')
        if kind == "name":
            return Constant(_CONSTANTS[text]) if text in _CONSTANTS else Function(text)
        try:
            if kind == "number":
                return Constant(_number(text))
            if kind != "sign":
                return Constant(_unquoted(text) if kind == "string" else ord(_unquoted(text)))
        except (ValueError, SyntaxError, TypeError):
            pass
        raise self.error(f"unexpected {text!r:.40}")

    def _check_known(self, variable: str) -> None:
        if variable not in self._known:
            raise self.error(f'undefined variable "{variable:.40}"')


def _unquoted(text: str) -> str:
    if text[0] == "`":
        return text[1:-1].replace("\r", "")
    if re.search(r"""\\[^abfnrtvxuU0-7"']""", text.replace("\\\\", "")):
        raise ValueError(text)
    return str(ast.literal_eval(text))  # Go's escapes are Python's


def _number(text: str) -> float:
    if re.fullmatch(r"[+-]?0[0-7]+", text):
        return int(text, 8)
    return float(text) if re.search("[.eE]", text) and "x" not in text else int(text, 0)
