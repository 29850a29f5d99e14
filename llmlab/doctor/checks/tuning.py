"""Faults in a fine-tune's weights: markers that were never trained, and adapters that do not fit."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from llmlab.arrays import Floats
from llmlab.checks import some_of
from llmlab.doctor.exam import Exam
from llmlab.doctor.finding import ERROR, WARNING, Evidence, Finding, Severity, named
from llmlab.errors import FileError, LLMLabError
from llmlab.gguf import GGUFFile
from llmlab.kernels.numpy.activations import softmax
from llmlab.kernels.numpy.matrix import Matrix
from llmlab.models.adapters import EMBEDDINGS, MERGE, OUTPUT, pairs, read_loras, saved_tensors
from llmlab.phrases import chance, count
from llmlab.prompts.header import TEMPLATE_KEY
from llmlab.prompts.markers import markers_in
from llmlab.templates.environment import TRANSFORMERS
from llmlab.templates.probe import PROBE
from llmlab.tokenizer.token import Token

# As a share of the usual distance between two rows. In SmolLM2-135M the ChatML markers are 0.02 from
# their twins, and after its instruction tuning, 0.13.
TWINS = 0.06
BELIEF = 0.1  # a model that has learnt its closer gives it more than this after a short answer
_CHATS = (
    ("What is the capital of Japan?", "The capital of Japan is Tokyo."),
    ("How many legs does a spider have?", "A spider has eight legs."),
    ("Hello!", "Hello! How can I help you today?"),
)
_EOS = "tokenizer.ggml.eos_token_id"


def untrained_token(exam: Exam) -> Iterator[Finding]:
    """Tokens that training never saw all get the same updates, so their rows end up alike, or at zero."""
    text = (exam.plain(PROBE, True) or "") if exam.template else ""
    markers = {t.id: t for t in (*exam.enders[:1], *markers_in(text, exam.tokenizer))}
    if not markers:
        return
    decoder, odd = exam.model.decoder, dict[int, str]()
    for matrix, name in {
        decoder.embedding.tokens: "embedding",
        decoder.output.weight: "output row",
    }.items():
        odd |= {id: f"Its {name} {how}" for id, how in _untrained_rows(matrix, list(markers))}
    if not odd:
        return
    closer = exam.enders[0] if exam.enders else None
    belief = _belief(exam, closer) if closer else 1.0
    if belief > BELIEF:  # an adapter, say, has taught it to use them anyway
        exam.facts.append(
            f"The rows of {some_of([markers[id].text for id in odd], 4)} look untrained"
            + f", but the model gives its closer {chance(belief)} after an answer." * bool(closer)
            + "." * (not closer)
        )
        return
    assert closer is not None
    first = next(id for id in markers if id in odd)
    message = (
        f"The model was never trained on {some_of([named(markers[id]) for id in odd], 4)}, as in a base "
        f"model. After a short answer it gives {closer.text} only {chance(belief)}, so replies will run on."
    )
    fix = (
        "Use the model's instruct version. To tune this one, put embed_tokens and lm_head in PEFT's "
        "modules_to_save, or use a template whose markers it knows, such as one that ends with EOS."
    )
    yield Finding("untrained-token", ERROR, message, Evidence(odd[first], (markers[first],)), fix)


def _untrained_rows(matrix: Matrix, ids: list[int]) -> Iterator[tuple[int, str]]:
    own, starts = matrix.rows(np.array(ids)), range(0, matrix.shape[0], 4096)
    with_zero = np.vstack([own, np.zeros_like(own[:1])])
    parts = [_distances(matrix.rows(slice(at, at + 4096)), with_zero) for at in starts]
    *distances, lengths = np.concatenate(parts).T  # each is [vocabulary]
    for id, row in zip(ids, distances, strict=True):
        twins = np.count_nonzero(np.delete(row, id) <= TWINS * np.median(row))
        if lengths[id] <= TWINS * np.median(lengths):
            yield id, "is almost zero"
        elif twins:
            yield id, f"is almost the same as that of {count(int(twins), 'other token')}"


def _distances(rows: Floats, others: Floats) -> Floats:  # -> [rows, others]
    squares = np.vecdot(rows, rows)[:, None] - 2 * rows @ others.T + np.vecdot(others, others)
    return np.sqrt(np.maximum(squares, 0))


def _belief(exam: Exam, closer: Token) -> float:
    """The highest probability that the model gives the closer, where it belongs after a short answer."""
    beliefs = [0.0]
    for question, answer in _CHATS:
        chat = [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        ids = exam.served(chat, False).ids
        if closer.id in ids[1:]:
            at = len(ids) - 1 - ids[::-1].index(closer.id)
            [logits] = exam.model.logits_in_batches(ids[:at], at - 1)
            beliefs.append(float(softmax(logits)[0, closer.id]))
    return max(beliefs)


def adapter_mismatch(exam: Exam) -> Iterator[Finding]:
    base = exam.model.file
    exam.facts += [f"It has the adapter {adapter}." for adapter in exam.model.adapters]
    for adapter in (each.file for each in exam.model.adapters):
        try:
            if base.parts or exam.reads_weights or _has_weights_here(base):
                loras = read_loras(adapter, base).values()
                if not (saved_tensors(adapter) or any(x.a.any() and x.b.any() for x in loras)):
                    message = f"{adapter.location} is all zeros, as before training, so it changes nothing."
                    yield _mismatch(WARNING, message, "Save it again, after training.")
            else:
                exam.gaps.append(
                    "whether the adapter's shapes fit, since that needs the base's weights"
                )
        except FileError as error:
            exam.has_misfit = True
            yield misfit(error)
            continue
        yield from _lost(exam, adapter)


def _has_weights_here(checkpoint: GGUFFile) -> bool:
    with suppress(LLMLabError):
        return not checkpoint.is_remote and bool(checkpoint.shapes)
    return False


def misfit(error: FileError) -> Finding:
    """The error's first sentence says what is wrong, and the rest what to do."""
    message, _, fix = str(error).partition(". ")
    return _mismatch(ERROR, f"{message}.", fix or "Save the adapter again.")


def _lost(exam: Exam, adapter: GGUFFile) -> Iterator[Finding]:
    """What the engine would lose of an adapter, which it reads as pairs of A and B alone."""
    own, base, name = (
        adapter.metadata,
        exam.model.file,
        adapter.metadata.get("general.name", "The adapter"),
    )
    if lost := [each for each in adapter.unread if each.startswith("The new tokens")]:
        fix = "Train again with embed_tokens and lm_head in PEFT's modules_to_save."
        yield _mismatch(ERROR, f"{lost[0]}, were not saved with it.", fix)
    if exam.given.engine == TRANSFORMERS:
        return
    is_tied = bool(base.parts) and not any(OUTPUT in part.tensors for part in base.parts)
    if "tokenizer.ggml.tokens" in own:
        yield _mismatch(ERROR, f"{name} adds tokens, and a GGUF adapter cannot hold those.", MERGE)
    elif saved := saved_tensors(adapter):
        message = f"{name} has a whole {' and '.join(saved)}, which llama.cpp's converter refuses or drops."
        yield _mismatch(WARNING, message, MERGE if is_tied else "Convert it with llmlab convert.")
    elif is_tied and pairs(adapter).keys() & {EMBEDDINGS, OUTPUT}:
        message = (
            f"{name} changes the embeddings or the output, and llama.cpp cannot, as they "
            "are one tensor."
        )
        yield _mismatch(ERROR, message, MERGE)
    # A PEFT folder has these keys only if they differ from its base's, and llmlab has applied them.
    if TEMPLATE_KEY in own and (not adapter.parts or own[TEMPLATE_KEY] != exam.source):
        message = (
            f"{name} was saved with another chat template than its base's, and the engine "
            "uses the base's."
        )
        yield _mismatch(
            WARNING, message, "Serve it with the adapter's template, as --chat-template-file."
        )
    if _EOS in own and (not adapter.parts or own[_EOS] not in exam.vocabulary.stop_ids):
        message = (
            f"{name} was saved with another EOS than its base's, and the engine uses the base's."
        )
        yield _mismatch(WARNING, message, f"Serve it with --override-kv {_EOS}=int:{own[_EOS]}")


def _mismatch(severity: Severity, message: str, fix: str) -> Finding:
    return Finding("adapter-mismatch", severity, message, Evidence("The adapter shows it"), fix)
