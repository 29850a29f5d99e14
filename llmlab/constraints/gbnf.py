"""Reading GBNF, llama.cpp's notation for grammars, and writing it in Lark's.

llguidance has a converter too, but its result has a lexer that takes the longest match. That changes
what some grammars mean: `[0-9]+ [0-9]` could never end.
"""

import graphlib
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NoReturn

from llmlab.constraints.constraint import MAX_NESTING, check_chain
from llmlab.errors import InputError
from llmlab.parsing.values import Cursor, compiled

_NAME = r"[A-Za-z0-9_-]+"
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\[nrt\\\"\[\]]|[^\\]"
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
MOST_REPEATS = 2000  # llama.cpp's limit too


@dataclass
class Rule:
    line: int
    body: str = ""  # in Lark, with each rule that it uses written as ⟦name⟧
    uses: dict[str, int] = field(default_factory=dict)  # those rules, and the line of each use
    starts_with: set[str] = field(default_factory=set)  # those that can come first


class Gbnf:
    """A grammar's rules, read by recursive descent. `token_id` gives the id of a token such as <think>."""

    def __init__(self, text: str, token_id: Callable[[str], int | None]) -> None:
        self._cursor, self._token_id = Cursor(text.removeprefix("\ufeff")), token_id
        self._line, self._counted = 1, 0
        self._has_tokens = False
        self.rules: dict[str, Rule] = {}
        while self._skip(across_lines=True) < len(self._cursor.text):
            name = self._take(_NAME) or self._fail("a rule's name")
            self._skip(across_lines=False)
            self._take("::=") or self._fail("::=")
            self.rules[name] = self._rule = Rule(self._this_line())
            self._rule.body = self._alternatives(depth=0, is_first=True)
            if self._take(r"[\r\n]|\Z") is None:
                self._fail("the end of the rule")
        self._check_names()
        check_chain("grammar", {name: rule.uses for name, rule in self.rules.items()})

    def as_lark(self) -> tuple[str, list[str]]:
        """The name of the root rule, and every rule's line."""
        # With no recursion, the grammar is one regular expression, which is quicker to follow.
        is_regular = not self._has_tokens and not circle_in(
            {n: r.uses for n, r in self.rules.items()}
        )
        names = {name: f"{'G' if is_regular else 'g'}{n}" for n, name in enumerate(self.rules)}

        def body(rule: Rule) -> str:
            return re.sub(r"⟦(.*?)⟧", lambda used: names[used[1]], rule.body)

        return names["root"], [f"{names[name]}: {body(rule)}" for name, rule in self.rules.items()]

    def _check_names(self) -> None:
        if "root" not in self.rules:
            raise InputError('grammar needs a rule called root, as in: root ::= "yes" | "no"')
        for name, line in (use for rule in self.rules.values() for use in rule.uses.items()):
            if name not in self.rules:
                raise InputError(f"grammar, line {line}: there is no rule {name:.60}. Define it.")

    def _alternatives(self, depth: int, is_first: bool) -> str:
        if depth > MAX_NESTING:
            self._fail(f"at most {MAX_NESTING} open brackets")
        choices: list[str] = []
        while not choices or self._take(r"\|"):
            self._skip(across_lines=True)
            items: list[str] = []
            while item := self._item(depth, is_first and not items):
                items.append(item)
            choices.append(" ".join(items) or '""')
        return " | ".join(choices)

    def _item(self, depth: int, is_first: bool) -> str | None:
        if (item := self._atom(depth, is_first)) is None:
            return None
        self._skip(across_lines=depth > 0)
        while repeat := self._take(r"[*+?]|\{\s*\d+\s*(?:,\s*\d*\s*)?\}"):
            counts = [int(number[:9]) for number in re.findall(r"\d+", repeat)]
            if counts != sorted(counts) or max(counts, default=0) > MOST_REPEATS:
                self._fail(f"counts that rise, up to {MOST_REPEATS:,},", back=len(repeat))
            item = (
                '""'
                if counts[-1:] == [0] and ",}" not in repeat
                else f"({item}){''.join(repeat.split())}"
            )
            self._skip(across_lines=depth > 0)
        return item

    def _atom(self, depth: int, is_first: bool) -> str | None:
        if self._take('"'):
            # Lark's lexer takes the longest terminal that it can, so each character is its own.
            characters = []
            while not self._take('"'):
                characters.append(_literal(self._character('"')))
            return f"({' '.join(characters)})" if characters else '""'
        if opening := self._take(r"\[\^?"):
            ranges = []
            while not self._take(r"\]"):
                low = high = self._character("]")
                if self._take(r"-(?!\])") and (high := self._character("]")) < low:
                    self._fail("a range that rises", back=3)
                ranges.append(rf"\x{{{ord(low):x}}}-\x{{{ord(high):x}}}")
            return f"/{opening}{''.join(ranges)}]/" if ranges else self._fail("a character", back=1)
        if self._take(r"\("):
            outer, name = self._rule, f"({len(self.rules)})"  # a rule of its own keeps Lark flat
            self.rules[name] = self._rule = Rule(self._this_line())
            self._rule.body = self._alternatives(depth + 1, is_first=True)
            self._rule = outer
            return (
                self._use(name, is_first) if self._take(r"\)") else self._fail("a closing bracket")
            )
        if token := self._take(r"!?<[^<>\n]+>"):
            id = int(token.strip("!<[]>")) if re.fullmatch(r"!?<\[\d{1,9}\]>", token) else None
            if (id := self._token_id(token.lstrip("!")) if id is None else id) is None:
                self._fail("one token of this vocabulary", back=len(token))
            self._has_tokens = True
            return f"<[{'^' * token.startswith('!')}{id}]>"
        if used := self._take(_NAME):
            return self._use(used, is_first)
        return "/(?s:.)/" if self._take(r"\.") else None

    def _use(self, name: str, is_first: bool) -> str:
        self._rule.uses.setdefault(name, self._this_line())
        self._rule.starts_with |= {name} if is_first else set()
        return f"⟦{name}⟧"

    def _character(self, closer: str) -> str:
        text = self._take(_CHARACTER) or self._fail(f"a character, a known escape or {closer}")
        if len(text) <= 2:
            return _ESCAPES.get(text[1:], text[-1])
        if (code := int(text[2:], 16)) > 0x10FFFF or 0xD800 <= code <= 0xDFFF:
            self._fail("a Unicode character", back=len(text))
        return chr(code)

    def _take(self, pattern: str) -> str | None:
        cursor = self._cursor
        found = compiled(pattern).match(cursor.text, cursor.at)
        cursor.at = found.end() if found else cursor.at
        return found[0] if found else None

    def _skip(self, across_lines: bool) -> int:
        self._take(r"(?:[ \t\r\n]|#[^\r\n]*)*+" if across_lines else r"[ \t]*(?:#[^\r\n]*)?")
        return self._cursor.at

    def _this_line(self) -> int:
        self._line += self._cursor.text.count("\n", self._counted, self._cursor.at)
        self._counted = self._cursor.at
        return self._line

    def _fail(self, wanted: str, back: int = 0) -> NoReturn:
        there = self._cursor.text[self._cursor.at - back :][:20].partition("\n")[0]
        found = repr(there) if there else "the line's end"
        raise InputError(f"grammar, line {self._this_line()}: expected {wanted} and found {found}.")


def _literal(character: str) -> str:
    return rf"/\x{{{ord(character):x}}}/"


def circle_in(edges: "dict[str, set[str]] | dict[str, dict[str, int]]") -> list[str]:
    """The rules of one circle in this graph, or none."""
    try:
        graphlib.TopologicalSorter(edges).prepare()
    except graphlib.CycleError as error:
        return list(error.args[1])
    return []
