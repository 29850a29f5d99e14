import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from llmlab import LLMLabError
from llmlab.stopping import StopChecker, StopRules, stop_strings

END = 0


def watch(pieces, words=(), max_tokens=None, room=99):
    """What is sent after each piece, and how it stopped. None is an end token."""
    watcher, sent = StopChecker(StopRules(frozenset({END}), words, max_tokens, room)), []
    for piece in pieces:
        sent.append(watcher.push(END if piece is None else 1, piece or b""))
        if watcher.stop:
            break
    return sent, watcher.stop


def test_only_what_could_become_a_stop_string_is_held():
    sent, stop = watch([b"a #", b"#", b"b#", b"##c", b"never"], ("###",))
    assert sent == ["a ", "", "##b", ""]
    assert (stop.kind, stop.word, stop.step, stop.token_id) == ("word", "###", 3, 1)


def test_the_earliest_stop_string_wins_inside_one_token():
    sent, stop = watch([b"one, two. three"], (".", ","))
    assert (sent, stop.word) == (["one"], ",")


@pytest.mark.parametrize(
    ("options", "last", "kind"),
    [({}, None, "eos"), ({"max_tokens": 2}, b"", "limit"), ({"room": 2}, b"", "context")],
)
def test_held_text_is_released_at_the_end(options, last, kind):
    sent, stop = watch([b"a#", last], ("##",), **options)
    assert (sent, stop.kind) == (["a", "#"], kind)


def test_a_character_is_sent_whole_and_an_unfinished_one_is_marked():
    sent, _ = watch([b"\xf0\x9f", b"\x98", b"\x80\xe2", None])
    assert sent == ["", "", "😀", "\ufffd"]


@pytest.mark.slow
@given(st.text("ab#é", max_size=12), st.text("ab#é", min_size=1, max_size=3), st.data())
def test_however_the_text_is_split_the_stream_is_the_text_cut_at_the_first_match(text, word, data):
    encoded = text.encode()
    cuts = sorted(data.draw(st.sets(st.integers(0, len(encoded)))))
    pieces = [encoded[a:b] for a, b in zip([0, *cuts], [*cuts, len(encoded)], strict=True)]
    sent, stop = watch([*pieces, None], (word,))
    assert "".join(sent) == text.partition(word)[0]
    assert stop.kind == ("word" if word in text else "eos")


def test_one_string_is_accepted_and_an_empty_one_is_skipped():
    assert stop_strings("###") == stop_strings(["", "###", "###"]) == ("###",)


@pytest.mark.parametrize(
    ("stop", "words"),
    [(["x"] * 257, "257 .* 256"), (["é" * 2049], "4,098 .* 4,096"), ([2], "stop"), (2, "stop")],
)
def test_bad_stop_strings_are_refused(stop, words):
    with pytest.raises(LLMLabError, match=words):
        stop_strings(stop)


def first_match(text, words):
    return min((text.find(word) for word in words if word in text), default=None)


@pytest.mark.slow
@settings(max_examples=500)
@given(
    st.text("ab#é😀", max_size=14),
    st.lists(st.text("ab#é😀", min_size=1, max_size=4), max_size=4),
    st.none() | st.integers(1, 9),
    st.data(),
)
def test_for_any_split_stop_strings_and_limit_the_stream_is_the_plain_result(
    text, words, limit, data
):
    encoded = text.encode()
    cuts = sorted(data.draw(st.sets(st.integers(0, len(encoded)))))
    pieces = [encoded[a:b] for a, b in zip([0, *cuts], [*cuts, len(encoded)], strict=True)]
    sent, stop = watch([*pieces, None], tuple(words), limit)

    def plain(count, errors="replace"):
        return b"".join(pieces[:count]).decode(errors=errors)

    written = plain(len(sent))
    assert "".join(sent) == written[: first_match(written, words)]
    assert stop.step == len(sent) - 1
    assert first_match(plain(len(sent) - 1), words) is None  # it stopped as soon as it could
    ended = "eos" if len(sent) > len(pieces) else "limit"
    assert stop.kind == (ended if first_match(written, words) is None else "word")
    for count in range(1, len(sent)):  # what was held is the longest ending that could still match
        so_far = plain(count, "ignore")
        tails = [so_far[i:] for i in range(len(so_far))]
        held = next((t for t in tails if any(word.startswith(t) for word in words)), "")
        assert "".join(sent[:count]) + held == so_far
