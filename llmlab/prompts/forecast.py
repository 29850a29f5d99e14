"""What a prompt will get from a cache that has just answered another, from the model's header alone."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime

from llmlab.cache.checkpoints import MIN_TOKENS, OWN_RULE, resume_at
from llmlab.cache.llama_server import LlamaServer
from llmlab.cache.memory import Holding, Memory, StateMemory, states, window_cells, window_of
from llmlab.cache.server_flags import MODELLED_VERSION, ServerFlags
from llmlab.errors import InputError, LLMLabError, TemplateError
from llmlab.models.hyperparameters import Hyperparameters
from llmlab.models.memory import layer_memory
from llmlab.models.sizes import is_described
from llmlab.prompts.cache_use import (
    Cached,
    CacheUse,
    Cause,
    PromptOrChat,
    added_messages,
    explain_reuse,
    prompt_of,
    with_rollback,
)
from llmlab.prompts.chat import render_chat
from llmlab.prompts.header import Header
from llmlab.prompts.prompt import Prompt

_RECURRENT_TENSOR = re.compile(r"blk\.(\d+)\.(ssm_|shortconv|time_mix)")


def cached_after(
    model: Header, first: PromptOrChat, second: PromptOrChat, reply: str | Iterable[int] | None
) -> tuple[Cached, Prompt]:
    """What a slot holds once it has answered `first` with `reply`, and `second` as a prompt."""
    now = datetime.now()
    later = prompt_of(model, second, now)
    earlier = prompt_of(model, first, now)
    if reply is None:
        text, written = _quoted_reply(model, earlier, later)
        ids = as_generated(model, earlier, written)
    elif isinstance(reply, str):
        text, ids = reply, as_generated(model, earlier, reply)
    else:
        ids = model.tokenizer.check_ids(reply, "reply")
        text = b"".join(t.printed for t in model.tokenizer.tokens(ids)).decode(errors="replace")
    ids = earlier.ids + ids
    return Cached(ids, len(ids), earlier, text), later


def forecast(
    model: Header,
    cached: Cached,
    prompt: Prompt,
    server: str | None = None,
    holdings: Sequence[Holding] = (),
) -> CacheUse:
    """For a `Context` of llmlab's own, or for llama-server with the flags in `server`.

    `holdings` are what a run recorded of its slot. Without them, the slot is taken to have been empty.
    """
    memory, notes = memory_of(model)
    use = replace(explain_reuse(model.tokenizer, cached, prompt), notes=notes)
    if server is not None:
        use = _on_llama_server(model, use, cached, prompt, memory, ServerFlags.parse(server))
        return _with_caveat(use, cached)
    window, length, earliest = window_of(memory), len(cached.ids), 0
    if states(memory):
        earliest = length
    elif window and length > window_cells(window):
        earliest = length - window_cells(window) + window - 1
    places = tuple(OWN_RULE.places(0, len(cached.prompt.ids))) if cached.exact == length else ()
    places = places[-OWN_RULE.most :]
    if holdings:
        earliest = max((h.start + max(window - 1, 0) for h in holdings if h.start), default=0)
        earliest = length if states(memory) else earliest
        places = max((each.checkpoints for each in holdings), key=len)
    reused = resume_at(use.reused or 0, earliest, places)
    cached = replace(cached, checkpoints=places)
    use = with_rollback(use, model.tokenizer, cached, reused, memory, "")
    return use if holdings else _with_caveat(use, cached)


def _with_caveat(use: CacheUse, cached: Cached) -> CacheUse:
    chat = cached.prompt.chat
    if not (use.rollback and chat and any(message.is_reply for message in chat.messages)):
        return use
    note = (
        "The first prompt is taken to have been read in one go. A slot that answered its earlier "
        "turns too has their checkpoints, and may reuse more."
    )
    return replace(use, notes=(*use.notes, note))


def memory_of(model: Header) -> tuple[list[Memory], tuple[str, ...]]:
    """What each layer remembers, and a note if that is only a guess."""
    hp, memory = Hyperparameters(model.file.metadata), list[Memory]()
    with suppress(LLMLabError):
        memory = layer_memory(hp)
        if is_described(hp) or states(memory) or window_of(memory):
            return memory, ()
    names = (name for part in model.file.parts for name in part.tensors)
    if recurrent := {int(found[1]) for name in names if (found := _RECURRENT_TENSOR.match(name))}:
        layers = range(min(max(recurrent), 512) + 1)
        return [StateMemory((0, 0)) if layer in recurrent else None for layer in layers], ()
    note = (
        "This is an upper bound. The header does not show a recurrent or windowed layer, but llmlab "
        "does not know this architecture well enough to rule one out."
    )
    return memory, (note,)


def llama_server_for(model: Header, flags: ServerFlags, memory: list[Memory]) -> LlamaServer:
    has_sections = any(key.endswith(".rope.dimension_sections") for key in model.file.metadata)
    return LlamaServer(flags, memory, model.trained_length, not has_sections)


def _on_llama_server(
    model: Header,
    use: CacheUse,
    cached: Cached,
    prompt: Prompt,
    memory: list[Memory],
    flags: ServerFlags,
) -> CacheUse:
    server = llama_server_for(model, flags, memory)
    for name, length in (("first", len(cached.prompt.ids)), ("second", len(prompt.ids))):
        if length >= server.n_ctx:
            raise InputError(
                f"llama-server would refuse the {name} prompt. It has {length:,} tokens, and a slot holds "
                f"{server.n_ctx:,}. Raise -c, or lower -np."
            )
    ids, checkpoints = (
        list(cached.ids[: server.n_ctx - 1]),
        server.checkpoints(len(cached.prompt.ids)),
    )
    reused, notes = server.reused(ids, prompt.ids, checkpoints), [*use.notes, *flags.notes]
    if len(ids) < len(cached.ids):
        notes.append(
            f"The reply would be cut off where the slot is full, at {server.n_ctx:,} tokens."
        )
    if server.aborts(ids, prompt.ids, checkpoints):
        notes.append(
            f"{MODELLED_VERSION} crashes on this request. Its state already holds the whole prompt, "
            "and it tries to take the last token back."
        )
    if flags.cache_reuse > 0 and not server.can_move_keys:
        notes.append("llama-server turns --cache-reuse off for this model.")
    if not flags.cache_prompt:
        use = replace(use, cause=Cause.COLD)
    elif not server.takes_same_slot(ids, prompt.ids):
        use, reused = replace(use, lost=()), 0
        notes += ["So little matches that it goes to an empty slot: see -sps."] * bool(use.reused)
    elif reused < min(len(ids), use.reused or 0):
        cached = replace(cached, checkpoints=tuple(checkpoints))
        advice = _flag_that_helps(server, ids, prompt.ids, len(cached.prompt.ids), reused)
        use = with_rollback(use, model.tokenizer, cached, reused, memory, advice)
        notes.append(f"Checkpoints fall where {MODELLED_VERSION} puts them. Other versions differ.")
    elif reused > (use.reused or 0):
        notes.append(
            f"--cache-reuse moves {reused - (use.reused or 0):,} of these, which are then approximate."
        )
    return replace(use, reused=reused, evaluated=len(prompt.ids) - reused, notes=tuple(notes))


def _flag_that_helps(
    server: LlamaServer, cached: list[int], prompt: list[int], first_length: int, reused: int
) -> str:
    """Try the likely flags, and name the first that does better."""
    flags, on = server.flags, replace(server.flags, checkpoints=max(server.flags.checkpoints, 32))
    trials = {"--swa-full, which takes more memory,": replace(flags, swa_full=True)}
    trials |= {"--ctx-checkpoints 32": on}
    for every in (1024, 256):
        more = " --ctx-checkpoints 32" * (on != flags)
        close = replace(on, n_batch=min(every, flags.n_batch), checkpoint_every=every)
        trials[f"-b {close.n_batch} --checkpoint-every-n-tokens {every}{more}"] = close
    for words, changed in trials.items():
        other = replace(server, flags=changed)
        if (
            better := other.reused(cached, prompt, other.checkpoints(first_length))
        ) > reused + MIN_TOKENS * bool(reused):
            return f"With {words} it would reuse {better:,}."
    return ""


def _quoted_reply(model: Header, earlier: Prompt, later: Prompt) -> tuple[str, str]:
    """The reply that the second chat quotes, if any, and what the model would have written for it.

    The latter is how the template renders it as the last turn, with any reasoning or leading space.
    """
    added, chat = added_messages(earlier, later), earlier.chat
    if not (chat and added and added[0].is_reply):
        return "", ""
    content, whole = added[0].text, ""
    with suppress(TemplateError):
        finished = replace(chat, messages=[*chat.messages, added[0]], add_generation_prompt=False)
        whole = render_chat(model.tokenizer, finished).text
    end = whole.rfind(content, len(earlier.text)) if content else -1
    is_shown = whole.startswith(earlier.text) and end >= 0
    return content, whole[len(earlier.text) : end] + content if is_shown else content


def as_generated(model: Header, prompt: Prompt, reply: str) -> list[int]:
    """The ids that a model would likely generate for `reply`: its tokens when it follows the prompt."""
    encode = model.tokenizer.encode
    before, together = encode(prompt.text, False), encode(prompt.text + reply, False)
    return together[len(before) :] if together[: len(before)] == before else encode(reply, False)
