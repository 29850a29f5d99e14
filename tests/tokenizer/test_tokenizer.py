import pytest
from hypothesis import given
from hypothesis import strategies as st

from llmlab import LLMLabError, LLMLabWarning
from llmlab.tokenizer.bpe import merge
from llmlab.tokenizer.tokenizer import Tokenizer
from tests import tiny

TINY = Tokenizer(tiny.vocabulary([("<think>", 4), ("ab", 4), ("bcd", 4)]))


def texts(text, tokenizer=TINY, **options):
    return [token.text for token in tokenizer.tokenize(text, **options)]


def test_merges_apply_within_words():
    assert texts("hello world") == ["hello", " w", "or", "l", "d"]


@given(st.text("abc", max_size=14), st.permutations(["a b", "b c", "a a", "ab c", "a bc", "aa aa"]))
def test_the_heap_joins_as_the_textbook_loop_does(word, lines):
    ranks = {tuple(line.split()): rank for rank, line in enumerate(lines)}
    symbols = list(word)
    while found := [
        (ranks[pair], i)
        for i in range(len(symbols))
        if (pair := tuple(symbols[i : i + 2])) in ranks
    ]:
        _, i = min(found)
        symbols[i : i + 2] = [symbols[i] + symbols[i + 1]]
    assert merge(word, lambda *pair: ranks.get(pair))[0] == symbols


@pytest.mark.slow
@given(st.text(st.characters(codec="utf-8")))
def test_any_text_comes_back_and_its_tokens_cover_it(text):
    tokens = TINY.tokenize(text)
    assert [token.id for token in tokens] == TINY.encode(text)
    assert TINY.decode(TINY.encode(text), special=True) == text
    assert {i for token in tokens for i in range(token.start, token.end)} == set(range(len(text)))
    assert all(token.piece in text[token.start : token.end].encode() for token in tokens)


def test_nul_is_kept():
    assert texts("a\0a") == ["a", "\0", "a"]


def test_control_tokens_are_read_and_printed_only_on_request():
    assert texts("<think><|im_end|>") == ["<think>", "<|im_end|>"]
    assert texts("<think><|im_end|>", parse_special=False)[:2] == ["<think>", "<"]
    assert TINY.decode(TINY.encode("<think><|im_end|>")) == "<think>"


def test_the_longer_of_two_overlapping_specials_wins():
    assert texts("abcd") == ["a", "bcd"]


def test_bos_and_eos_are_added_when_the_file_says_so():
    adds = Tokenizer(tiny.vocabulary(add_bos_token=True, add_eos_token=True))
    assert texts("hello", adds) == ["<|endoftext|>", "hello", "<|im_end|>"]
    assert texts("hello", adds, add_special=False) == ["hello"]


def test_a_lone_surrogate_is_refused():
    with pytest.raises(LLMLabError, match=r"lone surrogate, U\+D83D, at character 1"):
        TINY.encode("a\ud83d")


def test_a_byte_that_the_vocabulary_lacks_is_dropped_with_a_warning(smol):
    with pytest.warns(LLMLabWarning, match=r"U\+0004"):
        assert texts("a\x04b", smol.tokenizer) == ["a", "b"]


@pytest.mark.parametrize("ids", [[5, -1], [5, 10**6], [5, 1.0], [5, "a"]])
def test_an_id_out_of_range_is_named(ids):
    with pytest.raises(LLMLabError, match=r"ids\[1\]"):
        TINY.decode(ids)


def test_no_pretokenizer_name_warns_and_uses_the_default():
    with pytest.warns(LLMLabWarning, match="'default' is used"):
        assert texts("hello", Tokenizer(tiny.vocabulary(pre=None))) == ["hello"]


def test_an_unknown_pretokenizer_refuses_and_names_the_override():
    tokenizer = Tokenizer(tiny.vocabulary(pre="novel"))
    assert tokenizer.decode([1], special=True) == "<|im_start|>"
    with pytest.raises(LLMLabError, match=r"'novel'.*--override-kv tokenizer.ggml.pre=str:"):
        tokenizer.encode("hello")
