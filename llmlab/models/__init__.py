"""The families of models that llmlab runs. Each has a short file; `llama.py` is the one to read first.

To add a family, write a function from a `Loader` to a `Decoder`, and list it in `FAMILIES`.
"""

from collections.abc import Callable

from llmlab.checks import some_of
from llmlab.errors import FileError, UnsupportedError
from llmlab.gguf import GGUFFile
from llmlab.gguf.reader import what_else
from llmlab.kernels.numpy.matrix import Budget
from llmlab.layers.decoder import Decoder
from llmlab.models import deepseek, gemma, gpt2, llama, phi, qwen, stablelm
from llmlab.models.gemma import IMAGE_TENSORS, is_ollama_gemma, ollama_gemma_metadata
from llmlab.models.hyperparameters import Hyperparameters
from llmlab.models.loader import Loader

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
    loader = Loader(file, hp, Budget(budget))
    decoder = FAMILIES[hp.architecture](loader)

    # A tensor that no layer took belongs to a part of the model that we would be leaving out.
    prediction_layers = range(hp.n_layer, min(hp.size("block_count"), 2 * hp.n_layer + 1))
    skipped += [f"blk.{index}." for index in prediction_layers]
    if unused := [n for n in tensors if n not in loader.taken and not n.startswith(tuple(skipped))]:
        raise UnsupportedError(
            f"The file has tensors that llmlab has no use for: {some_of(unused, 3)}. "
            "Running without them would give wrong answers."
        )
    return decoder


def _check_can_run(hp: Hyperparameters) -> None:
    if hp.architecture not in FAMILIES:
        raise UnsupportedError(
            f"llmlab cannot run the architecture {hp.architecture!r}; it runs {', '.join(FAMILIES)}. "
            "The file's metadata, tokenizer and template still work."
        )
    if not hp.flag("attention.causal", True):
        raise UnsupportedError(
            "This model's tokens see later ones too: it embeds, and cannot generate."
        )
    if hp.n_head % (kv_heads := hp.size("attention.head_count_kv", hp.n_head)):
        raise FileError(f"The model's {hp.n_head} heads cannot share {kv_heads} KV heads evenly.")
