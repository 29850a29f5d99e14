"""The small parts that layers are made of.

Each function here takes its tensors from `weights`, once, and gives back the function that runs.
"""

from collections.abc import Mapping

from llmlab.arrays import Floats
from llmlab.ops import norms
from llmlab.ops.matrix import Matrix
from llmlab.transformer.batch import Batch, Part
from llmlab.transformer.config import Config
from llmlab.transformer.weights import Weights

Shape = tuple[int, ...]


def linear(weights: Weights, name: str, outputs: int, inputs: int) -> Part:
    """x @ W.T, plus a bias if the file has one."""
    matrix = weights.matrix(f"{name}.weight", outputs, inputs)
    bias = weights.array(f"{name}.bias", outputs) if f"{name}.bias" in weights else None

    def forward(x: Floats, batch: Batch) -> Floats:
        product = batch.kernels.matmul(x, matrix)
        return product if bias is None else product + bias

    return forward


def without_biases(
    weights: Weights, shapes: Mapping[str, Shape]
) -> tuple[Matrix, Matrix, Matrix] | None:
    """Three matrices that a kernel can take at once, or None if any has a bias."""
    if any(f"{name}.bias" in weights for name in shapes):
        return None
    first, second, third = (
        weights.matrix(f"{name}.weight", *shape) for name, shape in shapes.items()
    )
    return first, second, third


def rms_norm(weights: Weights, name: str, shape: Shape, config: Config) -> Part:
    weight = weights.array(f"{name}.weight", *shape)
    epsilon = config.keys.number("attention.layer_norm_rms_epsilon")
    return lambda x, batch: batch.kernels.rms_norm(x, weight, epsilon)


def layer_norm(weights: Weights, name: str, shape: Shape, config: Config) -> Part:
    weight = weights.array(f"{name}.weight", *shape)
    is_for_heads = len(shape) > 1
    bias = 0 if is_for_heads else weights.array(f"{name}.bias", *shape)
    epsilon = config.keys.number("attention.layer_norm_epsilon")
    return lambda x, batch: norms.layer_norm(x, weight, epsilon) + bias


def unchanged(x: Floats, batch: Batch) -> Floats:
    return x


def head_rms_norm(weights: Weights, config: Config, name: str, heads: int) -> Part:
    """Normed queries and keys cannot make huge scores. All heads share one weight."""
    return rms_norm(weights, name, (config.key_width,), config)
