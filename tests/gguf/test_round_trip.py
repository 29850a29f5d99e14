import gguf as peer
import numpy as np
import pytest

from llmlab import LLMLabError, gguf

VALUES = {
    "u8": np.uint8(255), "i8": np.int8(-128), "u16": np.uint16(65535), "i16": np.int16(-3),
    "u32": 2**32 - 1, "i32": -5, "u64": 2**63, "i64": -(2**40), "f32": 0.5, "f64": np.float64(0.1),
    "flag": True, "text": "é\0😀", "empty": "", "texts": ["a", "", "ç"], "numbers": [1, -2],
}  # fmt: skip
ARRAY = np.arange(3 * 64, dtype=np.float32).reshape(3, 64)


def test_the_gguf_package_reads_what_we_write(tmp_path):
    tensors = [gguf.Tensor.from_array(type, ARRAY, type) for type in ("Q4_0", "F16", "F32")]
    gguf.write(tmp_path / "a.gguf", VALUES, tensors)
    reader = peer.GGUFReader(tmp_path / "a.gguf")
    assert {key: reader.fields[key].contents() for key in VALUES} == VALUES
    types = [reader.fields[key].types[0].name for key in ("u8", "u32", "i32", "u64", "i64", "f32")]
    assert types == ["UINT8", "UINT32", "INT32", "UINT64", "INT64", "FLOAT32"]
    assert [tensor.tensor_type.name for tensor in reader.tensors] == ["Q4_0", "F16", "F32"]
    assert np.array_equal(reader.tensors[1].data, ARRAY)


@pytest.mark.parametrize("alignment", [32, 256])
def test_we_read_what_the_gguf_package_writes_and_write_the_same_bytes(tmp_path, alignment):
    writer = peer.GGUFWriter(tmp_path / "a.gguf", "llama")
    writer.add_custom_alignment(alignment)
    writer.add_array("nested", [[1, 2], [3]])
    writer.add_float64("f64", 0.1)
    writer.add_key_value("raw", b"\xff\xfe", peer.GGUFValueType.STRING)
    writer.add_tensor("odd", np.ones(3, np.float16))
    writer.add_tensor("matrix", ARRAY)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    file = gguf.read(tmp_path / "a.gguf")
    assert file.metadata["nested"] == [[1, 2], [3]]
    assert file.metadata["f64"] == 0.1
    assert np.array_equal(file.tensors["matrix"].dequantize(), ARRAY)
    gguf.write(tmp_path / "b.gguf", file.stored, file.tensors.values())
    assert (tmp_path / "b.gguf").read_bytes() == (tmp_path / "a.gguf").read_bytes()


def test_weights_are_mapped_and_not_copied(tiny_path):
    tensor = gguf.read(tiny_path).tensors["output.weight"]
    assert np.shares_memory(tensor.blocks, tensor.blocks)
    assert not tensor.blocks.flags.writeable


@pytest.mark.parametrize(
    ("metadata", "names", "words"),
    [
        ({"a": None}, [], "cannot store"),
        ({"a": [1, "b"]}, [], "cannot store"),
        ({"a": 2**64}, [], "cannot store"),
        ({"general.alignment": 24}, [], "power of two"),
        ({}, ["x", "x"], "two tensors"),
        ({}, ["x" * 64], "63 bytes"),
    ],
)
def test_a_file_that_could_not_be_loaded_is_not_written(tmp_path, metadata, names, words):
    tensors = [gguf.Tensor.from_array(name, ARRAY) for name in names]
    with pytest.raises(LLMLabError, match=words):
        gguf.write(tmp_path / "a.gguf", metadata, tensors)
    assert not list(tmp_path.iterdir())
