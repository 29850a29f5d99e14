import numpy as np
import pytest

import llmlab
from llmlab import Context, LLMLabError
from llmlab.cache.kv import KVCache
from llmlab.cache.memory import KVMemory
from llmlab.quant import dequantize, quantize
from tests import families

TEXT = (
    "The lighthouse keeper climbed the stairs every evening, trimmed the wick, and wrote the weather "
    "in a book. In thirty years he missed one night, and nobody in the village ever learnt why."
)
TYPES = ("F32", "F16", "Q8_0", "Q4_0")


@pytest.mark.parametrize("type", TYPES)
def test_what_is_read_back_is_what_the_format_holds(type):
    cache = KVCache([KVMemory(2, 32, 16)], limit=9, type=type)
    keys, values = (np.random.default_rng(0).normal(size=(7, 2, n)).astype("f4") for n in (32, 16))
    cache.append(0, keys[:2], values[:2])
    cache.commit([1, 2])
    for given, read in zip((keys, values), cache.append(0, keys[2:], values[2:]), strict=True):
        expected = dequantize(quantize(given.reshape(7, -1), type), type)
        assert np.array_equal(read.swapaxes(0, 1).reshape(7, -1), expected)


@pytest.mark.parametrize(("type", "bits"), [("F32", 32), ("F16", 16), ("Q8_0", 8.5), ("Q4_0", 4.5)])
def test_a_slot_takes_what_the_header_promises(model, type, bits):
    context = Context(model, cache_type=type.lower())
    run = context.complete([5] * 10, max_tokens=0)
    [slot] = context.slots
    assert slot.nbytes == model.kv_size(10, type).total == 10 * 2 * 64 * bits / 8
    assert slot.nbytes == sum(data.nbytes for data in slot.cache.stored().values())
    assert run.cache_type == type


def test_a_smaller_cache_costs_more_accuracy(smol, record_property):
    kls = [llmlab.compare(smol, smol, TEXT, cache_type=type).mean_kl for type in TYPES]
    record_property("mean KL", kls)
    assert 0 == kls[0] < kls[1] < 1e-4 < kls[2] < 0.02 < kls[3]


def test_generating_uses_the_stored_type(model):
    exact, rounded = (
        Context(model, cache_type=t).complete("hello world", max_tokens=1) for t in ("F32", "Q4_0")
    )
    assert (
        1e-3
        < abs(exact.steps[0].alternatives[0].logprob - rounded.steps[0].alternatives[0].logprob)
        < 1
    )


def test_a_type_that_cannot_be_used_is_named(model, tmp_path):
    with pytest.raises(LLMLabError, match="no cache_type 'Q4_K'"):
        Context(model, cache_type="Q4_K")
    with pytest.raises(LLMLabError, match=r"blocks of 32.* rows of 80"):
        Context(llmlab.load(families.write("deepseek2 older layout", tmp_path)), cache_type="Q8_0")
