from dataclasses import replace

import gguf
import numpy as np
import pytest

from q7x2.io.tensor import Sliceable, Tensor, slice_reader
from q7x2.quants.quantizers import encode
from tests.support.families import bound
from tests.support.families import folder_of as folder_of

Q8_0 = gguf.GGMLQuantizationType.Q8_0
INDICES = 2, slice(1, 3), np.array([3, 0])


@pytest.mark.parametrize("name", ["blk.0.ffn_up_exps.weight", "token_embd.weight"])
def test_slices_are_those_of_the_whole_tensor(name, folder_of):
    floats = bound(folder_of("mixtral")).tensors[name]
    blocks = gguf.quantize(floats.floats(), Q8_0)
    stored, rounded = (
        Tensor.from_blocks("Q8_0", floats.shape, blocks.view),
        gguf.dequantize(blocks, Q8_0),
    )
    for index in INDICES:
        np.testing.assert_array_equal(slice_reader(floats)(index), floats.floats()[index])
        for each in (stored, floats.encoded("Q8_0", name), Tensor.held(stored.packed(), name)):
            np.testing.assert_array_equal(slice_reader(each)(index), rounded[index])


def test_experts_are_quantized_in_slabs_with_their_own_importance(monkeypatch):
    random = np.random.default_rng(0)
    values, importance = random.standard_normal((5, 8, 64), "f4"), random.random((5, 64), "f4")
    read = Sliceable(lambda: pytest.fail("It was read whole."), lambda: values.__getitem__)
    monkeypatch.setattr("q7x2.io.tensor.SLAB_WEIGHTS", 2 * 8 * 64)
    found = replace(Tensor.held(values, "w"), read=read).encoded("Q4_0", "w", importance).blocks()
    np.testing.assert_array_equal(found, encode(values, "Q4_0", importance))
