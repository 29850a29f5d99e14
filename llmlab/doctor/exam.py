"""What the checks share: a model's header, the user's input, and renders that are made only once."""

import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from llmlab.doctor.finding import Evidence, is_python
from llmlab.errors import InputError, LLMLabError, TemplateError, UnsupportedError
from llmlab.gguf.values import Stored
from llmlab.model import Model
from llmlab.parsing.reported import Received
from llmlab.prompts.header import TEMPLATE_KEY
from llmlab.prompts.llama_cpp import template_for, variables_for
from llmlab.prompts.markers import reply_enders, reply_openers
from llmlab.prompts.prompt import Prompt
from llmlab.rows import Rows
from llmlab.templates.environment import DIALECTS, LLAMA_CPP, OLLAMA, TRANSFORMERS
from llmlab.templates.examples import SOME_DAY
from llmlab.templates.messages import Message, MessageLike
from llmlab.templates.probe import ANSWERS, ASKS, ASKS_AGAIN, PROBE, Probe, Turns
from llmlab.templates.rendered import Rendered, overlapping
from llmlab.templates.template import Template
from llmlab.tokenizer.token import Token

SYSTEM = "zq7system"
READABLE = {SYSTEM: "Be brief.", ASKS: "Hi", ANSWERS: "Hello", ASKS_AGAIN: "Bye"}  # for evidence
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "lookup",
            "description": "Looks a word up.",
            "parameters": {
                "type": "object",
                "properties": {"word": {"type": "string", "description": "The word."}},
                "required": ["word"],
            },
        },
    }
]


@dataclass(frozen=True)
class Given:
    """What the user passed to `diagnose`, beside the model."""

    messages: Sequence[Message] | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)  # with any tools
    prompt: Prompt | None = None
    stop: tuple[str, ...] = ()
    examples: Rows | None = None
    assistant_only_loss: bool | None = None
    reply_marker: str | Sequence[int] | None = None
    n_ctx: int | None = None
    request: Mapping[str, Any] | None = None  # the whole body, if the messages came in one
    engine: str = LLAMA_CPP
    ignore: frozenset[str] = frozenset()  # codes
    reply: Received | None = None


@dataclass(frozen=True)
class Trial:
    """The result of rendering a plain chat in one engine's Jinja."""

    error: TemplateError | None = None  # on the first try
    supplied: Mapping[str, Any] = field(default_factory=dict)  # variables that made it render
    template: Template | None = None  # None if nothing helped


class StandIn(Model):
    """A placeholder model, with no weights, for diagnosing a template by itself."""


class Exam:
    """The subject of a diagnosis. Every check of a model or a template takes one."""

    def __init__(self, model: Model, given: Given) -> None:
        self.model, self.given = model.under(given.engine), given
        self.tokenizer, self.vocabulary = model.tokenizer, model.tokenizer.vocabulary
        self.has_model = not isinstance(model, StandIn)  # or else a template alone
        self.gaps: list[str] = []  # what should have been checked, and could not be
        self.facts: list[str] = []  # observations that are no faults
        self.dropped = ""  # the characters of the user's messages that the vocabulary lacks
        self.dataset: Any = None  # the record of the training examples, once they are checked
        self.reads_weights = False
        self.has_misfit = False  # an adapter that keeps the model from running
        habits = model.file.habits
        self.transformers_stop_ids = habits.stop_ids if habits else None  # a GGUF has no such list

    def after(self, changes: Mapping[str, Any]) -> "Exam":
        """A new exam, on the header with these metadata changes and any template that the user chose."""
        model, changes = self.model, dict(changes)
        chosen = {TEMPLATE_KEY: model.chosen_template.source} if model.chosen_template else {}
        if TEMPLATE_KEY in changes and not chosen:
            changes[self._template_key] = changes.pop(TEMPLATE_KEY)
        file = replace(model.file.with_metadata(chosen | changes), modelfile=None)
        changed = Model(file, model.kernels_name, model.memory_budget)
        overrides = model.loaded_with.get("overrides", {}) | chosen | changes
        changed.loaded_with = {**model.loaded_with, "overrides": overrides}
        return Exam(changed, self.given)

    @property
    def _template_key(self) -> str:
        """The metadata key of the template that is being examined."""
        templates = self.model.templates
        is_for_tools = "tools" in self.given.variables or "default" not in templates
        return TEMPLATE_KEY + (".tool_use" if is_for_tools and "tool_use" in templates else "")

    @cached_property
    def source(self) -> str | None:
        """The source of the template that the engine would use. None if it would fall back on ChatML."""
        if self.model.chosen_template:
            return self.model.chosen_template.source
        if self.given.engine == OLLAMA:  # None if we cannot tell
            return self.model.as_created[0].template or None
        source = self.model.file.metadata.get(self._template_key)
        return source.removeprefix("\ufeff") if source and isinstance(source, str) else None

    @cached_property
    def trials(self) -> dict[str, Trial]:
        """The result of rendering a plain chat in each engine, since their Jinja dialects differ."""
        if self.given.engine == OLLAMA:
            try:
                return {OLLAMA: self._tried(self.model.template) if self.source else Trial()}
            except TemplateError as error:
                return {OLLAMA: Trial(error)}
        if self.source is None:
            problem = self.model.template_problem
            return dict.fromkeys(DIALECTS, Trial(TemplateError(problem) if problem else None))
        try:
            template = Template(self.source).in_dialect(TRANSFORMERS)
        except TemplateError as error:
            return dict.fromkeys(DIALECTS, Trial(error))
        return {LLAMA_CPP: self._tried(template_for(template)), TRANSFORMERS: self._tried(template)}

    @property
    def trial(self) -> Trial:
        """The trial that the other checks build on: transformers', unless only llama.cpp renders."""
        if OLLAMA in self.trials:
            return self.trials[OLLAMA]
        ours, theirs = self.trials[LLAMA_CPP], self.trials[TRANSFORMERS]
        return ours if ours.template and not theirs.template else theirs

    def _tried(self, template: Template) -> Trial:
        """Render a plain chat. If the template needs tools or a variable, supply those and retry."""
        first, supplied = None, dict[str, Any]()
        own = variables_for({}, template, SOME_DAY) if template.dialect == LLAMA_CPP else {}
        while True:
            try:
                variables = own | self._roles | dict(self.given.variables) | supplied
                template.render(template.probe().suited(PROBE), True, now=SOME_DAY, **variables)
                return Trial(first, supplied, template)
            except TemplateError as error:
                first, wanted = first or error, _wanted(template, error, variables)
                if not wanted or len(supplied) > 8:
                    return Trial(first)
                supplied |= wanted

    @property
    def template(self) -> Template | None:
        """The chat template, or None if there is none that renders."""
        return self.trial.template

    @property
    def variables(self) -> dict[str, Any]:
        return self._roles | dict(self.given.variables) | dict(self.trial.supplied)

    def probe(self, messages: Sequence[MessageLike], opens_reply: bool, **more: Any) -> str | None:
        """Render messages unadapted, as transformers does. None if the template refuses them."""
        if not self.template:
            return None
        return self.template.try_render(messages, opens_reply, **self.variables | more)

    def plain(self, messages: Sequence[MessageLike], opens_reply: bool) -> str | None:
        """Like `probe`, for our own text messages, which become content parts if the template needs that."""
        if not self.template:
            return None
        return self.probe(self.template.probe().suited(messages), opens_reply)

    def served(
        self, messages: Sequence[MessageLike], opens_reply: bool = True, **more: Any
    ) -> Prompt:
        """The prompt for these messages, adapted to the template and tokenized as llama.cpp does."""
        variables = {**self.given.variables, **self.trial.supplied, "now": SOME_DAY, **more}
        model = self.model
        if self.template and self.template.dialect == LLAMA_CPP:  # only that Jinja renders it
            model = model.with_template(self.template)
        return replace(
            model.prompt(messages, opens_reply, parse_special=True, **variables), dropped=""
        )

    def requested(self, body: Mapping[str, Any], engine: str) -> Prompt:
        """The prompt that `engine` builds for a request, given any variables that the template needs."""
        variables = {**self.trials[engine].supplied, **self.given.variables}
        tools = variables.pop("tools", None)
        variables |= body.get("chat_template_kwargs") or {}
        whole = {"tools": tools, **body, "chat_template_kwargs": variables}
        return self.model.request(whole, engine, parse_special=True, now=SOME_DAY)

    def sent(
        self, engine: str, messages: Sequence[MessageLike] | None = None
    ) -> Prompt | LLMLabError:
        """The prompt for the user's request, or the error that refuses it. `messages` replace its own."""
        body = dict(self.given.request or {})
        if messages or not body:  # those already have any system text
            body |= {"system": None, "messages": messages or self.given.messages}
        try:
            return self.requested(body, engine)
        except (TemplateError, InputError) as error:
            return error

    @cached_property
    def prompt(self) -> Prompt | None:
        """The user's prompt, as given or as rendered from their messages. None if there is neither."""
        if self.given.prompt or not self.given.messages:
            return self.given.prompt
        prompt = self.sent(self.given.engine)
        if not isinstance(prompt, Prompt):
            return None  # template-error reports it
        self.dropped = prompt.dropped
        return replace(prompt, dropped="")

    @property
    def fields(self) -> Mapping[str, Any]:
        """The fields of the user's request, even if that came as a ready-made prompt."""
        chat = self.given.prompt and self.given.prompt.chat
        return self.given.request or (chat.fields if chat else {})

    @cached_property
    def probed(self) -> Probe | None:
        return self.template.probe(self.variables) if self.template else None

    @property
    def turns(self) -> Turns | None:
        return self.probed.turns if self.probed else None

    @cached_property
    def enders(self) -> list[Token]:
        return reply_enders(self.probed, self.tokenizer) if self.probed else []

    @cached_property
    def reply_openers(self) -> list[int]:
        return reply_openers(self.probed, self.tokenizer) if self.probed else []

    @cached_property
    def usual_start(self) -> Sequence[Token]:
        """The tokens of a short prompt, as it is served."""
        if self.template:
            return self.served([{"role": "user", "content": "Hi"}]).tokens
        return self.tokenizer.tokenize("Hi")

    def token(self, id: int) -> Token:
        """The token with this id, even in a vocabulary whose tokenizer is not supported."""
        try:
            return self.tokenizer.tokens([id])[0]
        except UnsupportedError:
            return Token(
                id, self.vocabulary.texts[id].encode(errors="replace"), self.vocabulary.types[id]
            )

    def evidence(
        self, caption: str, text: str, ids: Collection[int] = (), writes: str = "", after: str = ""
    ) -> Evidence:
        """Evidence that shows `text` as tokens, with `ids` marked, and the line that prints `writes`."""
        for mark, word in READABLE.items():
            text = text.replace(mark, word)
        try:
            tokens = tuple(self.tokenizer.tokenize(text[:400], add_special=False))
        except LLMLabError:
            tokens = ()
        marked = frozenset(index for index, token in enumerate(tokens) if token.id in ids)
        evidence = Evidence(caption, tokens, marked, "" if tokens else text[:400])
        return self.at_line(evidence, self._line_that_writes(writes, after) if writes else None)

    def at_line(self, evidence: Evidence, line: int | None) -> Evidence:
        lines = re.split(r"\r\n|\r|\n", self.source or "")
        if line is None or not 0 < line <= len(lines):
            return evidence
        return replace(evidence, line=line, source=lines[line - 1].strip()[:300])

    def traced(self, messages: Sequence[MessageLike], opens_reply: bool, **more: Any) -> Rendered:
        assert self.template is not None
        chat = self.template.probe().suited(messages)
        variables: dict[str, Any] = {"now": SOME_DAY, **self.variables, **more}
        return self.template.render(chat, opens_reply, **variables)

    def repair_command(self, flags: str = "") -> str:
        """The command that writes a repaired copy, or only its flags if the model differs from its file."""
        file = self.model.file
        flags = f"--fix fixed.gguf {flags}".strip()
        is_as_stored = all(file.stored.get(key) is value for key, value in self.as_stored.items())
        if (
            is_as_stored
            and len(file.stored) == len(self.as_stored)
            and not self.model.chosen_template
        ):
            return f"llmlab doctor {shlex.quote(file.location)} {flags}"
        return (
            f"repair it as it is loaded now, with {flags}" + " or report.repair(path)" * is_python()
        )

    @property
    def as_stored(self) -> Mapping[str, Stored]:
        """The file's metadata, without any overrides."""
        file = self.model.file
        stored = file.parts[0].header.stored if file.parts else file.stored
        return {key: value for key, value in stored.items() if not key.startswith("split.")}

    @property
    def _roles(self) -> dict[str, Any]:
        return {f"{role}_token": self.vocabulary.role_text(role) for role in ("bos", "eos")}

    def _line_that_writes(self, text: str, after: str) -> int | None:
        for count in (2, 3) if self.turns else ():
            rendered = self.traced(PROBE[:count], count == 3)
            if (at := rendered.text.find(text, rendered.text.find(after))) >= 0:
                return next(overlapping(rendered.spans, at, at + 1)).line
        before, found, _ = (self.source or "").partition(text)
        return before.count("\n") + 1 if found else None


def _wanted(template: Template, error: TemplateError, has: Mapping[str, Any]) -> dict[str, Any]:
    """A stand-in for the variable whose absence seems to have caused `error`, if there is one."""
    undefined = re.search(r"'(\w+)' is undefined", str(error))
    if undefined and undefined[1] in template.variables - has.keys() - {"self", "messages", "now"}:
        return {undefined[1]: TOOLS if undefined[1] == "tools" else "unknown"}
    can_help = error.line and "tools" in template.variables - has.keys()
    return {"tools": TOOLS} if can_help else {}
