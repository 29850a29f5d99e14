"""Each fast kernel beside its numpy twin. `test_elsewhere.py` runs this file on other instructions too."""

import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

import llmlab
from llmlab.kernels import NUMPY, Kernels, fast_merger
from llmlab.kernels.numpy import rope
from llmlab.kernels.numpy.activations import sigmoid, silu
from llmlab.kernels.numpy.attention import Scoring
from llmlab.kernels.numpy.matrix import Budget, Matrix, round_activations
from llmlab.kernels.numpy.recurrent import scan_by_token
from llmlab.layers.basic import Linear
from llmlab.layers.batch import Batch, Chunk
from llmlab.layers.feed_forward import GatedMLP
from llmlab.quant import dequantize, quantize
from llmlab.quant.table import find_format
from llmlab.tokenizer.bpe import merge
from tests import families, peers

FLOATS, K_FORMATS = ["F32", "F16", "BF16"], [f"Q{bits}_K" for bits in range(2, 7)]
QUANTIZED = ["Q8_0", "Q4_0", "Q5_0", *K_FORMATS, "IQ4_NL", "IQ4_XS", "MXFP4"]
ROUNDING = Kernels("twin", lambda x, m: NUMPY.matmul(round_activations(x, 15, x.shape[1]), m))


@pytest.fixture(scope="module")
def fast():
    peers.module("numba")
    return peers.module("llmlab.kernels.numba.twins").NUMBA


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def matrix(type, rows, inputs, seed=0):
    blocks = quantize(normal(min(rows, 50), inputs, seed=seed) / inputs**0.5, type)
    return Matrix(blocks[np.arange(rows) % 50], type, inputs, Budget(0))


def swiglu(x, gate, up, down):
    layer = GatedMLP(Linear("gate", gate), Linear("up", up), silu, Linear("down", down))
    return layer(x, Batch((), NUMPY))


def assert_close(ours, twin, tolerance=1e-5):
    assert (ours.shape, ours.dtype) == (twin.shape, np.float32)
    assert np.abs(ours - twin).max(initial=0) <= tolerance * np.abs(twin).max(initial=0)


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [0, 1, 3, 4, 9, 13, 33, 64])
@pytest.mark.parametrize("rows", [1, 7, 403])
@pytest.mark.parametrize("type", FLOATS + QUANTIZED)
def test_matmul(fast, type, rows, tokens):
    x, weights = normal(tokens, 512), matrix(type, rows, 512)
    twin = ROUNDING if type in QUANTIZED else NUMPY
    ours = fast.matmul(x, weights)
    assert "kept" not in vars(weights)  # so numpy had no part in it
    assert_close(ours, twin.matmul(x, weights), 3e-5)


@pytest.mark.parametrize("type", FLOATS + QUANTIZED)
def test_any_bytes_are_read_as_numpy_reads_them(fast, type):
    blocks = np.random.default_rng(0).integers(
        0, 256, (300, find_format(type).row_bytes(256)), np.uint8
    )
    with np.errstate(all="ignore"):
        expected = dequantize(blocks, type)
        sound = (np.abs(expected) < 1e30).all(axis=1)
        weights = Matrix(blocks, type, 256, Budget(0))
        for tokens in (
            np.eye(256, dtype="f4"),
            np.eye(256, dtype="f4")[::23],
        ):  # by tiles, and by rows
            ours = fast.matmul(tokens, weights).T
            gaps = np.abs(ours[sound] - expected[sound] @ tokens.T).max(axis=1, initial=0)
            assert (gaps <= 1e-6 * np.abs(expected[sound]).max(axis=1, initial=0)).all()
            if type == "MXFP4":  # no scale of its own is NaN, and a weight overflows by itself
                continue
            assert not np.isfinite(ours[~np.isfinite(expected).all(axis=1)]).all(axis=1).any()


def test_every_float16(fast):
    halves = np.arange(2**16, dtype=np.uint16)
    blocks = halves[np.isfinite(halves.view("f2"))].view(np.uint8).reshape(-1, 128)
    ours = fast.matmul(np.eye(64, dtype="f4"), Matrix(blocks, "F16", 64, Budget(0)))
    assert np.array_equal(ours.T, dequantize(blocks, "F16"))


@pytest.mark.parametrize("type", QUANTIZED)
def test_the_largest_sums_do_not_overflow(fast, type):
    blocks = quantize(np.full((4, 256), -1.0), type)
    x, weights = np.full((1, 256), 3, "f4"), Matrix(blocks, type, 256, Budget(0))
    assert_close(fast.matmul(x, weights), NUMPY.matmul(x, weights))


@pytest.mark.parametrize("tokens", [1, 4, 20])
def test_nor_does_the_very_largest_which_no_encoder_writes(fast, tokens):
    blocks = np.zeros((4, 210), "u1")  # every level is -32, and every multiplier -128
    blocks[:, 192:208], blocks[:, 208:] = 128, np.ones(1, "f2").view("u1")
    x, weights = np.full((tokens, 256), 3, "f4"), Matrix(blocks, "Q6_K", 256, Budget(0))
    assert_close(fast.matmul(x, weights), NUMPY.matmul(x, weights))


@pytest.mark.parametrize("tokens", [1, 20])
def test_arrays_that_the_decoder_never_makes(fast, tokens):
    x, every_other = normal(tokens, 64), matrix("F16", 40, 64).part(slice(None, None, 2))
    assert_close(fast.matmul(x, every_other), NUMPY.matmul(x, every_other))
    whole = matrix("F16", 40, 64)
    assert_close(fast.matmul(x.astype("f8"), whole), NUMPY.matmul(x, whole))
    with pytest.raises(ValueError, match="broadcast"):
        fast.rms_norm(x, normal(65), 1e-5)
    with pytest.raises(ValueError, match=r"reshape|mismatch"):
        fast.attend(normal(tokens, 5, 16), normal(3, 20, 16), normal(3, 20, 16), Scoring(1.0))


def test_zeros_and_nan_in_the_activations(fast):
    x = np.zeros((2, 64), "f4")
    x[1, 5] = np.nan
    product = fast.matmul(x, matrix("Q8_0", 8, 64))
    assert (not product[0].any(), np.isnan(product[1]).all()) == (True, True)


@pytest.mark.parametrize(("type", "inputs"), [("Q4_1", 64), ("TQ2_0", 256), ("F16", 40)])
def test_other_types_and_widths_fall_back_on_numpy(fast, type, inputs):
    x, weights = normal(2, inputs), matrix(type, inputs, inputs)
    assert np.array_equal(fast.matmul(x, weights), NUMPY.matmul(x, weights))
    assert_close(fast.fused_swiglu(x, *[weights] * 3), swiglu(x, *[weights] * 3))


@pytest.mark.parametrize("tokens", [1, 5, 40])
def test_kernels_that_take_three_matrices(fast, tokens):
    x = 20 * normal(tokens, 256)
    three = matrix("Q4_K", 96, 256), matrix("F16", 96, 256, seed=1), matrix("Q8_0", 32, 256)
    for ours, twin in zip(
        fast.matmuls(x, *three), (NUMPY.matmul(x, m) for m in three), strict=True
    ):
        assert_close(ours, twin, 2e-4)  # the rounding to 15 bits
    three = (*three[:2], matrix("Q5_0", 256, 96))
    assert_close(fast.fused_swiglu(x, *three), swiglu(x, *three), 5e-4)


@pytest.mark.parametrize("shape", [(1, 576), (5, 7), (3, 4, 16)])
def test_rms_norm(fast, shape):
    x, weight = normal(*shape), normal(shape[-1])
    assert_close(fast.rms_norm(x, weight, 0.1), NUMPY.rms_norm(x, weight, 0.1))


@pytest.mark.parametrize("pairs", [4, 8])
@pytest.mark.parametrize(
    "rotate_pairs", [rope.rotate_neighbours, rope.rotate_halves, rope.rotate_last_neighbours]
)
def test_rotate(fast, rotate_pairs, pairs):
    cos_sin = rope.cos_sin_at(np.arange(5, 8), rope.frequencies(2 * pairs, 100))
    q, k = normal(3, 4, 16), normal(3, 2, 32)[..., 16:]
    for ours, twin in zip(
        fast.rope(rotate_pairs, q, k, cos_sin),
        NUMPY.rope(rotate_pairs, q, k, cos_sin),
        strict=True,
    ):
        assert_close(ours, twin)


@pytest.mark.parametrize(
    ("tokens", "positions"),
    [(1, 1), (1, 25), (3, 700), (8, 8), (9, 9), (32, 32), (33, 40), (97, 500)],
)
@pytest.mark.parametrize(
    "scoring", [Scoring(0.2), Scoring(3.0), Scoring(0.2, 7), Scoring(1.0, 300, 2.0)]
)
def test_attend(fast, tokens, positions, scoring):
    q, k = normal(tokens, 6, 32), normal(positions, 2, 32).swapaxes(0, 1)
    for v in (normal(2, positions, 48), k[..., :16], normal(2, positions, 10)):
        assert_close(fast.attend(q, k, v, scoring), NUMPY.attend(q, k, v, scoring), 3e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", families.VARIANTS)
def test_every_family_token_by_token_and_in_a_batch(fast, tmp_path, name):
    model, ids = llmlab.load(families.write(name, tmp_path)), list(range(20, 70))
    logits = families.logits_by_parts(model, np.split(ids, [36, 37, 38, 43]), fast)
    assert np.abs(logits - model.logits(ids)).max() < 1e-3


def test_several_threads_may_call_at_once_and_helpers_wake_again(fast):
    weights, inputs = matrix("Q8_0", 2000, 256), [normal(1, 256, seed=n) for n in range(6)]
    expected = [fast.matmul(x, weights) for x in inputs]
    time.sleep(0.05)

    def is_steady(n):
        return all(np.array_equal(fast.matmul(inputs[n], weights), expected[n]) for _ in range(300))

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(is_steady, range(6)))


def multiply(results):
    results.put(
        peers.module("llmlab.kernels.numba.twins")
        .NUMBA.matmul(normal(1, 256), matrix("Q8_0", 2000, 256))
        .sum()
    )


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="no fork here")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_they_work_after_a_fork(fast):
    forking = multiprocessing.get_context("fork")
    multiply(results := forking.Queue())
    expected = results.get(timeout=60)
    (child := forking.Process(target=multiply, args=[results])).start()
    assert results.get(timeout=60) == expected
    child.join()


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "mixtral", "gemma3", None])
def test_all_the_layers_in_one_call(fast, tiny_path, tmp_path, family):
    decoder = llmlab.load(families.write(family, tmp_path) if family else tiny_path).decoder
    calls = []

    def counted(layers):
        run = fast.fused_layers(layers)
        return lambda *arguments: (calls.append(1), run(*arguments))[1]

    def streams(fuse):
        a, b, kernels = (
            decoder.new_cache(99),
            decoder.new_cache(99),
            replace(fast, fused_layers=fuse),
        )
        batches = [
            [Chunk(a, range(30, 50))],
            *([Chunk(a, [n]), Chunk(b, [n, 7])] for n in range(30)),
        ]
        return np.concatenate([x for chunks in batches for x in decoder.forward(chunks, kernels)])

    assert_close(streams(counted), streams(None))
    assert len(calls) == (0 if family in ("mixtral", "gemma3") else 30)


@pytest.mark.parametrize("separator", [" ", ""])
def test_compiled_bpe_merges_as_the_python_does(fast, separator):
    random, letters = np.random.default_rng(0), list("ab é\1🙂")
    for _ in range(20):
        parts = ["".join(random.choice(letters, random.integers(1, 4))) for _ in range(400)]
        ranks = {
            a + separator + b: float(random.integers(-9, 9)) for a, b in pairwise(parts)
        }  # with ties
        symbols = fast_merger(ranks, separator)
        for length in (0, 1, 2, 500):
            word = "".join(random.choice(letters, length))
            assert (
                symbols(word) == merge(word, lambda a, b, get=ranks.get: get(a + separator + b))[0]
            )


@pytest.mark.parametrize("is_delta", [False, True])
@pytest.mark.parametrize(("tokens", "value_dim"), [(1, 64), (70, 32), (3, 16)])
def test_scan(fast, tokens, value_dim, is_delta):
    q, k, v = normal(tokens, 3, 24), normal(tokens, 3, 24, seed=1) / 6, normal(tokens, 3, value_dim)
    decay, beta = (sigmoid(normal(tokens, 3, seed=seed)) for seed in (2, 3))
    given = (q, k, v, decay, normal(3, 24, value_dim), beta if is_delta else None)
    for ours, twin in zip(fast.scan(*given), scan_by_token(*given), strict=True):
        assert_close(ours, twin)


class Doubling(Linear):
    def __call__(self, x, batch):
        return 2 * super().__call__(x, batch)


@pytest.mark.parametrize(
    "edit",
    [
        lambda block: setattr(block.feed_forward, "activation", np.tanh),
        lambda block: setattr(block.attention_norm, "weight", np.full(64, 2, "f4")),
        lambda block: setattr(block.attention_norm, "weight", np.full(1, 2, "f4")),
        lambda block: setattr(block.attention, "rope", None),
        lambda block: setattr(block.attention, "v", Doubling(**vars(block.attention.v))),
        lambda block: setattr(block.feed_forward, "up", Doubling(**vars(block.feed_forward.up))),
    ],
)
def test_an_edit_to_a_layer_takes_effect_at_once(fast, tiny_path, edit):
    decoder = llmlab.load(tiny_path).decoder

    def stream(kernels):
        return decoder.forward([Chunk(decoder.new_cache(9), [40, 50])], kernels)[0]

    before = stream(fast)
    edit(decoder.layers[0])
    assert not np.allclose(stream(fast), before)
    assert_close(stream(fast), stream(NUMPY))


def test_a_copied_cache_has_its_own_memory(fast, model):
    decoder, cache = model.decoder, model.decoder.new_cache(9)
    decoder.forward([Chunk(cache, [40, 50])], fast)
    before, copy = {name: rows.copy() for name, rows in cache.stored().items()}, deepcopy(cache)
    copy.keep(0)
    decoder.forward([Chunk(copy, [60, 70])], fast)
    assert all(np.array_equal(rows, before[name]) for name, rows in cache.stored().items())


@pytest.mark.parametrize("tokens", [1, 2, 3, 9])
def test_convolution_and_silu(fast, tokens):
    given = (30 * normal(tokens, 21), normal(3, 21, seed=1), normal(21, 4).T)
    for ours, twin in zip(fast.convolve(*given), NUMPY.convolve(*given), strict=True):
        assert_close(ours, twin)
    assert_close(fast.silu(given[0]), silu(given[0]))
