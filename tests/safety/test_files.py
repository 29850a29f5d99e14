"""Under default settings no file is lost, and none is mixed up with another."""

import gc
import json
import os
import shutil
import signal
import stat
import subprocess
import sys
import weakref

import numpy as np
import pytest

import llmlab
from llmlab import LLMLabError
from llmlab.cli import main
from llmlab.downloads.cache_folder import cache_folder, fingerprint
from llmlab.files import replacing
from tests import tiny


@pytest.fixture
def writers(model):
    context = llmlab.Context(model)
    run = context.complete("hello", max_tokens=2)
    return {
        "quantize": lambda path, **o: llmlab.quantize_model(model.file.path, path, "Q8_0", **o),
        "repair": llmlab.diagnose(model).repair,
        "copy": model.file.save,
        "write": lambda path, **o: llmlab.gguf.write(path, {"my.key": 1}, **o),
        "run": run.save,
        "slot": context.save_slot,
        "page": lambda path, **o: llmlab.save_html(run, path, **o),
    }


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.slow
def test_a_writer_replaces_at_most_its_own_kind_unless_it_is_told_to(writers, tmp_path):
    path = tmp_path / "out.html"
    for name, write in writers.items():
        for other, write_other in {**writers, "text": None}.items():
            path.unlink(missing_ok=True)
            write_other(path) if write_other else path.write_text("<!doctype html> my notes")
            before = path.read_bytes()
            if name == other and name in ("run", "slot", "page"):
                write(path)
                continue
            with pytest.raises(LLMLabError, match=r"is there already.*overwrite=True"):
                write(path)
            assert path.read_bytes() == before
        write(path, overwrite=True)
        assert path.read_bytes() != before
    assert [*tmp_path.iterdir()] == [path]


def test_the_commands_refuse_before_any_work_unless_forced(tiny_path, tmp_path, capsys):
    (path := tmp_path / "mine").write_text("notes")
    for command in (["quantize", "no.gguf", str(path), "Q8_0"], ["convert", "no", "-o", str(path)]):
        assert (main(command), "--force" in capsys.readouterr().err) == (1, True)
    for place in (path, tmp_path / "no" / "run.json"):
        assert main(["run", str(tiny_path), "-p", "a", "--save-run", str(place)]) == 1
        assert capsys.readouterr().out == ""
    assert main(["quantize", str(tiny_path), str(path), "Q8_0", "--force"]) == 0
    assert main(["quantize", str(path), str(path), "COPY", "--force"]) == 1


def test_a_file_that_comes_during_the_work_is_not_replaced(tmp_path):
    with pytest.raises(LLMLabError, match="there already"), replacing(tmp_path / "a", False):
        (tmp_path / "a").write_text("notes")
    assert (tmp_path / "a").read_text() == "notes"


def test_a_conversation_is_saved_for_its_owner_alone_and_a_mode_is_kept(writers, tmp_path):
    for name in ("run", "slot", "page"):
        assert mode(writers[name](tmp_path / f"{name}.html")) == 0o600
    page = writers["page"](tmp_path / "a.html")
    for wanted in (0o600, 0o640):
        page.chmod(wanted)
        assert mode(writers["page"](page)) == wanted


@pytest.mark.parametrize("change", ["cut short", "other weights", "other weights, same time"])
def test_a_model_that_is_written_over_while_loaded_is_refused(tmp_path, change):
    path = tiny.write_llama(tmp_path / "m.gguf")
    model, data, before = llmlab.load(path), path.read_bytes(), path.stat()
    run = (context := llmlab.Context(model)).complete("a", max_tokens=1)
    path.write_bytes(data[:100] if change == "cut short" else data[:-400] + bytes(400))
    if "time" in change:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    tensor = model.file.tensors["output.weight"]
    for use in (lambda: context.complete("b"), lambda: model.logits([5]), tensor.dequantize):
        with pytest.raises(LLMLabError, match="changed on disk after it was loaded"):
            use()
    assert llmlab.Run.load(run.save(tmp_path / "run.json")) == run


def test_one_tensor_of_a_large_file_that_is_copied_over_with_its_time_and_mode_is_noticed(tmp_path):
    arrays = {"a": np.ones(2**21), "small": np.ones(8), "b": np.ones(3**13)}
    path = tiny.write(tmp_path / "m.gguf", {}, arrays)
    other = tiny.write(tmp_path / "other.gguf", {}, arrays | {"small": np.zeros(8)})
    other.chmod(0o600)
    os.utime(other, ns=(path.stat().st_atime_ns, path.stat().st_mtime_ns))
    file = llmlab.gguf.read(path)
    until_ctime_moves(path, lambda: shutil.copy2(other, path))
    with pytest.raises(LLMLabError, match="changed on disk"):
        file.tensors["small"].dequantize()


def until_ctime_moves(path, action):
    """A file system's clock is coarse."""
    before = path.stat().st_ctime_ns
    while path.stat().st_ctime_ns == before:
        action()


def test_what_leaves_no_trace_but_a_new_ctime_is_no_change(tmp_path):
    model = llmlab.load(path := tiny.write_llama(tmp_path / "m.gguf"))
    logits, other = model.logits([5]), tmp_path / "other"
    for action in (
        lambda: path.chmod(mode(path)),
        lambda: (other.hardlink_to(path), other.unlink()),
        lambda: path.rename(other).rename(path),
    ):
        until_ctime_moves(path, action)
        assert np.array_equal(model.logits([5]), logits)


def test_a_model_may_be_renamed_linked_or_replaced_while_loaded(tmp_path):
    model = llmlab.load(path := tiny.write_llama(tmp_path / "m.gguf"))
    logits = model.logits([5])
    path.chmod(0o400)
    model.logits([5])
    (tmp_path / "link").hardlink_to(path)
    model.logits([5])
    tiny.write_llama(path, "Q8_0")
    assert np.array_equal(model.logits([5]), logits)


def test_a_run_refuses_other_weights_or_settings_but_not_another_name(model, tmp_path):
    path = llmlab.Context(model).complete("hello", max_tokens=3).save(tmp_path / "run.json")
    llmlab.Run.load(path).save(path)  # which keeps the fingerprint
    copy = llmlab.quantize_model(model.file.path, tmp_path / "q.gguf", "Q4_0")
    overrides = {"llama.rope.freq_base": 50.0, "tokenizer.ggml.eos_token_id": 5}
    changed = [llmlab.load(model.file.path, overrides={k: v}) for k, v in overrides.items()]
    for other in (llmlab.load(copy), *changed):
        with pytest.raises(LLMLabError, match="made with another model"):
            llmlab.Run.load(path, other)
    renamed = llmlab.load(model.file.path, overrides={"general.name": "x"}, kernels="numpy")
    assert llmlab.Run.load(path, renamed).trace(2).stages
    with pytest.raises(LLMLabError, match="kernels='numpy'"):
        llmlab.Run.load(path, llmlab.load(model.file.path, kernels="rounded")).trace()


@pytest.mark.parametrize("cache_type", ["F32", "Q8_0"])
def test_a_run_with_no_fingerprint_is_checked_against_its_own_steps(model, tmp_path, cache_type):
    context = llmlab.Context(model, cache_type=cache_type)
    path = context.complete("hello", max_tokens=3).save(tmp_path / "run.json")
    document = json.loads(path.read_text()) | {"version": 1}
    del document["record"]["fingerprint"], document["record"]["notes"]
    path.write_text(json.dumps(document))
    assert llmlab.Run.load(path, model).trace(0).stages
    copy = llmlab.quantize_model(model.file.path, tmp_path / "q.gguf", "Q4_0")
    run = llmlab.Run.load(path, llmlab.load(copy))
    with pytest.raises(LLMLabError, match="does not give the step that the run recorded"):
        run.trace(0)
    assert llmlab.Run.load(run.save(tmp_path / "again.json")).fingerprint is None


def test_a_slot_of_rounded_kernels_does_not_restore_under_others(model, tmp_path):
    rounded = llmlab.Context(llmlab.load(model.file.path, kernels="rounded"))
    rounded.complete("hello there", max_tokens=1)
    with pytest.raises(LLMLabError, match="saved with kernels='rounded'"):
        llmlab.Context(model).restore_slot(rounded.save_slot(tmp_path / "slot.gguf"))


WRITER = """import sys, time, llmlab.cli, llmlab.gguf.writer as writer
writer.Progress.advance = lambda *_: (print(flush=True), time.sleep(60))
llmlab.cli.main(sys.argv[1:])"""


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_no_partial_file_outlives_its_writer(tiny_path, tmp_path, monkeypatch, ending):
    monkeypatch.setenv("LLMLAB_CACHE", str(tmp_path))
    command = [sys.executable, "-c", WRITER, "quantize", tiny_path, tmp_path / "q.gguf", "COPY"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        assert len([*cache_folder().iterdir()]) == 1  # a live one is left alone
        writer.send_signal(ending)
    assert len([*tmp_path.iterdir()]) == (ending == signal.SIGKILL)
    assert [*cache_folder().iterdir()] == []


def test_the_sweep_takes_only_old_downloads_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("LLMLAB_CACHE", str(tmp_path))
    downloads = cache_folder("downloads")
    old, new = (downloads / f"{fingerprint(each)}.partial" for each in ("old", "new"))
    users = [tmp_path / "thesis.partial", tmp_path / old.name, downloads / "thesis.partial"]
    new.touch()
    for path in (old, *users):
        path.touch()
        os.utime(path, (0, 0))
    cache_folder(), cache_folder("downloads")
    assert set(tmp_path.rglob("*.partial")) == {new, *users}


@pytest.mark.parametrize("kernels", ["numpy", "auto"])
def test_a_dropped_model_is_freed_without_the_garbage_collector(tiny_path, kernels):
    llmlab.Context(llmlab.load(tiny_path, kernels=kernels)).complete("a", max_tokens=1)
    gc.disable()
    try:
        model = llmlab.load(tiny_path, kernels=kernels).with_template("chatml")
        llmlab.Context(model).chat([{"role": "user", "content": "a"}], max_tokens=2)
        parts = (model, model.decoder, model.decoder.budget, model.tokenizer, model.file)
        watched = list(map(weakref.ref, parts))
        del model, parts
        assert [each() for each in watched] == [None] * 5
    finally:
        gc.enable()
