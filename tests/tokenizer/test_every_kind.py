"""Each algorithm and each pre-tokenizer name, against llama.cpp."""

import random
from collections import Counter
from functools import cache
from itertools import pairwise

import pytest
import regex

import llmlab
from llmlab.tokenizer.bpe import spell
from llmlab.tokenizer.pretokenizers import CHARACTER_LEVEL, PRETOKENIZERS
from llmlab.tokenizer.tokenizer import Tokenizer
from tests import peers, texts, tiny

SPECIALS = ["<|im_end|>", "<think>", "<|endoftext|>"]
STRINGS = [*texts.mixed_strings(700, SPECIALS), " " * 700 + "a", "IMGIMGABZ<sentinel:1>", ""]
CORPUS = ["deepseek-llm", "falcon", "gpt-2", "llama-spm", "phi-3", "starcoder"]


@cache
def revealing_vocabulary():
    """Any two neighbouring bytes can merge, so a cut in the wrong place changes the ids."""
    pairs = sorted({pair for text in STRINGS for pair in pairwise(spell(text.encode()))})
    random.Random(0).shuffle(pairs)
    merges = [*map(" ".join, pairs), *(f"{'Ġ' * n} {'Ġ' * n}" for n in (2, 4, 8))]
    words = [
        *(line.replace(" ", "") for line in merges),
        "world",
        "Ġthe",
    ]  # two that no merge makes
    known = tiny.vocabulary()["tokenizer.ggml.tokens"]
    extra = [(word, 1) for word in words if word not in known] + [("<think>", 4), ("<mask>", 3)]
    return tiny.vocabulary(extra, merges=merges)


@cache
def character_vocabulary(model):
    """BPE learnt from the test strings, which lacks their rarest characters."""
    lines = [list(text.replace(" ", "▁")) for text in texts.mixed_strings(300, seed=1)]
    tokens = [
        c for c, count in Counter(c for line in lines for c in line).most_common(90) if c != "\0"
    ]
    merges = []
    for _ in range(150):
        pairs = Counter(p for line in lines for p in pairwise(line) if set(p) <= set(tokens))
        left, right = next(pair for pair, _ in pairs.most_common() if "".join(pair) not in tokens)
        tokens.append(left + right)
        merges += [] if "\n" in left + right else [f"{left} {right}"]
        for line in lines:
            for i in range(len(line) - 1):
                if line[i : i + 2] == [left, right]:
                    line[i : i + 2] = [left + right]
    entries = [("<unk>", 2), ("<s>", 3), ("</s>", 3), ("<|im_end|>", 3), ("<think>", 4)]
    entries += [("<|endoftext|>", 3), *((f"<0x{byte:02X}>", 6) for byte in range(256))]
    entries += [(token, 1) for token in dict.fromkeys([*tokens, "\n\n\n"])]
    keys = {"tokens": [text for text, _ in entries], "token_type": [type for _, type in entries]}
    scores = [float(-(id // 2)) for id in range(len(entries))]  # with ties
    return tiny.vocabulary(
        model=model, pre=None, merges=merges, scores=scores, bos_token_id=1, **keys
    )


def assert_as_in_llama_cpp(path, strings=STRINGS):
    ours, theirs = llmlab.load(path).tokenizer, peers.LlamaVocabulary(path)
    for index, text in enumerate(strings):
        flags = (index % 2 == 0, index % 3 != 0)
        assert ours.encode(text, *flags) == theirs.encode(text, *flags), repr(text)
    return ours, theirs


def written(tmp_path, metadata):
    shape = {key: value for key, value in tiny.llama()[0].items() if "tokenizer" not in key}
    return tiny.write(tmp_path / "vocabulary.gguf", shape | metadata, {})


@pytest.mark.slow
@pytest.mark.parametrize("name", PRETOKENIZERS)
@pytest.mark.thorough(keep_every=4)
def test_each_pretokenizer_name_gives_llama_cpps_ids(tmp_path, name):
    assert_as_in_llama_cpp(written(tmp_path, revealing_vocabulary() | {"tokenizer.ggml.pre": name}))


@pytest.mark.slow
def test_the_strings_and_the_vocabulary_tell_all_pretokenizers_apart():
    one_of_each = {definition: name for name, definition in PRETOKENIZERS.items()}
    results = {}
    for name in one_of_each.values():
        tokenizer = Tokenizer(revealing_vocabulary() | {"tokenizer.ggml.pre": name})
        results.setdefault(str([tokenizer.encode(text) for text in STRINGS]), []).append(name)
    # These two are written differently, but always cut alike.
    assert [names for names in results.values() if len(names) > 1] == [["domyn-edge", "llada-moe"]]
    assert len(PRETOKENIZERS) + len(CHARACTER_LEVEL) == 94


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "changes"),
    [
        ("llama", {}),
        ("llama", {"tokenizer.ggml.add_space_prefix": False, "tokenizer.ggml.add_eos_token": True}),
        ("llama", {"general.name": "Phi-3 mini"}),
        ("gemma4", {"tokenizer.ggml.add_bos_token": False}),
        *(("gpt2", {"tokenizer.ggml.pre": name}) for name in CHARACTER_LEVEL),
    ],
    ids=str,
)
def test_character_level_tokenizers_give_llama_cpps_ids_and_pieces(tmp_path, model, changes):
    path = written(tmp_path, character_vocabulary(model) | changes)
    ours, theirs = assert_as_in_llama_cpp(path, [*STRINGS, "a\n\n\nb", "a<think> \n b</s>  c"])
    assert [t.piece for t in ours.tokens(range(len(ours)))] == [
        theirs.piece(i, True) for i in range(len(ours))
    ]
    assert ours.vocabulary.stop_ids == theirs.stop_ids()


def test_a_mask_swallows_the_space_before_it(tmp_path):
    path = written(tmp_path, revealing_vocabulary() | {"tokenizer.ggml.pre": "jina-v2-de"})
    ours, _ = assert_as_in_llama_cpp(path, ["", "a \n<mask> b"])
    assert ours.tokenize("a \n<mask> b")[1].start == 1


@pytest.mark.parametrize("name", CORPUS)
def test_public_vocabularies_give_the_expected_ids(corpus, name):
    path = corpus / f"vocab/ggml-vocab-{name}.gguf"
    strings = (
        path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    )
    expected = [
        list(map(int, line.split()))
        for line in path.with_suffix(".gguf.out").read_text().splitlines()
    ]
    tokenizer = llmlab.load(path).tokenizer
    assert len(strings) > 40
    assert [tokenizer.encode(text, False, False) for text in strings] == expected


@pytest.mark.filterwarnings("ignore:The vocabulary cannot spell")
@pytest.mark.parametrize("name", CORPUS)
def test_public_vocabularies_agree_with_llama_cpp_on_other_strings(corpus, name):
    strings = texts.mixed_strings(600, ["</s>", "<|end|>", "<|endoftext|>"], seed=2)
    ours, theirs = assert_as_in_llama_cpp(corpus / f"vocab/ggml-vocab-{name}.gguf", strings)
    assert ours.vocabulary.stop_ids == theirs.stop_ids()


@pytest.mark.slow
@pytest.mark.parametrize("model", ["llama", "gemma4"])
def test_character_level_tokens_know_their_place_and_decode_to_the_text(model):
    tokenizer = Tokenizer(character_vocabulary(model))
    for text in (text.replace("▁", "") for text in STRINGS):
        tokens = tokenizer.tokenize(text, add_special=False)
        assert [token.id for token in tokens] == tokenizer.encode(text, add_special=False)
        assert tokenizer.decode([token.id for token in tokens], special=True) == text
        assert {i for t in tokens for i in range(t.start, t.end)} == set(range(len(text)))
        assert all(t.piece in b" " + text[t.start : t.end].encode() for t in tokens)
    assert tokenizer.decode(tokenizer.encode("hello world")) == "hello world"


def test_a_tokens_merges_can_be_replayed():
    tokenizer = Tokenizer(tiny.vocabulary())
    history = tokenizer.history(tokenizer.tokenize("hello")[0])
    assert history.start == (b"h", b"e", b"l", b"l", b"o")
    assert [(merge.rank, b"|".join(merge.pieces), merge.index) for merge in history.merges] == [
        (0, b"he|l|l|o", 0),
        (1, b"he|ll|o", 1),
        (2, b"hell|o", 0),
        (3, b"hello", 0),
    ]
    assert tokenizer.history(tiny.END).merges == ()


def test_every_real_token_is_the_end_of_its_history(smol):
    for token in smol.tokenizer.tokenize(texts.PROSE):
        history = smol.tokenizer.history(token)
        assert len(history.merges) == len(token.piece) - 1
        assert (history.merges[-1].pieces if history.merges else history.start) == (token.piece,)


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["a", "A", "7", " ", " \n", "!", "你", "a ", "\u0301"])
def test_no_pattern_backtracks_without_end_on_a_long_run(unit):
    """A quadratic pattern would take minutes. The time-out is regex's own, and far from tight."""
    text = unit * 200_000 + "x"
    for pattern in {p for definition in PRETOKENIZERS.values() for p in definition.patterns}:
        assert "".join(regex.split(f"({pattern})", text, flags=regex.V1, timeout=20)) == text


def test_an_unsupported_kind_of_tokenizer_is_named():
    with pytest.raises(llmlab.LLMLabError, match="kind 'bert'"):
        Tokenizer(tiny.vocabulary(model="bert")).encode("a")
