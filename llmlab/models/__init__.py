"""The families of models that llmlab runs. Each has a short file; `llama.py` is the one to read first.

To add a family, write a function from a `Loader` to a `Decoder`, and list it in `FAMILIES`.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from llmlab.checks import one_or_many, some_of
from llmlab.errors import FileError, UnsupportedError
from llmlab.gguf import GGUFFile
from llmlab.gguf.reader import what_else
from llmlab.kernels.numpy.matrix import Budget
from llmlab.layers.decoder import Decoder
from llmlab.models import (
    deepseek,
    gemma,
    gemma4,
    glm,
    gpt2,
    gpt_oss,
    granite,
    lfm2,
    llama,
    mamba,
    olmo,
    phi,
    qwen,
    qwen35,
    stablelm,
)
from llmlab.models.gemma import IMAGE_TENSORS, is_ollama_gemma, ollama_gemma_metadata
from llmlab.models.hyperparameters import Hyperparameters
from llmlab.models.loader import Loader
from llmlab.models.memory import layer_memory

FAMILIES: dict[str, Callable[[Loader], Decoder]] = {  # by the value of `general.architecture`
    "llama": llama.llama,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3moe": qwen.qwen3_moe,
    "gemma2": gemma.gemma2,
    "gemma3": gemma.gemma3,
    "phi2": phi.phi2,
    "phi3": phi.phi3,
    "stablelm": stablelm.stablelm,
    "gpt2": gpt2.gpt2,
    "deepseek2": deepseek.deepseek2,
    "qwen35": qwen35.qwen35,
    "qwen35moe": qwen35.qwen35,
    "qwen3next": qwen35.qwen35,
    "gemma4": gemma4.gemma4,
    "gpt-oss": gpt_oss.gpt_oss,
    "lfm2": lfm2.lfm2,
    "lfm2moe": lfm2.lfm2,
    "granite": granite.granite,
    "granitemoe": granite.granite,
    "granitehybrid": granite.granite,
    "mamba2": mamba.mamba2,
    "nemotron_h": mamba.nemotron_h,
    "smollm3": llama.smollm3,
    "mistral3": llama.mistral3,
    "glm4": glm.glm4,
    "glm4moe": glm.glm4_moe,
    "olmo2": olmo.olmo2,
}
# Keys that would change the arithmetic, with the values that change nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(["embedding_scale", "residual_scale", "logit_scale", "num_loops"], (0, 1)),
    **dict.fromkeys(
        ["expert_weights_scale", "expert_gating_func", "attention.value_scale"], (0, 1)
    ),
    **dict.fromkeys(
        ["attn_logit_softcapping", "final_logit_softcapping", "router_logit_softcapping"], (0,)
    ),
    **dict.fromkeys(
        ["attention.scale", "attention.output_scale", "attention.temperature_scale"], (0,)
    ),
    **dict.fromkeys(
        ["attention.clamp_kqv", "attention.max_alibi_bias", "rope.scaling.alpha"], (0,)
    ),
    **dict.fromkeys(["swiglu_clamp_exp", "swiglu_clamp_shexp", "activation_sparsity_scale"], (0,)),
    **dict.fromkeys(["ssm.dt_b_c_rms", "moe_latent_size", "attention.indexer.top_k"], (0,)),
}


def load_decoder(file: GGUFFile, budget: float) -> Decoder:
    """The network in `file`. `budget` is the bytes that may go on decoded copies of its weights."""
    if what := what_else(file):
        raise FileError(f"{file.location} cannot generate: it is {what}")
    hp, skipped = Hyperparameters(file.metadata), list[str]()
    if is_ollama_gemma(file):
        hp, skipped = (
            Hyperparameters({**ollama_gemma_metadata(file), **file.metadata}),
            [*IMAGE_TENSORS],
        )
    tensors = file.tensors  # a checkpoint is converted here, and says so if it cannot be
    _check_can_run(hp)
    loader = Loader(file, hp, Budget(budget), layer_memory(hp))
    decoder = FAMILIES[hp.architecture](loader)

    # A tensor that no layer took belongs to a part of the model that we would be leaving out.
    prediction_layers = range(hp.n_layer, min(hp.size("block_count"), 2 * hp.n_layer + 1))
    skipped += [f"blk.{index}." for index in prediction_layers]
    if unused := [n for n in tensors if n not in loader.taken and not n.startswith(tuple(skipped))]:
        raise UnsupportedError(
            f"The file has tensors that llmlab has no use for: {some_of(unused, 3)}. "
            "Running without them would give wrong answers."
        )
    _check_unused_keys(hp)
    return decoder


def _check_can_run(hp: Hyperparameters) -> None:
    if hp.architecture not in FAMILIES:
        raise UnsupportedError(
            f"llmlab cannot run the architecture {hp.architecture!r}; it runs {', '.join(FAMILIES)}. "
            "The file's metadata, tokenizer and template still work."
        )
    if hp.architecture != "mamba2":
        hp.n_head  # noqa: B018 (which says so if there are none)
    if not hp.flag("attention.causal", True):
        raise UnsupportedError(
            "This model's tokens see later ones too: it embeds, and cannot generate."
        )


def _check_unused_keys(hp: Hyperparameters) -> None:
    """A key that no layer read may likewise describe a step that we would be leaving out."""
    unused = []
    for name in sorted(_NEUTRAL.keys() - hp.asked):
        values = one_or_many(hp.metadata.get(key := f"{hp.architecture}.{name}", 0))
        unused += [key] * any(value not in _NEUTRAL[name] for value in values)
    if hp.count("attention.shared_kv_layers") and hp.architecture != "gemma4":
        unused.append(f"{hp.architecture}.attention.shared_kv_layers")
    if unused:
        raise UnsupportedError(
            f"The file sets {some_of(unused, 3)}, which llmlab does not apply to this architecture. "
            "Running without that would give wrong answers."
        )


def check_tensors(file: GGUFFile) -> None:
    """Raise what loading would, without reading a weight: every tensor stands in as zeros."""
    zeros = partial(np.broadcast_to, np.uint8(0))  # which take no memory
    tensors = {n: replace(t, read=partial(zeros, t.nbytes)) for n, t in file.tensors.items()}
    with np.errstate(all="ignore"):
        load_decoder(replace(file, find_tensors=lambda: tensors), budget=0)
