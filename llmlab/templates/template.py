"""`Template`, which renders messages through a chat template, and the named formats such as ChatML."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from copy import copy, deepcopy
from datetime import datetime
from difflib import SequenceMatcher
from functools import cache, cached_property, lru_cache, partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from llmlab.checks import check_names, check_text, check_type
from llmlab.errors import InputError, NotJinjaError, TemplateError, warn
from llmlab.files import read_text
from llmlab.parsing.format import ReplyFormat
from llmlab.templates import supervisor
from llmlab.templates.environment import DIALECTS, LLAMA_CPP, OLLAMA, TRANSFORMERS
from llmlab.templates.examples import SOME_DAY
from llmlab.templates.messages import Message, MessageLike, as_messages, plain_data
from llmlab.templates.probe import PROBE, TOKENS, Probe
from llmlab.templates.rendered import Rendered, ReplyContext, Span, cut_at_marker, with_marker

MAX_SOURCE_BYTES = 2**20
FORMATS = {path.stem: path for path in sorted(Path(__file__).with_name("formats").glob("*.jinja"))}
# Names that no variable may have, since they are arguments of `render` or of `Model.prompt`.
RESERVED = frozenset({"self", "messages", "add_generation_prompt", "parse_special"})
_NOT_OF_THE_FORMAT = ("tools", "documents", "enable_thinking", "continue_final_message", "now")
_GO_NAMES = {".Tools": " tools", ".ToolCalls": " tool_calls", ".Think": " thinking"}
_GO_TEMPLATE = re.compile(r"\{\{-?\s*(\.[A-Z]|\$|end\s*-?\}\}|(if|range|with) [^}]*[.$])")
NOT_JINJA = "This is a Go template, which only Ollama runs. Other engines need Jinja."
_has_origins: ContextVar[bool] = ContextVar("has_origins", default=True)
# What two templates of one format may differ in: one writes `eos_token` where another spells it
# out, and a reasoning model's adds an empty thought.
_THOUGHT_OR_SPACE = re.compile(r"\s|</?think>|<s>")
_EOS = re.compile(r"</s>|<\|endoftext\|>|<｜end▁of▁sentence｜>")


ToRender = tuple[Sequence[MessageLike], bool, Mapping[str, Any]]  # as the arguments of `fill`


class Marked(NamedTuple):
    text: str
    generated: list[tuple[int, int]]  # the ranges of it that {% generation %} marks


class Template:
    """A chat template, from its source: Jinja, or a Go template as in Ollama. `is_go` insists on Go."""

    def __init__(self, source: str, is_go: bool = False) -> None:
        check_text("The template", source)
        if (size := len(source.encode())) > MAX_SOURCE_BYTES:
            raise TemplateError(
                f"The template is {size:,} bytes, and the limit is {MAX_SOURCE_BYTES:,}."
            )
        self.source, self.dialect = source, TRANSFORMERS
        self.can_think = False  # whether Ollama takes it for a thinking model's
        try:
            names, switches = ([], []) if is_go else supervisor.run("check", source)
        except TemplateError:
            if not (is_go := looks_like_go(source)):
                raise
        if is_go:
            names, self.can_think = supervisor.run("check_go", source)
            self.dialect, switches = OLLAMA, {"enable_thinking"}.intersection(names)
        self.variables = frozenset(names)  # the names that it reads
        self.switches = frozenset(switches)  # those that it takes as true or false

    def __repr__(self) -> str:
        return f"<Template of {len(self.source):,} characters>"

    def __eq__(self, other: object) -> bool:
        key = self.source, self.dialect
        return isinstance(other, Template) and (other.source, other.dialect) == key

    def __hash__(self) -> int:
        return hash(self.source)

    def in_dialect(self, dialect: str) -> "Template":
        """A copy that runs in the Jinja dialect of "transformers" or of "llama.cpp"."""
        check_names("engine", [dialect], DIALECTS)
        if self.dialect == OLLAMA:
            raise NotJinjaError(NOT_JINJA)
        other = copy(self)
        other.dialect = dialect
        return other

    @cached_property
    def family(self) -> str | None:
        """The named format, such as "chatml", that it matches, judged by its output. None if none does."""
        if (markers := _turn_signature(self)) is None:
            return None
        alike = [name for name in FORMATS if _turn_signature(named(name)) == markers]
        # Llama 2 and the Mistrals share markers, and differ in spaces and in the system message.
        return max(alike, key=lambda name: _likeness(self, named(name)), default=None)

    def probe(self, variables: Mapping[str, Any] | None = None) -> Probe:
        """What it accepts and writes under these variables. Equal templates share one cached probe."""
        return _probe(self, json.dumps({**TOKENS, **(variables or {})}, skipkeys=True))

    def reply_format(self, variables: Mapping[str, Any] | None = None) -> ReplyFormat:
        """How it writes a reply's thought, answer and tool calls."""
        # The probes bring their own tools, so one record serves every request.
        own = {n: v for n, v in (variables or {}).items() if n not in _NOT_OF_THE_FORMAT}
        first = self.probe(own).reply_format
        if not first.notes or self.dialect == OLLAMA:
            return first
        # Some templates work in only one engine's Jinja.
        other = self.in_dialect(TRANSFORMERS if self.dialect == LLAMA_CPP else LLAMA_CPP)
        return min(first, other.probe(own).reply_format, key=lambda f: (not f.calls, len(f.notes)))

    def render(
        self,
        messages: Sequence[MessageLike],
        add_generation_prompt: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        continue_final_message: bool | str = False,
        now: datetime | None = None,
        **variables: Any,
    ) -> Rendered:
        """The text for `messages`. `add_generation_prompt` opens the assistant's turn after them.

        `continue_final_message` leaves the last message open instead; it may name the field to go
        on with. `now` fixes the clock. Other arguments, such as `bos_token`, become variables.
        """
        check_type("now", now, datetime | None, "a datetime")
        checked = {
            name: plain_data(value, name) for name, value in {"tools": tools, **variables}.items()
        }
        options = {"continue_final_message": continue_final_message, "now": now}
        return self.fill(as_messages(messages), add_generation_prompt, checked | options)

    def fill(
        self,
        messages: Sequence[MessageLike],
        add_generation_prompt: bool,
        variables: Mapping[str, Any],
    ) -> Rendered:
        """`render` for input that is already checked, with its other arguments inside `variables`."""
        variables, listed = dict(variables), [dict(message) for message in messages]
        now, field = variables.pop("now", None), variables.pop("continue_final_message", False)
        if field:
            listed, open_text = with_marker([*listed[:-1], *deepcopy(listed[-1:])], field)
        inputs = self._inputs(listed, add_generation_prompt and not field, variables)
        arguments = (self.source, self.dialect, inputs, now or datetime.now())
        text = supervisor.run("render", *arguments)
        is_prefill = bool(field) and Message(listed[-1]).is_reply
        context = ReplyContext(
            partial(self.reply_format, variables), inputs.get("tools"), is_prefill
        )
        rendered = Rendered(text, _trace(text, arguments), context)
        return cut_at_marker(rendered, open_text) if field else rendered

    def try_render(
        self, messages: Sequence[MessageLike], add_generation_prompt: bool = False, **variables: Any
    ) -> str | None:
        """Render without checks or origins, for probing. Gives None if the template refuses."""
        inputs = self._inputs([dict(m) for m in messages], add_generation_prompt, variables)
        with suppress(TemplateError):
            return str(
                supervisor.run("render", self.source, self.dialect, inputs, SOME_DAY, seconds=2)
            )
        return None

    def render_many(self, chats: Sequence[ToRender]) -> list[Marked | TemplateError]:
        """Render checked chats without origins, in one trip to the worker."""
        many = [self._inputs(list(map(dict, m)), opens, dict(more)) for m, opens, more in chats]
        results: list[Marked | TemplateError] = []
        try:
            answers = supervisor.run("render_many", self.source, self.dialect, many, SOME_DAY)
        except TemplateError as error:  # past a limit, which is for each render alone
            return [self.render_many([chat])[0] for chat in chats] if len(chats) > 1 else [error]
        for answer in answers:
            try:
                results.append(Marked(*supervisor.value_of(answer)))
            except TemplateError as error:
                results.append(error)
        return results

    def _inputs(
        self, messages: list[dict[str, Any]], opens_reply: bool, variables: dict[str, Any]
    ) -> dict[str, Any]:
        tools = variables.pop("tools", None)
        if tools is not None and not (
            isinstance(tools, list | tuple) and all(isinstance(t, Mapping) for t in tools)
        ):
            raise InputError("tools must be a list of JSON schemas, as in OpenAI's API.")
        usual = {
            "tools": tools and list(tools),
            "documents": None,
            "add_generation_prompt": opens_reply,
        }
        if self.dialect == LLAMA_CPP:  # llama.cpp leaves these undefined if they are empty or false
            usual = {name: value for name, value in usual.items() if value}
        return usual | variables | {"messages": messages}


def looks_like_go(source: str) -> bool:
    return bool(_GO_TEMPLATE.search(source)) and "{%" not in source


@contextmanager
def without_origins() -> Iterator[None]:
    """Render only the text, which is several times quicker."""
    before = _has_origins.set(False)
    try:
        yield
    finally:
        _has_origins.reset(before)


@cache
def named(name: str) -> Template:
    """One of the named formats. The folder `formats/` is the only list of them."""
    return Template(read_text(FORMATS[name]))


def check_variables(name: str, variables: object, beside_tools: bool = False) -> None:
    """Refuse variables with a reserved name. `beside_tools` also reserves "tools" and "now"."""
    check_type(name, variables, Mapping | None, "a dict of the template's variables")
    for each in variables if isinstance(variables, Mapping) else ():
        check_text(f"A name in {name}", each)
    reserved = RESERVED | {"tools", "now"} if beside_tools else RESERVED
    if isinstance(variables, Mapping) and (taken := reserved & variables.keys()):
        raise InputError(f"{name} cannot have {min(taken)!r}.")


def _trace(text: str, arguments: tuple[Any, ...]) -> tuple[Span, ...]:
    """Render again, with text that carries its origins, to find where each character came from.

    If that gives other text than the plain render did, the origins are left unknown.
    """
    unknown = (Span(0, len(text), line=None, computed=True),) if text else ()
    if not _has_origins.get():
        return unknown
    with suppress(TemplateError):
        again, runs, losses = supervisor.run("trace", *arguments)
        if again == text:
            for loss in losses:
                warn(loss)
            ends = accumulate(length for length, _ in runs)
            return tuple(
                Span(end - n, end, *origin) for (n, origin), end in zip(runs, ends, strict=True)
            )
    return unknown


@lru_cache(maxsize=64)
def _probe(template: Template, variables_json: str) -> Probe:
    variables = json.loads(variables_json)
    plain = None if variables == TOKENS else template.probe()
    # A probe skips what the source does not name, so give it Jinja's names for Go's.
    words = template.source + "".join(
        ours
        for name, ours in _GO_NAMES.items()
        if template.dialect == OLLAMA and name in template.source
    )
    return Probe(words, template.try_render, variables, plain)


def _turn_signature(template: Template) -> list[str] | None:
    """The text before and after a reply, normalised so that templates of one format compare equal."""
    if not (turns := template.probe().turns or template.probe({"tools": []}).turns):
        return None
    texts = (turns.before_reply, turns.after_reply)
    return [_EOS.sub("</s>", _THOUGHT_OR_SPACE.sub("", text)) for text in texts]


def _likeness(one: Template, other: Template) -> float:
    chats = (PROBE, [{"role": "system", "content": "zq7system"}, *PROBE])
    pairs = (
        [(t.try_render(chat, False, **TOKENS) or "")[-400:] for t in (one, other)] for chat in chats
    )
    return sum(SequenceMatcher(None, a, b, autojunk=False).ratio() for a, b in pairs)
