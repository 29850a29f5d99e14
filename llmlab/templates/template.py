"""Rendering messages through a template, as transformers does."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import copy
from datetime import datetime
from functools import cached_property
from itertools import accumulate
from typing import Any

from llmlab.checks import check_names, check_text, check_type
from llmlab.errors import InputError, NotJinjaError, TemplateError, warn
from llmlab.templates import supervisor
from llmlab.templates.continuing import cut_at_marker, with_marker
from llmlab.templates.environment import DIALECTS, LLAMA_CPP, TRANSFORMERS
from llmlab.templates.messages import Message, as_messages, plain_data
from llmlab.templates.rendered import Rendered, Span

MAX_SOURCE_BYTES = 2**20
# Names that no variable may have, since they are arguments of `render` or of `Model.prompt`.
RESERVED = frozenset({"self", "messages", "add_generation_prompt", "parse_special"})
_GO_TEMPLATE = re.compile(r"\{\{-?\s*(\.[A-Z]|end\s*-?\}\}|(if|range|with) [^}]*[.$])")


class Template:
    """A chat template, from its Jinja source."""

    def __init__(self, source: str) -> None:
        check_text("The template", source)
        if (size := len(source.encode())) > MAX_SOURCE_BYTES:
            raise TemplateError(
                f"The template is {size:,} bytes, and the limit is {MAX_SOURCE_BYTES:,}."
            )
        self.source, self.dialect = source, TRANSFORMERS
        try:
            names, switches = supervisor.run("check", source)
        except TemplateError:
            if _GO_TEMPLATE.search(source):
                raise NotJinjaError(
                    "This is a Go template, as in an Ollama Modelfile, and not Jinja. Name a format "
                    "such as chatml or llama3, or use the model's tokenizer_config.json."
                ) from None
            raise
        self.variables = frozenset(names)  # the names that it reads
        self.switches = frozenset(switches)  # those that it takes as true or false

    def __repr__(self) -> str:
        return f"<Template of {len(self.source):,} characters>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Template) and (other.source, other.dialect) == (
            self.source,
            self.dialect,
        )

    def __hash__(self) -> int:
        return hash(self.source)

    def in_dialect(self, dialect: str) -> "Template":
        """The same source, as the Jinja of "transformers" or of "llama.cpp" runs it."""
        check_names("engine", [dialect], DIALECTS)
        other = copy(self)
        other.dialect = dialect
        return other

    @cached_property
    def family(self) -> str | None:
        """The named format whose turns it renders, if there is one."""
        from llmlab.templates.families import detect_family  # which renders other templates

        return detect_family(self)

    def render(
        self,
        messages: Sequence[Message],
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
        listed = as_messages(messages)
        if continue_final_message:
            listed, open_text = with_marker(listed, continue_final_message)
            add_generation_prompt = False
        inputs = self._inputs(listed, add_generation_prompt, tools, variables)
        arguments = (self.source, self.dialect, inputs, now or datetime.now())
        text = supervisor.run("render", *arguments)
        rendered = Rendered(text, _trace(text, arguments))
        return cut_at_marker(rendered, open_text) if continue_final_message else rendered

    def probe(
        self, messages: Sequence[Message], add_generation_prompt: bool = False, **variables: Any
    ) -> str | None:
        """The text alone, or None if the template refuses. For finding out what a template does."""
        inputs = self._inputs(
            as_messages(messages), add_generation_prompt, variables.pop("tools", None), variables
        )
        with suppress(TemplateError):
            return str(
                supervisor.run(
                    "render", self.source, self.dialect, inputs, datetime(2000, 1, 1), seconds=2
                )
            )
        return None

    def _inputs(
        self,
        messages: list[dict[str, Any]],
        opens_reply: bool,
        tools: Any,
        variables: Mapping[str, Any],
    ) -> dict[str, Any]:
        if tools is not None and not (
            isinstance(tools, list | tuple) and all(isinstance(t, Mapping) for t in tools)
        ):
            raise InputError("tools must be a list of JSON schemas, as in OpenAI's API.")
        usual = {
            "tools": tools and list(tools),
            "documents": None,
            "add_generation_prompt": opens_reply,
        }
        if self.dialect == LLAMA_CPP:  # which leaves undefined what it has no use for
            usual = {name: value for name, value in usual.items() if value}
        inputs = {name: plain_data(value, name) for name, value in {**usual, **variables}.items()}
        return inputs | {"messages": messages}


def _trace(text: str, arguments: tuple[Any, ...]) -> tuple[Span, ...]:
    """The plain render is the truth. If tracing gives other text, nothing is known of its origins."""
    with suppress(TemplateError):
        again, runs, losses = supervisor.run("trace", *arguments)
        if again == text:
            for loss in losses:
                warn(loss)
            ends = accumulate(length for length, _ in runs)
            return tuple(
                Span(end - n, end, *origin) for (n, origin), end in zip(runs, ends, strict=True)
            )
    return (Span(0, len(text), line=None, computed=True),) if text else ()
