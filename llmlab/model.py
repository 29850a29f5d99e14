"""`Model`, the first of the two objects that a user holds, and `load`, which opens one."""

import math
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from copy import copy
from dataclasses import replace
from functools import cache, lru_cache, reduce
from pathlib import Path
from typing import Any, Self

import numpy as np
import psutil

from llmlab.arrays import Floats
from llmlab.cache.memory import Holding
from llmlab.checks import as_bytes, check_count, check_memory, check_number, check_type, one_or_many
from llmlab.engine.prefill import all_logits
from llmlab.engine.replay import replay
from llmlab.errors import InputError, gathering_warnings, warn
from llmlab.files import PathLike, as_path
from llmlab.gguf import GGUFFile
from llmlab.interpret.activations import Activations, record_activations
from llmlab.interpret.geometry import Geometry, geometry
from llmlab.interpret.looking import image_attention
from llmlab.interpret.parts import (
    UserHooks,
    WeightChange,
    as_hooks,
    kernels_with,
    with_changed_weights,
)
from llmlab.interpret.scoring import Scorer, as_question
from llmlab.kernels import NUMPY, Kernels, check_kernels, find_kernels
from llmlab.layers.blocks import AnyBlock
from llmlab.layers.decoder import Decoder
from llmlab.layers.vision import ImageEncoder
from llmlab.models import load_decoder
from llmlab.models.adapters import adapted, read_loras, saved_tensors
from llmlab.models.gemma import is_ollama_gemma, without_images
from llmlab.models.hyperparameters import Hyperparameters
from llmlab.models.sizes import KVSize, kv_size
from llmlab.models.steering import steered
from llmlab.models.vision import load_encoder, tiling_of
from llmlab.phrases import count
from llmlab.prompts.cache_use import (
    Cached,
    CacheUse,
    PromptOrChat,
    as_request,
    prompt_of,
)
from llmlab.prompts.forecast import cached_after, forecast
from llmlab.prompts.header import Header, as_prompt, warn_of_bare_placeholders
from llmlab.prompts.prompt import Prompt, PromptLike, check_whole
from llmlab.records.run import Run
from llmlab.sampling.parsing import name_of
from llmlab.sampling.trace import SamplerTrace
from llmlab.sources.locate import open_adapters, open_control_vectors, open_source, with_scales
from llmlab.templates.loading import TemplateLike


class Model(Header):
    """What `llmlab.load` gives: a `Header`, and the weights. A `Context` holds the conversations."""

    def __init__(
        self, file: GGUFFile, kernels: str = "auto", memory_budget: float | None = None
    ) -> None:
        super().__init__(file)
        budget = psutil.virtual_memory().total / 4 if memory_budget is None else memory_budget
        self.kernels_name, self.memory_budget = kernels, budget
        self.loaded_with: Mapping[str, Any] = {"source": file.location}  # the arguments of `load`
        self.derived_by: tuple[tuple[str, Any], ...] = ()  # the methods called since `load`
        self._decoder = _decoders(file, budget)  # cached, so that copies share the weights
        self.parts_key = ""  # it tells one replaced attention from another, as no hash can
        self._own_kernels: Kernels | None = None

    @property
    def decoder(self) -> Decoder:
        """The network itself. The weights are mapped when this is first asked for."""
        return self._decoder(self.lora_scales)

    def with_lora_scales(self, scales: Iterable[float]) -> Self:
        """The same model with a new scale for each of its adapters. 0 turns one off."""
        if len(scales := one_or_many(scales)) != len(self.adapters):
            raise InputError(
                f"The model has {count(len(self.adapters), 'adapter')}, so it takes that many scales, "
                f"not {len(scales)}. Adapters are loaded with llmlab.load(model, lora=...)."
            )
        for scale in scales:
            check_number("An adapter's scale", scale, low=-math.inf)
        if tuple(scales) == self.lora_scales:
            return self
        if any(saved_tensors(adapter.file) for adapter in self.adapters):
            raise InputError("An adapter has embeddings of its own, which no scale would turn off.")
        other, pairs = (
            self._copy("with_lora_scales", scales),
            zip(self.adapters, scales, strict=True),
        )
        adapters = tuple(replace(adapter, scale=float(scale)) for adapter, scale in pairs)
        other.file = replace(self.file, adapters=adapters)
        return other

    def with_weights(self, change: WeightChange) -> Self:
        """The same model with other weights, in memory.

        `change(name, weights)` gives each tensor's new float32 array. A `CustomFormat`, or the name of
        a mix such as "Q4_K_M", rounds the matrices instead.
        """
        self.decoder  # noqa: B018 (a file that cannot run should say so first)
        other = self._copy("with_weights", change)
        other.file, said = with_changed_weights(self.file, change)
        other._decoder = _decoders(other.file, self.memory_budget)
        other._weight_changes = (*self._weight_changes, said)
        return other

    def with_attention(self, attend: Callable[..., Any]) -> Self:
        """The same model, on numpy kernels, with `attend(q, k, v, scoring)` in place of its attention.

        `kernels/numpy/attention.py` has the function that it replaces, with the shapes.
        """
        if not self.decoder.attention_layers:
            raise InputError("This model has no attention to replace.")
        other = self._copy("with_attention", attend)
        other.kernels_name, other._own_kernels = "numpy", kernels_with(attend)
        other.parts_key = uuid.uuid4().hex
        other.parts = (f"the attention {name_of(attend)}",)
        return other

    def _copy(self, method: str, argument: Any) -> Self:
        other = copy(self)
        other.derived_by = (*self.derived_by, (method, argument))
        return other

    @property
    def layers(self) -> list[AnyBlock]:
        """The decoder's layers. Print one to see its parts and their tensors."""
        return self.decoder.layers

    @property
    def image_encoder(self) -> ImageEncoder:
        """Print it to see its parts. It takes a tile [size, size, 3] from 0 to 1, and gives embeddings."""
        if not self.decoder.vision:
            raise InputError(
                "This model has no image encoder. Give its own as mmproj= or --mmproj."
            )
        return self.decoder.vision()

    def image_attention(self, run: Run) -> Floats:
        """[steps, image positions]: where each step looked, as the mean of all the layers and heads."""
        return image_attention(run)

    @property
    def kernels(self) -> Kernels:
        """The kernels that it generates with."""
        return self._own_kernels or find_kernels(self.kernels_name)

    @property
    def measuring_kernels(self) -> Kernels:
        """The kernels for logits and activations, which must not depend on what is installed."""
        return NUMPY if self.kernels_name == "auto" else self.kernels

    @property
    def geometry(self) -> Geometry:
        """Its masks, its RoPE and how its heads share keys. `explore` draws them."""
        return geometry(self.decoder, self.name)

    def kv_size(
        self, n_ctx: int | None = None, cache_type: str = "F16", server: str | None = None
    ) -> KVSize:
        """The bytes that a KV cache of `n_ctx` positions takes: by default, the trained length.

        That is for one slot. With llama-server's flags in `server`, it is for all that it allocates.
        """
        n_ctx = self.trained_length if n_ctx is None else n_ctx
        return kv_size(self.file.metadata, n_ctx, cache_type, server)

    def forecast(
        self,
        first: PromptOrChat | Run,
        second: PromptOrChat,
        reply: str | Iterable[int] | None = None,
        server: str | None = None,
    ) -> CacheUse:
        """What `second` would get from a cache that had just answered `first`. No weights are read.

        Each is a prompt or a list of messages, and `first` may be a run. `reply` is what the model
        wrote in between: by default, the reply that `second` quotes, if it quotes one.

        The cache is a `Context`'s, unless `server` has llama-server's flags: "" for its defaults.
        """
        if server is not None:  # a server renders messages by its own rules
            first, second = as_request(first), as_request(second)
        if not isinstance(first, Run):
            return self._forecast(*cached_after(self, first, second, reply), server)
        if reply is not None:
            raise InputError("first is a run, which has its own reply. Leave out reply.")
        earlier = as_prompt(self, first.prompt)
        ids = earlier.ids + first.ids[:-1]
        cached = Cached(
            ids, min((shift.kept for shift in first.shifts), default=len(ids)), earlier, first.text
        )
        return self._forecast(cached, prompt_of(self, second), server, first.holdings)

    def _forecast(
        self, cached: Cached, prompt: Prompt, server: str | None, holdings: tuple[Holding, ...] = ()
    ) -> CacheUse:
        if not prompt.tokens:
            raise InputError("second is empty, so there is nothing to forecast.")
        return forecast(self, cached, prompt, server, holdings)

    def logits(self, ids: Iterable[int] | Prompt, hooks: UserHooks | None = None) -> Floats:
        """float32 [len(ids), vocabulary]. Row i scores each token as the one after `ids[i]`."""
        ids = self.tokenizer.check_ids(ids.ids if isinstance(ids, Prompt) else ids)
        self._check_length("ids", len(ids))
        warn_of_bare_placeholders(self, ids)
        shape = (len(ids), self.decoder.output.weight.shape[0])
        check_memory("These logits", 4 * shape[0] * shape[1], "Use fewer ids.")
        logits, filled = np.empty(shape, np.float32), 0
        for rows in self.logits_in_batches(ids, hooks=hooks):
            logits[filled : filled + len(rows)] = rows
            filled += len(rows)
        return logits

    def logits_in_batches(
        self,
        ids: Iterable[int],
        first: int = 0,
        n_ctx: int | None = None,
        cache_type: str = "F32",
        hooks: UserHooks | None = None,
    ) -> Iterator[Floats]:
        """The rows of `logits` from `first` on, some at a time, for a text whose logits would not fit."""
        how = (first, n_ctx, cache_type, as_hooks(hooks, self.decoder))
        return all_logits(self.decoder, self.measuring_kernels, list(ids), *how)

    def score(
        self, prompt: PromptOrChat, continuations: Iterable[Any], hooks: UserHooks | None = None
    ) -> Floats:
        """[continuations]: the summed log-probability of each after `prompt`, which is read only once.

        Each is text or ids. One that joins with the prompt's last token gets a warning.
        """
        listed = one_or_many(continuations)
        if isinstance(continuations, str) or not all(isinstance(each, Sized) for each in listed):
            raise InputError(
                'continuations must be a list of texts or of lists of ids, such as [" Paris"].'
            )
        question = as_question(self, as_prompt(self, prompt_of(self, prompt)), listed)
        if question.note:
            warn(question.note)
        scorer = Scorer(self.decoder, self.measuring_kernels, as_hooks(hooks, self.decoder))
        return scorer([question])[0]

    def replay(self, run: Run, step: int) -> SamplerTrace:
        """What `run.trace` calls."""
        return replay(run, step, self.tokenizer, self.decoder, self.kernels)

    def activations(
        self,
        prompt: PromptLike,
        layers: int | Iterable[int] | None = None,
        kinds: str | Iterable[str] | None = None,
        n_ctx: int | None = None,
        hooks: UserHooks | None = None,
    ) -> Activations:
        """Run `prompt`, and keep what is computed in `layers`: by default, in all of them.

        `kinds` chooses among "residual", "q", "k", "v", "attention", "heads", "attn_out", "ffn_out",
        "experts", "decay" and "state". Give a run's `n_ctx` to match it on a model whose RoPE depends
        on that, as Phi-3's does. What is kept is what any `hooks` have left.
        """
        prompt = as_prompt(self, prompt)
        check_whole("prompt", prompt.dropped)
        self._check_length("prompt", len(prompt.tokens))
        if n_ctx is not None:
            check_count("n_ctx", n_ctx, low=len(prompt.tokens))
        return record_activations(
            self.decoder,
            self.measuring_kernels,
            prompt,
            layers,
            kinds,
            n_ctx,
            as_hooks(hooks, self.decoder),
        )

    def _check_length(self, name: str, length: int) -> None:
        self.decoder  # noqa: B018 (a file that cannot run should say so first)
        if not 0 < length <= self.trained_length:
            raise InputError(
                f"{name} has {length:,} tokens, and this model takes 1 to {self.trained_length:,}."
            )


def _decoders(file: GGUFFile, budget: float) -> Callable[[tuple[float, ...]], Decoder]:
    """Gives the file's network, at given scales of its adapters. All of those share the weights."""
    loras = cache(lambda: [read_loras(adapter.file, file) for adapter in file.adapters])
    plain = cache(lambda: replace(steered(load_decoder(file, budget), file), vision=vision))
    vision = None
    if projector := file.projector:
        vision = cache(
            lambda: load_encoder(projector, Hyperparameters(file.metadata).n_embd, budget)
        )

    @lru_cache(maxsize=16)
    def decoder(scales: tuple[float, ...]) -> Decoder:
        pairs = list(zip(loras(), scales, strict=True))  # first, to name a misfit as one
        return reduce(lambda network, pair: adapted(network, *pair), pairs, plain())

    return decoder


def load(
    source: PathLike | None = None,
    *,
    template: TemplateLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    mmproj: PathLike | None = None,
    lora: Any = None,
    control_vector: Any = None,
    control_vector_layers: tuple[int, int] | None = None,
    kernels: str = "auto",
    memory_budget: float | str | None = None,
) -> Model:
    """Open a model. Only its header is read.

    `source` is a GGUF file, a Hugging Face folder, `hf:org/repo[:Q4_K_M]`, a URL, a Modelfile or
    `ollama:name[:tag]`. With none, it is the default model.

    `template` replaces the file's chat template, and `overrides` its metadata, for this load only.
    `mmproj` is llama.cpp's file of the model's image encoder. Overrides of `clip.` keys go to that.
    `lora` is an adapter, as a PEFT folder or a GGUF; or a (path, scale); or a list of either.
    `control_vector` takes llama.cpp's control vectors likewise, for the layers from first to last.
    `memory_budget` bounds the decoded copies of weights that are kept, in bytes or as "4 GiB". The
    default is a quarter of the machine's memory.
    """
    check_kernels(kernels)
    check_type("overrides", overrides, Mapping | None, "a dict of metadata keys and values")
    budget = None if memory_budget is None else as_bytes("memory_budget", memory_budget)
    if budget is not None and 0 < budget < 2**20:
        raise InputError(
            f'memory_budget is {budget:g} bytes. Give a unit, as in "4 GiB", or 0 for none.'
        )
    with gathering_warnings() as warned:
        file = open_source(source)
        if is_ollama_gemma(file):
            file = without_images(file)
        file = open_control_vectors(
            open_adapters(file, lora), control_vector, control_vector_layers
        )
        if file.modelfile and "num_predict" in file.modelfile.parameters:
            warn("The Modelfile's num_predict is not applied. Give it as max_tokens, or -n.")
        if isinstance(template, str | os.PathLike) and os.path.isfile(template):  # noqa: PTH113
            file = replace(
                file, made_from=(*file.made_from, Path(template))
            )  # so it is never replaced
        if file.unread:
            warn(f"Not applied: {'; '.join(file.unread)}.")
        model = Model(_overridden(file, mmproj, overrides or {}), kernels, budget)
    model.notes.add(*warned)
    where = model.file.path.resolve() if model.file.path else source
    added = {
        what: [(_absolute(name), scale) for name, scale in with_scales(what, given)]
        for what, given in (("lora", lora), ("control_vector", control_vector))
    }
    # The weights' own path would not bring back a Modelfile, or a PEFT folder that named its base.
    if file.modelfile or len(file.adapters) > len(added["lora"]):
        where = source and _absolute(source)
    model.loaded_with = {
        "source": where,
        "overrides": dict(overrides or {}),
        "mmproj": mmproj and _absolute(mmproj),
        **added,
        "control_vector_layers": control_vector_layers,
    }
    return model if template is None else model.with_template(template)


def _overridden(file: GGUFFile, mmproj: PathLike | None, overrides: Mapping[str, Any]) -> GGUFFile:
    if not (projector := file.projector if mmproj is None else open_source(mmproj)):
        return file.with_metadata(overrides)
    own = {key: value for key, value in overrides.items() if str(key).startswith("clip.")}
    tiling_of(projector := projector.with_metadata(own))  # which refuses one that cannot run
    rest = {key: value for key, value in overrides.items() if key not in own}
    return replace(file.with_metadata(rest), projector=projector)


def _absolute(name: PathLike) -> PathLike:
    return path.resolve() if os.path.exists(path := as_path(name)) else name  # noqa: PTH110 (never raises)
