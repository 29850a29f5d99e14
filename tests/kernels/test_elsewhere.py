"""The kernels on a processor with other instructions, with more threads, and from their cache."""

import inspect
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests import peers

pytestmark = pytest.mark.slow
VECTORS = "llmlab.kernels.numba.vectors"


@pytest.mark.parametrize("processor", ["generic", "haswell"])
@pytest.mark.thorough(keep_every=2)
def test_other_instructions_and_three_threads_and_only_the_first_start_compiles(
    tiny_path, tmp_path, processor
):
    if processor == "haswell" and "+avx2" not in peers.module(VECTORS).FEATURES:
        pytest.skip("This processor cannot run Haswell's instructions.")
    peers.module("numba")
    settings = {
        "NUMBA_CPU_NAME": processor,
        "NUMBA_CPU_FEATURES": "+sse2,+ssse3,+avx2,+fma,+f16c" * (processor == "haswell"),
        "NUMBA_NUM_THREADS": "3",
        "NUMBA_CACHE_DIR": str(tmp_path),
    }

    def python(*arguments):
        env = os.environ | settings | {"PYTEST_ADDOPTS": ""}
        done = subprocess.run(
            [sys.executable, "-m", *arguments], env=env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    run = ("llmlab", "run", "-m", tiny_path, "-p", "hello", "-n", "5", "--temp", "0")
    first, second = python(*run), python(*run)
    assert (first.stderr.count("Compiling"), second.stderr.count("Compiling")) == (1, 0)
    assert first.stdout == second.stdout == python(*run, "--kernels", "numpy").stdout
    assert "skipped" not in python("pytest", "-q", Path(__file__).with_name("test_numba.py")).stdout


def test_what_we_write_in_llvms_own_terms_compiles_for_an_apple_laptop(monkeypatch):
    """The rest is numba's, which supports that processor itself. None of this code is run."""
    ir, llvm = map(peers.module, ("llvmlite.ir", "llvmlite.binding"))
    names = ("attention", "by_rows", "by_tiles", "formats", "recurrent", "thread_pool", "vectors")
    modules = [peers.module(f"llmlab.kernels.numba.{name}") for name in names]
    for module in modules:
        for name, value in {"FEATURES": ["+neon", "+fp-armv8"], "HAS_PAUSE": False}.items():
            if hasattr(module, name):
                monkeypatch.setattr(module, name, value)
    made = {
        each._defn for module in modules for each in vars(module).values() if hasattr(each, "_defn")
    }
    writers = filter(None, (inspect.getclosurevars(each).nonlocals.get("write") for each in made))
    whole = ir.Module()
    for number, write in enumerate(writers):
        integers = [ir.IntType(64)] * (len(inspect.signature(write).parameters) - 1)
        function = ir.Function(whole, ir.FunctionType(ir.VoidType(), integers), f"f{number}")
        code = ir.IRBuilder(function.append_basic_block())
        write(code, *function.args)
        code.ret_void()
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple("arm64-apple-darwin").create_target_machine("apple-m1")
    assembly = machine.emit_assembly(llvm.parse_assembly(str(whole)))
    assert number > 12
    assert all(instruction in assembly for instruction in ("tbl", "smull", "fcvtl", "fmla", "prfm"))
