import gguf
import numpy as np
import pytest

from llmlab import LLMLabError
from llmlab.quant import dequantize, quantize
from llmlab.quant.table import FORMATS

EXACT = ["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"]


def weights():
    random = np.random.default_rng(0)
    rows = random.normal(size=(600, 256)) * 10.0 ** random.integers(-4, 2, (600, 1))
    rows[0], rows[1], rows[2] = 0, -0.25, np.arange(256) % 32 - 15.5
    rows[3] = np.tile([127, *np.arange(31) - 15.5], 8)  # every weight half way between two levels
    return rows.astype(np.float32)


@pytest.mark.parametrize("type", EXACT)
def test_the_bytes_and_the_weights_are_those_of_the_gguf_package(type):
    kind = gguf.GGMLQuantizationType[type]
    theirs = gguf.quants.quantize(weights(), kind)
    ours = quantize(weights(), type)
    assert ours.dtype == np.uint8
    assert np.array_equal(ours, theirs.view(np.uint8))
    assert dequantize(ours, type).tobytes() == gguf.quants.dequantize(theirs, kind).tobytes()


def test_block_sizes_are_those_of_the_gguf_package():
    for kind, sizes in gguf.GGML_QUANT_SIZES.items():
        format = FORMATS[kind.name]
        sizes = (32, 36) if kind.name == "Q8_1" else sizes  # the package is out of date there
        assert (format.id, format.block_size, format.layout.itemsize) == (kind.value, *sizes)


@pytest.mark.parametrize(
    ("array", "type", "words"),
    [
        (np.zeros((2, 33)), "Q8_0", "row of 33"),
        (np.zeros((2, 32)), "Q80", "Did you mean Q8_0"),
        (np.full((1, 32), np.nan), "Q4_0", "NaN"),
        (np.full((1, 32), 1e6), "F16", "too large for F16"),
        (np.zeros((1, 256)), "Q8_K", "cannot write Q8_K"),
    ],
)
def test_what_cannot_be_stored_is_refused(array, type, words):
    with pytest.raises(LLMLabError, match=words):
        quantize(array, type)


def test_rows_of_the_wrong_size_are_refused():
    with pytest.raises(LLMLabError, match="34 bytes"):
        dequantize(np.zeros((1, 35), np.uint8), "Q8_0")
