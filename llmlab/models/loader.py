"""Building layers from a file's tensors. Each shape is checked, and no tensor may be left over."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Any

from llmlab.arrays import Floats
from llmlab.errors import FileError
from llmlab.gguf import GGUFFile, Tensor
from llmlab.kernels.numpy.activations import Activation
from llmlab.kernels.numpy.attention import Scoring
from llmlab.kernels.numpy.matrix import Budget, Matrix
from llmlab.kernels.numpy.rope import Rotate, frequencies, yarn
from llmlab.layers.attention import Attention, Rope
from llmlab.layers.basic import Embedding, LayerNorm, Linear, Norm, Repeated, RMSNorm
from llmlab.layers.decoder import AnyBlock, Decoder
from llmlab.layers.feed_forward import MLP, GatedMLP, MixtureOfExperts, Routing
from llmlab.models.hyperparameters import Hyperparameters


@dataclass(frozen=True)
class Loader:
    """What a family's function is given. It reads the tensors whose names start with `prefix`."""

    file: GGUFFile
    hp: Hyperparameters
    budget: Budget
    prefix: str = ""  # such as "blk.3."
    index: int = 0  # of that layer
    taken: set[str] = field(default_factory=set)  # the tensors that some layer has used
    _matrices: dict[str, Matrix] = field(default_factory=dict)  # so that a tied one is decoded once

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.file.tensors

    def blocks(self) -> list["Loader"]:
        """A loader for each layer."""
        return [replace(self, prefix=f"blk.{n}.", index=n) for n in range(self.hp.n_layer)]

    # Tensors

    def require(self, *names: str) -> None:
        for name in names:
            if name not in self:
                raise FileError(
                    f"The file lacks the tensor {self.prefix}{name}. Download or convert it again."
                )

    def tensor(self, name: str, *shape: int) -> Tensor:
        self.require(name)
        name = self.prefix + name
        if (tensor := self.file.tensors[name]).shape != shape:
            raise FileError(
                f"Tensor {name} has shape {tensor.shape}, but the metadata calls for {shape}. "
                "Convert the model again, or check any overrides."
            )
        self.taken.add(name)
        return tensor

    def array(self, name: str, *shape: int) -> Floats:
        """A small tensor, decoded now."""
        return self.tensor(name, *shape).dequantize()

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

    def rms_norm(self, name: str, size: int | None = None) -> RMSNorm:
        weight = self.array(f"{name}.weight", size or self.hp.n_embd)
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

    # The parts of a block

    def rope(self, rotate: Rotate) -> Rope:
        """The model's RoPE, with any scaling that lets it reach past the length it was trained on."""
        hp = self.hp
        rope_dim = hp.size("rope.dimension_count", hp.head_dim)
        if rope_dim % 2 or not 4 <= rope_dim <= hp.head_dim:
            raise FileError(
                f"RoPE cannot rotate {rope_dim} features, in pairs, of a head's {hp.head_dim}."
            )
        plain = frequencies(rope_dim, hp.rope_base("rope.freq_base"))
        original = hp.count("rope.scaling.original_context_length") or hp.size("context_length")
        scaled, magnitude = plain / hp.rope_factor, hp.number("rope.scaling.attn_factor", 1.0)
        if hp.is_yarn:
            scaled, magnitude = (
                yarn(plain, hp.rope_factor, original),
                magnitude * hp.yarn_magnitude(),
            )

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
    ) -> Attention:
        hp, memory = self.hp, self.hp.memory[self.index]
        sizes = {
            "attn_q": hp.n_head * memory.key_dim,
            "attn_k": memory.kv_heads * memory.key_dim,
            "attn_v": memory.kv_heads * memory.value_dim,
        }
        if "attn_qkv.weight" in self:
            q, k, v = _split(
                self.linear("attn_qkv", sum(sizes.values()), hp.n_embd), sizes.values()
            )
        else:
            q, k, v = (self.linear(name, size, hp.n_embd) for name, size in sizes.items())
        output = self.linear("attn_output", hp.n_embd, hp.n_head * memory.value_dim)
        # A sum of n products grows as sqrt(n).
        scoring = scoring or Scoring(scale=hp.head_dim**-0.5)
        return Attention(
            self.index, hp.n_head, memory, scoring, q, k, v, q_norm, k_norm, rope, output
        )

    def mlp(self, activation: Activation) -> MLP:
        n_ff, n_embd = self.hp.size("feed_forward_length"), self.hp.n_embd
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
        n_ff, n_embd = n_ff or self.hp.size("feed_forward_length"), self.hp.n_embd
        if stacked:
            gate, up = _split(self.linear("ffn_up", 2 * n_ff, n_embd), [n_ff, n_ff])
        else:
            gate, up = (self.linear(f"ffn_{name}{suffix}", n_ff, n_embd) for name in ("gate", "up"))
        return GatedMLP(gate, up, activation, self.linear(f"ffn_down{suffix}", n_embd, n_ff))

    def experts(self, activation: Activation, **routing: Any) -> MixtureOfExperts:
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
            matrices = (
                Matrix(blocks, tensor.type, inputs, self.budget) for blocks in tensor.blocks
            )
            return [
                Linear(f"{self.prefix}{name}[{n}]", matrix) for n, matrix in enumerate(matrices)
            ]

        router = self.linear("ffn_gate_inp", count, hp.n_embd)
        bias = self.array("exp_probs_b.bias", count) if "exp_probs_b.bias" in self else 0.0
        if "ffn_gate_up_exps.weight" in self:
            both = stack("ffn_gate_up_exps", 2 * n_ff, hp.n_embd)
            gates, ups = map(list, zip(*(_split(each, [n_ff, n_ff]) for each in both), strict=True))
        else:
            gates, ups = (stack(f"ffn_{name}_exps", n_ff, hp.n_embd) for name in ("gate", "up"))
        downs = stack("ffn_down_exps", hp.n_embd, n_ff)
        experts = Repeated(map(GatedMLP, gates, ups, [activation] * count, downs))
        return MixtureOfExperts(self.index, router, rule, bias, experts)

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
    return [
        Linear(
            f"{stacked.name}[{start}:{end}]",
            stacked.weight.part(slice(start, end)),
            None if stacked.bias is None else stacked.bias[start:end],
        )
        for start, end in pairwise(accumulate(sizes, initial=0))
    ]
