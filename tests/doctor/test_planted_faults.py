"""Single faults, planted in public templates. What counts as a fault is settled without the doctor."""

import os
import random
import re
from datetime import datetime

import pytest

import llmlab
from tests.doctor.patients import header
from tests.doctor.test_healthy import VOCABULARIES
from tests.requests import REQUESTS

pytestmark = pytest.mark.filterwarnings("ignore::llmlab.LLMLabWarning")

BODIES = [REQUESTS[name] for name in ("plain", "tool loop", "after the loop")]
BODIES += [REQUESTS["plain"] | {"add_generation_prompt": False}]
INPUTS = [
    "First",
    "An answer",
    "Second",
    "Weather please",
    "Zürich",
    "get_weather",
    "I should look",
]
INPUTS += ["21", "Mild", "Thanks", "ping", REQUESTS["plain"]["messages"][0]["content"]]
MARKER = r"<[|｜][^<>\s'\"]+>|<[a-z_]+\|>|"
MARKER += r"</?(?:tool_call|tool_response|think|(?:start|end)_of_turn)>|\[/?[A-Z_]{4,}\]"
SLIPS = [
    (MARKER, ""),
    (r"\beos_token\b", "''"),
    (r"\badd_generation_prompt\b(?! (=|is))", "true"),
    (r"\badd_generation_prompt\b(?! (=|is))", "false"),
    (r"(?<=== )(['\"])(user|assistant|system|tool)\1", r"\1\2s\1"),
    (r"\b\w+(\.content|\[['\"]content['\"]\])", "''"),
    (r"[\w.]+(\.arguments|\[['\"]arguments['\"]\])", "{}"),
    (r"(?<=\.)(name|reasoning_content|tool_calls)\b", r"\1x"),
    (r"(\{%-? for [^%]* in [^%]*(tool_calls|tools)[^%]*%\})", r"\1{{ raise_exception('no') }}"),
    (r"(for \w+ in \w*(messages|tools))(?= -?%\})", r"\1[1:]"),
    (r"(for \w+ in \w*messages)(?= -?%\})", r"\1[:-1]"),
]


def shape(model):
    """For each request: its markers in order, and which of its inputs came out."""
    shapes = []
    for body in BODIES:
        try:
            text = model.request(body, now=datetime(2000, 1, 1)).text
        except llmlab.LLMLabError:
            shapes.append(None)
        else:
            markers = re.findall(f"{MARKER}|</s>", text)
            shapes.append((markers, {word for word in INPUTS if word in text}))
    return shapes


def alarms(model):
    return {f.message for f in llmlab.diagnose(model).findings if f.severity != "info"}


def is_harmed(before, after):
    pairs = [(old, new) for old, new in zip(before, after, strict=True) if old]
    return any(new is None or old[0] != new[0] or old[1] - new[1] for old, new in pairs)


def planted(corpus, seed, wanted):
    rng, seen = random.Random(seed), set()
    originals = [
        (path, path.read_text(encoding="utf-8"), keys)
        for prefix, (keys, *_) in VOCABULARIES.items()
        for path in sorted((corpus / "templates").glob(f"{prefix}*"))
    ]
    known = {}
    while len(seen) < wanted:
        (path, source, keys), (pattern, slip) = rng.choice(originals), rng.choice(SLIPS)
        if not (places := list(re.finditer(pattern, source))):
            continue
        place = rng.choice(places)
        faulty = source[: place.start()] + place.expand(slip) + source[place.end() :]
        if path not in known:
            known[path] = shape(model := header(source, **keys)), alarms(model)
        if faulty not in seen and is_harmed(known[path][0], shape(model := header(faulty, **keys))):
            seen.add(faulty)
            where = source[max(place.start() - 50, 0) : place.end() + 20]
            yield f"{path.stem}: {place[0]!r} as {slip!r} in {where!r}", known[path][1], model


def missed(corpus, seed, wanted):
    faults = planted(corpus, seed, wanted)
    return [what for what, before, model in faults if not alarms(model) - before]


@pytest.mark.skipif(
    not os.environ.get("LLMLAB_PLANTED"), reason="takes minutes: set LLMLAB_PLANTED=1"
)
def test_nineteen_in_twenty_planted_faults_are_found(corpus):
    assert len(unseen := missed(corpus, 0, 200)) <= 10, "\n".join(unseen)


@pytest.mark.thorough
def test_of_the_first_forty_only_the_three_known_ones_are_missed(corpus):
    """Two drop an EOS that follows another stop token. One is in a loop that prints nothing."""
    assert [what.partition(" as ")[0] for what in missed(corpus, 0, 40)] == [
        "CohereForAI-c4ai-command-r-plus-tool_use: 'for tool in tools'",
        "unsloth-Apriel-1.5: 'eos_token'",
        "microsoft-Phi-3.5-mini-instruct: 'eos_token'",
    ]
