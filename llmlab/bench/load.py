"""The server under load: eight users at once beside llama-server, and a soak test on a tiny model."""

import json
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import httpx
import numpy as np

from llmlab.bench import synthetic
from llmlab.bench.measure import LLMLAB, Result, hosting
from llmlab.context import Context
from llmlab.errors import ServerError, warn
from llmlab.kernels import thread_count
from llmlab.model import load
from llmlab.records.run import Run

TOPICS = ("tides", "bread", "chess", "glaciers", "bees", "violins", "maps", "comets")  # one a user
QUESTIONS = (
    "Tell me about {}.",
    "Sum that up in one sentence.",
    "Give me one more fact.",
    "Thanks!",
)
MAX_TOKENS, N_CTX, EVERY = 48, 512, 0.25
WATCHED = (
    "prompt_tokens_seconds",
    "predicted_tokens_seconds",
    "requests_processing",
    "kv_cache_usage_ratio",
)
REQUESTS, USERS, PROMPTS, TOKENS = 1000, 8, 53, 8  # for the soak test
TINY = {"layers": 2, "width": 64, "hidden": 96, "heads": 4, "vocabulary": 300}


@dataclass(frozen=True)
class Trial:
    replies: Sequence[dict[str, Any]]  # each with its "latency"
    readings: Sequence[dict[str, float]]  # the metrics over time, each with its "seconds"
    seconds: float

    @property
    def endings(self) -> Counter[str]:
        return Counter(reply["choices"][0]["finish_reason"] for reply in self.replies)

    @property
    def series(self) -> dict[str, list[float]]:
        return {name: [reading[name] for reading in self.readings] for name in WATCHED}

    def figures(self) -> dict[tuple[str, str], float]:
        """The trial's results, by name and unit."""
        latencies = [reply["latency"] for reply in self.replies]
        total = sum((Counter(reply["timings"]) for reply in self.replies), Counter[str]())
        return {
            ("requests done", "requests"): len(self.replies),
            **{(f"finished by {why}", "requests"): self.endings[why] for why in ("stop", "length")},
            ("mean latency", "s"): float(np.mean(latencies)),
            ("95th percentile", "s"): float(np.percentile(latencies, 95)),
            ("a user's prompt", "tok/s"): 1000 * total["prompt_n"] / total["prompt_ms"],
            ("a user's reply", "tok/s"): 1000 * total["predicted_n"] / (total["predicted_ms"] or 1),
            ("all replies together", "tok/s"): total["predicted_n"] / self.seconds,
        }


def load_test(path: Path, kernels: str) -> tuple[list[Result], Trial]:
    slots = len(TOPICS)
    flags = ("-m", path, "-np", slots, "-c", N_CTX * slots, "--metrics", "--cache-ram", 0)
    ours, peer = _trial([*LLMLAB, *flags, "--kernels", kernels]), shutil.which("llama-server")
    try:
        theirs = _trial([peer, *flags, "-t", thread_count()]).figures() if peer else {}
    except ServerError as error:
        theirs = {}
        warn(f"llama-server is left out. {error}")
    results = [
        Result(f"8 users: {name}", value, "llama-server", theirs.get((name, unit)), unit)
        for (name, unit), value in ours.figures().items()
    ]
    return results, ours


def _trial(command: Sequence[object]) -> Trial:
    with hosting(command) as (client, _), ThreadPoolExecutor(len(TOPICS)) as pool:
        started, readings = time.perf_counter(), list[dict[str, float]]()
        users = [pool.submit(_converse, client, topic) for topic in TOPICS]
        is_over = False
        while not is_over:
            is_over = not wait(users, EVERY).not_done
            readings.append(_metrics(client) | {"seconds": time.perf_counter() - started})
        replies = [reply for user in users for reply in user.result()]
    if not replies:
        raise ServerError(
            "Every chat of the load test was refused. Try the model with `llmlab doctor`."
        )
    return Trial(replies, readings, max(reply["ended"] for reply in replies) - started)


def _converse(client: httpx.Client, topic: str) -> list[dict[str, Any]]:
    messages, replies = [], []
    for question in QUESTIONS:
        messages.append({"role": "user", "content": question.format(topic)})
        body = {"messages": messages, "max_tokens": MAX_TOKENS, "temperature": 0}
        started, response = time.perf_counter(), client.post("/v1/chat/completions", json=body)
        if not response.is_success:
            break  # which shows in the count of those done
        reply, ended = response.json(), time.perf_counter()
        messages.append(reply["choices"][0]["message"])
        replies.append(reply | {"latency": ended - started, "ended": ended})
    return replies


def _metrics(client: httpx.Client) -> dict[str, float]:
    lines = [line.split() for line in client.get("/metrics").text.splitlines()]
    return {line[0].removeprefix("llamacpp:"): float(line[1]) for line in lines if len(line) == 2}


def soak_test(kernels: str) -> Iterator[Result]:
    """Send a thousand requests, some abandoned. Does any fail, mix with another, or leak memory?"""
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
    """Send one request, and compare its reply with `alone`. Every fifth hangs up after three tokens."""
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
