"""Files that must not be taken for plain models."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import q7x2
from q7x2.cli import main
from tests.support.containers import raw_gguf, reference_gguf

ONES = np.ones((2, 32), np.float32)


def test_weights_in_an_unknown_rotation_are_neither_run_nor_dequantized(tmp_path, capsys):
    def rotate(writer):
        writer.add_uint32("prism.hadamard.block_size", 1024)

    path, copy = reference_gguf(tmp_path / "m.gguf", setup=rotate), tmp_path / "copy.gguf"
    q7x2.convert(path, copy, "COPY")
    with pytest.raises(q7x2.UnsupportedError, match=r"rotated, as its prism\.hadamard"):
        q7x2.load(copy)
    for flags in ([], ["--hf"]):
        assert main(["dequantize", str(path), "-o", str(tmp_path / "out"), *flags]) == 1
        assert "prism.hadamard" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_mixtral_with_a_tensor_for_each_expert(tmp_path):
    path = reference_gguf(tmp_path / "m.gguf", {f"blk.0.ffn_up.{e}.weight": ONES for e in (0, 1)})
    with pytest.raises(q7x2.UnsupportedError, match=r"a tensor for each expert.*newer GGUF"):
        q7x2.load(path)


def test_adapters_are_no_models(tmp_path):
    name = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"
    save_file({name: ONES}, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(q7x2.UnsupportedError, match="holds a PEFT adapter"):
        q7x2.load(tmp_path)
    with pytest.raises(q7x2.SourceError, match="no two matrices"):  # it converts as an adapter
        q7x2.convert(tmp_path, tmp_path / "out.gguf")
    with pytest.raises(q7x2.UnsupportedError, match=r"is a LoRA adapter.*--lora"):
        q7x2.load(Path(__file__).parents[2] / "fixtures/release-1/adapter.gguf")


def test_the_forks_q2_0_is_not_read_as_llama_cpps(tmp_path):
    size = 32 * 34  # of 32 rows of 128 weights
    tensors = [(b"a", (128, 32), 42, 0), (b"b", (128, 32), 42, size)]
    (path := tmp_path / "m.gguf").write_bytes(raw_gguf(tensors=tensors, data=bytes(2 * size)))
    with q7x2.open_checkpoint(path) as file, pytest.raises(q7x2.Error, match="blocks of 128"):
        file["b"]


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("size", [1024 // 32 * 33, 1024])
def test_type_43_is_f8_e4m3_only_at_a_byte_for_each_weight(count, size, tmp_path):
    tensors = [(b"%d" % i, (32, 32), 43, i * size) for i in range(count)]
    (path := tmp_path / "m.gguf").write_bytes(raw_gguf(tensors=tensors, data=b"8" * count * size))
    with q7x2.open_checkpoint(path) as file:
        if size == 1024:
            np.testing.assert_array_equal(file["0"].astype("f4"), np.ones((32, 32)))
        else:
            with pytest.raises(q7x2.UnsupportedError, match="type 43 in a fork's blocks"):
                file["0"]
