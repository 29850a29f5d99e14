"""`Header`: a model's name, tokenizer, templates and prompts, all from its GGUF header."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from datetime import datetime
from functools import cache, cached_property
from typing import Any, Self

from llmlab.checks import check_text, check_type, some_of
from llmlab.errors import InputError, Notes, TemplateError, taking_notes, warn
from llmlab.gguf import GGUFFile
from llmlab.gguf.file import Adapter
from llmlab.images.tiling import ImageId, Tiling
from llmlab.modelfile import Modelfile
from llmlab.models.hyperparameters import Hyperparameters
from llmlab.models.overview import model_name
from llmlab.models.vision import tiling_of
from llmlab.parsing.declared import RESPONSE_TEMPLATE_KEY
from llmlab.prompts import ollama
from llmlab.prompts.apis import OLLAMAS, as_chat_request, route_of
from llmlab.prompts.body import read_body
from llmlab.prompts.chat import make_prompt
from llmlab.prompts.images import with_files_read
from llmlab.prompts.normalising import stands_alone
from llmlab.prompts.ollama import Setup
from llmlab.prompts.prompt import Addition, Chat, Prompt, PromptLike, addition, check_whole
from llmlab.sampling.chain import Sampling
from llmlab.templates.environment import LLAMA_CPP, OLLAMA, TRANSFORMERS
from llmlab.templates.loading import TemplateLike, find_template
from llmlab.templates.messages import MessageLike, as_messages, plain_data
from llmlab.templates.template import Template, check_variables, named
from llmlab.tokenizer.tokenizer import Tokenizer

TEMPLATE_KEY = "tokenizer.chat_template"
_CONVERSATION = {"messages", "conversations", "system", "id", "model"}  # in a data set's record
_CHOOSE = "To choose a template, use template= or --chat-template."


class Header:
    """The half of a `Model` that needs no weights. Each part is built when it is first used."""

    def __init__(self, file: GGUFFile) -> None:
        self.file = file
        self.chosen_template: Template | None = None  # in place of the file's
        self.parts: tuple[str, ...] = ()  # the user's functions that it runs, in words
        self._weight_changes: tuple[str, ...] = ()
        self.modelfile = file.modelfile  # what Ollama adds, if the model is Ollama's
        self.notes = notes = Notes(file.location)  # the warnings about it so far
        # A cached function, so that the copies that `with_template` makes share one tokenizer.
        self._tokenizer = cache(lambda: Tokenizer(file.metadata, file.habits, notes))

    def __repr__(self) -> str:
        return f"<Model {self.name!r}>"

    def __deepcopy__(self, memo: object) -> Self:
        return self  # it never changes, and a copy of a record should not copy the weights

    @property
    def name(self) -> str:
        """The file's `general.name`, or else the file's own name."""
        return model_name(self.file)

    @property
    def tokenizer(self) -> Tokenizer:
        """Text to ids and back, as llama.cpp does it."""
        return self._tokenizer()

    @property
    def adapters(self) -> tuple[Adapter, ...]:
        """Its LoRA adapters. Each has a `file` and a `scale`."""
        return self.file.adapters

    @property
    def tiling(self) -> Tiling | None:
        """How its projector lays an image out. None if it has none."""
        return tiling_of(self.file.projector) if self.file.projector else None

    @property
    def lora_scales(self) -> tuple[float, ...]:
        """The scale of each adapter."""
        return tuple(adapter.scale for adapter in self.adapters)

    @property
    def changes(self) -> tuple[str, ...]:
        """What it computes with, beside its file's own weights. A run keeps this."""
        adapters = (f"the adapter {adapter}" for adapter in self.adapters if adapter.scale)
        vectors = (f"the control vector {vector}" for vector in self.file.control_vectors)
        return (*self._weight_changes, *adapters, *vectors, *self.parts)

    @property
    def stop_ids(self) -> frozenset[int]:
        """The tokens that llama.cpp treats as the end of generation."""
        return self.tokenizer.stop_ids

    @property
    def engine(self) -> str:
        """The engine that it was made for: "ollama" if it has a Modelfile, or else "llama.cpp"."""
        is_go = self.chosen_template and self.chosen_template.dialect == OLLAMA
        return OLLAMA if self.modelfile or is_go else LLAMA_CPP

    def under(self, engine: str) -> Self:
        """The model as `engine` has it. Only Ollama has a Modelfile, if only the line FROM."""
        if (engine == OLLAMA) == bool(self.modelfile):
            return self
        other = copy(self)
        other.modelfile = None if self.modelfile else Modelfile(self.file.location)
        return other

    @property
    def as_created(self) -> tuple[Modelfile, str]:
        """Its Modelfile with what `ollama create` adds, and any doubt about the template in it."""
        return ollama.as_created(
            self.modelfile or Modelfile(self.file.location), self.file.metadata
        )

    @property
    def sampling(self) -> Sampling:
        """The default sampler settings: the engine's, overridden by any in the file or the Modelfile."""
        with self.notes.taking_warnings():
            return ollama.sampling_for(self.modelfile) if self.modelfile else self._file_sampling

    @cached_property
    def _file_sampling(self) -> Sampling:
        return Sampling.from_metadata(self.file.metadata)

    @property
    def trained_length(self) -> int:
        """How many positions the model was trained on."""
        return Hyperparameters(self.file.metadata).size("context_length")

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
        """The chat template: the one asked for, or else Ollama's or the file's. With none, ChatML."""
        return self.chosen_template or self._ollamas_template or self._file_template

    def template_for(self, tools: object) -> Template:
        """The template for a chat with these tools. A file may have one of its own for that."""
        has_tools = tools and not (self.chosen_template or self._ollamas_template)
        return self._tool_template if has_tools else self.template

    @property
    def _ollamas_template(self) -> Template | None:
        source = self.as_created[0].template if self.modelfile else ""
        return ollama.go_template(source) if source else None

    def with_template(self, template: TemplateLike) -> Self:
        """The same model under another template. The two share their weights."""
        other = copy(self)
        other.chosen_template = find_template(template, self.templates)
        return other

    @property
    def template_problem(self) -> str | None:
        """Why the file's template cannot be read, or None if it can."""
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
            return Template(source.removeprefix("\ufeff")).in_dialect(TRANSFORMERS)
        except TemplateError as error:
            message = f"{self.file.location}: {str(error).rstrip('.')}. {_CHOOSE}"
            raise type(error)(message, error.line) from None

    def prompt(
        self,
        messages: Sequence[MessageLike],
        add_generation_prompt: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        *,
        parse_special: bool = False,
        variables: Mapping[str, Any] | None = None,
        **more: Any,
    ) -> Prompt:
        """Put `messages` through the chat template and the tokenizer, as llama-server does.

        Unlike there, a control token spelled in a message stays text, unless `parse_special` is set.
        Other arguments go to `Template.render`, and may also be given as the dict `variables`.
        """
        for given in (variables, more):
            check_variables("variables", given)
        variables = {**(variables or {}), **more}
        if isinstance(messages, Mapping) and (rest := [*map(str, messages.keys() - _CONVERSATION)]):
            warn(f"Only the messages are read, and not {some_of(sorted(rest))}. Use model.request.")
        now = variables.pop("now", None)
        variables |= {"tools": tools} if tools else {}
        messages = with_files_read(as_messages(messages))
        chat = self._chat(messages, add_generation_prompt, variables, parse_special, now)
        return self.prompt_of_chat(chat)

    def request(
        self,
        body: Mapping[str, Any],
        engine: str | None = None,
        *,
        route: str | None = None,
        parse_special: bool = False,
        now: datetime | None = None,
    ) -> Prompt:
        """The prompt that `engine`, "llama.cpp", "ollama" or "transformers", makes of a chat request.

        The default is the model's own `engine`. `route` names the request's API, such as "/api/chat",
        where the body does not show it. `notes` name each field that changes nothing. `now` fixes the clock.
        """
        with taking_notes() as notes:
            chat = self.chat_of(body, engine or self.engine, route, parse_special, now)
        prompt = self.prompt_of_chat(chat)
        return replace(prompt, notes=(*notes, *prompt.notes))

    def chat_of(
        self,
        body: Mapping[str, Any],
        engine: str,
        route: str | None = None,
        parse_special: bool = False,
        now: datetime | None = None,
    ) -> Chat:
        """A request, checked and ready to render."""
        check_type("A request", body, Mapping, 'a dict, such as {"messages": [...]}')
        route = route or route_of(body, engine == OLLAMA)
        body = as_chat_request(body, route)
        opens, variables = read_body(body, engine)
        made_of = {"messages", "tools", "conversations", *["system"] * ("messages" not in body)}
        if engine == OLLAMA:
            chat = self.under(engine)._ollamas_chat(body, route, parse_special, now)
        else:
            chat = self.under(engine)._chat(body, opens, variables, parse_special, now)
            made_of.add("chat_template_kwargs")
        fields = {
            n: plain_data(v, str(n)) for n, v in body.items() if n not in made_of and v is not None
        }
        return replace(chat, engine=engine, fields=fields, route=route)

    def _ollamas_chat(
        self, body: Mapping[str, Any], route: str, parse_special: bool, now: datetime | None
    ) -> Chat:
        template, (modelfile, _) = self.template, self.as_created
        can_think = template.can_think or self._architecture in ("gptoss", "gpt-oss")
        can_think |= template.dialect != OLLAMA and "enable_thinking" in template.variables
        variables = ollama.variables_for(body, template, can_think)
        chat = self._chat(body, True, variables, parse_special, now)
        options = body.get("options", {}) if route in OLLAMAS else {"stop": body.get("stop")}
        check_type("options", options, Mapping, "an object")
        cuts = route not in OLLAMAS or body.get("truncate", True)
        return replace(chat, ollama=self._setup(ollama.setup_for(modelfile, options), cuts))

    def _setup(self, setup: Setup, cuts: bool) -> Setup:
        length = self.file.metadata.get(f"{self._architecture}.context_length")
        return replace(
            setup,
            num_ctx=setup.num_ctx if cuts else None,
            trained_length=length if isinstance(length, int) else None,
            strips_thoughts=self._architecture == "qwen3",
            doubt="" if self.chosen_template else self.as_created[1],
        )

    @property
    def _architecture(self) -> str:
        return str(self.file.metadata.get("general.architecture"))

    def prompt_of_chat(self, chat: Chat) -> Prompt:
        """The prompt for input that is checked already, such as another prompt's `chat`."""
        return replace(make_prompt(self.tokenizer, chat), model=self)

    def _chat(
        self,
        messages: Any,
        opens: bool,
        variables: dict[str, Any],
        parse_special: bool,
        now: datetime | None,
    ) -> Chat:
        check_type("now", now, datetime | None, "a datetime")
        template = self.template_for(variables.get("tools"))
        given = {name: plain_data(value, name) for name, value in variables.items()}
        declared = None if self.chosen_template else self.file.metadata.get(RESPONSE_TEMPLATE_KEY)
        vocabulary = self.tokenizer.vocabulary
        setup = ollama.setup_for(self.as_created[0], {}) if self.modelfile else None
        return Chat(
            as_messages(messages),
            bool(opens),
            given,
            template,
            bool(parse_special),
            now or datetime.now(),
            response_template=declared if isinstance(declared, str) else None,
            roles={f"{role}_token": vocabulary.role_text(role) for role in ("bos", "eos")},
            ollama=self._setup(setup, cuts=False) if setup else None,
            tiling=self.tiling,
        )

    def addition(
        self, messages: Sequence[MessageLike], message: MessageLike, **options: Any
    ) -> Addition:
        """What adding `message` appends to the prompt of `messages`, and any rewriting that it causes.

        A generation prompt follows, unless the message is the assistant's. `options` go to `prompt`.
        """
        options.setdefault("now", datetime.now())  # or a tick of the clock could pass for a rewrite
        *earlier, new = as_messages([*as_messages(messages), message])
        opens = options.pop("add_generation_prompt", not new.is_reply)
        after = self.prompt([*earlier, new], opens, **options)
        assert after.chat is not None
        if not stands_alone(earlier, after.chat.template):
            return addition(Prompt("", (), model=self), after)
        return addition(self.prompt(earlier, False, **options), after)


def as_prompt(model: Header, given: PromptLike) -> Prompt:
    """Text, ids or a `Prompt`, as a prompt in this model's vocabulary."""
    prompt = _tokenized(model, given)
    if not prompt.tokens:
        check_whole("prompt", prompt.dropped)
        raise InputError("prompt is empty. The model needs at least one token to go on from.")
    warn_of_bare_placeholders(model, prompt.ids if model.file.projector else ())
    return prompt


def warn_of_bare_placeholders(model: Header, ids: Sequence[int]) -> None:
    placeholder = model.tiling and model.tokenizer.vocabulary.ids.get(model.tiling.token)
    if placeholder is not None and any(
        id == placeholder and not isinstance(id, ImageId) for id in ids
    ):
        warn(
            "The prompt has an image's placeholder with no picture behind it. Give the "
            "messages, or their Prompt."
        )


def _tokenized(model: Header, prompt: PromptLike) -> Prompt:
    tokenizer = model.tokenizer
    if isinstance(prompt, Prompt):
        if prompt.model is not model:
            fits = all(0 <= id < len(tokenizer) for id in prompt.ids)
            same = tokenizer.tokens(prompt.ids) if fits else []
            if [token.piece for token in same] != [token.piece for token in prompt.tokens]:
                raise InputError(
                    "prompt was made with another vocabulary. Use this model's prompt()."
                )
        return replace(prompt, model=model)
    if isinstance(prompt, str):
        check_text("prompt", prompt)
        dropped: list[str] = []
        tokens = tokenizer.tokenize(prompt, on_drop=dropped.append)
        return Prompt(prompt, tuple(tokens), model=model, dropped="".join(dropped))
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], Mapping):
        raise InputError("prompt is a list of messages. Pass model.prompt(messages) instead.")
    ids = tokenizer.check_ids(prompt, "prompt")
    # As in any other prompt, the text leaves out a BOS that the tokenizer would add.
    added = ids[:1] == tokenizer.added_bos
    text = tokenizer.decode(ids[1:] if added else ids, special=True)
    return Prompt(text, tuple(tokenizer.tokens(ids)), model=model)
