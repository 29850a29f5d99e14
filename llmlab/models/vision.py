"""Building an image encoder from one of llama.cpp's projector files, an "mmproj"."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from llmlab.arrays import Floats
from llmlab.checks import check_memory, optional, required_list, some_of
from llmlab.errors import FileError, UnsupportedError
from llmlab.gguf import GGUFFile
from llmlab.images.tiling import Tiling
from llmlab.kernels.numpy.activations import gelu, sigmoid, silu
from llmlab.kernels.numpy.matrix import Budget, Matrix
from llmlab.layers.basic import LayerNorm, Linear, Repeated, RMSNorm
from llmlab.layers.feed_forward import MLP
from llmlab.layers.vision import ImageEncoder, PixelShuffle, Pooling, VisionBlock
from llmlab.models.hyperparameters import Hyperparameters
from llmlab.models.loader import Loader

KINDS = ("idefics3", "mlp", "gemma3")
_LAST = {"idefics3": "mm.model.fc", "mlp": "mm.2", "gemma3": "mm.input_projection"}  # matrix
MOST_TILES_ACROSS = 16
_SAME_MODEL = "Give the mmproj that came with this model."


def tiling_of(file: GGUFFile) -> Tiling:
    """From the projector's header alone. One that llmlab cannot run is refused by name."""
    metadata = file.metadata
    if metadata.get("general.architecture") != "clip":
        raise FileError(f"{file.location} is not an mmproj. {_SAME_MODEL}")
    kind = metadata.get("clip.projector_type", metadata.get("clip.vision.projector_type", "mlp"))
    if metadata.get("clip.vision.image_grid_pinpoints"):
        kind = f"{kind}, with LLaVA 1.6's grid of tiles"
    elif kind == "mlp" and any("mm.3.weight" in part.tensors for part in file.parts):
        kind = "mlp_norm"
    if kind not in KINDS:
        raise UnsupportedError(
            f"{file.location} has a projector of the type {kind!s:.60}. llmlab runs {', '.join(KINDS)}."
        )
    hp = _sizes(file)
    size, longest = hp.size("image_size"), hp.count("preproc_image_size") * (kind == "idefics3")
    side = size // hp.size("patch_size") // _merge(kind, hp)
    if not 0 < side <= 64 or size > 4096 or longest > MOST_TILES_ACROSS * size:
        raise FileError(
            f"{file.location} has sizes that no image encoder has. Check any overrides: "
            f"preproc_image_size may be up to {MOST_TILES_ACROSS * size:,}."
        )
    return Tiling(kind, size, side, longest)


def _sizes(file: GGUFFile) -> Hyperparameters:
    return Hyperparameters({**file.metadata, "general.architecture": "clip.vision"})


def _merge(kind: str, hp: Hyperparameters) -> int:
    """How many patches, along each side, become one position."""
    return (
        1 if kind == "mlp" else hp.size("projector.scale_factor", 4 if kind == "gemma3" else None)
    )


def load_encoder(file: GGUFFile, n_embd: int, budget: float) -> ImageEncoder:
    """`n_embd` is the language model's width."""
    check_width(file, n_embd)
    tiling, hp = tiling_of(file), _sizes(file)
    loader, width, patch = Loader(file, hp, Budget(budget), []), hp.n_embd, hp.size("patch_size")
    check_memory("A tile's attention", 4 * (tiling.size // patch) ** 4, "Use another projector.")
    # LLaVA skips the last layer, which has lost the picture's details. So does llama.cpp, even in
    # an old file whose converter has already left one out.
    depth = hp.n_layer - (tiling.kind == "mlp")
    if wanted := optional(file.metadata, "clip.vision.feature_layer", list[int]()):
        if wanted[1:] or not 0 < wanted[0] <= hp.n_layer:
            raise UnsupportedError(f"llmlab cannot take an image's features from layers {wanted}.")
        depth = wanted[0]
    blocks = [_block(replace(loader, prefix=f"v.blk.{n}.")) for n in range(depth)]

    def norm(name: str) -> LayerNorm | None:
        return loader.layer_norm(name) if f"{name}.weight" in loader else None

    def vector(name: str) -> Floats | None:
        return loader.vector(name, width) if name in loader else None

    # A convolution whose stride is its size is a plain product with each flattened patch.
    rows = loader.array("v.patch_embd.weight", width, 3, patch, patch).reshape(width, -1)
    matrix = Matrix(np.ascontiguousarray(rows).view(np.uint8), "F32", rows.shape[1], loader.budget)
    patches = (tiling.size // patch) ** 2 + ("v.class_embd" in loader)
    encoder = ImageEncoder(
        tiling,
        mean=_colours(file, "image_mean"),
        deviation=_colours(file, "image_std"),
        patch_size=patch,
        patch_embedding=Linear("v.patch_embd", matrix, vector("v.patch_embd.bias")),
        class_embedding=vector("v.class_embd"),
        positions=loader.array("v.position_embd.weight", patches, width),
        input_norm=norm("v.pre_ln"),
        layers=Repeated(blocks),
        output_norm=norm("v.post_ln"),
        projector=_projector(tiling.kind, loader, n_embd),
    )
    skipped = tuple(f"v.blk.{n}." for n in range(depth, hp.n_layer + 1))
    if unused := [n for n in file.tensors if n not in loader.taken and not n.startswith(skipped)]:
        raise UnsupportedError(
            f"{file.location} has tensors that llmlab has no use for: {some_of(unused, 3)}."
        )
    return encoder


def _colours(file: GGUFFile, name: str) -> Floats:
    if len(values := required_list(file.metadata, f"clip.vision.{name}", float)) < 3:
        raise FileError(f"clip.vision.{name} must have a number for each of three colours.")
    return np.array(values[:3], np.float32)


def _block(blk: Loader) -> VisionBlock:
    hp, metadata = blk.hp, blk.file.metadata
    width, hidden = hp.n_embd, hp.size("feed_forward_length")
    activation = (
        gelu
        if metadata.get("clip.use_gelu")
        else silu
        if metadata.get("clip.use_silu")
        else quick_gelu
    )
    # Older converters swapped these two names.
    blk.require("ffn_down.weight")
    is_swapped = blk.file.tensors[f"{blk.prefix}ffn_down.weight"].shape[-1] == width
    up, down = ("ffn_down", "ffn_up") if is_swapped else ("ffn_up", "ffn_down")
    if width % hp.n_head:
        raise FileError(
            f"The image encoder's {hp.n_head} heads do not divide its width of {width}."
        )
    q, k, v, output = (blk.linear(f"attn_{name}", width, width) for name in ("q", "k", "v", "out"))
    mlp = MLP(blk.linear(up, hidden, width), activation, blk.linear(down, width, hidden))
    return VisionBlock(
        blk.layer_norm("ln1"), hp.n_head, q, k, v, output, blk.layer_norm("ln2"), mlp
    )


def quick_gelu(x: Floats) -> Floats:
    """The cheaper form of GELU that CLIP was trained with."""
    return x * sigmoid(1.702 * x)


def check_width(file: GGUFFile, n_embd: int) -> None:
    """Refuse a projector that was made for a language model of another width."""
    kind = tiling_of(file).kind
    if (last := file.tensors.get(f"{_LAST[kind]}.weight")) is None:
        raise FileError(
            f"{file.location} lacks the tensor {_LAST[kind]}.weight. Download it again."
        )
    if (theirs := last.shape[-1 if kind == "gemma3" else 0]) != n_embd:
        raise FileError(
            f"{file.location} makes embeddings of {theirs:,} numbers, and the model takes "
            f"{n_embd:,}. {_SAME_MODEL}"
        )


def _projector(kind: str, loader: Loader, n_embd: int) -> Callable[[Floats], Floats]:
    hp, width, last = loader.hp, loader.hp.n_embd, _LAST[kind]
    shape, merge = loader.file.tensors[f"{last}.weight"].shape, _merge(kind, hp)
    if kind == "idefics3":
        return PixelShuffle(merge, loader.linear(last, n_embd, width * merge**2))
    if kind == "mlp":
        return MLP(loader.linear("mm.0", shape[-1], width), gelu, loader.linear(last, *shape))
    weight = loader.array("mm.soft_emb_norm.weight", width)
    norm = RMSNorm("mm.soft_emb_norm", weight, hp.number("attention.layer_norm_epsilon"))
    return Pooling(merge, norm, loader.array(f"{last}.weight", width, n_embd))
