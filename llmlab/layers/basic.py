"""The small layers: linear, norms and embeddings. `name + ".weight"` is the tensor in the GGUF file."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from textwrap import indent
from typing import Any, TypeAlias, TypeVar, dataclass_transform

from llmlab.arrays import Floats, Ints
from llmlab.kernels.numpy.activations import layer_norm
from llmlab.kernels.numpy.matrix import Matrix
from llmlab.layers.batch import NO_CHUNKS, Batch

T = TypeVar("T")


edits = 0  # how often a part of any layer has been replaced. `shortcut.py` watches it


def _set(self: Any, name: str, value: object) -> None:
    global edits
    edits += name in vars(self)
    object.__setattr__(self, name, value)


@dataclass_transform(eq_default=False, field_specifiers=(field,))
def layer(kind: type[T]) -> type[T]:
    """Make a class a dataclass that prints as a tree of its parts, as a PyTorch module does."""
    if "__repr__" not in vars(kind):
        kind.__repr__ = _tree  # type: ignore[method-assign]
    kind.__setattr__ = _set  # type: ignore[method-assign]
    return dataclass(eq=False, repr=False)(kind)


def _tree(self: Any) -> str:
    parts = ((each.name, getattr(self, each.name)) for each in fields(self) if each.repr)
    lines = (
        f"{name}: {getattr(part, '__name__', part)}" for name, part in parts if part is not None
    )
    return "\n".join([f"{type(self).__name__}(", *(indent(line, "  ") for line in lines), ")"])


class Repeated(list[T]):
    """A list of layers that prints only its first."""

    def __repr__(self) -> str:
        return f"{len(self)} layers, of which the first is {self[0]}"


def with_each_part(whole: T, change: Callable[[Any], Any]) -> T:
    """A copy of a layer, in which `change` has been applied to every layer within. Weights are shared."""
    if isinstance(whole, Repeated):
        return Repeated(with_each_part(each, change) for each in whole)  # type: ignore[return-value]
    if not type(whole).__module__.startswith("llmlab.layers."):
        return whole
    parts = {name: with_each_part(part, change) for name, part in vars(whole).items()}
    is_same = all(part is getattr(whole, name) for name, part in parts.items())
    return change(whole if is_same else replace(whole, **parts))  # type: ignore[type-var]


@layer
class LoRA:
    """A low-rank change to a matrix. It adds scale * b @ a, which is never multiplied out."""

    a: Floats  # [rank, inputs]
    b: Floats  # [outputs, rank]
    scale: float

    def __call__(self, x: Floats) -> Floats:  # [tokens, inputs] -> [tokens, outputs]
        return (x @ self.a.T * self.scale) @ self.b.T

    def __repr__(self) -> str:
        return f"LoRA of rank {len(self.a)}"


@layer
class Linear:
    """x @ weight.T + bias, and what any adapters add."""

    name: str
    weight: Matrix  # [outputs, inputs]
    bias: Floats | None = None
    place: tuple[int | slice | Ints, ...] = ()  # its index in the tensor, if that holds others too
    adapters: tuple[LoRA, ...] = ()

    def __call__(
        self, x: Floats, batch: Batch = NO_CHUNKS
    ) -> Floats:  # [tokens, inputs] -> [tokens, outputs]
        return self.finished(batch.kernels.matmul(x, self.weight), x)

    def finished(self, product: Floats, x: Floats) -> Floats:
        for adapter in self.adapters:
            product = product + adapter(x)
        return product if self.bias is None else product + self.bias

    def part(self, rows: slice | Ints, label: str) -> "Linear":
        """The layer that some of its outputs make."""
        bias = None if self.bias is None else self.bias[rows]
        return Linear(f"{self.name}[{label}]", self.weight.part(rows), bias, (*self.place, rows))

    def __repr__(self) -> str:
        weight, extras = self.weight, ["bias"] * (self.bias is not None) + list(self.adapters)
        more = "".join(f", with {extra}" for extra in extras)
        return f"Linear({self.name}: {weight.inputs} -> {weight.shape[0]}, {weight.type}{more})"


def each_of(*linears: Linear, x: Floats, batch: Batch) -> list[Floats]:
    """Call several linear layers on the same input."""
    if not (batch.kernels.matmuls and all(type(each) is Linear for each in linears)):
        return [linear(x, batch) for linear in linears]
    products = batch.kernels.matmuls(x, *(linear.weight for linear in linears))
    return [each.finished(product, x) for each, product in zip(linears, products, strict=True)]


def is_bare(linear: Linear) -> bool:
    return type(linear) is Linear and not linear.adapters


def can_fuse(*linears: Linear) -> bool:
    """Whether a kernel may take their matrices as they are, and skip the layers themselves."""
    return all(is_bare(linear) and linear.bias is None for linear in linears)


@layer
class RMSNorm:
    """Scales each vector to a root mean square of 1, and then weights each feature."""

    name: str
    weight: Floats
    epsilon: float

    def __call__(self, x: Floats, batch: Batch = NO_CHUNKS) -> Floats:
        return batch.kernels.rms_norm(x, self.weight, self.epsilon)

    def __repr__(self) -> str:
        return f"RMSNorm({self.name}: {self.weight.size})"


class AllHeadsNorm(RMSNorm):
    """OLMo 2 norms a token's queries as one vector, and not head by head. So too its keys."""

    def __call__(self, x: Floats, batch: Batch = NO_CHUNKS) -> Floats:  # [tokens, heads, head_dim]
        return super().__call__(x.reshape(len(x), -1), batch).reshape(x.shape)


@layer
class LayerNorm:
    """The older norm. It also takes away each vector's mean, and adds a bias."""

    name: str
    weight: Floats
    bias: Floats | float
    epsilon: float

    def __call__(self, x: Floats, batch: Batch = NO_CHUNKS) -> Floats:
        return layer_norm(x, self.weight, self.epsilon) + self.bias

    def __repr__(self) -> str:
        return f"LayerNorm({self.name}: {self.weight.size})"


Norm: TypeAlias = RMSNorm | LayerNorm


@layer
class Embedding:
    """Looks up a vector for each token. Those vectors start the residual stream."""

    tokens: Matrix  # [vocabulary, n_embd]
    scale: float = 1.0
    positions: Matrix | None = None  # [context, n_embd]: before RoPE, positions were learnt too
    adapters: tuple[LoRA, ...] = ()

    def __call__(self, batch: Batch) -> Floats:  # [tokens, n_embd]
        x = self.tokens.rows(batch.ids)
        for lora in self.adapters:  # a lookup is a product with a one-hot vector
            x = x + lora.scale * lora.a[:, batch.ids].T @ lora.b.T
        x = x * self.scale
        return x if self.positions is None else x + self.positions.rows(batch.positions)

    def __repr__(self) -> str:
        table, more = self.tokens, "" if self.positions is None else ", with position_embd"
        return f"Embedding(token_embd: {table.shape[0]} x {table.inputs}, {table.type}{more})"


@layer
class LayeredEmbedding(Embedding):
    """Gemma 4 also gives each token a short vector for every layer. Looking one up costs almost nothing."""

    per_layer: Matrix = field(kw_only=True)  # [vocabulary, layers * size]
    projection: Linear = field(kw_only=True)
    norm: RMSNorm = field(kw_only=True)

    def __call__(self, batch: Batch) -> Floats:
        x, size = super().__call__(batch), self.norm.weight.size
        looked_up = self.per_layer.rows(batch.ids).reshape(len(x), -1, size) * size**0.5
        projected = self.projection(x, batch).reshape(looked_up.shape) * x.shape[1] ** -0.5
        batch.layer_inputs = (
            looked_up + self.norm(projected, batch)
        ) * 0.5**0.5  # [tokens, layers, size]
        return x

    def __repr__(self) -> str:
        return f"{super().__repr__()}, with per_layer_token_embd"
