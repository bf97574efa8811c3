import gguf
import numpy as np
from safetensors.numpy import load_file

from q7x2.cli import main
from tests.support.containers import reference_gguf

Q8_0 = gguf.GGMLQuantizationType.Q8_0


def test_comfyuis_original_shapes_are_restored(tmp_path, capsys):
    rows = np.random.default_rng(0).standard_normal((9, 256), np.float32)
    blocks = gguf.quants.quantize(rows, Q8_0)
    tensors = {"packed": (blocks, "Q8_0"), "half": rows.astype(np.float16), "plain": rows}

    def dequantize(shape):
        def add_shapes(writer):
            for name in ("packed", "half"):
                writer.add_array(f"comfy.gguf.orig_shape.{name}", shape)

        path = reference_gguf(tmp_path / "unet.gguf", tensors, setup=add_shapes)
        return main(["dequantize", str(path), "-o", str(tmp_path / "out")])

    assert dequantize([32, 8, 3]) == 1
    assert "orig_shape.packed is [32, 8, 3], which does not fit" in capsys.readouterr().err
    shape = [32, 8, 3, 3]
    assert dequantize(shape) == 0
    expected = {
        "packed": gguf.quants.dequantize(blocks, Q8_0).reshape(shape),
        "half": tensors["half"].reshape(shape),
        "plain": rows,
    }
    np.testing.assert_equal(load_file(tmp_path / "out"), expected)
