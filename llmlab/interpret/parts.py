"""A user's own parts: hooks, attention and weights. Each is checked, so that a slip gets a clear error."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from llmlab.arrays import Floats, result_of
from llmlab.checks import Named, check_memory, check_takes, check_type, suggest
from llmlab.conversion.mixes import is_quantized
from llmlab.errors import InputError, warn
from llmlab.gguf import GGUFFile, Tensor
from llmlab.kernels import NUMPY, Kernels
from llmlab.kernels.numpy.attention import Scoring, weighted_values
from llmlab.layers.attention import CachedAttention, SharedAttention
from llmlab.layers.batch import Hook, Hooks
from llmlab.layers.decoder import Decoder
from llmlab.layers.feed_forward import DenseAndExperts, MixtureOfExperts
from llmlab.layers.recurrent import ShortConvolution
from llmlab.progress import Progress
from llmlab.quant.comparison import CustomFormat
from llmlab.sampling.parsing import name_of
from llmlab.sources.quantizer import quantized

UserHooks = Mapping[str, Callable[..., Any]]
WeightChange = Callable[[str, Floats], Any] | CustomFormat | str


def hook_names(decoder: Decoder) -> Iterator[str]:
    """Every activation of this network that a hook can have."""
    yield "embedding"
    for index, block in enumerate(decoder.layers):
        mixer, kinds = block.attention, ["residual"]
        if mixer:
            kinds.append("attn_out")
        if isinstance(mixer, SharedAttention):
            kinds += ["q", "attention", "heads"]
        elif isinstance(mixer, CachedAttention):  # DeepSeek's values may be a part of its keys
            kinds += ["q", "attention", "heads", "k", *(["v"] if mixer.memory.value_dim else [])]
        elif mixer:
            kinds += ["state"] if isinstance(mixer, ShortConvolution) else ["state", "decay"]
        if block.feed_forward:
            kinds.append("ffn_out")
        if isinstance(block.feed_forward, MixtureOfExperts | DenseAndExperts):
            kinds.append("experts")
        yield from (f"blk.{index}.{kind}" for kind in kinds)


def as_hooks(given: UserHooks | None, decoder: Decoder) -> Hooks:
    check_type("hooks", given, Mapping | None, 'a dict, such as {"blk.3.residual": function}')
    names, hooks = list(hook_names(decoder)) if given else [], {}
    for name, function in (given or {}).items():
        if name not in names:
            layers = f"Its layers are blk.0 to blk.{len(decoder.layers) - 1}."
            raise InputError(
                f"This model has no activation {name!r:.60}. {layers} {suggest(name, names)}"
            )
        check_type(f"The hook on {name}", function, Callable, "a function")
        if not isinstance(function, Hook):
            more = {"positions": None} if "positions" in _parameters(function) else {}
            check_takes(f"The hook on {name}", function, ["x"], more)
            function = Hook(function, bool(more))
        hooks[name] = function
    return hooks


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    with suppress(ValueError, TypeError):  # some of numpy's functions have no signature
        return inspect.signature(function).parameters
    return {}


def kernels_with(function: Callable[..., Any]) -> Kernels:
    """numpy's kernels, with this in place of `attend`. It may leave out the last parameter."""
    check_type("The attention", function, Callable, "a function of q, k, v and scoring")
    who, parameters = f"The attention {name_of(function)}", list(_parameters(function).values())
    count = 4 if any(p.name == "scoring" or p.default is p.empty for p in parameters[3:4]) else 3
    check_takes(who, function, ["q", "k", "v", "scoring"][:count])

    def attend(q: Floats, k: Floats, v: Floats, scoring: Scoring) -> Floats:
        arguments = (q.copy(), k.copy(), v.copy(), scoring)  # or an edit would reach the cache
        return result_of(who, function(*arguments[:count]), (*q.shape[:2], v.shape[-1]))

    def weights(q: Floats, k: Floats, v: Floats, scoring: Scoring) -> Floats:
        """If each value is a one-hot vector, their weighted mean is the weights themselves."""
        real, one_hot = attend(q, k, v, scoring), np.eye(k.shape[1], dtype=np.float32)
        with suppress(ValueError, IndexError):
            found = attend(q, k, np.stack([one_hot] * len(k)), scoring).swapaxes(0, 1)
            if np.allclose(weighted_values(found, v), real, atol=1e-3 * np.abs(real).max()):
                return found
        raise InputError(
            f"{who} is not a weighted mean of values of any size, so it has no weights to show. "
            'Leave "attention" out of the kinds and the hooks.'
        )

    return replace(NUMPY, attend=attend, attention_weights=weights)


def with_changed_weights(file: GGUFFile, change: WeightChange) -> tuple[GGUFFile, str]:
    """The file with other weights, which are held in memory, and the change in words."""
    if isinstance(change, str):
        file, said = quantized(file, change, allow_requantize=True), f"weights in {change.upper()}"
        new: Callable[[Tensor], Tensor] = _held
    elif isinstance(change, CustomFormat):
        said, new = f"weights in {change.name}", partial(_in_format, change)
    else:
        check_type(
            "The change", change, Callable, 'a function, a CustomFormat or a name such as "Q4_0"'
        )
        check_takes("The change", change, ["name", "weights"])
        said, new = f"weights changed by {name_of(change)}", partial(_changed, change)
    if not isinstance(change, str):
        check_memory("These weights, as float32,", 4 * file.parameters, "Use a smaller model.")
    bar = Progress("Weights", len(file.tensors), "tensors", True, brief=True)
    tensors = Named(
        "tensor", {tensor.name: new(tensor) for tensor in bar.over(file.tensors.values())}
    )
    if all(tensors[name] is tensor for name, tensor in file.tensors.items()):
        warn(f"No weight has changed. The tensors have GGUF's names, such as {list(tensors)[-1]}.")
    return replace(file, find_tensors=lambda: tensors), said


def _held(tensor: Tensor) -> Tensor:
    data = tensor.read()
    data.flags.writeable = False
    return replace(tensor, read=lambda: data)


def _changed(change: Callable[[str, Floats], Any], tensor: Tensor) -> Tensor:
    who = f"For {tensor.name}, {name_of(change)}"
    weights = result_of(who, change(tensor.name, tensor.dequantize()), tensor.shape)
    is_same = np.array_equal(weights, tensor.dequantize())  # then it stays as small as it was
    return tensor if is_same else _held(Tensor.from_array(tensor.name, weights))


def _in_format(format: CustomFormat, tensor: Tensor) -> Tensor:
    if not is_quantized(tensor):
        return tensor
    rows = format(tensor.dequantize().reshape(-1, tensor.shape[-1]))
    return replace(
        _held(Tensor.from_array(tensor.name, rows.reshape(tensor.shape))), bits=format.bits
    )
