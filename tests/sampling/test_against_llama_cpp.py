"""Each sampler, alone and in chains, beside llama.cpp's own, on seeded logits and on real ones."""

import ctypes
from dataclasses import replace

import numpy as np
import pytest

from llmlab import Sampling
from llmlab.sampling.chain import next_mean_p, run_chain
from llmlab.sampling.samplers import next_mu
from llmlab.sampling.trace import SamplerInputs
from tests import peers

pytestmark = pytest.mark.slow

OFF = {"top_k": 0, "top_p": 1, "min_p": 0, "temperature": 1}
ENTRY = np.dtype([("id", "i4"), ("logit", "f4"), ("p", "f4")])
TEXT = (
    'She said: "The rain in the hills is the rain in the town."\n* one, two, three. one, two, three.'
    " one, two, three. The rain in the hills is the rain in the hills is the rain in the"
)
ALONE = [
    {"logit_bias": {3: 9.0, 28: -2.5, 30: False}},
    {"repeat_penalty": 1.3},
    {"repeat_penalty": 0.8, "repeat_last_n": 5},
    {"frequency_penalty": 0.7, "presence_penalty": -0.4, "repeat_penalty": 1.1},
    {"dry_multiplier": 0.8},
    {"dry_multiplier": 2, "dry_base": 1.1, "dry_allowed_length": 1, "dry_penalty_last_n": 20},
    {"dry_multiplier": 1, "dry_allowed_length": 0, "dry_sequence_breakers": ()},
    {"dry_multiplier": 1, "dry_sequence_breakers": ("e, two", "ills is", "wn")},
    {"top_n_sigma": 1.5},
    {"top_k": 7},
    {"typical_p": 0.6},
    {"typical_p": 0.1, "min_keep": 5},
    {"top_p": 0.8},
    {"top_p": 0.1, "min_keep": 4},
    {"min_p": 0.1},
    {"min_p": 0.9, "min_keep": 3},
    {"xtc_probability": 1, "xtc_threshold": 0.03},
    {"temperature": 0.4},
    {"temperature": 0},
    {"temperature": 1, "dynatemp_range": 0.7, "dynatemp_exponent": 0.5},
    {"temperature": 0.3, "dynatemp_range": 1},
]


class Chain:
    """llama.cpp's samplers, put together as llama-server does."""

    def __init__(self, s, size, history=(), vocabulary=None):
        lib = self.lib = peers.module("llama_cpp")
        biases = (lib.llama_logit_bias * len(s.logit_bias))(*s.logit_bias)
        breakers = [text.encode() for text in s.dry_sequence_breakers] if vocabulary else []
        dry = (s.dry_multiplier, s.dry_base, s.dry_allowed_length, s.dry_penalty_last_n)
        penalties = (s.repeat_penalty, s.frequency_penalty, s.presence_penalty)
        arguments = {
            "penalties": ("penalties", size, s.repeat_last_n, *penalties),
            "dry": ("dry", vocabulary, *dry, (ctypes.c_char_p * len(breakers))(*breakers), len(breakers)),
            "top_n_sigma": ("top_n_sigma", s.top_n_sigma),
            "top_k": ("top_k", s.top_k),
            "typ_p": ("typical", s.typical_p, s.min_keep),
            "top_p": ("top_p", s.top_p, s.min_keep),
            "min_p": ("min_p", s.min_p, s.min_keep),
            "xtc": ("xtc", s.xtc_probability, s.xtc_threshold, s.min_keep, 1),
            "temperature": ("temp_ext", s.temperature, s.dynatemp_range, s.dynatemp_exponent),
        }  # fmt: skip
        last = (
            ("adaptive_p", s.adaptive_target, s.adaptive_decay, 1)
            if "adaptive_p" in s.samplers
            else ("dist", 0)
        )
        stages = [*(arguments[name] for name in s.samplers if name in arguments), last]
        if s.mirostat:
            rates = (1, s.mirostat_tau, s.mirostat_eta)
            last = ("mirostat", size, *rates, 100) if s.mirostat == 1 else ("mirostat_v2", *rates)
            stages = [("temp", s.temperature), last]
        stages.insert(0, ("logit_bias", size, len(biases), biases))
        self.samplers = [
            getattr(lib, f"llama_sampler_init_{name}")(*rest) for name, *rest in stages
        ]
        for id in history:
            for sampler in self.samplers:
                lib.llama_sampler_accept(sampler, id)

    def apply(self, logits):
        """The probabilities, the ids left, and the one drawn."""
        entries = np.zeros(len(logits), ENTRY)
        entries["id"], entries["logit"] = np.arange(len(logits)), logits
        data = entries.ctypes.data_as(self.lib.llama_token_data_p)
        array = self.lib.llama_token_data_array(data, len(logits), -1, False)
        for sampler in self.samplers:
            self.lib.llama_sampler_apply(sampler, ctypes.byref(array))
        skipped = (ctypes.addressof(array.data.contents) - entries.ctypes.data) // ENTRY.itemsize
        left, probabilities = entries[skipped:][: array.size], np.zeros(len(logits))
        probabilities[left["id"]] = left["p"]
        return probabilities, set(left["id"][left["logit"] > -np.inf]), left["id"][array.selected]


def gap(trace, theirs):
    """The largest difference in probability, once the same candidates are seen to be left."""
    probabilities, kept, _ = theirs
    assert set(trace.final.allowed.ids) == kept
    return float(np.abs(trace.probabilities - probabilities).max())


def seeded(seed):
    random = np.random.default_rng(seed)
    logits = random.normal(0, 3, 500).astype(np.float32)
    history = np.argsort(-logits)[random.choice(3, 90, p=[0.7, 0.2, 0.1])].tolist()
    return random, logits, history


@pytest.mark.parametrize("settings", ALONE, ids=str)
def test_each_sampler_on_seeded_logits(settings, record_property):
    sampling, gaps, effects = Sampling(**OFF | settings), [], []
    for seed in range(10):
        _, logits, history = seeded(seed)
        trace = sampling.apply(logits, history)
        gaps.append(gap(trace, Chain(sampling, 500, history).apply(logits)))
        effects.append(np.abs(trace.probabilities - trace.start.probabilities).max())
    record_property("gap", max(gaps))
    assert max(gaps) < 1e-5 < 1e-3 < max(effects)


@pytest.mark.parametrize("seed", range(150))
def test_any_chain_in_any_order(seed):
    random, logits, history = seeded(seed)
    settings = {"samplers": random.permutation(Sampling().samplers).tolist()}
    for index in random.choice(len(ALONE), 4):
        settings |= ALONE[index]
    bans = settings.keys() & {"logit_bias", "top_n_sigma"} or settings.get("temperature") == 0
    if bans or "dry_multiplier" in settings:
        settings.pop("typical_p", None)  # llama.cpp's takes the log of 0 there, and gets NaN
    sampling = Sampling(**settings)
    theirs = Chain(sampling, 500, history).apply(logits)
    assert gap(sampling.apply(logits, history), theirs) < 1e-5


@pytest.fixture(scope="module")
def real(smol):
    ids = smol.tokenizer.encode(TEXT)
    return ids, smol.logits(ids), peers.LlamaVocabulary(smol.file.path)


@pytest.mark.parametrize("settings", [{"top_k": 40, "top_p": 0.95, "min_p": 0.05}, *ALONE], ids=str)
def test_each_sampler_on_real_logits(smol, real, settings, record_property):
    ids, logits, vocabulary = real
    sampling, gaps = Sampling(**OFF | settings), []
    if settings.keys() & {"top_p", "typical_p", "dynatemp_range"}:
        sampling = replace(sampling, top_k=settings.get("top_k", 500))  # see the next test
    for end in range(len(ids), 0, -1 if "dry_multiplier" in settings else -6):
        trace = sampling.apply(logits[end - 1], ids[:end], tokenizer=smol.tokenizer)
        chain = Chain(sampling, len(smol.tokenizer), ids[:end], vocabulary.handle)
        gaps.append(gap(trace, chain.apply(logits[end - 1])))
    record_property("gap", max(gaps))
    assert max(gaps) < 1e-5


@pytest.mark.parametrize("settings", [{"top_p": 0.8}, {"typical_p": 0.6}], ids=str)
def test_a_cut_over_the_whole_vocabulary_falls_within_two_tokens(real, settings, record_property):
    """llama.cpp sums 49,152 probabilities in float32."""
    sampling, apart = Sampling(**OFF | settings), []
    for logits in real[1][::3]:
        _, kept, _ = Chain(sampling, len(logits)).apply(logits)
        apart.append(len(set(sampling.apply(logits).final.ids) ^ kept))
    record_property("tokens apart", max(apart))
    assert max(apart) <= 2


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("source", ["seeded", "real"])
def test_mirostat_follows_llama_cpp_from_step_to_step(request, version, source, record_property):
    rows = (
        request.getfixturevalue("real")[1][:40]
        if source == "real"
        else [seeded(n)[1] for n in range(40)]
    )
    sampling = Sampling(mirostat=version, mirostat_tau=3, mirostat_eta=0.2)
    chain, mu, gaps = Chain(sampling, len(rows[0])), 6.0, []
    for logits in rows:
        trace, theirs = sampling.apply(logits, mu=mu), chain.apply(logits)
        gaps.append(gap(trace, theirs))
        mu = next_mu(mu, trace.probabilities[theirs[2]], 3, 0.2)
    record_property("gap", max(gaps))
    assert max(gaps) < 1e-5
    assert abs(mu - 6) > 0.2


def test_adaptive_p_steers_as_llama_cpps_does():
    sampling = Sampling(samplers="amt", adaptive_target=0.3, adaptive_decay=0.7, min_p=0.01)
    chain, mean_p, aims = Chain(sampling, 500), None, set()
    for seed in range(30):
        _, logits, _ = seeded(seed)
        trace, theirs = (
            run_chain(sampling, logits, SamplerInputs((), mean_p=mean_p)),
            chain.apply(logits),
        )
        assert gap(trace, theirs) < 1e-5
        chain.lib.llama_sampler_accept(chain.samplers[-1], int(theirs[2]))
        mean_p = next_mean_p(trace, theirs[2])
        aims.add(trace.stages[-1].setting)
    assert len(aims) > 10
