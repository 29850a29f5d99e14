"""Do the markers in a prompt balance? Openers and closers are told by their spelling alone."""

import re
from collections.abc import Iterator
from dataclasses import astuple
from itertools import groupby, pairwise

from llmlab.templates.probe import Turns, is_in_capitals, is_unmistakable, spelled_in, turn_markers
from llmlab.tokenizer.spellings import END_OF_GENERATION

_CLOSES = re.compile(r"(?<![a-z])end|end(?![a-z])|^[<\[]/|^<[^|｜].*[|｜]>$", re.IGNORECASE)
_OPENS = re.compile(r"begin|start|^<[|｜].*[^|｜]>$", re.IGNORECASE)
_SIDE = re.compile(r"[|｜/]|[_▁:]?(?:begin|start|end)[_▁]?", re.IGNORECASE)
_THOUGHT = re.compile("think|thought", re.IGNORECASE)
_STANDS_ALONE = re.compile("think|thought|text|sentence|system|developer")


def imbalances(start: str, history: str, tail: str, turns: Turns, source: str) -> Iterator[str]:
    """A prompt in three parts: up to the first question, up to the last input, and the rest."""
    frame = "".join(astuple(turns))
    # A system text may cite a tag, so up to the question only the markers of turns count.
    written = [m for m in _markers(start) if m in frame] + _markers(history + tail)
    for opener, closer in _pairs({*written, *_markers(source)}):
        yield from _out_of_turn(written, opener, closer, may_stay_open=opener in frame + tail)
    yield from _lone(_markers(start + history + tail), frame, tail, source)
    yield from _half_cited(start, frame)
    yield from _incomplete_headers(written, turns)
    yield from _open_thoughts(_markers(history))
    for tag in re.findall(r"<(tool_\w+)>", history):
        if f"</{tag}>" not in source and f"<{tag}>" not in frame + "".join(END_OF_GENERATION):
            yield f"<{tag}> is never closed"


def _out_of_turn(
    written: list[str], opener: str, closer: str, may_stay_open: bool
) -> Iterator[str]:
    is_open = False
    for before, marker in pairwise(["", *written]):
        # A turn of calls may end with a stop token of its own.
        if marker == opener and is_open and before not in END_OF_GENERATION:
            yield f"{opener} comes twice with no {closer} between"
        elif marker == closer and not is_open:
            yield f"{closer} comes with no {opener} before it"
        is_open = marker == opener or (is_open and marker != closer)
    if is_open and not may_stay_open:
        yield f"{opener} is never closed"


def _lone(markers: list[str], usual: str, tail: str, source: str) -> Iterator[str]:
    """One half of a pair, whose other half is nowhere. A plain chat's markers may well be so."""
    following = dict(pairwise([*markers, ""]))
    # In some formats a turn has an opener alone, and so may anything else.
    plain = _by_name(set(_markers(usual))).values()
    needs_closers = not any(len(alike) == 1 and _OPENS.search(alike[0]) for alike in plain)
    for name, [marker, *others] in _by_name({*markers, *_markers(source)}).items():
        if marker not in following:
            continue
        is_meant = (is_unmistakable(marker) or is_in_capitals(marker)) and "{" not in marker
        is_excused = marker in usual or _STANDS_ALONE.search(name)
        # An opener may also part two fields of something larger, which is then closed.
        parts_fields = _CLOSES.search(following[marker]) and following[marker] not in usual
        if others or is_excused or not is_meant:
            continue
        if _CLOSES.search(marker) and marker not in END_OF_GENERATION:
            yield f"{marker} closes what nothing opened"
        elif needs_closers and _OPENS.search(marker) and not (parts_fields or marker in tail):
            yield f"{marker} is never closed"


def _half_cited(text: str, frame: str) -> Iterator[str]:
    """Instructions may name an opening tag alone, but an example of its use has both."""
    markers = _markers(text)
    for closer in dict.fromkeys(m for m in markers if m.startswith("</") and m not in frame):
        opener = f"<{closer[2:]}"
        if opener in text and markers.count(closer) > markers.count(opener):
            yield f"the instructions have {closer} with no {opener} before it"


def _incomplete_headers(written: list[str], turns: Turns) -> Iterator[str]:
    """The markers that every turn of a plain chat has must go round in that order in any other."""
    before, after = turn_markers(turns.before_reply), turn_markers(turns.after_reply)
    cycle = [marker for marker in before if marker in after]
    if len(cycle) < 2 or cycle != [marker for marker in after if marker in before]:
        return
    if any(re.search("TEXT|content", marker) for marker in cycle):
        return  # those frame the text of a turn, which a turn of calls may lack
    ends = cycle[0] in END_OF_GENERATION
    stops = {m for m in written if ends and m in END_OF_GENERATION and not _OPENS.search(m)}
    seen = [cycle[0] if marker in stops else marker for marker in written]
    following = dict(pairwise([*cycle, cycle[0]]))
    seen = [marker for marker, _ in groupby(seen)]  # a turn may end with two stop tokens
    for one, other in pairwise(marker for marker in seen if marker in cycle):
        if following[one] != other:
            yield f"{following[one]} is missing between {one} and {other}"


def _open_thoughts(history: list[str]) -> Iterator[str]:
    """A closer may stand alone, where the prompt had opened the thought. An opener may not."""
    for marker, following in pairwise([*filter(_THOUGHT.search, history), ""]):
        if re.fullmatch(r"<\w+>", marker) and following != f"</{marker[1:]}":
            yield f"{marker} is never closed"


def _pairs(markers: set[str]) -> Iterator[tuple[str, str]]:
    for name, alike in _by_name(markers).items():
        closers = [marker for marker in alike if _CLOSES.search(marker)]
        openers = [marker for marker in alike if marker not in closers]
        if len(openers) == len(closers) == 1 and not _THOUGHT.search(name):
            yield openers[0], closers[0]


def _by_name(markers: set[str]) -> dict[str, list[str]]:
    """<|tool_start|> and <|tool_end|> both have the name "tool"."""
    by_name: dict[str, list[str]] = {}
    for marker in sorted(markers - {"<s>", "</s>"}):
        by_name.setdefault(_SIDE.sub("", marker).lower(), []).append(marker)
    return by_name


def _markers(text: str) -> list[str]:
    """<function=name> and <invoke name="x"> count as their bare tags."""
    bare = re.sub(r"<([\w:｜]+)[= ][^<>\n]*>", r"<\1>", text)
    return [marker for _, marker in spelled_in(bare)]
