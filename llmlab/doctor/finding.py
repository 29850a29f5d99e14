"""What the doctor says about one fault. A fix is worded for Python, the command line, or a request."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, Literal

from llmlab.phrases import printable
from llmlab.tokenizer.token import Token

Place = Literal["python", "flags", "request"]
_place: ContextVar[Place] = ContextVar("place", default="python")
_FLAGS = {
    "stop": "-r",
    "n_ctx": "-c",
    "n_keep": "--keep",
    "max_tokens": "-n",
    "template": "--chat-template",
    "dry_sequence_breakers": "--dry-sequence-breaker",
    "temperature": "--temp",
}
_OF_THE_SERVER = ("n_ctx", "template")  # which no request can set


class Severity(StrEnum):
    ERROR = "error"  # it breaks output in the chosen engine, as the file stands
    WARNING = "warning"  # it does so in another engine, or on the input given
    INFO = "info"


ERROR, WARNING, INFO = Severity


@dataclass(frozen=True)
class Evidence:
    """The tokens, text or template line that show a fault."""

    caption: str
    tokens: tuple[Token, ...] = ()
    marked: frozenset[int] = frozenset()  # the places among `tokens` to look at
    text: str = ""  # where there are no tokens to show
    line: int | None = None  # of the template
    source: str = ""  # that line

    @classmethod
    def near(cls, caption: str, text: str, at: int) -> "Evidence":
        """The part of a text around one character."""
        return cls(caption, text=text[max(at - 60, 0) : at + 100])

    def __str__(self) -> str:
        tokens = " ".join(
            f"[{token.text!r} {token.id}]" if index in self.marked else repr(token.text)
            for index, token in enumerate(self.tokens)
        )
        shown = tokens or (repr(self.text) if self.text else "")
        caption = f"{self.caption}: {shown}" if shown else f"{self.caption}."
        return caption + (f"\nTemplate line {self.line}: {self.source}" if self.line else "")


@dataclass(frozen=True)
class Finding:
    """One fault: what happens, how we know, and what to do."""

    code: str
    severity: Severity
    message: str  # what will happen
    evidence: Evidence = field(repr=False)
    fix: str = field(repr=False)
    # Where the two engines may differ, what each does.
    llama_cpp: str | None = field(default=None, repr=False)
    transformers: str | None = field(default=None, repr=False)
    # The metadata that mends it, if there is one right answer. A value of None removes its key.
    changes: Mapping[str, Any] = field(default_factory=dict, repr=False)
    # For training examples: the index of every row that has it, and in a file their lines.
    rows: Sequence[int] = field(default=(), repr=False)
    lines: Sequence[int] = field(default=(), repr=False)

    def __str__(self) -> str:
        engines = {"llama.cpp": self.llama_cpp, "transformers": self.transformers}
        verdicts = "    ".join(f"{name}: {does}" for name, does in engines.items() if does)
        lines = (f"{self.severity}  {self.code}", self.message, str(self.evidence), verdicts)
        return printable("\n".join([*filter(None, lines), f"Fix: {self.fix}"]))


def ranked(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    return tuple(sorted(findings, key=lambda finding: list(Severity).index(finding.severity)))


def without_ids(finding: Finding) -> Finding:
    """The finding with its token ids removed. With no model, they are only a stand-in's."""
    shown = finding.evidence
    text = b"".join(token.piece for token in shown.tokens).decode(errors="replace") or shown.text
    message, fix = (re.sub(r" \(id \d+\)", "", each) for each in (finding.message, finding.fix))
    evidence = replace(shown, tokens=(), marked=frozenset(), text=text)
    return replace(finding, message=message, fix=fix, evidence=evidence)


def named(token: Token) -> str:
    return f"{token.text if is_plain(token.text) else repr(token.text)} (id {token.id})"


def is_plain(text: str) -> bool:
    """Whether the text looks like a marker, and so needs no quotes in a sentence."""
    return len(text) > 2 and text[0] in "<[]" and text.isprintable()


@contextmanager
def asked_from(place: Place) -> Iterator[None]:
    """Word the fixes for this place: as Python arguments, command-line flags or request fields."""
    before = _place.set(place)
    try:
        yield
    finally:
        _place.reset(before)


def is_python() -> bool:
    return _place.get() == "python"


THINKING_OFF = 'turn thinking off, with "chat_template_kwargs": {"enable_thinking": false}'


def setting(name: str, value: Any = None) -> str:
    """A setting, with any value, as the user would type it: top_k=1, --top-k 1 or "top_k": 1."""
    if is_python():
        return name if value is None else f"{name}={value!r}"
    if name == "tool_choice" or (_place.get() == "request" and name not in _OF_THE_SERVER):
        name = "thinking_budget_tokens" if name == "reasoning_budget" else name
        return f'"{name}"' + ("" if value is None else f": {json.dumps(value, ensure_ascii=False)}")
    flag = _FLAGS.get(name, "--" + name.replace("_", "-"))
    if isinstance(value, dict):  # a bias
        return " ".join(f"{flag} {id}{amount:+}" for id, amount in value.items())
    return flag if value is None else f"{flag} {value!r}"
