"""Will llama.cpp load the file, and are its weights finite?"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from llmlab.doctor.exam import Exam
from llmlab.doctor.finding import ERROR, Evidence, Finding
from llmlab.errors import FileError, UnsupportedError
from llmlab.gguf import GGUFFile
from llmlab.gguf.reader import what_else
from llmlab.models import check_tensors
from llmlab.quant import dequantize

AGAIN = "Download or convert it again."
ROWS_AT_ONCE = 2048


def damaged(message: str, fix: str = AGAIN) -> Finding:
    return Finding("file-damaged", ERROR, message, Evidence("The header shows it"), fix)


def file_damaged(exam: Exam) -> Iterator[Finding]:
    file = exam.model.file
    if missing := sum(part.missing_bytes for part in file.parts):
        message = f"The file is cut short: {missing:,} bytes are missing, so llama.cpp refuses it."
        yield damaged(message, "Download it again.")
    elif exam.has_misfit:
        exam.gaps.append("the tensors' names and shapes, since an adapter does not fit")
    elif not file.parts:
        return  # a checkpoint, or a header that was made in memory
    elif other := what_else(file):
        exam.gaps.append(f"a model's tensors, since this is {other.partition('. ')[0]}")
    elif (rows := _rows(file)) not in (None, len(exam.tokenizer)):
        yield damaged(
            f"The vocabulary has {len(exam.tokenizer):,} tokens, and token_embd.weight has {rows:,} "
            "rows. llama.cpp refuses that.",
            "After adding tokens, call resize_token_embeddings, and convert the model again.",
        )
    else:
        try:
            check_tensors(file)
        except FileError as error:
            yield damaged(f"llama.cpp will refuse it. {error}")
        except UnsupportedError as error:
            exam.gaps.append(f"the tensors' names and shapes ({str(error).split('. ')[0]})")


def weights_damaged(exam: Exam) -> Iterator[Finding]:
    """Look for NaN or infinity in the tensors. This reads every weight."""
    files = [exam.model.file, *(adapter.file for adapter in exam.model.adapters)]
    for tensor in (tensor for file in files for tensor in file.tensors.values()):
        rows = tensor.blocks.reshape(-1, tensor.blocks.shape[-1])
        with np.errstate(all="ignore"):
            starts = range(0, len(rows), ROWS_AT_ONCE)
            parts = (dequantize(rows[at : at + ROWS_AT_ONCE], tensor.type) for at in starts)
            if not all(np.isfinite(part).all() for part in parts):
                message = f"{tensor.name} holds NaN or infinity, so the model will write nonsense."
                yield replace(damaged(message), evidence=Evidence("Its weights were read"))
                return


def _rows(file: GGUFFile) -> int | None:
    return (
        file.tensors["token_embd.weight"].shape[0] if "token_embd.weight" in file.tensors else None
    )
