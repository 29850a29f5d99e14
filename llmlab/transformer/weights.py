"""Handing a file's tensors to the parts of the decoder, and checking that all are accounted for."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from llmlab.arrays import Floats
from llmlab.checks import some_of
from llmlab.errors import FileError, UnsupportedError
from llmlab.gguf import Tensor
from llmlab.ops.matrix import Budget, Matrix


@dataclass(frozen=True)
class Weights:
    """The tensors whose names begin with `prefix`. Taking one checks its shape."""

    tensors: Mapping[str, Tensor]
    budget: Budget
    prefix: str = ""
    taken: set[str] = field(default_factory=set)  # shared with the views that `within` makes
    _matrices: dict[str, Matrix] = field(default_factory=dict)  # so a tied one is decoded once

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    def within(self, prefix: str) -> "Weights":
        return replace(self, prefix=self.prefix + prefix)

    def matrix(self, name: str, *shape: int) -> Matrix:
        """A tensor [..., inputs], with all its other axes run together as rows."""
        tensor = self._take(name, shape)
        rows = tensor.blocks.reshape(-1, tensor.blocks.shape[-1])
        return self._matrices.setdefault(
            tensor.name, Matrix(rows, tensor.type, shape[-1], self.budget)
        )

    def matrices(self, name: str, count: int, outputs: int, inputs: int) -> list[Matrix]:
        """A stack, such as the experts. Each is decoded only if it is used."""
        tensor = self._take(name, (count, outputs, inputs))
        return [Matrix(blocks, tensor.type, inputs, self.budget) for blocks in tensor.blocks]

    def array(self, name: str, *shape: int) -> Floats:
        """A small tensor, decoded now."""
        return self._take(name, shape).dequantize()

    def require(self, *names: str) -> None:
        for name in names:
            if name not in self:
                raise FileError(
                    f"The file lacks the tensor {self.prefix}{name}. Download or convert it again."
                )

    def skip(self) -> None:
        """For a part that plays no role in the logits."""
        self.taken.update(name for name in self.tensors if name.startswith(self.prefix))

    def check_all_taken(self) -> None:
        """A tensor that nothing took means that the model has a part that we would leave out."""
        if unused := [name for name in self.tensors if name not in self.taken]:
            raise UnsupportedError(
                f"The file has tensors that llmlab has no use for: {some_of(unused, 3)}. "
                "Running without them would give wrong answers."
            )

    def _take(self, name: str, shape: tuple[int, ...]) -> Tensor:
        self.require(name)
        name = self.prefix + name
        if (tensor := self.tensors[name]).shape != shape:
            raise FileError(
                f"Tensor {name} has shape {tensor.shape}, but the metadata calls for {shape}. "
                "Convert the model again, or check any overrides."
            )
        self.taken.add(name)
        return tensor
