import gguf
import numpy as np
import pytest

from llmlab.quant import compare_formats, dequantize, quantize
from llmlab.quant.anatomy import Block
from llmlab.quant.table import BLOCK_FORMATS, FORMATS
from tests import peers

NAMES = [format.name for format in BLOCK_FORMATS]
NEWEST = ["Q1_0", "Q2_0"]  # the gguf package cannot decode these yet


def any_bytes(name):
    return np.random.default_rng(0).integers(0, 256, (200, FORMATS[name].row_bytes(1024)), np.uint8)


def same_bits(a, b):
    return ((a.view(np.uint32) == b.view(np.uint32)) | (np.isnan(a) & np.isnan(b))).all()


def error(blocks, name, weights):
    return np.linalg.norm(dequantize(blocks, name) - weights) / np.linalg.norm(weights)


@pytest.fixture(scope="module")
def real(smol):
    """Rows from the start, the middle and the end of a real model."""
    names = ["token_embd", "blk.0.attn_q", "blk.15.ffn_down", "blk.29.attn_v"]
    return [smol.file.tensors[f"{n}.weight"].dequantize()[:128].reshape(-1, 256) for n in names]


@pytest.mark.parametrize("name", [name for name in NAMES if name not in NEWEST])
def test_any_bytes_decode_bit_for_bit_as_in_the_gguf_package(name):
    with np.errstate(all="ignore"):
        theirs = gguf.quants.dequantize(any_bytes(name), gguf.GGMLQuantizationType[name])
    assert same_bits(dequantize(any_bytes(name), name), theirs)


@pytest.mark.parametrize("name", [*NEWEST, "Q8_K"])
def test_the_rest_decode_bit_for_bit_as_in_llama_cpp(name):
    theirs = peers.llama_dequantize(any_bytes(name), FORMATS[name])
    assert same_bits(dequantize(any_bytes(name), name), theirs)


@pytest.mark.parametrize("name", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"])
def test_blocks_of_32_are_llama_cpps_bytes(real, name):
    for weights in real:
        assert np.array_equal(quantize(weights, name), peers.llama_quantize(weights, FORMATS[name]))


@pytest.mark.parametrize("name", ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"])
def test_k_quants_are_at_most_3_percent_worse_than_llama_cpps(real, name, record_property):
    random = np.random.default_rng(0)
    made = [
        random.normal(size=(64, 256)),
        random.standard_t(3, (64, 256)),
        random.random((64, 256)),
    ]
    ratios = [
        error(quantize(w, name), name, w) / error(peers.llama_quantize(w, FORMATS[name]), name, w)
        for w in [*real, *(array.astype(np.float32) for array in made)]
    ]
    record_property("error ratios", np.round(ratios, 3).tolist())
    assert max(ratios) < 1.03


@pytest.mark.parametrize("name", [name for name in NAMES if name[0] != "Q" or name in NEWEST])
@pytest.mark.thorough(keep_every=3)
def test_the_other_encoders_are_too(real, name):
    weights = real[2][:32]
    theirs = peers.llama_quantize(weights, FORMATS[name])
    assert error(quantize(weights, name), name, weights) < 1.03 * error(theirs, name, weights)


@pytest.mark.parametrize("name", NAMES)
def test_zeros_tiny_weights_and_constants_encode_cleanly(name):
    rows = np.array([[0.0], [1e-38], [0.25], [-0.25]], np.float32).repeat(256, axis=1)
    decoded = dequantize(quantize(rows, name), name)
    assert np.abs(decoded[:2]).max() < 1e-30
    assert np.abs(decoded[2:] - rows[2:]).mean() < 0.07


@pytest.mark.parametrize("name", ["TQ1_0", "TQ2_0"])
def test_ternary_weights_are_kept_exactly(name):
    weights = np.random.default_rng(0).integers(-1, 2, (8, 256)) / 8
    assert np.array_equal(dequantize(quantize(weights, name), name), weights)


@pytest.mark.parametrize("name", NAMES)
def test_the_picture_shows_every_byte_and_the_same_weights(name):
    format = FORMATS[name]
    data = quantize(np.random.default_rng(0).normal(size=format.block_size), name)
    block = Block(format, data.tobytes(), before=None)
    assert b"".join(block.fields.values()) == block.data
    assert np.array_equal(block.after, dequantize(data, name))


def test_more_bits_cost_less():
    names = ["Q8_0", "Q6_K", "Q4_K", "Q2_K"]
    costs = compare_formats(np.random.default_rng(0).normal(size=(40, 1000)), reversed(names))
    assert [(name, cost.bits) for name, cost in costs.items()] == list(
        zip(names, [8.5, 6.5625, 4.5, 2.625], strict=True)
    )
    assert sorted(names, key=lambda name: costs[name].error) == names
