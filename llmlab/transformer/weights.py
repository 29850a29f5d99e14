"""Handing a file's tensors to the parts of the decoder, and checking that all are accounted for."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from llmlab.arrays import Floats
from llmlab.checks import some_of
from llmlab.errors import FileError, UnsupportedError
from llmlab.gguf import Tensor
from llmlab.ops.matrix import Matrix


@dataclass(frozen=True)
class Weights:
    """The tensors whose names begin with `prefix`. Taking one checks its shape."""

    tensors: Mapping[str, Tensor]
    prefix: str = ""
    taken: set[str] = field(default_factory=set)  # shared with the views that `within` makes

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.tensors

    def within(self, prefix: str) -> "Weights":
        return replace(self, prefix=self.prefix + prefix)

    def matrix(self, name: str, outputs: int, inputs: int) -> Matrix:
        tensor = self._take(name, (outputs, inputs))
        return Matrix(tensor.blocks, tensor.type)

    def vector(self, name: str, size: int) -> Floats:
        return self._take(name, (size,)).dequantize()

    def check_all_taken(self) -> None:
        """A tensor that nothing took means that the model has a part that we would leave out."""
        if unused := [name for name in self.tensors if name not in self.taken]:
            raise UnsupportedError(
                f"The file has tensors that llmlab has no use for: {some_of(unused, 3)}. "
                "Running without them would give wrong answers."
            )

    def _take(self, name: str, shape: tuple[int, ...]) -> Tensor:
        name = self.prefix + name
        if name not in self.tensors:
            raise FileError(f"The file lacks the tensor {name}. Download or convert it again.")
        if (tensor := self.tensors[name]).shape != shape:
            raise FileError(
                f"Tensor {name} has shape {tensor.shape}, but the metadata calls for {shape}. "
                "Convert the model again, or check any overrides."
            )
        self.taken.add(name)
        return tensor
