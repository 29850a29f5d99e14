"""Comparing two prompts token by token, and two templates or models by the prompts that they make."""

import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from itertools import product
from typing import Any

from llmlab.cache.reuse import common_prefix
from llmlab.checks import check_names, some_of
from llmlab.errors import InputError, LLMLabError, gathering_warnings
from llmlab.gguf import GGUFFile
from llmlab.gguf.values import to_stored
from llmlab.images.tiling import ImageId
from llmlab.phrases import count, printable
from llmlab.prompts.header import TEMPLATE_KEY, Header
from llmlab.prompts.prompt import Prompt
from llmlab.templates.environment import DIALECTS
from llmlab.templates.examples import REQUESTS, SOME_DAY
from llmlab.templates.probe import is_in_capitals, is_unmistakable, spelled_in
from llmlab.templates.template import Template
from llmlab.tokenizer.bpe import spell
from llmlab.tokenizer.token import Token, TokenType

MOST_TOKENS = 4000  # aligning is quadratic at worst, so a longer difference is left as one stretch
BEFORE, AFTER = 24, 48  # characters that are shown around a difference
# Keys that say who made a file and how it is stored. No prompt or reply depends on them.
_LABEL = re.compile(r"general\.(?!architecture|sampling\.)|quantize\.|split\.|llmlab\.")
Side = Header | Template | Mapping[str, str]  # the last is several templates, by name


@dataclass(frozen=True)
class Stretch:
    same: bool
    left: tuple[Token, ...]
    right: tuple[Token, ...]


@dataclass(frozen=True)
class Diff:
    """Two prompts aligned token by token, as `llmlab.diff` gives them. The stretches cover both."""

    left: Prompt = field(repr=False)
    right: Prompt = field(repr=False)
    stretches: tuple[Stretch, ...] = field(repr=False)
    shared: int  # tokens at the start, which is all that a cache could reuse
    names: tuple[str, str] = field(default=("Left", "Right"), repr=False)

    @property
    def first(self) -> tuple[Token | None, Token | None] | None:
        """The first pair of tokens that differ, with None for a side that has ended. None if equal."""
        left, right = (next(iter(p.tokens[self.shared :]), None) for p in (self.left, self.right))
        return (left, right) if left or right else None

    def __str__(self) -> str:
        lines = [
            f"They part after {count(self.shared, 'token')}." if self.first else "They are equal."
        ]
        for name, token in zip(self.names, self.first or (), strict=False):
            lines.append(f"{name} has {token.text!r}." if token else f"{name} has ended.")
        return printable("\n".join([*lines, *dict.fromkeys(self.left.notes + self.right.notes)]))


def diff_prompts(left: Prompt, right: Prompt) -> Diff:
    """Align two prompts by their tokens' pieces, not ids, so that their vocabularies may differ."""
    return line_up(left, right, what_it_says, ("Left", "Right"))


def what_it_says(token: Token) -> Hashable:
    return token.piece, token.special, token.id.picture if isinstance(token.id, ImageId) else None


def line_up(
    left: Prompt, right: Prompt, key: Callable[[Token], Hashable], names: tuple[str, str]
) -> Diff:
    """Align two prompts. Two tokens count as the same if `key` gives the same for both."""
    a, b = (list(map(key, prompt.tokens)) for prompt in (left, right))
    head = common_prefix(a, b)
    tail = common_prefix(a[head:][::-1], b[head:][::-1])
    x, y = a[head : len(a) - tail], b[head : len(b) - tail]
    middle = [("replace", 0, len(x), 0, len(y))]
    if max(len(x), len(y)) <= MOST_TOKENS:
        middle = list(SequenceMatcher(None, x, y, autojunk=len(y) > 1000).get_opcodes())
    edges = [
        ("equal", -head, 0, -head, 0),
        *middle,
        ("equal", len(x), len(x) + tail, len(y), len(y) + tail),
    ]
    stretches = (
        Stretch(
            kind == "equal", left.tokens[head + i : head + j], right.tokens[head + k : head + m]
        )
        for kind, i, j, k, m in edges
        if i < j or k < m
    )
    return Diff(left, right, tuple(stretches), head, names)


@dataclass(frozen=True)
class Difference:
    """One thing that differs: a metadata key, or the prompts of some conversations."""

    where: str
    left: str
    right: str
    prompts: tuple[Prompt, Prompt] | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True)
class Differences:
    """What `llmlab.diff` gives for two templates or two models."""

    names: tuple[str, str]
    differences: tuple[Difference, ...]
    compared: str = field(repr=False)
    unchecked: tuple[str, ...] = field(repr=False)

    @property
    def first(self) -> Difference | None:
        """The first difference, or None if the two agree in all that was compared."""
        return next(iter(self.differences), None)

    @property
    def summary(self) -> str:
        found = count(len(self.differences), "difference") if self.first else "No difference"
        return f"{found} in {self.compared}."

    def __str__(self) -> str:
        parts = ["- {}\n+ {}".format(*self.names), self.summary]
        parts += [f"{each.where}\n- {each.left}\n+ {each.right}" for each in self.differences]
        return printable("\n\n".join([*parts, f"Not compared: {'; '.join(self.unchecked)}."]))


def differences(left: Side, right: Side, ignore: Sequence[str] = ()) -> Differences:
    """Compare two models or templates. `ignore` lists metadata key prefixes and conversations to skip."""
    a, b = _as_models(left, right)
    are_models = isinstance(left, Header) and isinstance(right, Header)
    _check_ignorable(ignore, [*a.file.metadata, *b.file.metadata] * are_models)
    names = [name for name in REQUESTS if name not in ignore]
    found: list[Difference] = []
    unchecked = ["any other conversation"]
    with gathering_warnings():
        if are_models:
            found += _in_metadata(a.file.metadata, b.file.metadata, tuple(ignore), unchecked)
            found += _in_length(a, b)
            unchecked += [
                "the weights" + " and adapters" * bool(a.adapters or b.adapters),
                *a.file.unread,
                *b.file.unread,
            ]
        else:
            others = sorted({*a.templates, *b.templates} - {"default", "tool_use"})
            lacking = "tokens and settings, which a template does not have"
            unchecked.append(some_of([lacking, *(f"the template {n}" for n in others)]))
        in_prompts, refused = _in_prompts(a, b, names)
    found += in_prompts
    unchecked += ["what follows the first difference in each prompt"] * bool(in_prompts)
    unchecked += [f"what both refuse: {_cases(refused)}"] * bool(refused)
    tried = [name for name in names if any((name, engine) not in refused for engine in DIALECTS)]
    compared = "the metadata, the vocabularies and " * are_models
    compared += f"{count(len(tried), 'conversation')}, as llama.cpp and transformers render them"
    unchecked += [f"{some_of(ignore, 40)}, as you asked"] * bool(ignore)
    first, second = (
        side.file.location if isinstance(side, Header) else name
        for side, name in ((left, "Left"), (right, "Right"))
    )
    return Differences((first, second), tuple(found), compared, tuple(unchecked))


def _as_models(left: Side, right: Side) -> list[Header]:
    """Both sides as models. A bare template borrows the other side's vocabulary, or a stand-in's."""
    sides = [{"default": s.source} if isinstance(s, Template) else s for s in (left, right)]
    lender = next((side for side in sides if isinstance(side, Header)), None)
    sources = "".join(t for s in sides if isinstance(s, Mapping) for t in s.values())
    lender = lender or Header(stand_in_file({"default": sources}))
    none = dict.fromkeys(_template_keys(lender.templates))
    return [
        s
        if isinstance(s, Header)
        else type(lender)(lender.file.with_metadata(none | _template_keys(s)))
        for s in sides
    ]


def _check_ignorable(ignore: Sequence[str], keys: list[str]) -> None:
    """Refuse an empty or mistyped name in `ignore`, which would hide everything, or nothing."""
    unmatched = [n for n in ignore if not (n and any(key.startswith(n) for key in keys))]
    check_names("conversation or metadata key to ignore", unmatched, [*REQUESTS, *keys])


def _in_metadata(
    left: Mapping[str, Any], right: Mapping[str, Any], ignore: tuple[str, ...], unchecked: list[str]
) -> Iterator[Difference]:
    keys = [key for key in {**left, **right} if left.get(key) != right.get(key)]
    keys = [key for key in keys if not key.startswith(ignore)]
    if labels := list(filter(_LABEL.match, keys)):
        unchecked.append(f"labels, of which these differ: {some_of(labels, 8)}")
    for key in (key for key in keys if key not in labels):
        a, b = left.get(key), right.get(key)
        if key in (TEMPLATE_KEY, f"{TEMPLATE_KEY}.tool_use") and a and b:
            unchecked.append(f"the text of {key}, which differs: it is judged by its prompts")
        elif isinstance(a, list) and isinstance(b, list):
            yield _in_lists(key, a, b)
        else:
            yield Difference(key, _value(a), _value(b))


def _in_length(left: Header, right: Header) -> Iterator[Difference]:
    a, b = (sum(part.missing_bytes for part in model.file.parts) for model in (left, right))
    if a or b:
        yield Difference("A file is cut short", f"{a:,} bytes missing", f"{b:,} bytes missing")


def _value(value: object) -> str:
    return "(not set)" if value is None else f"{value!r:.200}"


def _in_lists(key: str, left: list[Any], right: list[Any]) -> Difference:
    places = [at for at, (a, b) in enumerate(zip(left, right, strict=False)) if a != b]
    places += range(*sorted((len(left), len(right))))

    def shown(items: list[Any]) -> str:
        some = [f"[{at}] {items[at]!r:.40}" for at in places[:5] if at < len(items)]
        return ", ".join([count(len(items), "item"), *some])

    return Difference(f"{key}, at {count(len(places), 'place')}", shown(left), shown(right))


def _in_prompts(
    left: Header, right: Header, names: list[str]
) -> tuple[list[Difference], list[tuple[str, str]]]:
    """The differences in the example requests' prompts, grouped by cause, and the cases that both refuse."""
    alike: dict[object, tuple[Difference, list[tuple[str, str]]]] = {}
    refused = []
    for name, engine in product(names, DIALECTS):
        a, b = (_prompt(model, name, engine) for model in (left, right))
        if isinstance(a, Prompt) and isinstance(b, Prompt):
            cause, difference = _between(a, b)
        elif isinstance(a, Prompt) or isinstance(b, Prompt):
            cause = difference = Difference("", _outcome(a), _outcome(b))
        else:
            refused.append((name, engine))
            continue
        if difference:
            alike.setdefault(cause, (difference, []))[1].append((name, engine))
    if len(refused) == 2 * len(names) > 0:  # or two broken files would pass for equal
        raise InputError(f"Neither side renders any conversation. {a}")
    found = [
        replace(each, where=f"The prompt of {_cases(cases)}") for each, cases in alike.values()
    ]
    return found, refused


def _prompt(model: Header, name: str, engine: str) -> Prompt | LLMLabError:
    try:
        return model.request(REQUESTS[name], engine, parse_special=True, now=SOME_DAY)
    except LLMLabError as error:
        return error


def _outcome(prompt: Prompt | LLMLabError) -> str:
    return "(renders)" if isinstance(prompt, Prompt) else f"(refuses) {prompt}"


def _between(left: Prompt, right: Prompt) -> tuple[Any, Difference | None]:
    """A key for grouping differences of one cause, and the first difference between two prompts."""
    lined_up = diff_prompts(left, right)
    at, first = lined_up.shared, lined_up.first
    if not first:
        return None, None

    def shown(prompt: Prompt) -> str:
        before, after = (
            b"".join(token.piece for token in part).decode(errors="replace")
            for part in (prompt.tokens[:at], prompt.tokens[at:])
        )
        token = next(iter(prompt.tokens[at:]), None)
        where = f" (line {token.line})" if token and token.line else ""
        if token and left.text == right.text:  # so only the tokens tell them apart
            where = f" (token {token.text!r}, id {token.id})"
        return f"{before[-BEFORE:] + after[:AFTER]!r}{where}"

    cause = tuple(token and (token.piece, token.line) for token in first)
    return cause, Difference("", shown(left), shown(right), (left, right))


def _cases(cases: list[tuple[str, str]]) -> str:
    engines: dict[str, list[str]] = {}
    for name, engine in cases:
        engines.setdefault(name, []).append(engine)
    return ", ".join(f'"{n}"' + (f" in {e[0]}" if len(e) == 1 else "") for n, e in engines.items())


def stand_in_file(sources: Mapping[str, str], name: str = "The template") -> GGUFFile:
    """A GGUF header for templates without a model. Its vocabulary is their markers and the 256 bytes."""
    spelled = (text for _, text in spelled_in("".join(sources.values())))
    own = (text for text in spelled if is_unmistakable(text) or is_in_capitals(text))
    markers = list(dict.fromkeys(["<s>", "</s>", *own]))
    vocabulary = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": markers + [spell(bytes([byte])) for byte in range(256)],
        "token_type": [int(TokenType.CONTROL)] * len(markers) + [int(TokenType.NORMAL)] * 256,
        "merges": [],
        "bos_token_id": 0,
        "eos_token_id": 1,
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    metadata |= {"general.name": name, **_template_keys(sources)}
    return GGUFFile(name, {k: to_stored(k, v) for k, v in metadata.items()}, dict)


def _template_keys(sources: Mapping[str, str]) -> dict[str, str]:
    """The metadata entries that store these templates in a GGUF file."""
    return {f"{TEMPLATE_KEY}.{name}".removesuffix(".default"): s for name, s in sources.items()}
