"""Programs that we did not write, to compare with. A test skips if one is missing, except in CI."""

import ctypes
import importlib
import os
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest


def missing(reason):
    if os.environ.get("LLMLAB_REQUIRE_PEERS"):
        pytest.fail(reason)
    pytest.skip(reason)


def module(name):
    try:
        return importlib.import_module(name)
    except ImportError:
        missing(f"{name} is not installed; it comes with the extra [peers]")


def program(name):
    return shutil.which(name) or missing(f"{name} is not on PATH")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def serving(command, ready_url, **options):
    """Run a server until the block ends."""
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, **options) as process:
        try:
            for _ in range(3000):
                assert process.poll() is None, f"{command[0]} exited with {process.returncode}"
                try:
                    urllib.request.urlopen(ready_url, timeout=5).close()
                    break
                except OSError:
                    time.sleep(0.02)
            yield
        finally:
            process.terminate()


class LlamaVocabulary:
    """llama.cpp's tokenizer for a file."""

    def __init__(self, path):
        self.lib = module("llama_cpp")
        self.llama = self.lib.Llama(str(path), vocab_only=True, verbose=False)
        self.handle = self.lib.llama_model_get_vocab(self.llama.model)

    def encode(self, text, add_special=True, parse_special=True):
        data = text.encode()
        room = 3 * len(data) + 8
        ids = (ctypes.c_int32 * room)()
        args = (self.handle, data, len(data), ids, room, add_special, parse_special)
        return ids[: self.lib.llama_tokenize(*args)]

    def piece(self, id, special):
        buffer = ctypes.create_string_buffer(1024)
        size = self.lib.llama_token_to_piece(self.handle, id, buffer, 1024, 0, special)
        return buffer.raw[:size]

    def stop_ids(self):
        ids = range(self.lib.llama_vocab_n_tokens(self.handle))
        return {id for id in ids if self.lib.llama_vocab_is_eog(self.handle, id)}


def llama_logits(path, ids, **options):
    """llama.cpp at its most exact: a float32 cache and no flash attention."""
    lib = module("llama_cpp")
    exact = {"type_k": lib.GGML_TYPE_F32, "type_v": lib.GGML_TYPE_F32, "flash_attn": False}
    exact |= {"yarn_beta_fast": -1, "yarn_beta_slow": -1}  # or the binding overrules the file's
    llama = lib.Llama(str(path), n_ctx=512, logits_all=True, verbose=False, **exact, **options)
    llama.eval(ids)
    return np.array(llama.scores[: len(ids)])


def transformers_logits(source, ids, **options):
    torch, transformers = module("torch"), module("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        source, dtype=torch.float32, **options
    )
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].numpy()


def mean_kl(reference, logits):
    def log_probabilities(scores):
        scores = scores.astype(np.float64)
        scores -= scores.max(-1, keepdims=True)
        return scores - np.log(np.exp(scores).sum(-1, keepdims=True))

    p, q = log_probabilities(reference), log_probabilities(logits)
    return (np.exp(p) * (p - q)).sum(-1).mean()


def normalised_error(reference, logits):
    return ((reference - logits) ** 2).sum() / (reference**2).sum()


def _ggml():
    folder = Path(module("llama_cpp").__file__).parent / "lib"
    return ctypes.CDLL(next(folder.glob("*ggml-base*")))


def _address(array):
    return ctypes.c_void_p(array.ctypes.data)


def llama_quantize(weights, format):
    """ggml's own encoder. Formats that demand an importance matrix get an even one."""
    ggml, (rows, columns) = _ggml(), weights.shape
    blocks, even = np.zeros((rows, format.row_bytes(columns)), np.uint8), np.ones(columns, "f4")
    importance = _address(even) if ggml.ggml_quantize_requires_imatrix(format.id) & 1 else None
    sizes = map(ctypes.c_int64, (0, rows, columns))
    ggml.ggml_quantize_chunk(format.id, _address(weights), _address(blocks), *sizes, importance)
    return blocks


def llama_dequantize(blocks, format):
    weights = np.zeros(blocks.size // format.layout.itemsize * format.block_size, np.float32)
    decode = getattr(_ggml(), f"dequantize_row_{format.name.lower().replace('_k', '_K')}")
    decode(_address(blocks), _address(weights), ctypes.c_int64(weights.size))
    return weights.reshape(len(blocks), -1)


def llama_quantize_file(source, output, type):
    lib = module("llama_cpp")
    settings = lib.llama_model_quantize_default_params()
    settings.ftype = getattr(lib, f"LLAMA_FTYPE_MOSTLY_{type}")
    assert lib.llama_model_quantize(bytes(source), bytes(output), ctypes.byref(settings)) == 0
    return output


@contextmanager
def llama_server(path, *flags):
    """Gives its URL."""
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = [
        program("llama-server"),
        "-m",
        path,
        "--port",
        port,
        "--cache-ram",
        0,
        "-t",
        1,
        *flags,
    ]
    with serving(list(map(str, command)), f"{url}/health"):
        yield url
