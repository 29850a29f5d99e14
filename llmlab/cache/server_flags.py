"""The flags that decide what llama-server's cache holds, read from a command line as it was typed."""

import re
import shlex
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from llmlab.cache.checkpoints import CheckpointRule
from llmlab.cache.memory import padded, window_cells
from llmlab.checks import check_type
from llmlab.errors import InputError

MODELLED_VERSION = "llama-server b9222"

# For each field: the type of its value, and its flags.
_VALUED: dict[str, tuple[type, str]] = {
    "n_ctx": (int, "-c --ctx-size"),
    "n_batch": (int, "-b --batch-size"),
    "n_ubatch": (int, "-ub --ubatch-size"),
    "n_parallel": (int, "-np --parallel"),
    "checkpoints": (int, "-ctxcp --ctx-checkpoints --swa-checkpoints"),
    "checkpoint_every": (int, "-cpent --checkpoint-every-n-tokens"),
    "cache_reuse": (int, "--cache-reuse"),
    "cache_ram": (int, "-cram --cache-ram"),
    "similarity": (float, "-sps --slot-prompt-similarity"),
    "key_type": (str, "-ctk --cache-type-k"),
    "value_type": (str, "-ctv --cache-type-v"),
}
# For each field: the flags that turn it on, and those that turn it off.
_SWITCHES = {
    "swa_full": ("--swa-full", ""),
    "kv_unified": ("-kvu --kv-unified", "-no-kvu --no-kv-unified"),
    "cache_prompt": ("--cache-prompt", "--no-cache-prompt"),
    "cache_idle_slots": ("--cache-idle-slots", "--no-cache-idle-slots"),
}
_NO_BEARING = re.compile(
    r"-(m|hf|a|t|tb|ngl|fa|v|s|dev|sm|ts|mg)|--(model|hf-repo|alias|host|port|api-key|threads(-batch)?"
    r"|(n-)?gpu-layers|flash-attn|jinja|verbose|metrics|slots|no-webui|no-mmap|mlock|no-warmup|seed"
    r"|temp|top-k|top-p|min-p|(repeat|presence|frequency)-penalty|no-context-shift|log-[a-z]+)"
)
_PROGRAM = re.compile(r"(^|[/\\.])llama-server(\.exe)?$")
_UNREAD = re.compile(r"LLAMA_ARG_|\$|[\u2010-\u2015\u2212]")  # a variable, or a typesetter's dash
_FLAG = re.compile(r"--?[a-zA-Z]")


@dataclass(frozen=True)
class ServerFlags:
    n_ctx: int = 0  # 0 is the trained length
    n_batch: int = 2048
    n_ubatch: int = 512
    n_parallel: int = -1  # -1 is four slots, which share one cache
    checkpoints: int = 32
    checkpoint_every: int = 8192
    cache_reuse: int = 0
    cache_ram: int = 8192  # MiB
    similarity: float = 0.1
    key_type: str | None = None
    value_type: str | None = None
    swa_full: bool = False
    kv_unified: bool = False
    cache_prompt: bool = True
    cache_idle_slots: bool = True
    unmodelled: tuple[str, ...] = ()

    @classmethod
    def parse(cls, line: str) -> "ServerFlags":
        check_type("server", line, str, 'the flags of llama-server as text, such as "-np 1"')
        try:
            words = shlex.split(re.sub(r"[\\^`]\r?\n|(?<!\S)#.*", " ", line))
        except ValueError as error:
            raise InputError(f"server is not a command line: {error}.") from None
        settings: dict[str, Any] = {}
        unmodelled = [word.partition("=")[0] for word in words if _UNREAD.match(word)]
        if programs := [n for n, word in enumerate(words) if _PROGRAM.search(word)]:
            words = words[programs[0] + 1 :]  # what comes before it only starts it, like `taskset`
        elif words and not unmodelled and not any(map(_FLAG.match, words)):
            raise InputError(
                f'server has no flag of llama-server in it: {line!r:.80}. Write them as in "-np 1".'
            )
        for word, following in zip(words, [*words[1:], None], strict=False):
            if not _FLAG.match(word):
                continue  # the program's name, or a flag's value
            flag, has_value, value = word.partition("=")
            flag = flag.replace("_", "-")
            if setting := _setting(flag, value if has_value else following):
                settings |= setting
            elif not _NO_BEARING.fullmatch(flag):
                unmodelled.append(flag)
        flags = cls(**settings, unmodelled=tuple(dict.fromkeys(unmodelled)))
        return replace(flags, n_parallel=4, kv_unified=True) if flags.n_parallel < 0 else flags

    @property
    def notes(self) -> tuple[str, ...]:
        listed = ", ".join(f"{flag:.60}" for flag in self.unmodelled)
        return (f"Not modelled, and so left out of this figure: {listed}.",) if listed else ()

    @property
    def caches(self) -> int:
        """How many KV caches there are: one that the slots share, or one each."""
        return 1 if self.kv_unified else self.n_parallel

    def cells(self, trained_length: int) -> int:
        """The size of each of those caches, in tokens."""
        return padded(padded(self.n_ctx or trained_length) // self.caches)

    def window_cells(self, window: int, trained_length: int) -> int:
        """The same for a windowed layer."""
        cells, sharers = self.cells(trained_length), self.n_parallel // self.caches
        needed = window_cells(window * sharers, self.rule(trained_length).n_ubatch)
        return cells if self.swa_full else min(cells, needed)

    def rule(self, trained_length: int) -> CheckpointRule:
        n_batch = min(self.n_batch, self.n_ctx or trained_length)
        n_ubatch = min(self.n_ubatch or n_batch, n_batch)
        return CheckpointRule(max(self.checkpoints, 0), self.checkpoint_every, n_batch, n_ubatch)


def _setting(flag: str, value: str | None) -> dict[str, Any]:
    for name, (on, off) in _SWITCHES.items():
        if flag in f"{on} {off}".split():
            return {name: flag in on.split()}
    for name, (kind, flags) in _VALUED.items():
        if flag in flags.split():
            with suppress(ValueError):
                if value and (kind is str or _is_allowed(name, kind(value))):
                    return {name: kind(value)}
            raise InputError(f"In server, {flag} needs a usable value, not {value or 'none':.40}.")
    return {}


def _is_allowed(name: str, number: float) -> bool:
    least = {"n_batch": 1, "n_ctx": 0, "n_ubatch": 0}.get(name, -1)
    return number >= least and (name, number) != ("n_parallel", 0)
