"""A context's requests, with the tokens that each one reused, dropped and evaluated."""

from collections.abc import Sequence

from markupsafe import Markup

from llmlab.engine.log import RunLog
from llmlab.engine.run import Run
from llmlab.tokenizer.token import Token
from llmlab.views import words
from llmlab.views.page import fill

KINDS = {
    "reused": "of the prompt, already in the cache",
    "dropped": "of the cache, thrown away",
    "evaluated": "of the prompt, put through the model",
    "generated": "of reply",
}


def cache_view(log: RunLog, picked: int | None = None) -> Markup:
    """`picked` is the number of the request to show in full: by default, the latest."""
    requests = [(number, run, _groups(run)) for number, run in log.numbered().items()]
    return fill(
        "cache",
        requests=requests,
        picked=picked or log.total,
        longest=max((sum(map(len, groups.values())) for *_, groups in requests), default=1),
        kinds=KINDS,
        story=words.cache_story,
    )


def _groups(run: Run) -> dict[str, Sequence[Token]]:
    tokens = [*run.prompt.tokens, *(step.token for step in run.steps)]
    given = run.cache.reused + run.cache.evaluated
    return {
        "reused": tokens[: run.cache.reused],
        "dropped": run.cache.lost,
        "evaluated": tokens[run.cache.reused : given],
        "generated": tokens[max(given, len(run.prompt.tokens)) :],
    }
