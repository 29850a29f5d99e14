"""A tensor whose bytes are fetched only when they are wanted."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from llmlab.arrays import Bytes, Floats
from llmlab.errors import InputError, UnsupportedError
from llmlab.quant import dequantize, quantize
from llmlab.quant.format import Format
from llmlab.quant.table import FORMATS_BY_ID, find_format


@dataclass(frozen=True, eq=False)
class Tensor:
    """One named array of a model. `shape` is in numpy's order, the reverse of the file's."""

    name: str
    type_id: int
    shape: tuple[int, ...]
    nbytes: int
    read: Callable[[], Bytes] = field(repr=False)  # gives uint8 [nbytes]
    offset: int | None = None  # from the start of its file, if it is in one

    @classmethod
    def from_array(cls, name: str, array: ArrayLike, type: str = "F32") -> "Tensor":
        """A tensor to write, which stores `array` in the format named `type`."""
        return cls.deferred(name, np.shape(array), type, lambda: array)

    @classmethod
    def deferred(
        cls, name: str, shape: tuple[int, ...], type: str, make: Callable[[], ArrayLike]
    ) -> "Tensor":
        """Like `from_array`, but `make` is called when the bytes are wanted, and not before."""

        def read() -> Bytes:
            try:
                return quantize(make(), type).reshape(-1)
            except InputError as error:
                raise InputError(f"Tensor {name}: {error}") from None

        format = find_format(type)
        return cls(name, format.id, shape, format.row_bytes(math.prod(shape)), read)

    @property
    def format(self) -> Format | None:
        """Its storage format, or None if the file uses one that llmlab has never heard of."""
        return FORMATS_BY_ID.get(self.type_id)

    @property
    def type(self) -> str:
        """The name of its storage format, such as "Q4_0"."""
        return self.format.name if self.format else f"type {self.type_id}"

    @property
    def size(self) -> int:
        """The number of weights."""
        return math.prod(self.shape)

    @property
    def blocks(self) -> Bytes:
        """The stored bytes, as uint8 [..., bytes a row]."""
        if self.format is None:
            raise UnsupportedError(
                f"Tensor {self.name} is stored as {self.type}, which llmlab cannot decode. "
                "Use a file of the same model in another quantization."
            )
        columns = self.shape[-1] if self.shape else 1
        return self.read().reshape(*self.shape[:-1], self.format.row_bytes(columns))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Floats:
        return np.asarray(self.dequantize(), dtype)

    def dequantize(self) -> Floats:
        """The weights, as a new float32 array of `shape`."""
        return dequantize(self.blocks, self.type).reshape(self.shape)
