"""A model: one file, and the stages that are read from it when they are first needed."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from datetime import datetime
from functools import cached_property
from typing import Any

import numpy as np
import psutil

from llmlab.arrays import Floats
from llmlab.checks import check_count, check_memory, check_type, some_of
from llmlab.engine.activations import Activations, record
from llmlab.engine.addition import Addition, addition
from llmlab.engine.bodies import read_body
from llmlab.engine.cache_use import CacheUse
from llmlab.engine.chat_prompt import make_prompt
from llmlab.engine.forecast import Asked, forecast
from llmlab.engine.geometry import Geometry, geometry
from llmlab.engine.kernels import find_kernels
from llmlab.engine.overview import name_of
from llmlab.engine.passes import in_batches
from llmlab.engine.prompt import Chat, Prompt, PromptLike, as_prompt, check_whole
from llmlab.engine.run import Run
from llmlab.errors import InputError, Notes, TemplateError, warn
from llmlab.gguf import GGUFFile
from llmlab.ops.kernels import NUMPY, Kernels
from llmlab.sampling.defaults import model_defaults
from llmlab.sampling.settings import Sampling
from llmlab.templates.messages import Message, as_messages, plain_data
from llmlab.templates.named import TemplateLike, find_template, named
from llmlab.templates.normalising import stands_alone
from llmlab.templates.template import RESERVED, Template
from llmlab.tokenizer.tokenizer import Tokenizer
from llmlab.transformer.decoder import Decoder
from llmlab.transformer.keys import Keys
from llmlab.transformer.sizes import KVSize, kv_size

TEMPLATE_KEY = "tokenizer.chat_template"
_CONVERSATION = {
    "messages",
    "conversations",
    "system",
    "id",
    "model",
}  # what a data set's record may have
_CHOOSE = "To choose a template, use template= or --chat-template."


class _Stages:
    """The slow parts of a model, each built when it is first used. `with_template` shares them."""

    def __init__(self, file: GGUFFile, memory_budget: float, notes: Notes) -> None:
        self._file, self._memory_budget, self._notes = file, memory_budget, notes

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self._file.metadata, self._file.habits, self._notes)

    @cached_property
    def decoder(self) -> Decoder:
        return Decoder(self._file, self._memory_budget)


class Model:
    """What `llmlab.load` gives. It holds no conversation: a `Context` does that."""

    def __init__(
        self,
        file: GGUFFile,
        kernels: str = "auto",
        memory_budget: float | None = None,
    ) -> None:
        self.file = file
        self.kernels_name = kernels
        self.memory_budget = (
            psutil.virtual_memory().total / 4 if memory_budget is None else memory_budget
        )
        self.chosen_template: Template | None = None  # in place of the file's
        self.loaded_with: Mapping[str, Any] = {"source": file.location}  # the arguments of `load`
        self.notes = Notes(file.location)  # what it has been warned of so far
        self._stages = _Stages(file, self.memory_budget, self.notes)

    def __repr__(self) -> str:
        return f"<Model {self.name!r}>"

    def __deepcopy__(self, memo: object) -> "Model":
        return self  # it never changes, and a copy of a record should not copy the weights

    @property
    def name(self) -> str:
        """The file's `general.name`, or else the file's own name."""
        return name_of(self.file)

    @property
    def tokenizer(self) -> Tokenizer:
        """Text to ids and back, as llama.cpp does it."""
        return self._stages.tokenizer

    @property
    def stop_ids(self) -> frozenset[int]:
        """The tokens that llama.cpp treats as the end of generation."""
        return self.tokenizer.stop_ids

    @cached_property
    def sampling(self) -> Sampling:
        """The settings that a request starts from: llama-server's, or those that the file asks for."""
        with self.notes.taking_warnings():
            return model_defaults(self.file.metadata)

    @property
    def trained_length(self) -> int:
        """How many positions the model was trained on."""
        return Keys(self.file.metadata).size("context_length")

    def kv_size(self, n_ctx: int | None = None, cache_type: str = "F16") -> KVSize:
        """The bytes that a KV cache of `n_ctx` positions takes: by default, the trained length."""
        n_ctx = self.trained_length if n_ctx is None else n_ctx
        return kv_size(self.file.metadata, n_ctx, cache_type)

    @property
    def templates(self) -> dict[str, str]:
        """The source of each chat template in the file, by name. The main one is "default"."""
        return {
            key.removeprefix(TEMPLATE_KEY).removeprefix(".") or "default": source
            for key, source in self.file.metadata.items()
            if key.startswith(TEMPLATE_KEY) and isinstance(source, str) and source
        }

    @property
    def template(self) -> Template:
        """The chat template: the one asked for, or else the file's. With none at all, ChatML."""
        return self.chosen_template or self._file_template

    def with_template(self, template: TemplateLike) -> "Model":
        """The same model under another template. The two share their weights."""
        other = copy(self)
        other.chosen_template = find_template(template, self.templates)
        return other

    @property
    def template_problem(self) -> str | None:
        """Why the file's template cannot be read, if it has one that is not even text."""
        if not isinstance(self.file.metadata.get(TEMPLATE_KEY, ""), str):
            return f"{TEMPLATE_KEY} is not text."
        return self.file.habits.template_problem if self.file.habits else None

    @cached_property
    def _file_template(self) -> Template:
        if self.template_problem:
            raise TemplateError(f"The template cannot be read. {self.template_problem} {_CHOOSE}")
        if source := self.templates.get("default") or self.templates.get("tool_use"):
            return self._parsed(source)
        if self.templates:
            raise TemplateError(
                f"The file's only templates are {some_of(list(self.templates))}. {_CHOOSE}"
            )
        self.notes.add(f"The file has no chat template, so ChatML is used. {_CHOOSE}")
        return named("chatml")

    @cached_property
    def _tool_template(self) -> Template:
        source = self.templates.get("tool_use")
        return self._parsed(source) if source else self._file_template

    def _parsed(self, source: str) -> Template:
        try:
            return Template(source.removeprefix("\ufeff"))
        except TemplateError as error:
            message = f"{self.file.location}: {str(error).rstrip('.')}. {_CHOOSE}"
            raise type(error)(message, error.line) from None

    @property
    def decoder(self) -> Decoder:
        """The network itself. The weights are mapped when this is first asked for."""
        return self._stages.decoder

    @property
    def kernels(self) -> Kernels:
        """Those that it generates with."""
        return find_kernels(self.kernels_name)

    @property
    def measuring_kernels(self) -> Kernels:
        """Those for logits and activations, which must not depend on what is installed."""
        return NUMPY if self.kernels_name == "auto" else self.kernels

    @property
    def geometry(self) -> Geometry:
        """Its masks, its RoPE and how its heads share keys. `explore` draws them."""
        return geometry(self.decoder, self.name)

    def prompt(
        self,
        messages: Sequence[Message],
        add_generation_prompt: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        parse_special: bool = False,
        variables: Mapping[str, Any] | None = None,
        **more: Any,
    ) -> Prompt:
        """Put `messages` through the chat template and the tokenizer, as llama-server does.

        But a message that spells a control token stays text, unless `parse_special` is set. Other
        arguments go to `Template.render`, and may come together as `variables`.
        """
        check_type("variables", variables, Mapping | None, "a dict of the template's variables")
        variables = {**(variables or {}), **more}
        if taken := variables.keys() & RESERVED:
            raise InputError(f"variables cannot have {min(taken)!r}.")
        if isinstance(messages, Mapping) and (rest := [*map(str, messages.keys() - _CONVERSATION)]):
            warn(f"Only the messages are read, and not {some_of(sorted(rest))}. Use model.request.")
        now = variables.pop("now", None)
        variables |= {"tools": tools} if tools else {}
        chat = self._chat(messages, add_generation_prompt, variables, parse_special, now)
        return make_prompt(self, chat)

    def request(
        self,
        body: Mapping[str, Any],
        engine: str = "llama.cpp",
        *,
        parse_special: bool = False,
        now: datetime | None = None,
    ) -> Prompt:
        """The prompt that `engine`, "llama.cpp" or "transformers", makes of an OpenAI chat request.

        Its `notes` name each field that changes nothing. `now` fixes the clock.
        """
        opens, variables = read_body(body, engine)
        chat = self._chat(body, opens, variables, parse_special, now)
        made_of: tuple[str, ...] = ("messages", "tools", "chat_template_kwargs", "conversations")
        made_of += ("system",) * ("messages" not in body)  # as in a ShareGPT record
        fields = {
            n: plain_data(v, str(n)) for n, v in body.items() if n not in made_of and v is not None
        }
        return make_prompt(self, replace(chat, engine=engine, fields=fields))

    def _chat(
        self,
        messages: Any,
        opens: bool,
        variables: dict[str, Any],
        parse_special: bool,
        now: datetime | None,
    ) -> Chat:
        check_type("now", now, datetime | None, "a datetime")
        has_tools = variables.get("tools") and not self.chosen_template
        template = self._tool_template if has_tools else self.template
        given = {name: plain_data(value, name) for name, value in variables.items()}
        return Chat(
            as_messages(messages), opens, given, template, parse_special, now or datetime.now()
        )

    def forecast(
        self, first: Asked | Run, second: Asked, reply: str | Iterable[int] | None = None
    ) -> CacheUse:
        """What `second` would get from a cache that had just answered `first`. No weights are read.

        Each is a prompt or a list of messages, and `first` may be a run. `reply` is what the model
        wrote in between: by default, the reply that `second` quotes, if it quotes one.
        """
        return forecast(self, first, second, reply)

    def addition(self, messages: Sequence[Message], message: Message, **options: Any) -> Addition:
        """What adding `message` appends to the prompt of `messages`, and any rewriting that it causes.

        Unless the message is the assistant's, its turn is opened after it. `options` go to `prompt`.
        """
        options.setdefault("now", datetime.now())  # or a tick of the clock could pass for a rewrite
        *earlier, new = as_messages([*as_messages(messages), message])
        opens = options.pop("add_generation_prompt", new["role"].lower() != "assistant")
        after = self.prompt([*earlier, new], opens, **options)
        assert after.chat is not None
        if not stands_alone(earlier, after.chat.template):
            return addition(Prompt("", (), model=self), after)
        return addition(self.prompt(earlier, False, **options), after)

    def logits(self, ids: Iterable[int]) -> Floats:
        """float32 [len(ids), vocabulary]. Row i scores each token as the one after `ids[i]`."""
        ids = self.tokenizer.check_ids(ids)
        self._check_length("ids", len(ids))
        shape = (len(ids), self.decoder.config.vocabulary_size)
        check_memory("These logits", 4 * shape[0] * shape[1], "Use fewer ids.")
        logits, filled = np.empty(shape, np.float32), 0
        for rows in in_batches(self, ids):
            logits[filled : filled + len(rows)] = rows
            filled += len(rows)
        return logits

    def activations(
        self,
        prompt: PromptLike,
        layers: int | Iterable[int] | None = None,
        kinds: str | Iterable[str] | None = None,
        n_ctx: int | None = None,
    ) -> Activations:
        """Run `prompt`, and keep what is computed in `layers`: by default, in all of them.

        `kinds` chooses among "residual", "q", "k", "v", "attention" and "experts". Give a run's
        `n_ctx` to match it on a model whose RoPE depends on that, as Phi-3's does.
        """
        prompt = as_prompt(self, prompt)
        check_whole("prompt", prompt.dropped)
        self._check_length("prompt", len(prompt.tokens))
        if n_ctx is not None:
            check_count("n_ctx", n_ctx, low=len(prompt.tokens))
        return record(self, prompt, layers, kinds, n_ctx)

    def _check_length(self, name: str, length: int) -> None:
        self.decoder  # noqa: B018 (a file that cannot run should say so first)
        if not 0 < length <= self.trained_length:
            raise InputError(
                f"{name} has {length:,} tokens, and this model takes 1 to {self.trained_length:,}."
            )
