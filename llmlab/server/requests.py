"""From a request's fields to prompts and settings, with the server's defaults for what it leaves out."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from llmlab.checks import check_names, check_text
from llmlab.constraints.constraint import requested_schema
from llmlab.context import Context
from llmlab.engine.sequence import Sequence
from llmlab.errors import InputError, LongPromptError, ServerError, warn
from llmlab.parsing.parser import REASONING_FORMATS
from llmlab.prompts.apis import CHAT
from llmlab.prompts.body import OF_THE_PROMPT
from llmlab.prompts.header import as_prompt
from llmlab.prompts.prompt import Prompt, PromptLike, as_llama_cpp_reads
from llmlab.sampling.settings import RANDOM_SEED, SETTINGS
from llmlab.server.fields import Chat, Completion, Generation, Scale
from llmlab.stopping import stop_strings
from llmlab.templates.messages import as_messages
from llmlab.tokenizer.tokenizer import Tokenizer

SURELY_QUICK = 2**20  # characters; a prompt up to this long is tokenized without a check


class ServerContext(Context):
    """A context that picks slots, and drops characters that the vocabulary lacks, as llama-server does."""

    as_llama_server = True


@dataclass(frozen=True)
class RequestReader:
    """Turns a request's fields into sequences for one context."""

    context: Context
    defaults: dict[str, Any]  # settings, for a request that does not give its own
    variables: Mapping[str, Any]  # for the template
    parse_special: bool
    can_modify_system_prompt: bool
    reasoning_format: str

    def sequences(self, fields: Chat | Completion) -> list[Sequence]:
        """The request's sequences: `n` for each of its prompts."""
        if fields.system_prompt is not None and not self.can_modify_system_prompt:
            self._check_unchanged(fields.system_prompt)
        if isinstance(fields, Chat):
            fields.reasoning_format = fields.reasoning_format or self.reasoning_format
            check_names("reasoning_format", [fields.reasoning_format], REASONING_FORMATS)
        settings = self._settings(fields)
        copies = [_settings_for_copy(settings, number) for number in range(fields.copies)]
        prompts = [self.chat_prompt(fields)] if isinstance(fields, Chat) else self._prompts(fields)
        read = [as_llama_cpp_reads(as_prompt(self.context.model, prompt)) for prompt in prompts]
        asked = [(prompt, own) for prompt in read for own in copies]
        try:
            with as_system_prompt():
                return self.context.sequences(asked, fields.system_prompt)
        except LongPromptError as error:
            name = "messages" if isinstance(fields, Chat) else "prompt"
            raise LongPromptError(f"{name}: {error}", error.tokens) from None

    def chat_prompt(self, fields: Chat) -> Prompt:
        if fields.top_logprobs and not fields.logprobs:
            raise InputError("top_logprobs needs logprobs to be true.")
        self._check_length("messages", [fields.messages, fields.tools])
        body = {name: getattr(fields, name) for name in OF_THE_PROMPT}
        body["chat_template_kwargs"] = {**self.variables, **fields.chat_template_kwargs}
        if (
            self.context.model.modelfile
        ):  # Ollama has another name for what our replies call a thought
            body["messages"] = [
                {"reasoning": m.get("reasoning_content"), **m} for m in as_messages(fields.messages)
            ]
        return self.context.model.request(body, route=CHAT, parse_special=self.parse_special)

    def _prompts(self, fields: Completion) -> list[PromptLike]:
        prompts: list[PromptLike] = []
        for given in each_prompt(fields.prompt):
            self._check_length("prompt", given)
            tokenizer = self.context.model.tokenizer
            prompts.append(given if isinstance(given, str) else ids_of(tokenizer, "prompt", given))
        return prompts

    def _settings(self, fields: Generation) -> dict[str, Any]:
        own = {name: v for name, v in (fields.model_extra or {}).items() if name in SETTINGS}
        own |= {name: off for name, off in (("seed", None), ("top_k", 0)) if own.get(name) == -1}
        for name in ("top_p", "min_p"):
            if type(own.get(name)) in (int, float) and 1 < own[name] < math.inf:
                warn(f"{name} is above 1, so 1 is used.")
                own[name] = 1
        if not isinstance(fields.stop, str | list | None):
            raise InputError("stop must be text, or a list of texts.")
        given: dict[str, Any] = {
            "stop": stop_strings(fields.stop) or None,  # with none of its own, it has the server's
            "max_tokens": None if fields.limit < 0 else fields.limit,
            "cache_prompt": fields.cache_prompt,
            "id_slot": None if fields.id_slot < 0 else fields.id_slot % len(self.context.slots),
        }
        given |= {"lora": self.scales(fields.lora)} if fields.lora else {}
        if self.defaults.get("context_shift"):
            given |= {"n_keep": fields.n_keep, "n_discard": fields.n_discard}
        elif fields.n_keep or fields.n_discard:
            warn("n_keep and n_discard have no effect, since the server has no --context-shift.")
        own |= {name: value for name, value in given.items() if value is not None}
        return {**self.defaults, **own, **self._constraint(fields)}

    def scales(self, listed: list[Scale]) -> tuple[float, ...]:
        """A scale for each adapter. As in llama-server, one that is not listed is turned off."""
        model, given = self.context.model, {each.id: each.scale for each in listed}
        if unknown := given.keys() - range(len(model.adapters)):
            raise InputError(
                f"lora: there is no adapter {min(unknown)}. GET /lora-adapters lists them."
            )
        scales = [given.get(id, 0.0) for id in range(len(model.adapters))]
        return model.with_lora_scales(scales).lora_scales

    def _constraint(self, fields: Generation) -> dict[str, Any]:
        """The settings that constrain the reply. A request's own replace the server's grammar."""
        own = {"json_schema": requested_schema(vars(fields)), "grammar": fields.grammar or None}
        given: dict[str, Any] = {"reasoning_budget": None}  # a raw prompt has no thought
        if isinstance(fields, Chat):
            names = ("tool_choice", "parallel_tool_calls", "reasoning_budget")
            given = {name: value for name in names if (value := getattr(fields, name)) is not None}
            # With no tools, text that looks like a call is an answer.
            if not fields.tools and fields.tool_choice in (None, "auto"):
                given["tool_choice"] = "none"
        is_forced = given.get("tool_choice", "auto") not in ("auto", "none")
        has_own = is_forced or any(value is not None for value in own.values())
        return given | own if has_own else given

    def _check_unchanged(self, system_prompt: str) -> None:
        if system_prompt != (self.context.shared_prefix or ""):
            raise ServerError(
                "system_prompt is locked. Send a system message, or start the server with "
                "--can-modify-system-prompt.",
                403,
            )

    def _check_length(self, name: str, given: object) -> None:
        """Refuse a prompt that cannot possibly fit, before spending time on tokenizing megabytes."""
        n_ctx, size = self.context.n_ctx, _characters(given)
        if size > SURELY_QUICK and (tokens := size // self._longest_token) >= n_ctx:
            raise LongPromptError(
                f"{name} has {size:,} characters, which is at least {tokens:,} tokens, and the "
                f"context holds {n_ctx:,}. Shorten it.",
                tokens,
            )

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.context.model.tokenizer.vocabulary.texts))


@contextmanager
def as_system_prompt() -> Iterator[None]:
    """Make errors say system_prompt, which is the server's name for a context's shared_prefix."""
    try:
        yield
    except InputError as error:
        error.args = (str(error).replace("shared_prefix", "system_prompt"),)
        raise


def count_replies(fields: Chat | Completion) -> int:
    return fields.copies * (1 if isinstance(fields, Chat) else len(each_prompt(fields.prompt)))


def each_prompt(given: object) -> list[Any]:
    """The prompts in a `prompt` field. A list is several prompts, unless it directly holds an id."""
    is_several = isinstance(given, list) and given and int not in map(type, given)
    return given if isinstance(given, list) and is_several else [given]


def ids_of(
    tokenizer: Tokenizer,
    name: str,
    given: object,
    add_special: bool = True,
    parse_special: bool = True,
) -> list[int]:
    """The token ids for text, ids or a mix. Only text at the very start gets a BOS."""
    ids = []
    for place, part in enumerate(given if isinstance(given, list) else [given]):
        if isinstance(part, str):
            check_text(name, part)
            ids += tokenizer.encode(part, add_special and not place, parse_special)
        elif isinstance(given, list) and isinstance(part, int):
            ids.append(part)
        else:
            raise InputError(f"{name} must be text, or a list of token ids and texts.")
    return tokenizer.check_ids(ids, name)


def _settings_for_copy(settings: Mapping[str, Any], number: int) -> Mapping[str, Any]:
    """The settings for reply `number` of `n`. Each gets its own seed, or all would be the same."""
    seed = settings.get("seed")
    has_seed = type(seed) is int and 0 <= seed < RANDOM_SEED
    return {**settings, "seed": settings["seed"] + number} if has_seed else settings


def _characters(given: object) -> int:
    """Count the characters in a JSON value's strings. Anything else, such as an id, counts as one."""
    total, left = 0, [given]
    while left:
        match item := left.pop():
            case list() | dict():
                left += item.values() if isinstance(item, dict) else item
            case _:
                total += len(item) if isinstance(item, str) else 1
    return total
