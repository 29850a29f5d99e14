"""A model: one file, and the stages that are read from it when they are first needed."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from functools import cached_property
from typing import Any

import numpy as np
import psutil

from llmlab.arrays import Floats
from llmlab.checks import as_bytes, check_count, check_memory, check_names, check_type, optional
from llmlab.engine.activations import Activations, record
from llmlab.engine.geometry import Geometry, geometry
from llmlab.engine.overview import name_of
from llmlab.engine.passes import in_batches
from llmlab.engine.prompt import Chat, Prompt, PromptLike, as_prompt
from llmlab.errors import InputError, LLMLabWarning, TemplateError
from llmlab.files import PathLike
from llmlab.gguf import GGUFFile
from llmlab.ops.kernels import NUMPY, Kernels
from llmlab.sources.locate import open_source
from llmlab.templates.messages import Message, checked_messages
from llmlab.templates.named import find_template
from llmlab.templates.template import Template
from llmlab.tokenizer.tokenizer import Tokenizer
from llmlab.transformer.decoder import Decoder
from llmlab.transformer.keys import Keys
from llmlab.transformer.sizes import KVSize, kv_size

KERNELS = {"auto": NUMPY, "numpy": NUMPY}


def load(
    source: PathLike | None = None,
    *,
    template: Template | str | None = None,
    overrides: Mapping[str, Any] | None = None,
    kernels: str = "auto",
    memory_budget: float | str | None = None,
) -> "Model":
    """Open a model. Only its header is read.

    `source` is a GGUF file, a Hugging Face folder, `hf:org/repo[:Q4_K_M]`, a URL or
    `ollama:name[:tag]`. With none, it is the default model.

    `template` replaces the file's chat template, and `overrides` its metadata, for this load only.
    `memory_budget` bounds the decoded copies of weights that are kept, in bytes or as "4 GiB". The
    default is a quarter of the machine's memory.
    """
    check_names("choice of kernels", [kernels], KERNELS)
    check_type("overrides", overrides, Mapping | None, "a dict of metadata keys and values")
    chosen = None if template is None else find_template(template)
    budget = None if memory_budget is None else as_bytes("memory_budget", memory_budget)
    if budget is not None and 0 < budget < 2**20:
        raise InputError(
            f'memory_budget is {budget:g} bytes. Give a unit, as in "4 GiB", or 0 for none.'
        )
    file = open_source(source)
    return Model(file.with_metadata(overrides or {}), chosen, KERNELS[kernels], budget)


class Model:
    """What `llmlab.load` gives. It holds no conversation: a `Context` does that."""

    def __init__(
        self,
        file: GGUFFile,
        template: Template | None = None,
        kernels: Kernels = NUMPY,
        memory_budget: float | None = None,
    ) -> None:
        self.file = file
        self.kernels = kernels
        self.memory_budget = (
            psutil.virtual_memory().total / 4 if memory_budget is None else memory_budget
        )
        self._chosen_template = template

    def __repr__(self) -> str:
        return f"<Model {self.name!r}>"

    def __deepcopy__(self, memo: object) -> "Model":
        return self  # it never changes, and a copy of a record should not copy the weights

    @property
    def name(self) -> str:
        return name_of(self.file)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.file.metadata)

    @property
    def stop_ids(self) -> frozenset[int]:
        """The tokens that llama.cpp treats as the end of generation."""
        return self.tokenizer.vocabulary.stop_ids

    @property
    def trained_length(self) -> int:
        """How many positions the model was trained on."""
        return Keys(self.file.metadata).size("context_length")

    def kv_size(self, n_ctx: int | None = None, type: str = "F16") -> KVSize:
        """The bytes that a KV cache of `n_ctx` positions takes: by default, the trained length."""
        return kv_size(self.file.metadata, self.trained_length if n_ctx is None else n_ctx, type)

    @cached_property
    def template(self) -> Template:
        """The chat template: the one asked for, or else the file's, or else ChatML."""
        if self._chosen_template is not None:
            return self._chosen_template
        problem = "The file has no chat template."
        if source := optional(self.file.metadata, "tokenizer.chat_template", ""):
            try:
                return Template(source)
            except TemplateError as error:
                problem = str(error)
        advice = "ChatML is used instead, which may not suit this model. Choose with template=."
        warnings.warn(f"{problem} {advice}", LLMLabWarning, stacklevel=3)
        return find_template("chatml")

    @cached_property
    def decoder(self) -> Decoder:
        return Decoder(self.file, self.memory_budget)

    @property
    def geometry(self) -> Geometry:
        """Its masks, its RoPE and how its heads share keys. `explore` draws them."""
        return geometry(self.decoder)

    def prompt(
        self,
        messages: Sequence[Message],
        add_generation_prompt: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        **variables: Any,
    ) -> Prompt:
        """Put `messages` through the chat template and the tokenizer."""
        vocabulary = self.tokenizer.vocabulary
        bos, eos = vocabulary.role_text("bos"), vocabulary.role_text("eos")
        given = deepcopy(variables | ({"tools": tools} if tools else {}))
        if ignored := sorted(given.keys() - self.template.variables):
            read = ", ".join(sorted(self.template.variables))
            message = f"The template ignores {', '.join(ignored)}. It reads: {read}."
            warnings.warn(message, LLMLabWarning, stacklevel=2)
        chat = Chat(checked_messages(messages), add_generation_prompt, given)
        variables = {"bos_token": bos, "eos_token": eos, **given}
        text = self.template.render(chat.messages, add_generation_prompt, **variables).text
        # Where the tokenizer adds these itself, the template's would be a second one.
        text = text.removeprefix(bos) if vocabulary.add_bos else text
        text = text.removesuffix(eos) if vocabulary.add_eos else text
        return Prompt(text, tuple(self.tokenizer.tokenize(text)), chat, self)

    def logits(self, ids: Iterable[int]) -> Floats:
        """float32 [len(ids), vocabulary]. Row i scores each token as the one after `ids[i]`."""
        ids = self.tokenizer.check_ids(ids)
        self._check_length("ids", len(ids))
        shape = (len(ids), self.decoder.config.vocabulary_size)
        check_memory("These logits", 4 * shape[0] * shape[1], "Use fewer ids.")
        logits, filled = np.empty(shape, np.float32), 0
        for rows in in_batches(self.decoder, ids):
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
