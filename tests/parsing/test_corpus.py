"""parse(render(message)) is the message, on the public templates."""

import json
from itertools import pairwise

import pytest

from llmlab import Template
from tests.parsing.writing import a_message, pieces, printed, read, written

SEEDS = 20
# These have no place for content beside calls. They make it another turn, or a thought.
NOT_BOTH = ("Nemotron-Nano-v2", "R1-Distill-Qwen", "gpt-oss")
# And these go on to write the start of another turn.
ANOTHER_TURN = ("<｜Assistant｜>", "\n\nAssistant:")


def failures(path):
    """Each way in which a template's seeded messages do not come back, and what was tried."""
    template, found, tried = Template(path.read_text()), [], [0, 0]
    for seed in range(SEEDS):
        message = a_message(seed)
        if message.get("tool_calls") and any(name in path.name for name in NOT_BOTH):
            message["content"] = ""
        if not (pair := written(template, message)):
            continue
        prompt, text = pair
        for header in ANOTHER_TURN:
            text = text.partition(header)[0]
        wanted, reply = printed(message, text), prompt.parse(text)
        tried = [tried[0] + bool(wanted[1]), tried[1] + bool(wanted[2])]
        # As JSON, so that True is not 1.
        as_json = [json.dumps(each, sort_keys=True) for each in (read(reply), wanted)]
        if as_json[0] != as_json[1] or reply.problems:
            found.append((seed, text, *as_json, reply.problems))
        assert [span.start for span in reply.spans[:1]] == [0] * bool(text)
        assert all(a.end == b.start for a, b in pairwise(reply.spans))
        assert not text or reply.spans[-1].end == len(text)

        parser = prompt.parser()
        deltas = [*map(parser.feed, pieces(text, seed)), parser.finish()]
        assert parser.reply == reply
        assert "".join(delta.content for delta in deltas) == reply.content
        assert "".join(delta.reasoning for delta in deltas) == reply.reasoning
    return found, tried


@pytest.mark.parametrize("part", range(2))
@pytest.mark.thorough(keep_every=2)
def test_a_message_comes_back_from_its_text(corpus, part, record_property):
    thinking = calling = 0
    for path in sorted((corpus / "templates").glob("*.jinja"))[part::2]:
        found, (thoughts, calls) = failures(path)
        assert not found, path.name
        thinking, calling = thinking + bool(thoughts), calling + bool(calls)
    record_property("templates with thoughts, with calls", (thinking, calling))
    assert thinking >= 6
    assert calling >= 14
