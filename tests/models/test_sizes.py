import pytest

from llmlab.models.sizes import kv_size

MIB = 2**20


def size(n_ctx=163_840, type="F16", **changes):
    """DeepSeek-V2-Lite, unless changed."""
    keys = {"head_count": 16, "head_count_kv": 16, "key_length": 192, "value_length": 128} | changes
    metadata = {f"x.attention.{key}": value for key, value in keys.items() if value is not None}
    metadata |= {"general.architecture": "x", "x.block_count": 27, "x.embedding_length": 2048}
    return kv_size(metadata, n_ctx, type)


def test_the_size_that_llama_cpp_logged_for_deepseek_v2_lite():
    assert (size().total, size().keys, size().values) == (43_200 * MIB, 25_920 * MIB, 17_280 * MIB)


@pytest.mark.parametrize(
    ("changes", "numbers"),
    [
        ({"key_length": None, "value_length": None, "head_count_kv": None}, 27 * 16 * 256),
        ({"head_count_kv": [0, 0, 4] * 9}, 9 * 4 * 320),
        (
            {"head_count_kv": 1, "key_length": 576, "value_length": 512, "key_length_mla": 192},
            27 * 576,
        ),
    ],
    ids=["defaults", "per layer", "latent"],
)
def test_other_layouts(changes, numbers):
    assert size(1, "F32", **changes).total == 4 * numbers


def test_a_quantized_cache_and_a_window():
    assert size(type="q8_0").total == size().total * 34 // 64
    assert (size().upper_bound, size(sliding_window=512).upper_bound) == (False, True)
