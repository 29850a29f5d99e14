"""The small parts that layers are made of.

Each function here takes its tensors from `weights`, once, and gives back the function that runs.
"""

from llmlab.arrays import Floats
from llmlab.transformer.batch import Batch, Part
from llmlab.transformer.config import Config
from llmlab.transformer.weights import Weights


def linear(weights: Weights, name: str, outputs: int, inputs: int) -> Part:
    """x @ W.T, plus a bias if the file has one."""
    matrix = weights.matrix(f"{name}.weight", outputs, inputs)
    bias = weights.vector(f"{name}.bias", outputs) if f"{name}.bias" in weights else None

    def forward(x: Floats, batch: Batch) -> Floats:
        product = batch.kernels.matmul(x, matrix)
        return product if bias is None else product + bias

    return forward


def rms_norm(weights: Weights, name: str, width: int, config: Config) -> Part:
    weight = weights.vector(f"{name}.weight", width)
    return lambda x, batch: batch.kernels.rms_norm(x, weight, config.epsilon)
