import pytest

from q7x2.io.names import in_layer, layer_of, split_layer


def test_a_layers_name_is_spelled_as_in_gguf():
    assert in_layer(12, "ffn_up.weight") == "blk.12.ffn_up.weight"
    assert in_layer("*", "output") == "blk.*.output"
    assert in_layer(0) == "blk.0."
    assert split_layer("blk.12.ffn_up.weight") == (12, "ffn_up.weight")
    assert layer_of("blk.0.output") == 0


@pytest.mark.parametrize("name", ["output.weight", "v.blk.0.attn_q.weight", "blk.x.a", "blk.٣.a"])
def test_other_names_belong_to_no_layer(name):
    assert split_layer(name) == (None, name)
