"""A thousand requests to a tiny model, some abandoned. Does any fail, mix with another, or leak?"""

import json
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path

import httpx

from llmlab.bench import synthetic
from llmlab.bench.hosts import LLMLAB, hosting
from llmlab.bench.measure import Result
from llmlab.context import Context
from llmlab.model import load
from llmlab.records.run import Run

REQUESTS, USERS, PROMPTS, TOKENS = 1000, 8, 53, 8
TINY = {"layers": 2, "width": 64, "hidden": 96, "heads": 4, "vocabulary": 300}


def run(kernels: str) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        path = synthetic.write_llama(Path(folder) / "tiny.gguf", "F32", TINY)
        model = load(path, kernels=kernels)
        # They share a start, so that slots are reused. Each is answered alone first.
        prompts = [[3] * (5 + n % 3) + [4 + n] * (1 + n % 7) for n in range(PROMPTS)]
        alone = [
            Context(model).complete(p, max_tokens=TOKENS, seed=n, ignore_eos=True)
            for n, p in enumerate(prompts)
        ]
        outcomes, sizes = Counter[str](), []
        with (
            hosting([*LLMLAB, "-m", path, "--kernels", kernels]) as (client, process),
            ThreadPoolExecutor(USERS) as pool,
        ):
            for part in (range(REQUESTS // 4), range(REQUESTS // 4, REQUESTS)):
                outcomes.update(pool.map(partial(_ask, client, alone), part))
                sizes.append(process.memory_info().rss / 2**20)
    for outcome in ("right", "abandoned", "failed", "mixed up"):
        yield Result(f"{REQUESTS:,} requests: {outcome}", outcomes[outcome], "", None, "requests")
    yield Result(f"{REQUESTS:,} requests: memory", sizes[1], "after a quarter", sizes[0], "MiB")


def _ask(client: httpx.Client, alone: Sequence[Run], number: int) -> str:
    """Every fifth asks for a reply without end, and leaves after a few tokens."""
    own, leaves = alone[number % len(alone)], number % 5 == 0
    assert own.sampling is not None
    body = {"prompt": own.prompt.ids, "seed": own.sampling.seed, "ignore_eos": True, "n_probs": 1}
    body |= {"n_predict": -1 if leaves else TOKENS, "stream": leaves or number % 2 == 0}
    try:
        with client.stream("POST", "/completion", json=body) as response:
            response.raise_for_status()
            lines = (line.removeprefix("data: ") for line in response.iter_lines() if line)
            replies = [json.loads(line) for line in islice(lines, 3 if leaves else None)]
    except httpx.HTTPError:
        return "failed"
    if any("error" in reply for reply in replies):
        return "failed"
    got = [entry for reply in replies for entry in reply.get("completion_probabilities", ())]
    steps = own.steps[: 3 if leaves else None]
    is_own = len(got) == len(steps) and all(
        entry["id"] == step.token.id and abs(entry["logprob"] - step.logprob) < 1e-3
        for entry, step in zip(got, steps, strict=True)
    )
    return ("abandoned" if leaves else "right") if is_own else "mixed up"
