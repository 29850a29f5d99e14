"""Building layers from a file's tensors. Each shape is checked, and no tensor may be left over."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from llmlab.arrays import Floats, Ints
from llmlab.cache.memory import KVMemory, Memory, StateMemory
from llmlab.errors import FileError, UnsupportedError
from llmlab.gguf import GGUFFile, Tensor
from llmlab.kernels.numpy.activations import Activation, sigmoid, softmax
from llmlab.kernels.numpy.attention import Scoring
from llmlab.kernels.numpy.matrix import Budget, Matrix
from llmlab.kernels.numpy.rope import Rotate, frequencies, yarn
from llmlab.layers.attention import Attention, Rope
from llmlab.layers.basic import Embedding, LayerNorm, Linear, Norm, Repeated, RMSNorm
from llmlab.layers.blocks import AnyBlock
from llmlab.layers.decoder import Decoder
from llmlab.layers.feed_forward import MLP, GatedMLP, MixtureOfExperts, Routing
from llmlab.layers.recurrent import Convolution
from llmlab.models.hyperparameters import Hyperparameters


@dataclass(frozen=True)
class Loader:
    """What a family's function is given. It reads the tensors whose names start with `prefix`."""

    file: GGUFFile
    hp: Hyperparameters
    budget: Budget
    memories: list[Memory]  # of every layer
    prefix: str = ""  # such as "blk.3."
    index: int = 0  # of that layer
    taken: set[str] = field(default_factory=set)  # the tensors that some layer has used
    _matrices: dict[str, Matrix] = field(default_factory=dict)  # so that a tied one is decoded once

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.file.tensors

    def blocks(self) -> list["Loader"]:
        """A loader for each layer."""
        return [replace(self, prefix=f"blk.{n}.", index=n) for n in range(self.hp.n_layer)]

    # This layer's sizes

    @property
    def kv(self) -> KVMemory:
        if not isinstance(memory := self.memories[self.index], KVMemory):
            raise FileError(
                f"The header says that layer {self.index} does not attend, but it must."
            )
        return memory

    @property
    def state(self) -> StateMemory | None:
        """None unless the layer is recurrent."""
        return memory if isinstance(memory := self.memories[self.index], StateMemory) else None

    def size(self, name: str) -> int:
        """A size that the file may list for each layer."""
        return self.hp.per_layer(name, 0)[self.index] or self.hp.size(name)

    # Tensors

    def require(self, *names: str) -> None:
        for name in names:
            if name not in self:
                raise FileError(
                    f"The file lacks the tensor {self.prefix}{name}. Download or convert it again."
                )

    def tensor(self, name: str, *shape: int) -> Tensor:
        """A first axis of 1 may be left out, as llama.cpp's own tools leave it out."""
        self.require(name)
        name = self.prefix + name
        if (tensor := self.file.tensors[name]).shape != shape and (1, *tensor.shape) != shape:
            raise FileError(
                f"Tensor {name} has shape {tensor.shape}, but the metadata calls for {shape}. "
                "Convert the model again, or check any overrides."
            )
        self.taken.add(name)
        return tensor

    def array(self, name: str, *shape: int) -> Floats:
        """A small tensor, decoded now."""
        return self.tensor(name, *shape).dequantize().reshape(shape)

    def vector(self, name: str, size: int) -> Floats:
        """A small tensor that some files store as one row, or as one column."""
        self.require(name)
        shape = self.file.tensors[self.prefix + name].shape
        return self.array(name, *(shape if shape in ((1, size), (size, 1)) else [size])).ravel()

    def matrix(self, name: str, *shape: int) -> Matrix:
        """A large tensor [..., inputs], left as it is stored. Its other axes become the rows."""
        tensor = self.tensor(name, *shape)
        rows = tensor.blocks.reshape(-1, tensor.blocks.shape[-1])
        return self._matrices.setdefault(
            tensor.name, Matrix(rows, tensor.type, shape[-1], self.budget)
        )

    # Small layers

    def linear(self, name: str, outputs: int, inputs: int) -> Linear:
        """It has a bias if the file has one."""
        weight = self.matrix(f"{name}.weight", outputs, inputs)
        bias = self.array(f"{name}.bias", outputs) if f"{name}.bias" in self else None
        return Linear(self.prefix + name, weight, bias)

    def rms_norm(self, name: str, *shape: int) -> RMSNorm:
        weight = self.array(f"{name}.weight", *(shape or [self.hp.n_embd]))
        return RMSNorm(
            self.prefix + name, weight, self.hp.number("attention.layer_norm_rms_epsilon")
        )

    def layer_norm(self, name: str, heads: int = 0) -> LayerNorm:
        """With `heads`, it is a norm for each head of the queries or keys, and has no bias."""
        shape = (heads, self.hp.head_dim) if heads else (self.hp.n_embd,)
        weight = self.array(f"{name}.weight", *shape)
        bias = 0.0 if heads else self.array(f"{name}.bias", *shape)
        return LayerNorm(
            self.prefix + name, weight, bias, self.hp.number("attention.layer_norm_epsilon")
        )

    def embedding(self, scale: float = 1.0, positions: Matrix | None = None) -> Embedding:
        return Embedding(
            self.matrix("token_embd.weight", self.hp.n_vocab, self.hp.n_embd), scale, positions
        )

    def convolution(self, name: str, memory: StateMemory) -> Convolution:
        earlier, channels = memory.recent
        taps = self.array(f"{name}.weight", channels, earlier + 1).T.copy()
        bias = self.array(f"{name}.bias", channels) if f"{name}.bias" in self else 0.0
        return Convolution(self.prefix + name, taps.copy(), bias)

    # The parts of a block

    def rope(
        self, rotate: Rotate, base: str = "rope.freq_base", turns: tuple[float, float] = (32, 1)
    ) -> Rope:
        """The model's RoPE, with any scaling that lets it reach past the length it was trained on."""
        hp, original = self.hp, self.hp.original_context
        plain = frequencies(hp.rope_dim("rope.dimension_count", hp.head_dim), hp.rope_base(base))
        scaled, magnitude = plain / hp.rope_factor, hp.number("rope.scaling.attn_factor", 1.0)
        if hp.is_yarn:
            scaled = yarn(
                plain, hp.rope_factor, original, turns, hp.flag("rope.scaling.yarn_truncate", True)
            )
            magnitude *= hp.yarn_magnitude()

        def slowed(name: str) -> Floats:  # each pair by a factor of its own
            return scaled / self.array(f"{name}.weight", len(plain))

        if "rope_freqs.weight" in self:  # Llama 3
            return Rope(rotate, slowed("rope_freqs"), magnitude)
        if "rope_factors_short.weight" in self:  # Phi-3
            short, long = slowed("rope_factors_short"), slowed("rope_factors_long")
            return Rope(rotate, short, magnitude, long, original)
        return Rope(rotate, scaled, magnitude)

    def attention(
        self,
        rope: Rope | None,
        scoring: Scoring | None = None,
        q_norm: Norm | None = None,
        k_norm: Norm | None = None,
        qkv: Iterable[Linear] | None = None,
    ) -> Attention:
        """Its window is the one that the header gives this layer."""
        memory, heads = self.kv, self.size("attention.head_count")
        if heads % memory.kv_heads:
            raise FileError(
                f"The model's {heads} heads cannot share {memory.kv_heads} KV heads evenly."
            )
        q, k, v = qkv or self.qkv(heads)
        output = self.linear("attn_output", self.hp.n_embd, heads * memory.value_dim)
        # A sum of n products grows as sqrt(n).
        scoring = replace(scoring or Scoring(scale=memory.key_dim**-0.5), window=memory.window)
        return Attention(self.index, heads, memory, scoring, q, k, v, q_norm, k_norm, rope, output)

    def qkv(self, heads: int) -> list[Linear]:
        memory, n_embd = self.kv, self.hp.n_embd
        sizes = {
            "attn_q": heads * memory.key_dim,
            "attn_k": memory.kv_heads * memory.key_dim,
            "attn_v": memory.kv_heads * memory.value_dim,
        }
        if "attn_qkv.weight" in self:
            return _split(self.linear("attn_qkv", sum(sizes.values()), n_embd), sizes.values())
        return [self.linear(name, size, n_embd) for name, size in sizes.items()]

    def head_norms(self) -> tuple[RMSNorm, RMSNorm]:
        """The norms of each query head and each key head."""
        return self.rms_norm("attn_q_norm", self.kv.key_dim), self.rms_norm(
            "attn_k_norm", self.kv.key_dim
        )

    def mlp(self, activation: Activation) -> MLP:
        n_ff, n_embd = self.size("feed_forward_length"), self.hp.n_embd
        return MLP(
            self.linear("ffn_up", n_ff, n_embd), activation, self.linear("ffn_down", n_embd, n_ff)
        )

    def gated_mlp(
        self,
        activation: Activation,
        suffix: str = "",
        n_ff: int | None = None,
        stacked: bool = False,
    ) -> GatedMLP:
        """If `stacked`, the gate is stored as the first half of `ffn_up`."""
        n_ff, n_embd = n_ff or self.size("feed_forward_length"), self.hp.n_embd
        if stacked:
            gate, up = _split(self.linear("ffn_up", 2 * n_ff, n_embd), [n_ff, n_ff])
        else:
            gate, up = (self.linear(f"ffn_{name}{suffix}", n_ff, n_embd) for name in ("gate", "up"))
        return GatedMLP(gate, up, activation, self.linear(f"ffn_down{suffix}", n_embd, n_ff))

    def experts(
        self, activation: Activation, kind: type[GatedMLP] = GatedMLP, **routing: Any
    ) -> MixtureOfExperts:
        """`routing` has any fields of `Routing` that are not the usual ones."""
        hp = self.hp
        count, n_ff = hp.size("expert_count"), hp.n_ff_expert
        rule = Routing(
            used=hp.size("expert_used_count"),
            groups=hp.count("expert_group_count") or 1,
            groups_used=hp.count("expert_group_used_count") or 1,
            **routing,
        )
        if count % rule.groups or rule.used > count // rule.groups * rule.groups_used:
            raise FileError(
                f"This model cannot choose {rule.used} of its {count} experts as it says."
            )

        def stack(name: str, outputs: int, inputs: int) -> list[Linear]:  # one for each expert
            tensor = self.tensor(f"{name}.weight", count, outputs, inputs)
            biases = self.array(f"{name}.bias", count, outputs) if f"{name}.bias" in self else None
            return [
                Linear(
                    f"{self.prefix}{name}[{n}]",
                    Matrix(blocks, tensor.type, inputs, self.budget),
                    None if biases is None else biases[n],
                    place=(n,),
                )
                for n, blocks in enumerate(tensor.blocks)
            ]

        router = self.linear("ffn_gate_inp", count, hp.n_embd)
        bias = self.array("exp_probs_b.bias", count) if "exp_probs_b.bias" in self else 0.0
        if "ffn_gate_up_exps.weight" in self:
            both = stack("ffn_gate_up_exps", 2 * n_ff, hp.n_embd)
            gates, ups = map(list, zip(*(_split(each, [n_ff, n_ff]) for each in both), strict=True))
        else:
            gates, ups = (stack(f"ffn_{name}_exps", n_ff, hp.n_embd) for name in ("gate", "up"))
        downs = stack("ffn_down_exps", hp.n_embd, n_ff)
        experts = Repeated(map(kind, gates, ups, [activation] * count, downs))
        return MixtureOfExperts(self.index, router, rule, bias, experts)

    def expert_gate(self, default: Activation) -> Activation:
        """What turns a router's logits into weights, in a family whose files may choose."""
        if (number := self.hp.count("expert_gating_func")) > 2:
            raise UnsupportedError(f"llmlab has no expert gating function number {number}.")
        return (default, softmax, sigmoid)[number]

    def decoder(
        self,
        embedding: Embedding,
        layers: Iterable[AnyBlock],
        output_norm: Norm,
        logit_cap: float | None = None,
    ) -> Decoder:
        # A small model often scores tokens with the same matrix that embeds them.
        name = "output" if "output.weight" in self else "token_embd"
        output = self.linear(name, self.hp.n_vocab, self.hp.n_embd)
        return Decoder(
            embedding, Repeated(layers), output_norm, output, logit_cap, self.file, self.budget
        )


def _split(stacked: Linear, sizes: Iterable[int]) -> list[Linear]:
    """The layers that a file stores as one matrix. They are views of it, and not copies."""
    ends = pairwise(accumulate(sizes, initial=0))
    return [stacked.part(slice(start, end), f"{start}:{end}") for start, end in ends]


def interleaved(stacked: Linear, groups: int, sizes: Iterable[int]) -> list[Ints]:
    """Each part's rows, in a matrix that has a few rows of each part for every group in turn."""
    rows = np.arange(stacked.weight.shape[0]).reshape(groups, -1)
    return [rows[:, start:end].ravel() for start, end in pairwise(accumulate(sizes, initial=0))]
